"""Detect PII: emails, Chinese IDs, cards and phones. \\b would fail beside Chinese characters."""

import re
from collections.abc import Iterator

from tellwhy.masking.escapes import Span, readings
from tellwhy.masking.phones import phones

# Full-width signs become plain ones, and every place in the text stays where it is.
_PLAIN = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_PLAIN |= dict.fromkeys((0x3000, 0xA0, 0x2009, 0x202F), ord(" "))
_PLAIN |= dict.fromkeys((0x2010, 0x2011, 0x2012, 0x2013, 0x2212), ord("-"))
_MAY_HOLD_PII = re.compile(r"[@＠]|%40|\\u|\d\d")
_FORM_VALUE = re.compile(r"\w[\w.%+~*@-]*", re.ASCII)

# Scripts that put no space between an address and the prose around it.
_UNSPACED = r"\u0e00-\u0eff\u2e80-\ud7ff\uf900-\ufaff\uff66-\uffdc"
_LETTER = rf"(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963])"
_MAILBOX = re.compile(rf"{_LETTER}(?:{_LETTER}|[+'’-]|\.(?!\.)){{0,63}}+\Z")
# Nothing marks where a Chinese mailbox begins, so it begins after a word such as 联系 or 发给.
_CHINESE_MAILBOX = re.compile(rf"(?:(?![给系是到至箱为发送和或])(?=\w)[{_UNSPACED}]){{1,6}}\Z")
_DOMAIN = re.compile(
    rf"@(?!\dx\.(?:png|jpe?g|webp|gif|svg))(?:(?:(?:{_LETTER}|-){{1,63}}+\.){{1,8}}"
    rf"(?:xn--[a-z\d]+|[A-Za-z]{{2,24}}|(?:(?![\x00-\x7f]){_LETTER}){{2,24}})"
    r"|(?:[\w-]{1,63}+\.){1,4}(?:[a-z]{2,24}|中[国國]|公司|网络|香港|台[湾灣]|한국))"
)

_START, _END = r"(?<!\d)(?<!\d\.)", r"(?!\d)"
_PROVINCE = r"(?:1[1-5]|2[1-3]|3[1-7]|4[1-6]|5[0-4]|6[1-5]|71|8[1-3])"
_BIRTHDAY = r"(?:18|19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_CHINESE_ID = re.compile(rf"{_START}{_PROVINCE}\d{{4}} ?{_BIRTHDAY} ?\d{{3}}[\dXx]{_END}", re.ASCII)

# Each is tried at every group of digits, since an expiry date may come right before a card.
_GAP = r"(?: ?- ?| {1,2}|[.\t])"
_CARDS = [
    re.compile(rf"(?=[2-68])(?<!\d)(?=({shape.replace('_', _GAP)}){_END})", re.ASCII)
    for shape in (
        r"6\d{3}(?:_\d{4}){3}_\d{1,3}",
        r"\d{4}(?:_\d{4}){3}",
        r"\d{4}(?:_\d{4}){3}_\d{3}",
        r"\d{4}_\d{6}_\d{4,5}|\d{4}_\d{4}_\d{4}_\d{1,3}|\d{8}_\d{8}|\d{6}[ -]\d{10,13}",
        r"\d{4}_\d{4}_\d{4}_\d{7}|(?<!\d\.)\d{13,19}(?!\.\d*[1-9])",
    )
]
_ISSUED = re.compile(
    r"4\d{12}(?:\d{3}){0,2}"  # Visa
    r"|(?:5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720)\d{12}"  # Mastercard
    r"|3[47]\d{13}"  # American Express
    r"|3(?:0[0-59]|[689]\d)\d{11}(?:\d\d)?"  # Diners Club
    r"|(?:220[0-4]|35\d\d|5[06-8]\d\d|6\d{3}|8[12]\d\d)\d{12,15}"  # Mir, JCB, UnionPay and others
)
_OTHER_NUMBER = re.compile(
    r"(?:(?<![a-z])(?:order|ord|invoice|inv|tracking|amount|total|price|revenue|balance"
    r"|timestamp|version|isbn|ean"
    r"|sku|imei)[ _-]?(?:id|no|number)?|订单号?|单号|编号|流水号|金额)"
    r"[\"'\s:=#._是为-]{0,5}\Z|[$¥€£]\Z",
    re.IGNORECASE,
)
_HASH = re.compile(r"(?=\d*[a-f])[\da-f]{24}")


def personal_data(text: str, field: str = "") -> Iterator[Span]:
    """Yield the personal data in a text that stood under the name `field`. No two spans overlap."""
    if not _MAY_HOLD_PII.search(text):
        return
    if "+" in text:
        text = _FORM_VALUE.sub(_with_spaces, text)
    reading = readings(text)[-1]
    plain = reading.text if reading.text.isascii() else reading.text.translate(_PLAIN)
    taken = bytearray(len(plain))
    for start, end, kind in _candidates(plain, field):
        if not any(taken[start:end]) and not _is_other_number(plain, start, end, field):
            taken[start:end] = b"\1" * (end - start)
            yield reading.place(start), reading.place(end), kind


def _with_spaces(value: re.Match[str]) -> str:
    """Read a plus as a space, if the value is encoded as a form's is."""
    if "@" not in value[0] and re.search(r"%[\dA-Fa-f]{2}|\d\+\d+\+\d", value[0]):
        return value[0].replace("+", " ")
    return value[0]


def _candidates(text: str, field: str) -> Iterator[Span]:
    """Yield what may be personal. Of two that overlap, the earlier one wins."""
    for domain in _DOMAIN.finditer(text):
        at = domain.start()
        around = (text, max(0, at - 64), at)
        if mailbox := _MAILBOX.search(*around) or _CHINESE_MAILBOX.search(*around):
            yield mailbox.start(), domain.end(), "EMAIL"
    for run in re.finditer(r"\d[\d .\t-]{11,}[\dXx]", text):
        within = (text, run.start(), run.end() + 2)
        yield from ((*found.span(), "ID") for found in _CHINESE_ID.finditer(*within))
        for shape in _CARDS:
            yield from (
                (*one.span(1), "CARD") for one in shape.finditer(*within) if _is_card(one[1])
            )
    yield from ((start, end, "PHONE") for start, end in phones(text, field))


def _is_card(text: str) -> bool:
    """Check the issuer's prefix, the length and Luhn's digit."""
    number = re.sub(r"\D", "", text)
    if not _ISSUED.fullmatch(number):
        return False
    digits = [int(sign) for sign in reversed(number)]
    return not (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10


def _is_other_number(text: str, start: int, end: int, field: str) -> bool:
    """Tell whether digits are labelled as an order or an amount, or lie inside a hash."""
    if not re.fullmatch(r"\d+|0[\d-]+", text[start:end]):
        return False
    before = text[max(0, start - 30) : start]
    if _OTHER_NUMBER.search(before or field):
        return True
    return any(_HASH.match(text, at) for at in range(max(0, end - 24), start + 1))
