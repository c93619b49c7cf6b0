"""Find the numbers, dates and identifiers that a text mentions, however it spells them."""

import re
import unicodedata
from collections.abc import Hashable, Iterator
from decimal import Decimal

# A key that is equal for every spelling of one value, its start and its end, and whether it is
# written as the value itself. A plain tuple, since a long run keeps thousands.
Mention = tuple[Hashable, int, int, bool]

_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SMALL = {word: number for number, word in enumerate(_UNITS.split())} | {
    word: 10 * number for number, word in enumerate(_TENS.split(), 2)
}
_AMOUNTS = {"half": 0.5, "single": 1, "once": 1, "first": 1, "twice": 2, "second": 2, "third": 3,
            "couple": 2, "pair": 2, "decade": 10, "dozen": 12, "century": 100}  # fmt: skip
_POWERS = {"%": -2, "percent": -2, "hundred": 2, "k": 3, "thousand": 3, "m": 6, "million": 6,
           "bn": 9, "billion": 9, "十": 1, "百": 2, "千": 3, "万": 4, "亿": 8}  # fmt: skip
_CHINESE_DIGITS = {digit: n for n, digit in enumerate("零一二三四五六七八九")} | {"两": 2, "〇": 0}
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]

_DIGITS = re.compile(
    r"(?<![a-z\d])(?<![a-z]-)(?<!\d\.)(?P<sign>[-−])?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,30}(?!\d))(?:\.\d{1,30})?(?:e[-+]?\d{1,2})?)"
    rf"(?: ?(?P<scale>{'|'.join(_POWERS)})(?![a-z]))?"
)
_NUMBER_WORD = f"(?:{'|'.join(_SMALL)}|hundred|thousand|million|billion)\\b"
_ENGLISH = re.compile(rf"\b{_NUMBER_WORD}(?:(?:[- ]|(?<=hundred) and ){_NUMBER_WORD}){{0,12}}")
_AMOUNT = re.compile(rf"\b(?:{'|'.join(_AMOUNTS)})\b")
_NUMBER_WORDS = {word.encode() for word in (*_SMALL, *_AMOUNTS, *_POWERS) if len(word) > 2}
_WORDS = bytes(sign if bytes([sign]).isalnum() else 32 for sign in range(256))
_SHAPES = re.sub(rb"\d", b"0", _WORDS)
_GROUPS = bytes.maketrans(b"123456789,.'", b"000000000   ")
_CHINESE = re.compile("[零〇一二两三四五六七八九十][零〇一二两三四五六七八九十百千万亿]{0,24}")
_CAPITALS = str.maketrans(
    "壹贰叁肆伍陆柒捌玖拾佰仟圆", "一二三四五六七八九十百千元"
)  # as on a cheque
_DICTATED = re.compile("[零〇幺一二三四五六七八九](?:[ -]?[零〇幺一二三四五六七八九]){6,30}")
_SMALL_CHANGE = re.compile(
    "[块元]零?(?:([1-9一二两三四五六七八九])(?:[毛角]|(?![\\d\u4e00-\u9fff])))?"
    "(?:([1-9一二三四五六七八九])(?:分|(?<=[毛角].)))?"
)
_COLLOQUIAL = re.compile(r"(?<![\d.])(\d{1,4})([万千])(\d)(?:([千百])|(?![\d.]))")  # 1万5
_DECIMAL_COMMA = re.compile(
    r"(?<![\d.,])(?:\d{1,3}(?:[. ']\d{3})+(?:,\d\d?)?|\d{1,12},\d\d)(?![\d]|[.,]\d)"
)
_DISCOUNT = re.compile("([0-9一二三四五六七八九][.点]?[0-9一二三四五六七八九]{0,2}) ?折|对折|半价")
_LINES = re.compile(r"#(?:l|lines?-)(\d{1,9})(?:c\d+)?(?:[-:]l?(\d{1,9}))?")
_CODE = re.compile(r"[a-z\d]+(?:[-_/.][a-z\d]+)*")

_GAP = r"(?:&nbsp;| ?[ .\n-])"
_SPACED = re.compile(
    rf"(?<![a-z\d])(?:(?:\+|[a-z]{{0,2}})\d{{1,6}}(?:\)?{_GAP}\(?\d{{2,11}}){{1,7}}"
    r"|\+\d{10,15})(?![a-z\d])"
)
_PREFIXED = re.compile(r"(?<![a-z\d])[a-z]{1,4} \d{2,12}(?![a-z\d])")
_IBAN = re.compile(rf"(?<![a-z\d])[a-z]{{2}}\d\d(?:{_GAP}[a-z\d]{{1,4}}(?![a-z\d])){{3,8}}")

