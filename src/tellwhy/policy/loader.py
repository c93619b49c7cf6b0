"""From a policy's file, text or data to its rules. One that could not work is refused."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from tellwhy.cel.deciding_values import DecidingValues
from tellwhy.cel.evaluator import condition, program
from tellwhy.cel.parser import Node
from tellwhy.errors import UsageError
from tellwhy.events import approvers
from tellwhy.events.model_protocol import ToolSpec
from tellwhy.policy.builtin_rules import READY_RULES
from tellwhy.policy.expressions import ExpressionReader
from tellwhy.policy.limits import Expression, Limit
from tellwhy.policy.policy import Policy, Rule, matches_tool
from tellwhy.policy.variables import ConditionTypes, readers
from tellwhy.text.display import clip, suggest
from tellwhy.text.files import path_of, read_text
from tellwhy.text.json_text import Json, dumps
from tellwhy.text.recorded import english
from tellwhy.text.yaml_nodes import YamlNode, entry_of, read_yaml

PolicyGiven = str | os.PathLike[str] | Mapping[str, Any]

_VERDICTS = ("allow", "ask", "block", "confirm")
_MODES = ("enforce", "log")
_RULE_KEYS = ("name", "tool", "when", "limit", "then", "reason", "mode", "use", *approvers.KEYS)
_TEXT = Path("the policy")  # stands for a file's name in messages
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_SPAN = r"([0-9]{1,12}(?:\.[0-9]+)?) ?([smhdw])"
_LONGEST_WINDOW = 36_500 * _SECONDS["d"]


class PolicySource:
    """A policy's file, YAML text or data.

    Args:
        given: A path, YAML text, or a mapping with the same keys.
        tools: Without them, the names of tools and arguments cannot be checked.
        agent: The agent's attributes.
        functions: The application's functions, as a list or by name.
    """

    def __init__(
        self,
        given: PolicyGiven,
        tools: Sequence[ToolSpec] | None,
        agent: Json | None,
        functions: Iterable[Any] = (),
    ) -> None:
        self._types = ConditionTypes(tools, agent, functions)
        self._latest: tuple[str, Policy] | None = None
        self._source = file_of(given) or _policy(_document(given), self._types)

    def current(self) -> Policy:
        """Return the policy, which is the same object for as long as its file says the same."""
        if isinstance(self._source, Policy):
            return self._source
        text = read_text(self._source, "policy", most_megabytes=1)
        if not self._latest or self._latest[0] != text:
            self._latest = text, _policy(read_yaml(self._source, text, "policy"), self._types)
        return self._latest[1]


def file_of(given: PolicyGiven) -> Path | None:
    """Return a policy's path, or None if it was given as text or as data."""
    if isinstance(given, Mapping) or (isinstance(given, str) and _is_text(given)):
        return None
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"policy is a path, YAML text or a mapping, not {clip(repr(given), 60)}.")
    return path_of(given)


def _is_text(given: str) -> bool:
    if "\n" in given:
        return True
    if "default" not in given.lower() or os.path.lexists(path_of(given)):
        return False
    try:
        return "default" in map(str.lower, read_yaml(_TEXT, given, "policy").pairs())
    except UsageError:
        return False


def _document(given: PolicyGiven) -> YamlNode:
    if isinstance(given, str):
        return read_yaml(_TEXT, given.lstrip("\ufeff").replace("\r\n", "\n"), "policy")
    return entry_of(given, "policy")


def _policy(document: YamlNode, types: ConditionTypes) -> Policy:
    fields = document.fields(("default", "rules", "mode", "history", "let"))
    if "default" not in fields:
        raise document.error("default is missing. Add `default: allow`, or ask, or block.")
    default = fields["default"].choice(_VERDICTS)
    history = fields["history"].choice(("conversation", "run")) if "history" in fields else None
    let = fields.get("let")
    expressions = ExpressionReader(types, let if let and let.items("let") else None)
    reader = _RuleReader(types, expressions)
    if "rules" in fields:
        for entry in fields["rules"].items("a rule"):
            reader.read(entry)
    expressions.check_unused()
    return Policy(
        default=default,
        rules=list(reader.rules.values()),
        deciding_values=DecidingValues(types.functions),
        enforced=_enforced(fields),
        warnings=reader.warnings,
        stated_history=history,
        lets=expressions.lets,
        functions=types.own_functions,
    )


