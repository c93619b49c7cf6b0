"""Explain an amount as a sum, difference or product of amounts that the model had seen.

Given enough numbers, some pair adds up to anything, so only a few recent amounts take part.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import combinations, islice
from typing import NamedTuple

from tellwhy.events.explanation import Source
from tellwhy.provenance.field_roles import names_an_id, names_money
from tellwhy.provenance.normalize import in_digits, in_words
from tellwhy.provenance.search_index import Document, Match

_MOST_AMOUNTS = 120
_FEW = 12  # up to so many numbers, any of them may take part, and three may be added
_CENT = Decimal("0.01")
_CURRENCY_BEFORE = (*"$€£¥", "usd", "eur", "cny", "rmb")
_CURRENCY_AFTER = tuple(
    gap + name for gap in ("", " ") for name in ("dollar", "usd", "eur", "元", "块", "美元", "欧元")
)


class _Number(NamedTuple):
    value: Decimal
    match: Match
    money: bool
    factor: bool  # a count or a share
    group: str  # its field, without the positions in lists


def find_formula(wanted: Decimal, documents: Sequence[Document]) -> Source | None:
    """Find a formula that gives `wanted` from the numbers in `documents`, newest first."""
    numbers: list[_Number] = []
    for document in documents:
        if document.amounts is None:
            document.amounts = tuple(islice(_numbers(document), 4 * _MOST_AMOUNTS))
        numbers += document.amounts
    amounts = numbers if len(numbers) <= _FEW else [one for one in numbers if one.money]
    factors = sorted({number.value for number in numbers if number.factor})[:_FEW]
    if not (found := next(_formulas(wanted, amounts[:_MOST_AMOUNTS], factors), None)):
        return None
    first, formula = found
    return first.match.source()._replace(kind="derived", formula=formula)


def _formulas(
    wanted: Decimal, amounts: list[_Number], factors: list[Decimal]
) -> Iterator[tuple[_Number, str]]:
    by_value: dict[Decimal, list[_Number]] = defaultdict(list)
    lists: dict[tuple[Document, str], list[_Number]] = defaultdict(list)
    for number in amounts:
        by_value[number.value].append(number)
        lists[number.match.document, number.group].append(number)
    for items in lists.values():
        if len(items) > 1 and sum(item.value for item in items) == wanted:
            yield items[0], _sum(items)
    for a in amounts:
        for sign, other in (("+", wanted - a.value), ("−", a.value - wanted)):
            if any(b is not a for b in by_value.get(other, ())):
                yield a, f"{_shown(a.value)} {sign} {_shown(other)}"
    for a in amounts:
        for factor in factors:
            if round(a.value * factor / _CENT) == wanted / _CENT:
                yield a, f"{_shown(a.value)} × {_shown(factor)}"
            elif factor < 1 and round(a.value * (1 - factor) / _CENT) == wanted / _CENT:
                yield a, f"{_shown(a.value)} × (1 − {_shown(factor)})"
    for a, b, c in combinations(amounts[:_FEW], 3):
        if a.value + b.value + c.value == wanted:
            yield a, _sum([a, b, c])
        for x, y, z in ((a, b, c), (b, c, a), (c, a, b)):
            if x.value + y.value - z.value == wanted:
                yield x, f"{_sum([x, y])} − {_shown(z.value)}"
            if x.value - y.value - z.value == wanted:
                yield x, " − ".join(_shown(number.value) for number in (x, y, z))


def _numbers(document: Document) -> Iterator[_Number]:
    folded, from_user = document.folded, document.place.kind == "user"
    mentions = document.mentions(in_digits) + (document.mentions(in_words) if from_user else ())
    for key, start, end, literal in mentions:
        before = folded[max(start - 4, 0) : start]
        priced = before.removesuffix(" ").endswith(_CURRENCY_BEFORE) or folded.startswith(
            _CURRENCY_AFTER, end
        )
        inside_a_text = before[-1:].strip() or folded[end : end + 1].strip()
        if literal and inside_a_text and not (priced or from_user):
            continue
        value, match = Decimal(str(key)), Match(document, start, end, literal)
        field, _, _ = document.field_at(start)
        if not 0 < value < 10**12 or names_an_id(field):
            continue
        whole = match.whole
        money = priced or (whole and (not field or names_money(field)))
        counts = value == int(value) and 1 < value < 100 and not money
        counted = from_user or (
            whole and bool(re.search(r"qty|quantity|count$|nights|数量", field))
        )
        share = value < 1 and not literal
        if whole or money or share or from_user:
            yield _Number(
                value, match, money, share or (counts and counted), re.sub(r"\d+", "", field)
            )


def _sum(items: list[_Number]) -> str:
    shown = [_shown(item.value) for item in items]
    return " + ".join(shown if len(shown) <= 6 else [*shown[:4], "…", shown[-1]])


def _shown(value: Decimal) -> str:
    return f"{value.normalize():f}"
