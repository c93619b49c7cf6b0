"""Detect phone numbers, whose country is seldom known.

Almost any ten digits are valid somewhere, so a number needs a country code, a form that only
phone numbers have, or a word before it that says what it is.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

_RUN = re.compile(r"(?:\(?\+|\()?\d(?:[ ./()-]{0,3}\d){6,}+", re.ASCII)
_GROUP = re.compile(r"(?:\(?\+|\()?(\d+)", re.ASCII)
_MAX_DIGITS = 17
_LONGEST_ROW = 2000

_CHINESE_MOBILE = r"(?:(?:00)?86[- ]?)?1[3-9]\d[- ]?\d{4}[- ]?\d{4}"
_FORMS = re.compile(
    rf"{_CHINESE_MOBILE}|1[3-9]\d\.\d{{4}}\.\d{{4}}|1[3-9]\d\d[- ]\d{{3}}[- ]\d{{4}}"
    r"|(?:1[-. ]?)?\(\d{3}\)[-. ]?\d{3}[-. ]?\d{4}"  # North America
    r"|(?:1[-. ])?(?![01]\d\d )\d{3}[-. /]\d{3}[-. ]\d{4}"
    r"|\(\d{2}\) ?\d{4,5}[- ]\d{4}|\d{2} 9\d{4}-\d{4}"  # Brazil, Mexico
    r"|[6-9]\d{4}[ -](?!\d\d000)\d{5}"  # India
    r"|8[ -]?\(?[3489]\d\d\)?[ -]?\d{3}[ -]\d\d[ -]\d\d"  # Russia
    r"|[6-9]\d\d \d\d \d\d \d\d"  # Spain
    r"|07\d{9}"  # Britain
)
_TRUNK = re.compile(
    r"(?:\(0[1-9]\d{0,3}\)|0[1-9]\d{0,3}(?=[ ./-]))(?:(?: ?[/-] ?|[ .])?\d{2,8}){1,4}"
)
# Countries whose national numbers begin with 0.
_REGIONS = (
    *("CN", "GB", "DE", "FR", "JP", "KR", "IN", "AU"),
    *("IT", "NL", "CH", "TW", "ID", "TR", "ZA"),
)
_NO_PHONE = re.compile(
    r"(?:(?:19|20)\d\d([-./ ])[01]?\d\1[0-3]?\d|[0-3]?\d([-./ ])[0-3]?\d\2(?:19|20)\d\d)(?!\d).*"
    r"|\d\d([-./])\d\d\3\d\d .*|\d\d(?:\d\d)?[-/]\d{4} ?- ?\d\d[-/]\d{4}"  # dates
    r"|\+?\d+\.\d{1,2}|\+\d{1,3}\.\d{5,8}|\d{1,3}(?:\.\d{1,3}){3}"  # amounts, places and hosts
)
_DATE_TIME = re.compile(r"(?<!/)(?:19|20)\d\d(?:[-./ _][0-5]\d){2,5}(?!\d)")
_STAMP = re.compile(r"1[5-9]\d{8}(?:\d{3})?|(?:19|20)\d\d[01]\d[0-3]\d(?:\d{4}|\d{6})?")
_UNIT = re.compile(r" ?(?:[元€%]|(?:USD|EUR|CNY|bytes|ms)\b)|:\d\d\b")

_NOUN = (
    r"(?:(?<![a-z])(?:(?:tele|cell|mobile|home|work)?phone|tel|mobile?|mob|cell|fax|msisdn|landline"
    r"|whatsapp|hotline|t[eé]l[eé]?(?:fon[oe]?|phone)?|telefonnummer|handy|m[oó]vil|celular|contact)s?"
    r"|电话|電話|手机|手機|座机|传真|热线|联系方式|携帯|전화|телефон|тел)"
    r"(?:[ _.-]?(?:numbers?|num|no|nr|home|work|primary|号码?|號碼?|番号|번호))?"
)
_FIELD = re.compile(rf"{_NOUN}_?\d?\Z", re.IGNORECASE)
_VERB = (
    r"(?<![a-z])(?:(?:call|text|ring|dial|reach(?:ed)?)(?: (?:me|us|him|her|them))?(?: back)?"
    r"|(?:my|his|her) number)|拨打|致电"
)
_CUE = re.compile(
    rf"(?:{_NOUN}|{_VERB})(?: (?:for|of)(?: \w+){{1,2}})?(?: (?:is|at|on|to))?"
    rf"[\"' \t=#.*>是为]{{0,4}}(?::[\"'\s*\[]{{0,12}})?\Z",
    re.I,
)
_CUE_AFTER = re.compile(rf" ?\({_NOUN}\)", re.IGNORECASE)
_LIST_CUE = re.compile(rf"{_NOUN}|联系", re.IGNORECASE)
_LISTED = re.compile(rf"(?<![\d.])([1-9]\d?)\.({_CHINESE_MOBILE})(?!\d)", re.ASCII)
_AND = re.compile(r"""["']?(?:[,;/、或和 ]{1,3}|,? (?:or|and) )["']?""")


def phones(text: str, field: str) -> Iterator[tuple[int, int]]:
    """Yield where the phone numbers stand in a text that stood under the name `field`."""
    yield from _after_list_numbers(text)
    in_field, labelled_until = _names_a_phone(field), None
    separator, columns = _phone_columns(text)
    for run in _RUN.finditer(text):
        groups = [*_GROUP.finditer(text, *run.span())]
        before = text[max(0, run.start() - 40) : run.start()]
        is_labelled = (
            (in_field and run.start() < 20)
            or bool(_CUE.search(_split_camel_case(before)))
            or bool(_CUE_AFTER.match(text, run.end()))
            or (bool(columns) and _column(text, run.start(), separator) in columns)
            or (
                labelled_until is not None
                and bool(_AND.fullmatch(text, labelled_until, run.start()))
            )
        )
        found = [*_by_form(text, groups)]
        if is_labelled and sum(end - start for start, end in found) < len(run[0]) - 3:
            number = run[0].removesuffix(".0")
            if _may_be_dialled(number, in_field) and not _UNIT.match(text, run.end()):
                end = run.start() + len(number)
                found = [(_inside_bracket(text, run.start(), end), end)]
        if is_labelled and found:
            labelled_until = run.end()
        yield from found


def _split_camel_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name)