class _RuleReader:
    def __init__(self, types: ConditionTypes, expressions: ExpressionReader) -> None:
        self._types = types
        self._expressions = expressions
        self._identities = Counter[str]()
        self.rules: dict[str, Rule] = {}
        self.warnings: list[str] = []

    def read(self, entry: YamlNode) -> None:
        fields = entry.fields(_RULE_KEYS)
        given = _ready_rule(fields) | {
            key: fields[key].text() for key in ("name", "when", "reason") if key in fields
        }
        then = fields["then"].choice(_VERDICTS) if "then" in fields else given.get("then")
        if then is None:
            raise entry.error("the rule has no verdict. Add `then: allow`, or ask, or block.")
        if then == "allow" and "limit" in fields:
            raise fields["then"].error("a limit stops calls, so `then` is block, ask or confirm.")
        number = len(self.rules) + 1
        name = given.get("name", f"rule-{number}")
        if name in self.rules:
            raise fields.get("name", entry).error(f"two rules are named {name}. Rename one.")
        patterns = self._patterns(fields["tool"]) if "tool" in fields else ["*"]
        place, tools = fields.get("when", entry), self._covered(patterns)
        tree = self._expressions.condition(given.get("when", "true"), tools, place, name)
        trees = self._expressions.with_lets(tree)
        self._warn_of_missing_args(trees, tools, place)
        if then == "allow" and "confidence" in readers(trees):
            raise place.error(
                "an allow rule cannot read confidence, or a model could grant itself permission. "
                "Turn it round: `when: confidence < 0.8` with `then: ask`."
            )
        limit = None
        if "limit" in fields:
            limit = self._limit(fields["limit"], name, given, patterns, trees)
        self.rules[name] = Rule(
            name=name,
            number=number,
            title=english("title", "The rule {name}", name=name)
            if "name" in given
            else english("title", "Rule {number:d} of the policy", number=number),
            tools=patterns,
            when=given.get("when"),
            limit=limit,
            then=then,
            reason=given.get("reason"),
            enforced=_enforced(fields),
            approval=_approval(fields, then),
            test=condition(tree, self._types.functions),
            trees=[tree, *(limit.trees if limit else ())],
        )

    def _patterns(self, entry: YamlNode) -> list[str]:
        items, known = entry.items("tool"), self._types.tools
        if not items:
            raise entry.error("tool is empty. Name a tool, or remove the key to cover them all.")
        for item in items:
            pattern = item.text()
            if known is not None and pattern != "*" and not self._covered([pattern]):
                listed = "Write several as a list: [a, b]." if "," in pattern else ""
                advice = listed or suggest(pattern, known)
                raise item.error(f"the agent has no tool {clip(pattern, 80)}. {advice}")
        return [item.text() for item in items]

    def _covered(self, patterns: list[str]) -> list[str]:
        known = self._types.tools or ()
        return [tool for tool in known if any(matches_tool(pattern, tool) for pattern in patterns)]

    def _limit(
        self, entry: YamlNode, name: str, given: Json, patterns: list[str], when: list[Node]
    ) -> Limit:
        fields, tools = entry.fields(("sum", "per", "within", "max")), self._covered(patterns)
        if "max" not in fields:
            raise entry.error("the limit has no max. Add one, as in `max: 500`.")

        def expression(place: YamlNode, kinds: tuple[str, ...], wanted: str) -> Expression:
            tree, known = self._expressions.value(tools, place, name)
            if known.kind not in (*kinds, "any"):
                raise place.error(f"{place.name} is {wanted}, and `{tree.text}` is a {known.kind}.")
            self._warn_of_missing_args(self._expressions.with_lets(tree), tools, place, guards=when)
            return Expression(place.text(), tree, program(tree, self._types.functions))

        summed = expression(fields["sum"], ("number",), "a number") if "sum" in fields else None
        keys = fields["per"].items("per") if "per" in fields else []
        if "per" in fields and not keys:
            raise fields["per"].error("per is empty. Remove it to have one counter for all.")
        kinds = ("string", "number", "bool", "timestamp")
        per = [expression(key, kinds, "a text or a number") for key in keys]
        return Limit(
            identity=self._identity(given, patterns, summed, per),
            sum=summed,
            per=per,
            within=fields["within"].text() if "within" in fields else None,
            seconds=_seconds(fields["within"]) if "within" in fields else None,
            max=_maximum(fields["max"]),
        )

    def _identity(
        self, given: Json, patterns: list[str], summed: Expression | None, per: list[Expression]
    ) -> Json:
        """Name a limit's counters. Journals hold digests of this, so it must never change."""
        if "name" in given:
            return {"name": given["name"], "sums": summed is not None}
        identity: Json = {
            "tool": sorted(patterns),
            "sum": summed and summed.text,
            "per": [one.text for one in per],
            "when": given.get("when"),
        }
        # A daily and a weekly limit may be alike in all this, and a call adds to each once.
        self._identities[dumps(identity)] += 1
        return identity | {"copy": self._identities[dumps(identity)]}

    def _warn_of_missing_args(
        self, trees: list[Node], tools: list[str], place: YamlNode, guards: Sequence[Node] = ()
    ) -> None:
        """Warn of an argument that some of the tools lack, unless `has` or `tool` guards it."""
        every = (node for tree in (*trees, *guards) for node in tree.walk())
        if any(n.kind == "has" or (n.kind != "literal" and n.value == "tool") for n in every):
            return
        nodes = (node for tree in trees for node in tree.walk())
        read = (n.value for n in nodes if n.kind == "field" and n.parts[0].text == "args")
        for argument in dict.fromkeys(read):
            if lacking := [tool for tool in tools if not self._types.takes(tool, argument)]:
                problem = (
                    f"{', '.join(lacking)} takes no {argument}, so the condition will fail and "
                    f"block the call. Narrow `tool`, or begin with has(args.{argument}) &&."
                )
                self.warnings.append(str(place.error(problem)))


