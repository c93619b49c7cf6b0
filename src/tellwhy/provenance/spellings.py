"""A value as it is searched for: as it is written, and in its other spellings."""

import re
from collections.abc import Hashable, Iterable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from tellwhy.provenance.field_roles import names_cents
from tellwhy.provenance.normalize import (
    code,
    codes,
    disguised_mailboxes,
    in_digits,
    in_notation,
    in_words,
    moments,
    national_numbers,
    normalize,
)
from tellwhy.provenance.search_index import Match, Reader, TextIndex

_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,29})(?:\.\d{1,30})?", re.ASCII)
_MONEY = re.compile(
    r"(?:[$€£¥]|usd|eur|gbp|cny|rmb)? ?((?:\d{1,3}(?:,\d{3}){1,5}|[1-9]\d{0,15})(?:\.\d{1,4})?)"
    r" ?(?:元|usd|eur|gbp|cny|rmb)?",
    re.ASCII,
)


class Wanted(NamedTuple):
    text: str
    number: Decimal | int | None
    is_text: bool
    in_cents: bool = False

    @classmethod
    def of(cls, value: Any, path: str = "") -> "Wanted":
        if isinstance(value, str):
            text = normalize(value).strip()
            return cls(text, Decimal(text) if _NUMBER.fullmatch(text) else None, True)
        if isinstance(value, int):
            return cls(str(value), value, False, names_cents(path))
        number = Decimal(str(value))
        text = str(int(number) if number.is_finite() and number == int(number) else value)
        return cls(text, Decimal(text), False)

    @property
    def is_searchable(self) -> bool:
        return bool(self.text) and (not isinstance(self.number, Decimal) or self.number.is_finite())

    @property
    def is_amount(self) -> bool:
        """Whether it is a number that is too small to be an account's."""
        return self.number is not None and -(10**7) < self.number < 10**7

    def as_written_in(self, index: TextIndex) -> Iterable[Match]:
        if self.is_text:
            return index.with_text(self.text)
        return index.with_key(in_digits, self.number)

    def other_spellings(self) -> Iterator[tuple[Reader, Hashable]]:
        text, number = self.text, self.number
        if number is None and (money := _MONEY.fullmatch(text)):
            number = Decimal(money[1].replace(",", ""))
        if number is not None:
            for one in (number, Decimal(number) / 100) if self.in_cents else (number,):
                yield from ((in_digits, one), (in_words, one), (in_notation, one))
        if "@" in text:
            yield disguised_mailboxes, text
        # So short a number is no date, and not a code that anybody would write in parts.
        if len(text) > 128 or not any(map(str.isdigit, text)) or (len(text) < 5 and text.isdigit()):
            return
        for key, start, _, _ in moments(text):
            if start == 0 and isinstance(key, tuple):
                yield moments, key
                if len(key) == 3:  # "March 5" supports that day in any year
                    yield moments, (None, *key[1:])
                return
        yield codes, code(text)
        joined = re.sub(r"[ ()-]", "", text)
        if joined != text and re.fullmatch(r"\+?\d{6,}|[a-z]{2}\d\d[a-z\d]{11,30}", joined):
            yield codes, code(joined)
        yield from ((codes, code(one)) for one in national_numbers(joined))
        if prefixed := re.fullmatch(r"#?[a-z]{1,3}-?(\d{5,})", text):  # its letters were left out
            yield codes, code(prefixed[1])
