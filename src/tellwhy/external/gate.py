"""`Gate`: the policy, the approvals and the journal, for an agent that runs elsewhere."""

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any

from tellwhy.errors import UsageError
from tellwhy.events.explanation import Detail
from tellwhy.events.kinds import Effect
from tellwhy.external.gate_core import GateCore, Schema
from tellwhy.external.turn import Turn
from tellwhy.external.turn_core import TurnCore
from tellwhy.findings.custom_checks import CustomChecks
from tellwhy.policy.functions import PolicyFunctions
from tellwhy.policy.loader import PolicyGiven
from tellwhy.run import Run
from tellwhy.runtime import agent_options as checked
from tellwhy.runtime.agent_options import Patterns
from tellwhy.runtime.config import AgentConfig, Limits
from tellwhy.storage.db.location import Db, locate
from tellwhy.storage.store import Store
from tellwhy.text.json_text import plain_mapping
from tellwhy.tools.effects import checked_effects
from tellwhy.tools.tool import Tool, tool

_NO_LIMITS = Limits(10**9, None, None, None)


class Gate:
    """Checks and records the calls of an agent that has a loop of its own.

    Args:
        name: Names its runs in the journal.
        effects: "read" or "idempotent", by a tool's name or a glob. Every other tool is a write.
        tools: Functions or OpenAI's tool schemas, against which the policy and each call are
            checked. An adapter adds its framework's.
        explain: Have an adapter ask the model for its reasons: "brief", "full" or "confidence".
        mask: Keep personal data out of the journal. The model is not ours, and still sees it.

    The others are as for `Agent`.
    """

    def __init__(
        self,
        *,
        name: str = "agent",
        policy: PolicyGiven | None = None,
        effects: Mapping[str, Effect] | None = None,
        tools: Iterable[Callable[..., Any] | Mapping[str, Any]] = (),
        db: Db | None = None,
        policy_functions: PolicyFunctions = (),
        attributes: Mapping[str, Any] | None = None,
        deps: Any = None,
        explain: Detail = "off",
        min_confidence: float | None = None,
        approval_expiry: timedelta = timedelta(days=7),
        notify: str | None = None,
        mask: bool | Patterns = False,
        checks: Iterable[Callable[[Run], object]] = (),
    ) -> None:
        self.name = checked.name(name)
        config = AgentConfig(
            name=name,
            attributes=plain_mapping(attributes, "attributes") | {"name": name},
            models=[],
            limits=_NO_LIMITS,
            explain=checked.explain(explain),
            min_confidence=checked.min_confidence(min_confidence),
            approval_expiry=checked.approval_expiry(approval_expiry),
            deps=deps,
            mask=checked.mask(mask),
            webhook=checked.webhook(notify),
            checks=CustomChecks(checks, Run),
            talk_while_waiting=True,
        )
        store = Store(locate(db))
        self._core = GateCore(config, store, checked_effects(effects), policy, policy_functions)
        self._core.add_tools([*map(_schema_of, tools)])

    def turn(
        self,
        prompt: str,
        *,
        id: str | None = None,
        conversation: str | None = None,
        user: Mapping[str, Any] | None = None,
        history: Iterable[Mapping[str, Any]] = (),
        instructions: str = "",
    ) -> Turn:
        """Stand beside the work on one message of a user's, which is one run in the journal.

        Give the same `id` to go on with it later, in any process: a call that was made at the
        same step before is not made again. `history` is as for `Agent.run`.
        """
        prompt, messages = checked.prompt(prompt), [*history]
        core = TurnCore(
            self._core, "own loop", prompt, id, conversation, user, lambda: messages, instructions
        )
        return Turn(core)

    def __repr__(self) -> str:
        return f"Gate(name={self.name!r})"


def core_of(gate: Gate) -> GateCore:
    """Return what an adapter or the gateway works with."""
    if not isinstance(gate, Gate):
        raise UsageError(f"This needs a Gate, such as Gate(policy='policy.yaml'), not {gate!r}.")
    return gate._core


def _schema_of(given: Callable[..., Any] | Mapping[str, Any]) -> Schema:
    if not isinstance(given, Mapping):
        made = given if isinstance(given, Tool) else tool(given)
        return made.name, made.description, made.parameters
    entry = given.get("function", given)
    if "name" not in entry:
        raise UsageError(f"A tool's schema has a name, and this has only {', '.join(entry)}.")
    parameters = entry.get("parameters") or entry.get("input_schema")
    return entry["name"], entry.get("description") or "", parameters
