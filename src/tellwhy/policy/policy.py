"""A policy, and its judgement of one call."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from tellwhy.cel.deciding_values import DecidingValues
from tellwhy.cel.evaluator import LETS
from tellwhy.cel.lets import Let, LetValues, used_by
from tellwhy.cel.parser import ConditionError, Node, sentence
from tellwhy.events.event import without_empty
from tellwhy.policy.functions import FunctionFailed, PolicyFunction
from tellwhy.policy.json_values import recorded
from tellwhy.policy.limits import Charge, Limit
from tellwhy.policy.variables import FOUND, PolicyInput, readers, reads_history
from tellwhy.text.json_text import Json, fingerprint, flatten
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english

VERDICTS = ("allow", "confirm", "ask", "block")  # each beats those before it

_REASONS = {
    "allow": "",
    "confirm": NP_("rule", "{rule:title} requires the user's confirmation."),
    "ask": NP_("rule", "{rule:title} requires a person's approval."),
    "block": NP_("rule", "{rule:title} forbids it."),
}
_BY_DEFAULT = {
    "allow": None,
    "confirm": NP_(
        "rule", "No rule covers this call, and the policy's default is to have the user confirm it."
    ),
    "ask": NP_("rule", "No rule covers this call, and the policy's default is to ask."),
    "block": NP_("rule", "No rule allows this call, and the policy's default is to block."),
}


@dataclass(frozen=True, slots=True)
class Judgement:
    """A verdict. `would_be` is what the rules in log-only mode would say, if that differs."""

    verdict: str
    rule: str | None = None
    reason: str | None = None
    undecided: bool = False  # the rule's condition failed
    would_be: "Judgement | None" = None
    matched: Sequence[Json] = ()  # each rule that matched or failed, with its deciding values
    limits: Sequence[Json] = ()  # each limit that applied, with the sum that was read


ALLOWED = Judgement("allow")


@dataclass(frozen=True)
class Rule:
    name: str
    number: int  # its place in the policy
    title: str  # as a sentence begins with it
    tools: Sequence[str]  # names and globs
    when: str | None
    limit: Limit | None
    then: str
    reason: str | None
    enforced: bool
    approval: Json  # what it demands of an approver
    test: Callable[[Json], bool]
    trees: Sequence[Node]  # of its condition, and then of its limit

    @cached_property
    def judgement(self) -> Judgement:
        reason = english("rule", _REASONS[self.then], rule=self.title)
        if self.limit:
            reason = english("rule", "{reason:rule} The call would pass its limit.", reason=reason)
        return Judgement(self.then, self.name, self.reason or reason)

    @property
    def manifest(self) -> Json:
        return without_empty(
            name=self.name,
            tool=list(self.tools),
            when=self.when,
            limit=self.limit and self.limit.manifest,
            then=self.then,
            reason=self.reason,
            mode=None if self.enforced else "log",
            **self.approval,
        )

    def covers(self, tool: str, instead_of: str | None = None) -> bool:
        """A fallback spends the limits of the tool that it stands in for."""
        names = [tool, instead_of] if self.limit and instead_of else [tool]
        return any(matches_tool(pattern, name) for pattern in self.tools for name in names)


class _Match(NamedTuple):
    """A rule whose condition held or failed. One with a `charge` matches only past its limit."""

    rule: Rule
    charge: Charge | None = None
    error: str | None = None

    @property
    def judgement(self) -> Judgement:
        if self.error is None:
            return self.rule.judgement
        reason = english(
            "rule", "The rule's condition could not be decided: {error}", error=self.error
        )
        return Judgement("block", self.rule.name, reason, undecided=True)


@dataclass(frozen=True)
class Policy:
    default: str
    rules: Sequence[Rule]
    deciding_values: DecidingValues
    enforced: bool = True
    warnings: Sequence[str] = ()
    stated_history: str | None = None
    lets: Mapping[str, Let] = field(default_factory=dict)
    functions: Mapping[str, PolicyFunction] = field(default_factory=dict)
    _by_tool: dict[tuple[str, str | None], tuple[list[Rule], Json]] = field(default_factory=dict)

    @property
    def history(self) -> str:
        """What conditions see of earlier calls: those of the `run`, or of its `conversation`."""
        return self.stated_history or "run"

    @cached_property
    def _rules_that_see_one_turn(self) -> list[str]:
        """Name the rules that read earlier calls, if the policy does not say how far back."""
        if self.stated_history:
            return []
        return [rule.name for rule in self.rules if reads_history(self._trees([rule]))]

    @cached_property
    def reads_clock(self) -> bool:
        return "now" in readers(self._trees(self.rules))

    @property
    def one_turn_warning(self) -> str | None:
        if not (names := self._rules_that_see_one_turn):
            return None
        subject = f"rule {names[0]} sees" if len(names) == 1 else f"rules {', '.join(names)} see"
        return (
            f"In a conversation, the {subject} the calls of one turn only. Add "
            "`history: conversation` to the policy, or `history: run` if that is meant."
        )

    @cached_property
    def manifest(self) -> Json:
        """Return what it says, whatever its file's comments, layout or encoding."""
        return without_empty(
            default=self.default,
            mode=None if self.enforced else "log",
            history=self.stated_history,
            let={name: let.text for name, let in self.lets.items()},
            rules=[rule.manifest for rule in self.rules],
        )

    @cached_property
    def version(self) -> str:
        return fingerprint(self.manifest)

    def assess(self, call: PolicyInput) -> "Assessment":
        """Evaluate the rules as far as can be done without the limits' sums.

        Raises:
            Unanswered: A condition calls a function whose answer is not in `call.answers`.
        """
        if refusal := not_finite(call.arguments):
            return Assessment(self, {}, [], refusal)
        rules, reads = self._rules_for(call.tool.name, call.instead_of)
        scope = {name: read(call) for name, read in reads.items()}
        if self.lets:
            scope = {**scope, LETS: LetValues(self.lets, scope)}
        matches = []
        for rule in rules:
            try:
                if rule.test(scope):
                    charge = rule.limit.charge(rule.name, scope) if rule.limit else None
                    matches.append(_Match(rule, charge))
            except (ConditionError, FunctionFailed, RecursionError, TypeError) as error:
                matches.append(_Match(rule, error=sentence(error)))
        return Assessment(self, scope, matches)

    def _rules_for(self, tool: str, instead_of: str | None) -> tuple[list[Rule], Json]:
        if (tool, instead_of) not in self._by_tool:
            rules = [rule for rule in self.rules if rule.covers(tool, instead_of)]
            # A log-only rule must not use up the work or the calls that an enforced one needs.
            rules.sort(key=lambda rule: not rule.enforced)
            self._by_tool[tool, instead_of] = rules, readers(self._trees(rules))
        return self._by_tool[tool, instead_of]

    def _trees(self, rules: Sequence[Rule]) -> list[Node]:
        own = [tree for rule in rules for tree in rule.trees]
        return own + [self.lets[name].tree for name in used_by(own, self.lets)]