def _seconds(within: YamlNode) -> float:
    text = within.text()
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_SPAN, text))
    if not re.fullmatch(f"(?:{_SPAN})+", text) or not 0 < seconds <= _LONGEST_WINDOW:
        raise within.error(
            f"within is a time such as 90s, 30m, 24h, 7d or 2w, not {clip(text, 40)}. "
            "Leave it out to count for good."
        )
    return seconds


def _maximum(entry: YamlNode) -> Decimal:
    if type(value := entry.scalar()) not in (int, float) or value < 0:
        raise entry.error(f"max is a number from 0 up, not {clip(dumps(value), 40)}.")
    return Decimal(entry.text())


def _ready_rule(fields: dict[str, YamlNode]) -> dict[str, str]:
    if "use" not in fields:
        return {}
    if "when" in fields:
        raise fields["when"].error("a ready rule has its own condition. Remove `when` or `use`.")
    name = fields["use"].choice(READY_RULES)
    return {"name": name} | READY_RULES[name]


def _approval(fields: dict[str, YamlNode], then: str) -> Json:
    """Read what a rule demands of whoever approves."""
    demands: Json = {}
    for key in approvers.KEYS:
        if (entry := fields.get(key)) is None:
            continue
        if then != "ask":
            raise entry.error(f"{key} is about an approval, so the rule needs `then: ask`.")
        if key == "approvers":
            demands[key] = _approvers(entry)
        elif entry.choice(("true", "false")) == "true":
            demands[key] = True
    return demands


def _approvers(entry: YamlNode) -> list[str]:
    names = [item.text() for item in entry.items("an approver")]
    if not names:
        raise entry.error("approvers is empty. Name somebody, or remove the key to let anyone.")
    if not entry.is_list and re.search("[,，、]", names[0]):
        raise entry.error("approvers has several names in one. Write them as a list: [a, b].")
    return names


def _enforced(fields: dict[str, YamlNode]) -> bool:
    return "mode" not in fields or fields["mode"].choice(_MODES) == "enforce"
