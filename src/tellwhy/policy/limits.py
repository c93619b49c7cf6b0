"""Limits across runs: what a call would add to which counter. The gate keeps the sums."""

import math
from dataclasses import dataclass
from datetime import datetime
from decimal import MAX_PREC, Context, Decimal
from typing import NamedTuple

from tellwhy.cel.builtins import to_string
from tellwhy.cel.evaluator import Program
from tellwhy.cel.parser import ConditionError, Node
from tellwhy.cel.values import KINDS
from tellwhy.events.event import without_empty
from tellwhy.policy.json_values import json_number
from tellwhy.text.json_text import Json, dumps

_EXACT = Context(prec=MAX_PREC)


class Charge(NamedTuple):
    """What a call adds to a counter if it runs. `seconds` is how long that counts, or None."""

    rule: str
    counter: str
    amount: Decimal
    seconds: float | None


class Expression(NamedTuple):
    text: str
    tree: Node
    run: Program


@dataclass(frozen=True)
class Limit:
    """`identity` names its counters. It leaves out whatever may change without refilling them."""

    identity: Json
    sum: Expression | None
    per: list[Expression]
    within: str | None
    seconds: float | None
    max: Decimal

    @property
    def trees(self) -> list[Node]:
        return [one.tree for one in (self.sum, *self.per) if one]

    @property
    def manifest(self) -> Json:
        return without_empty(
            sum=self.sum and self.sum.text,
            per=[one.text for one in self.per],
            within=self.within,
            max=json_number(self.max),
        )

    def charge(self, rule: str, scope: Json) -> Charge:
        counter = dumps([self.identity, *(_key(one, scope) for one in self.per)])
        amount = _amount(self.sum, scope) if self.sum else Decimal(1)
        return Charge(rule, counter, amount, self.seconds)

    def is_exceeded(self, charge: Charge, used: Decimal) -> bool:
        return _EXACT.add(used, charge.amount) > self.max

    def reading(self, charge: Charge, used: Decimal) -> Json:
        """Return the record of the sum that was read."""
        return without_empty(
            rule=charge.rule,
            used=json_number(used),
            amount=json_number(charge.amount),
            max=json_number(self.max),
            within=self.within,
        )


def _key(per: Expression, scope: Json) -> str:
    """Return a key as text, so that 7, 7.0 and "7" share a counter."""
    value = per.run(scope)
    if value is None or (isinstance(value, str) and not value.strip()):
        raise ConditionError(f"the limit is counted per {per.text}, which is empty")
    if not isinstance(value, str | int | float | datetime):
        raise ConditionError(f"the limit's key {per.text} is a {KINDS[type(value)]}")
    return to_string(value)


def _amount(summed: Expression, scope: Json) -> Decimal:
    value = summed.run(scope)
    if type(value) not in (int, float) or not -math.inf < value < math.inf:
        raise ConditionError(f"the limit adds up {summed.text}, which is not a number")
    if value < 0:
        raise ConditionError(f"the limit adds up {summed.text}, which is negative")
    return Decimal(str(value))
