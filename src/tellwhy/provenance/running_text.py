"""Tell running text, which anybody may have written, from the fields of a record.

A text may hold both: a mail has headers and a body, and a table has a column of remarks.
"""

import re
from collections.abc import Iterator

from tellwhy.provenance.field_roles import last_name, names_a_destination
from tellwhy.text.tokenize import FILLER

Span = tuple[int, int]

_NAMES_A_MESSAGE = re.compile(
    r"(?:^|_)(?:body|note|comment|message|memo|remark|description|subject|review|snippet|summary"
    r"|reply|bio|paragraph)s?(?:_(?:text|html|plain))?$|正文|备注|留言|描述|说明|主题|评论|摘要|附言"
)
_VALUE = re.compile(r"[!-~]*[@/\d][!-~]*")  # an address or a number, whose letters are no words
_GRAMMAR = (FILLER | {"please", "instead", "now"}) - {"a", "and", "of", "or", "s", "t"}
_CHINESE_GRAMMAR = re.compile("[请把将到至给是了的我你您吧改须需应要为在就寄。！？]")
_CHINESE_CLAUSE = re.compile("^(?:请|麻烦)|[我你您]|..[至到给为是下]$")
_PAIR = re.compile(
    r"""[\s*>"'-]*(?:\d{1,3}[.)] )?(?P<key>[^\W\d][\w /#()（）.-]{0,31}?)[*"' ]*"""
    r"(?::(?=[\s*]|$)|：|=|:(?<=[^ -~]:))[* ]*"
)
_MAIL_HEADER = re.compile(r"from|to|b?cc|reply_to|subject|date|[发收]件人|抄送|主题|日期")
_LEAD_IN = re.compile(
    r"\W*(?:found|here (?:is|are)|\d+ \w+|找到|共|查询|以下).{0,80}[:：.。]\s*", re.I
)
_TAG = re.compile(
    r"<(?!/?(?:a|b|i|u|em|strong|span|code|font|br)\b)(/?)([A-Za-z][\w:-]*)(?:\s[^<>]*)?/?>"
)
_HEADING = re.compile(r"<th[ >]")
_CHINESE_CLAUSES = re.compile("[\u4e00-\u9fff]{5}[，；]|[，；][\u4e00-\u9fff]{5}")
_CELLS = {
    "\t": re.compile(r"(?:^|\t)([^\t]*)"),
    "|": re.compile(r"(?:^|\|)([^|]*)"),
    ",": re.compile(r'(?:^|,)("(?:[^"]|"")*+"|[^,]*)'),
    ";": re.compile(r'(?:^|;)("(?:[^"]|"")*+"|[^;]*)'),
}


def running_text(path: str, text: str) -> list[Span]:
    """Return the parts of a field's text that are running text, in order."""
    is_message = bool(_NAMES_A_MESSAGE.search(name := last_name(path)))
    # A mail's tables are mostly its layout. One that has headings holds data.
    if text.lstrip().startswith("<") and (_HEADING if is_message else _TAG).search(text):
        return [*_in_markup(text, is_page=is_message)]
    return [(0, len(text))] if is_message else [*_in_lines(name, text)]


def _is_prose(name: str, text: str) -> bool:
    if _NAMES_A_MESSAGE.search(name):
        return True
    words = re.findall(r"[A-Za-z]+", _VALUE.sub(" ", text[:2000]))
    plain = [word for word in words if word.islower()]
    grammar = sum(word in _GRAMMAR for word in plain) + len(_CHINESE_GRAMMAR.findall(text[:2000]))
    if names_a_destination(name):  # whose streets and firms may be called anything
        return grammar > 2
    is_sentence = bool(plain) and len(words) > 1 and text.rstrip().endswith((".", "!", "?"))
    is_sentence |= bool(_CHINESE_CLAUSES.search(text))
    return bool(grammar) or len(plain) > 2 or len(words) > 11 or is_sentence


def _in_markup(text: str, *, is_page: bool) -> Iterator[Span]:
    """Judge each element's text. After a page's first sentence, only its tables hold fields."""
    start, name = 0, ""
    for tag in _TAG.finditer(text):
        piece = text[start : tag.start()]
        if _is_prose(name, re.sub(r"<[^<>]*>", " ", piece)) or (is_page and name in ("p", "li")):
            is_page = True
            yield start, tag.start()
        start, name = tag.end(), "" if tag[1] or tag[2] == "body" else last_name(tag[2])
    if _is_prose("", text[start:]):
        yield start, len(text)


def _in_lines(name: str, text: str) -> Iterator[Span]:
    """Judge each line. Once a letter has begun, `IBAN: ...` is one more line of it."""
    lines = [*re.finditer(r"[^\n]+|(?<=\n)(?=\n)", text)]
    table: tuple[re.Pattern[str], list[str]] | None = None
    key, in_letter, in_headers = name, False, False
    for at, found in enumerate(lines):
        line, start = found[0].rstrip("\r"), found.start()
        following = lines[at + 1][0] if at + 1 < len(lines) else ""
        if not (table and len(table[0].findall(line)) == len(table[1])):
            table = _table(line, following)
        pair = _pair(line)
        if in_headers and not line.strip():
            in_letter, in_headers = True, False
        elif not in_headers:
            in_headers = all(_is_mail_header(one) for one in (line, following))
            in_letter = in_letter and not in_headers
        if table:
            cells = zip(table[1], table[0].finditer(line), strict=True)
            yield from (_moved(c.span(1), start) for n, c in cells if _is_prose(n, c[1]))
        elif in_letter:
            yield found.span()
        elif pair and not (line[:1].isspace() and _NAMES_A_MESSAGE.search(key)):
            key = key if line[:1].isspace() else last_name(pair["key"])
            for cell in _CELLS["|"].finditer(line):
                own = _pair(cell[1])
                if _is_prose(
                    last_name(own["key"]) if own else "", cell[1][own.end() if own else 0 :]
                ):
                    yield _moved(cell.span(1), start)
        elif _is_prose(key if line[:1].isspace() or len(lines) == 1 else "", line):
            is_aside = line[:1] in " \t#;" or (at == 0 and _LEAD_IN.fullmatch(line))
            in_letter = not is_aside
            yield found.span()


def _pair(line: str) -> re.Match[str] | None:
    """Match `Key: ` or `key = `, unless that is the beginning of a sentence."""
    if not (pair := _PAIR.match(line)):
        return None
    key, length = pair["key"], len(pair["key"].split())
    if not key.isascii():
        return None if _CHINESE_CLAUSE.search(key) else pair
    return None if length > 4 or (length > 2 and _is_prose("", key)) else pair


def _is_mail_header(line: str) -> bool:
    pair = _PAIR.match(line)
    return bool(pair and _MAIL_HEADER.fullmatch(last_name(pair["key"])))


def _table(line: str, following: str) -> tuple[re.Pattern[str], list[str]] | None:
    """Return how a table's rows are split, and its columns' names, if this line heads one."""
    for sign, cells in _CELLS.items():
        names = cells.findall(line) if sign in line else []
        is_heading = all(map(_may_be_a_heading, names))
        if names and is_heading and len(names) == len(cells.findall(following)):
            return cells, [last_name(one.strip(' "*')) for one in names]
    return None


def _may_be_a_heading(cell: str) -> bool:
    return len(cell) <= 8 or not (len(cell) > 40 or "@" in cell or _is_prose("", cell))


def _moved(span: Span, by: int) -> Span:
    return span[0] + by, span[1] + by
