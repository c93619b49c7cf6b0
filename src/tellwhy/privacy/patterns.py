"""What counts as personal data or a key. \\b is no use here: it fails beside Chinese characters."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

Span = tuple[int, int, str]  # where, and of what kind

# Full-width signs become plain ones, and every place in the text stays where it is.
_PLAIN = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x3000: 32, 0xA0: 32}
_PLAIN |= dict.fromkeys((0x2010, 0x2011, 0x2013), ord("-"))
_KEY = re.compile(
    r"(?<![A-Za-z\d])(?:(?:sk|gsk|xai|xox[abprs]|[sr]k_live|gh[opsu]|github_pat|hf)[-_]"
    r"(?=[\w-]{0,99}[A-Z\d])[\w-]{20,400}|AKIA[A-Z\d]{16}|AIza[\w-]{35})"
    r"|(?<=Bearer )(?=[\w.~+/-]{0,99}\d)[\w.~+/-]{20,4000}=*"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]{40,9000}-----END [A-Z ]{0,20}PRIVATE KEY-----",
    re.ASCII,
)
_URL_PASSWORD = re.compile(r"://[^\s:@/]{0,99}:([^\s@/]{1,400})@")
_JOINED_SIGNS = (
    "sk-",
    "sk_",
    "k_live",
    "xai-",
    "xox",
    "gho_",
    "ghp_",
    "ghs_",
    "ghu_",
    "_pat_",
    "hf_",
)


class _Pattern(NamedTuple):
    kind: str
    shape: re.Pattern[str]
    holds: Callable[[str], bool]


def _number(kind: str, shape: str, holds: Callable[[str], bool] = bool) -> _Pattern:
    return _Pattern(kind, re.compile(rf"(?<!\d)(?<!\d\.)(?:{shape})(?!\d)", re.ASCII), holds)


def _is_card(text: str) -> bool:
    """By Luhn's check."""
    digits = [int(sign) for sign in reversed(text) if sign.isdigit()]
    return not (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10


_EMAIL = r"(?<![\w.+%-])\w[\w.+%'-]{0,63}@(?:[a-z\d-]{1,63}\.){1,8}[a-z]{2,24}"
_BIRTHDAY = r"(?:18|19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_PERSONAL = [  # of two that overlap, the earlier one wins
    _Pattern("EMAIL", re.compile(_EMAIL, re.ASCII | re.IGNORECASE), bool),
    _number("ID", rf"[1-8]\d{{5}} ?{_BIRTHDAY} ?\d{{3}}[\dXx]"),
    _number("CARD", r"[2-6]\d{3}(?:[ -]\d{4}){3}[ -]\d{3}", _is_card),
    _number("CARD", r"[2-6]\d{3}(?:(?:[ -]\d{4}){3}|[ -]\d{6}[ -]\d{4,5}|\d{9,15})", _is_card),
    _number("PHONE", r"(?:(?:\+|00)?86[- ]?)?1[3-9]\d[- ]?\d{4}[- ]?\d{4}"),
    _number("PHONE", r"\+[1-9](?:[ .-]?\(?\d\)?){7,14}"),
    _number("PHONE", r"(?:1[-. ])?(?:\(\d{3}\) ?|\d{3}[-. ])\d{3}[-. ]\d{4}"),
    _number("PHONE", r"(?:0\d{2,4}[- ]|\(0\d{2,4}\) ?)\d{3,4}[- ]?\d{3,4}"),
]
_WORTH_A_LOOK = re.compile(r"[@＠]|\d\d\d")


def personal_data(text: str, field: str = "") -> Iterator[Span]:
    if _WORTH_A_LOOK.search(text):
        plain = text if text.isascii() else text.translate(_PLAIN)
        for kind, shape, holds in _PERSONAL:
            yield from ((*found.span(), kind) for found in shape.finditer(plain) if holds(found[0]))


def may_hold_a_key(text: str, known: list[str]) -> bool:
    """Quick, since every event is put to it."""
    if ("-" in text or "_" in text) and any(map(text.__contains__, _JOINED_SIGNS)):
        return True
    if " " in text and ("Bearer " in text or "PRIVATE KEY" in text):
        return True
    if "@" in text and _URL_PASSWORD.search(text):
        return True
    return "AKIA" in text or "AIza" in text or bool(known and any(map(text.__contains__, known)))


def keys(text: str, known: list[str], field: str = "") -> Iterator[Span]:
    if may_hold_a_key(text, known):
        yield from ((*found.span(), "KEY") for found in _KEY.finditer(text))
        yield from ((*found.span(1), "KEY") for found in _URL_PASSWORD.finditer(text))
        for key in known:
            yield from ((*found.span(), "KEY") for found in re.finditer(re.escape(key), text))


class Literals:
    """Texts to look for. A search takes no longer when there are many of them."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[int, str]] = {}  # each one's rank and kind
        self._lengths: dict[str, set[int]] = {}  # by first letter

    def add(self, wanted: str, kind: str) -> None:
        self._known.setdefault(wanted, (len(self._known), kind))
        self._lengths.setdefault(wanted[:1], set()).add(len(wanted))

    def found_in(self, text: str) -> Iterator[Span]:
        """Those that were added first come first."""
        found = []
        for letter in self._lengths.keys() & text:
            for at in (match.start() for match in re.finditer(re.escape(letter), text)):
                for part in (text[at : at + length] for length in self._lengths[letter]):
                    if part in self._known:
                        found.append((*self._known[part], at, at + len(part)))
        return ((start, end, kind) for _, kind, start, end in sorted(found))