@lru_cache(4096)
def _names_a_phone(field: str) -> bool:
    return bool(_FIELD.search(_split_camel_case(field[-40:])))


def _phone_columns(text: str) -> tuple[str, set[int]]:
    """Return the separator of a CSV or Markdown table, and its columns of phone numbers."""
    if "\n" not in text:
        return "", set()
    heading = text[:_LONGEST_ROW].lstrip().partition("\n")[0]
    separator = max(",;\t|", key=heading.count)
    cells = [cell.strip(' "*\r') for cell in heading.split(separator)]
    return separator, {n for n, cell in enumerate(cells) if len(cell) < 25 and _names_a_phone(cell)}


def _column(text: str, at: int, separator: str) -> int | None:
    """Return the column of the cell that begins here, if one does."""
    row = text[max(0, at - _LONGEST_ROW) : at].rpartition("\n")[2]
    return None if row.rpartition(separator)[2].strip(' "') else row.count(separator)


def _after_list_numbers(text: str) -> Iterator[tuple[int, int]]:
    """Yield the mobile in 1.13812345678, if its neighbours show that this is no fraction."""
    items = [*_LISTED.finditer(text)]
    numbers = {int(item[1]) for item in items}
    for item in items:
        has_neighbour = numbers & {int(item[1]) - 1, int(item[1]) + 1}
        if has_neighbour or _LIST_CUE.search(text, max(0, item.start() - 40), item.start()):
            yield item.span(2)


