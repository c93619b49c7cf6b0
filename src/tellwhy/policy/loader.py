"""From a policy's file to its rules. A rule that could not work as written is refused."""

from collections.abc import Sequence
from pathlib import Path

from tellwhy.cel.evaluator import condition
from tellwhy.cel.parser import ConditionError, Node, parse
from tellwhy.cel.type_checker import Checker
from tellwhy.events.model_protocol import ToolSpec
from tellwhy.policy.builtin_rules import READY_RULES
from tellwhy.policy.policy import VERDICTS, Policy, Rule, matches_tool
from tellwhy.policy.variables import ConditionTypes, readers
from tellwhy.text.display import clip, suggest
from tellwhy.text.files import read_text
from tellwhy.text.json_text import Json
from tellwhy.text.yaml_nodes import YamlNode, read_yaml

_MODES = ("enforce", "log")
_RULE_KEYS = ("name", "tool", "when", "then", "reason", "mode", "use")


class PolicyFile:
    """A policy's file. Without `tools`, the names of tools and arguments cannot be checked."""

    def __init__(self, path: Path, tools: Sequence[ToolSpec] | None, agent: Json | None) -> None:
        self._path = path
        self._types = ConditionTypes(tools, agent)
        self._latest: tuple[str, Policy] | None = None

    def current(self) -> Policy:
        """Return the policy, which is the same object for as long as the file says the same."""
        source = read_text(self._path, "policy", most_megabytes=1)
        if not self._latest or self._latest[0] != source:
            document = read_yaml(self._path, source, "policy")
            self._latest = source, _policy(document, self._types)
        return self._latest[1]


def _policy(document: YamlNode, types: ConditionTypes) -> Policy:
    fields = document.fields(("default", "rules", "mode"))
    if "default" not in fields:
        raise document.error("default is missing. Add `default: allow`, or ask, or block.")
    default, reader = fields["default"].choice(VERDICTS), _RuleReader(types)
    if "rules" in fields:
        for entry in fields["rules"].items("a rule"):
            reader.read(entry)
    return Policy(default, list(reader.rules.values()), _enforced(fields), reader.warnings)


class _RuleReader:
    def __init__(self, types: ConditionTypes) -> None:
        self._types = types
        self.rules: dict[str, Rule] = {}
        self.warnings: list[str] = []

    def read(self, entry: YamlNode) -> None:
        fields = entry.fields(_RULE_KEYS)
        given = _ready_rule(fields) | {
            key: fields[key].text() for key in ("name", "when", "reason") if key in fields
        }
        then = fields["then"].choice(VERDICTS) if "then" in fields else given.get("then")
        if then is None:
            raise entry.error("the rule has no verdict. Add `then: allow`, or ask, or block.")
        number = len(self.rules) + 1
        name = given.get("name", f"rule-{number}")
        if name in self.rules:
            raise fields.get("name", entry).error(f"two rules are named {name}. Rename one.")
        patterns = self._patterns(fields["tool"]) if "tool" in fields else ["*"]
        place = fields.get("when", entry)
        tree = self._parse_condition(given.get("when", "true"), patterns, place)
        if then == "allow" and "confidence" in readers([tree]):
            raise place.error(
                "an allow rule cannot read confidence, or a model could grant itself permission. "
                "Turn it round: `when: confidence < 0.8` with `then: ask`."
            )
        self.rules[name] = Rule(
            name=name,
            title=f"The rule {name}" if "name" in given else f"Rule {number} of the policy",
            tools=patterns,
            when=given.get("when"),
            then=then,
            reason=given.get("reason"),
            enforced=_enforced(fields),
            test=condition(tree, self._types.functions),
            tree=tree,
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

    def _parse_condition(self, text: str, patterns: list[str], place: YamlNode) -> Node:
        tools = self._covered(patterns)
        try:
            tree = parse(text)
            variables, functions = self._types.types(tools), self._types.functions
            Checker(variables, functions, "args").condition(tree)
        except (ConditionError, RecursionError) as error:
            raise place.error(str(error)) from None
        self._warn_of_gaps(tree, tools, place)
        return tree

    def _warn_of_gaps(self, tree: Node, tools: list[str], place: YamlNode) -> None:
        nodes = list(tree.walk())
        if any(n.kind == "has" or (n.kind != "literal" and n.value == "tool") for n in nodes):
            return
        read = (n.value for n in nodes if n.kind == "field" and n.parts[0].text == "args")
        for argument in dict.fromkeys(read):
            if lacking := [tool for tool in tools if not self._types.takes(tool, argument)]:
                problem = (
                    f"{', '.join(lacking)} takes no {argument}, so the condition will fail and "
                    f"block the call. Narrow `tool`, or begin with has(args.{argument}) &&."
                )
                self.warnings.append(str(place.error(problem)))


def _ready_rule(fields: dict[str, YamlNode]) -> dict[str, str]:
    if "use" not in fields:
        return {}
    if "when" in fields:
        raise fields["when"].error("a ready rule has its own condition. Remove `when` or `use`.")
    name = fields["use"].choice(READY_RULES)
    when, reason = READY_RULES[name]
    return {"name": name, "when": when, "reason": reason, "then": "block"}


def _enforced(fields: dict[str, YamlNode]) -> bool:
    return "mode" not in fields or fields["mode"].choice(_MODES) == "enforce"
