"""A policy, and its judgement of one call."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property

from tellwhy.cel.parser import ConditionError, Node, sentence
from tellwhy.events.event import without_empty
from tellwhy.policy.variables import PolicyInput, readers
from tellwhy.text.json_text import Json, fingerprint, flatten

VERDICTS = ("allow", "ask", "block")  # each beats those before it

_REASONS = {
    "allow": "",
    "ask": "{} requires a person's approval.",
    "block": "{} forbids it.",
}
_BY_DEFAULT = {
    "allow": None,
    "ask": "No rule covers this call, and the policy's default is to ask.",
    "block": "No rule allows this call, and the policy's default is to block.",
}


@dataclass(frozen=True, slots=True)
class Judgement:
    """A verdict. `would_be` is what the rules in log-only mode would say, if that differs."""

    verdict: str
    rule: str | None = None
    reason: str | None = None
    undecided: bool = False  # the rule's condition failed
    would_be: "Judgement | None" = None


ALLOWED = Judgement("allow")


@dataclass(frozen=True)
class Rule:
    name: str
    title: str  # as a sentence begins with it
    tools: Sequence[str]  # names and globs
    when: str | None
    then: str
    reason: str | None
    enforced: bool
    test: Callable[[Json], bool]
    tree: Node

    @cached_property
    def judgement(self) -> Judgement:
        return Judgement(
            self.then, self.name, self.reason or _REASONS[self.then].format(self.title)
        )

    def covers(self, tool: str) -> bool:
        return any(matches_tool(pattern, tool) for pattern in self.tools)


@dataclass(frozen=True)
class Policy:
    default: str
    rules: Sequence[Rule]
    enforced: bool = True
    warnings: Sequence[str] = ()
    _by_tool: dict[str, tuple[list[Rule], Json]] = field(default_factory=dict)

    @cached_property
    def manifest(self) -> Json:
        """Return what it says, whatever its file's comments, layout or encoding."""
        rules = [
            without_empty(
                name=r.name, tool=list(r.tools), when=r.when, then=r.then, reason=r.reason
            )
            | ({} if r.enforced else {"mode": "log"})
            for r in self.rules
        ]
        return without_empty(
            default=self.default, mode=None if self.enforced else "log", rules=rules
        )

    @cached_property
    def version(self) -> str:
        return fingerprint(self.manifest)

    def judge(self, call: PolicyInput) -> Judgement:
        if judgement := not_finite(call.arguments):
            return judgement
        rules, reads = self._rules_for(call.tool.name)
        scope = {name: read(call) for name, read in reads.items()}
        matched: list[Judgement] = []
        enforced: list[Judgement] = []
        for rule in rules:
            try:
                judgement = rule.judgement if rule.test(scope) else None
            except (ConditionError, RecursionError, TypeError) as error:
                problem = f"The rule's condition could not be decided: {sentence(error)}"
                judgement = Judgement("block", rule.name, problem, undecided=True)
            if judgement:
                matched.append(judgement)
                if rule.enforced:
                    enforced.append(judgement)
        if not matched and self.default == "allow":
            return ALLOWED
        return self._with_mode(self._strictest(enforced), self._strictest(matched))

    def _with_mode(self, judgement: Judgement, with_log_rules: Judgement) -> Judgement:
        if not self.enforced and judgement.verdict != "allow":
            judgement = ALLOWED
        return (
            judgement
            if judgement.verdict == with_log_rules.verdict
            else replace(judgement, would_be=with_log_rules)
        )

    def _strictest(self, judgements: list[Judgement]) -> Judgement:
        return strictest(judgements or [Judgement(self.default, None, _BY_DEFAULT[self.default])])

    def _rules_for(self, tool: str) -> tuple[list[Rule], Json]:
        if tool not in self._by_tool:
            rules = [rule for rule in self.rules if rule.covers(tool)]
            self._by_tool[tool] = rules, readers([rule.tree for rule in rules])
        return self._by_tool[tool]


def strictest(judgements: list[Judgement]) -> Judgement:
    return max(judgements, key=lambda one: (VERDICTS.index(one.verdict), one.would_be is not None))


def not_finite(arguments: Json) -> Judgement | None:
    """Block arguments that hold NaN or infinity, since NaN is neither over nor under a limit."""
    for path, value in flatten(arguments):
        if isinstance(value, float) and not math.isfinite(value):
            return Judgement("block", None, f"{path} is {value}, which is not a finite number.")
    return None


def matches_tool(pattern: str, tool: str) -> bool:
    return pattern == tool or fnmatchcase(tool, pattern)