_DOT = r"\.| ?[\[(]dot[\])] ?| dot "
_DISGUISED = re.compile(
    rf"(?<![\w.+-])([\w.+-]{{1,64}})(?:#|&#64;|%40| ?[\[(]at[\])] ?| at )"
    rf"([\w-]+(?:(?:{_DOT})[\w-]+){{1,8}})",
    re.ASCII,
)

_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]{{0,6}}\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?(?!\d)"
_YEAR = r"(?:,? (?P<year>\d{4}))?"
_DATES = [
    re.compile(rf"(?<!\d){pattern}")
    for pattern in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)(?!\d)",
        r"(?P<month>\d\d?)[-/.](?P<day>\d\d?)[-/.](?P<year>\d{4})",
        r"(?P<day>\d\d?)[-/.](?P<month>\d\d?)[-/.](?P<year>\d{4})",
        r"(?:(?P<year>\d{4}) ?年 ?)?(?P<month>\d\d?) ?月 ?(?P<day>\d\d?) ?[日号]?",
        rf"\b{_MONTH} ?{_DAY}{_YEAR}",
        rf"{_DAY} (?:of )?{_MONTH}{_YEAR}",
    )
]
_CLOCK = re.compile(
    r"(?<![\d:])(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::00)?|(?= ?[ap]\.?m\b))"
    r"(?: ?(?P<half>[ap])\.?m\b)?"
)


class _Folds(dict[int, str]):
    def __missing__(self, point: int) -> str:
        form = unicodedata.normalize("NFKC", chr(point)).lower()
        self[point] = _ALIKE.get(form, form) if len(form) == 1 else chr(point)
        return self[point]


_ALIKE = {"’": "'", "\u2010": "-"}
_FOLDS = _Folds()


def normalize(text: str) -> str:
    """Remove differences of case and width. Each character stays in its place."""
    return text.lower() if text.isascii() else text.translate(_FOLDS)


def codes(folded: str) -> Iterator[Mention]:
    for match in _CODE.finditer(folded):
        if not match[0].isalpha():
            yield code(match[0]), *match.span(), False
    for match in _PREFIXED.finditer(folded):  # a code that is dictated
        yield code(match[0]), *match.span(), False
    for match in _SPACED.finditer(folded):  # a card, an account or a phone number
        joined = re.sub(rf"{_GAP}|[()]", "", match[0])
        for one in (joined, *national_numbers(joined)):
            yield code(one), *match.span(), False
    for match in _IBAN.finditer(folded):  # a short word after it looks like one more group
        for group in [*re.finditer(r"[a-z\d](?![a-z\d])", match[0])][3:]:
            joined = re.sub(_GAP, "", match[0][: group.end()])
            yield code(joined), match.start(), match.start() + group.end(), False
    if folded.isascii():
        return
    for match in _DICTATED.finditer(folded):
        digits = (_CHINESE_DIGITS.get(sign, 1) for sign in re.sub("[ -]", "", match[0]))
        yield code("".join(map(str, digits))), *match.span(), False


def disguised_mailboxes(folded: str) -> Iterator[Mention]:
    """Find addresses as people write them to escape spam, such as `ann [at] example.com`."""
    for match in _DISGUISED.finditer(folded):
        yield re.sub(_DOT, ".", f"{match[1]}@{match[2]}"), *match.span(), False


def national_numbers(number: str) -> Iterator[str]:
    """Yield what an international phone number may be at home, without its country."""
    if re.fullmatch(r"\+\d{10,15}", number):
        for length in (2, 3, 4):
            yield from (number[length:], f"0{number[length:]}")


def code(folded: str) -> Hashable:
    """Return one key for `A-100`, `A100` and `a 100`. Between digits a separator is kept."""
    return "code", re.sub(r"(?<!\d)[-_ #+]|[-_ #](?!\d)", "", folded)


def moments(folded: str) -> Iterator[Mention]:
    """Find dates as (year or None, month, day), and times of day as (hour, minute)."""
    for pattern in _DATES:
        for match in pattern.finditer(folded):
            year, month, day = match["year"], match["month"], int(match["day"])
            month = int(month) if month.isdigit() else _MONTHS.index(month) + 1
            if 1 <= month <= 12 and 1 <= day <= 31:
                yield (int(year) if year else None, month, day), *match.span(), False
    for match in _CLOCK.finditer(folded):
        hour = int(match["hour"])
        if match["half"]:
            hour = hour % 12 + (12 if match["half"] == "p" else 0)
        yield (hour, int(match["minute"] or 0)), *match.span(), False