class Assessment:
    """A call's evaluated rules. `charges` has what it adds to each limit if it runs."""

    def __init__(
        self, policy: Policy, scope: Json, matches: list[_Match], refusal: Judgement | None = None
    ) -> None:
        self._policy = policy
        self._refusal = refusal
        self._matches: list[tuple[_Match, Json]] = []
        self.charges: list[Charge] = []
        # Values are read now, since the history moves on and a transaction should not wait.
        for match in sorted(matches, key=lambda one: one.rule.number):
            self._matches.append((match, self._record(match, scope)))
            if match.charge:
                self.charges.append(match.charge)

    def judgement(self, used: Mapping[str, Decimal]) -> Judgement:
        """Give the verdict. `used` has the sum of each charge's counter, by its rule's name."""
        if self._refusal:
            return self._refusal
        if not self._matches and self._policy.default == "allow":
            return ALLOWED
        matches, records, limits = [], [], []
        for match, record in self._matches:
            if match.charge and (limit := match.rule.limit):
                spent = Decimal(used.get(match.rule.name, 0))
                limits.append(limit.reading(match.charge, spent))
                if not limit.is_exceeded(match.charge, spent):
                    continue
            matches.append(match)
            records.append(record)
        judgement = self._strictest([match for match in matches if match.rule.enforced])
        with_log_rules = self._strictest(matches)
        if not self._policy.enforced and judgement.verdict != "allow":
            judgement = ALLOWED
        would_be = None if judgement.verdict == with_log_rules.verdict else with_log_rules
        return replace(judgement, would_be=would_be, matched=records or (), limits=limits or ())

    def _strictest(self, matches: list[_Match]) -> Judgement:
        """Exceeding a limit never lifts the default, or a call would gain by being too large."""
        judgements, default = [match.judgement for match in matches], self._policy.default
        if all(match.rule.limit for match in matches):
            judgements.append(Judgement(default, None, _BY_DEFAULT[default]))
        return strictest(judgements)

    def _record(self, match: _Match, scope: Json) -> Json:
        rule, policy = match.rule, self._policy
        values = (value for tree in rule.trees for value in policy.deciding_values.of(tree, scope))
        return without_empty(
            rule=rule.name,
            then=rule.then,
            mode=None if rule.enforced and policy.enforced else "log",
            error=match.error,
            **rule.approval,
        ) | {"values": recorded(values, [*scope.get(FOUND, {}).values()])}


def strictest(judgements: list[Judgement]) -> Judgement:
    return max(judgements, key=lambda one: (VERDICTS.index(one.verdict), one.would_be is not None))


def not_finite(arguments: Json) -> Judgement | None:
    """Block arguments that hold NaN or infinity, since NaN is neither over nor under a limit."""
    for path, value in flatten(arguments):
        if isinstance(value, float) and not math.isfinite(value):
            return Judgement(
                "block",
                None,
                english(
                    "rule",
                    "{path} is {value}, which is not a finite number.",
                    path=path,
                    value=value,
                ),
            )
    return None


def matches_tool(pattern: str, tool: str) -> bool:
    return pattern == tool or fnmatchcase(tool, pattern)