def _by_form(text: str, groups: list[re.Match[str]]) -> Iterator[tuple[int, int]]:
    """Yield the longest numbers that a run of groups of digits holds, from left to right."""
    done = 0
    for index, first in enumerate(groups):
        if first.start() < done:
            continue
        if date := _DATE_TIME.match(text, first.start()):
            done = date.end()
            continue
        digits, ends = 0, []
        for group in groups[index : index + 8]:
            digits += len(group[1])
            if 8 <= digits <= _MAX_DIGITS:
                ends.append(group.end())
        for end in reversed(ends):
            start = _inside_bracket(text, first.start(), end)
            number = text[start:end]
            if _stands_alone(text, start, end) and _is_phone(number):
                yield start, end
                done = end
                break


def _inside_bracket(text: str, start: int, end: int) -> int:
    """Return the start of a number, without a bracket that closes only after it."""
    if text[start] == "(" and text.count("(", start, end) > text.count(")", start, end):
        return start + 1
    return start


def _stands_alone(text: str, start: int, end: int) -> bool:
    """Tell whether the digits are not part of a fraction, an amount or a longer code."""
    number, before = text[start:end], text[max(0, start - 2) : start]
    if number[0] == "+":
        return not before[-1:].isdigit()
    if re.fullmatch(r"\d\.", before) and ("." in number or number.isdigit()):
        return False
    if re.fullmatch(_CHINESE_MOBILE, number):
        return not re.match(r"\.0?[1-9]\d?(?![\d.])|\.00|元", text[end : end + 4])
    if re.fullmatch(r"\d[-:]", before) or (
        number[0] == "0" and re.fullmatch(r"[A-Za-z]{2}", before)
    ):
        return False
    return not re.match(r"[-.:]\d", text[end : end + 2])


def _is_phone(number: str) -> bool:
    if _NO_PHONE.fullmatch(number):
        return False
    if _FORMS.fullmatch(number):
        return True
    digits = re.sub(r"\D", "", number)
    if number.lstrip("(").startswith("+"):
        return _is_international(digits.lstrip("0"), number)
    if number.startswith("00"):
        return not number.isdigit() and len(digits) > 11 and _is_international(digits[2:], number)
    if number.isdigit():
        return number[0] == "0" and 10 <= len(number) <= 12 and _is_national(number, bare=True)
    shortest = 9 if " " in number else 10  # 02134-1234 is a ZIP code
    return len(digits) >= shortest and bool(_TRUNK.fullmatch(number)) and _is_national(digits)


def _may_be_dialled(number: str, in_field: bool) -> bool:
    if _NO_PHONE.fullmatch(number) or (not in_field and _STAMP.fullmatch(number)):
        return False
    return 7 <= sum(map(str.isdigit, number)) <= 15


def _is_international(digits: str, written: str) -> bool:
    import phonenumbers  # takes 20 ms, which a run that masks nothing should not pay

    try:
        number = phonenumbers.parse(f"+{digits}")
    except phonenumbers.NumberParseException:
        return False
    if phonenumbers.is_valid_number(number):
        return True
    # A new or made-up number is not valid, but has the length of one.
    reason = phonenumbers.is_possible_number_with_reason(number)
    if reason == phonenumbers.ValidationResult.IS_POSSIBLE_LOCAL_ONLY:
        return bool(re.fullmatch(r"\+1[ -]\d{3}[ -]\d{4}", written))
    return reason == phonenumbers.ValidationResult.IS_POSSIBLE and len(digits) >= 10


@lru_cache(4096)
def _is_national(digits: str, bare: bool = False) -> bool:
    """Tell whether a number that begins with 0 is valid. A bare one must be mobile or Chinese."""
    import phonenumbers

    for region in _REGIONS:
        try:
            number = phonenumbers.parse(digits, region)
        except phonenumbers.NumberParseException:
            continue
        if not phonenumbers.is_valid_number_for_region(number, region):
            continue
        is_mobile = phonenumbers.number_type(number) == phonenumbers.PhoneNumberType.MOBILE
        if not bare or is_mobile or region == "CN":
            return True
    return False