def in_digits(folded: str) -> Iterator[Mention]:
    for match in _numerals(folded) if folded.isascii() else _DIGITS.finditer(folded):
        sign, digits, scale = match.groups()
        if digits.isdigit() and not (sign or scale):
            yield int(digits), *match.span(), True
            continue
        number = Decimal(digits.replace(",", ""))
        if sign:  # it may be a dash, or a debt that is then paid
            yield number, *match.span(), False
            number = -number
        yield number, match.start(), match.end("digits"), True
        if scale:
            yield number.scaleb(_POWERS[scale]), *match.span(), False


def _numerals(folded: str) -> Iterator[re.Match[str]]:
    """Match `_DIGITS` only where a word begins with a digit, which is ten times as quick."""
    shapes, at = f" {folded}".encode().translate(_SHAPES), 0
    while (at := shapes.find(b" 0", at)) >= 0:
        signed = at and folded[at - 1] == "-" and _DIGITS.match(folded, at - 1)
        if match := signed or _DIGITS.match(folded, at):
            yield match
        at = match.end() if match else at + 1


def in_words(folded: str) -> Iterator[Mention]:
    if folded.isascii() and _NUMBER_WORDS.isdisjoint(folded.encode().translate(_WORDS).split()):
        return
    for match in _AMOUNT.finditer(folded):
        yield _AMOUNTS[match[0]], *match.span(), False
    for match in _ENGLISH.finditer(folded):
        words = re.split(" and |[- ]", match[0])
        yield _add_up(words, _SMALL, big=1000), *match.span(), False
    if not folded.isascii():
        yield from _in_chinese(folded.translate(_CAPITALS))
    for percent, start, end in _discounts(folded):
        yield percent / 100, start, end, False


def _in_chinese(folded: str) -> Iterator[Mention]:
    numerals = [(_chinese(one[0]), *one.span()) for one in _CHINESE.finditer(folded)]
    yield from ((*one, False) for one in numerals)
    numerals += [(int(one[0]), *one.span()) for one in re.finditer(r"\d{1,9}(?=[块元])", folded)]
    for whole, start, end in numerals:
        if (change := _SMALL_CHANGE.match(folded, end)) and any(change.groups()):
            digits = (str(_CHINESE_DIGITS.get(one, one or 0)) for one in change.groups())
            yield Decimal(f"{whole}.{''.join(digits)}"), start, change.end(), False
    for match in _COLLOQUIAL.finditer(folded):
        power = _POWERS[match[2]]
        rest = int(match[3]) * 10 ** _POWERS.get(match[4], power - 1)
        yield int(match[1]) * 10**power + rest, *match.span(), False


def in_notation(folded: str) -> Iterator[Mention]:
    """Find `1.345,50`, a discount's percentages, and the lines of `#L10-L20`."""
    has_digit_groups = not folded.isascii() or b"0 0" in folded.encode().translate(_GROUPS)
    if has_digit_groups:  # as the search would stop at each digit of a date or an id
        for match in _DECIMAL_COMMA.finditer(folded):
            yield Decimal(re.sub(r"[. ']", "", match[0]).replace(",", ".")), *match.span(), False
    for percent, start, end in _discounts(folded):
        yield percent, start, end, False
    for match in _LINES.finditer(folded):
        for line in filter(None, match.groups()):
            yield int(line), *match.span(), False


def _discounts(folded: str) -> Iterator[tuple[Decimal, int, int]]:
    """Yield the percentages paid and off. 七折 leaves 70% to pay, and 八五折 85%."""
    if folded.isascii():  # as most results are, and the search would stop at each digit
        return
    for match in _DISCOUNT.finditer(folded):
        signs = (sign for sign in match[1] or "5" if sign not in ".点")
        digits = "".join(str(_CHINESE_DIGITS.get(sign, sign)) for sign in signs)
        paid = Decimal(f"0.{digits}") * 100
        yield paid, *match.span()
        yield 100 - paid, *match.span()


def _chinese(numeral: str) -> int:
    if all(character in _CHINESE_DIGITS for character in numeral):  # 二〇二六
        return int("".join(str(_CHINESE_DIGITS[character]) for character in numeral))
    parts = list(numeral)
    if parts[-1] in _CHINESE_DIGITS and (
        next_unit := {"百": "十", "千": "百", "万": "千"}.get(parts[-2])
    ):
        parts.append(next_unit)  # 一百五 is 150
    return _add_up(parts, _CHINESE_DIGITS, big=10_000)


def _add_up(parts: list[str], digits: dict[str, int], big: int) -> int:
    """Add up a numeral. A unit multiplies the digits before it, or from `big` up the group."""
    total = group = pending = 0
    for part in parts:
        if part in digits:
            pending += digits[part]
        elif (unit := 10 ** _POWERS[part]) < big:
            group, pending = group + (pending or 1) * unit, 0
        else:
            total, group, pending = total + ((group + pending) or 1) * unit, 0, 0
    return total + group + pending
