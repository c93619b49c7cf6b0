"""`Gate`: the policy, the approvals and the journal, for an agent that runs elsewhere."""

import dataclasses
import hashlib
import logging
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any

from tellwhy.errors import UsageError
from tellwhy.events.event import without_empty
from tellwhy.events.explanation import Detail
from tellwhy.events.kinds import Effect
from tellwhy.external.open_runs import Opening, OpenRuns
from tellwhy.external.turn import Turn
from tellwhy.policy.functions import PolicyFunctions
from tellwhy.policy.loader import PolicyGiven, PolicySource, file_of
from tellwhy.runtime import agent_options as checked
from tellwhy.runtime.agent_options import Patterns
from tellwhy.runtime.config import AgentConfig, Limits
from tellwhy.storage.db.location import Db, locate
from tellwhy.storage.store import Store
from tellwhy.text.display import checked_name
from tellwhy.text.json_text import Json, dumps, plain_mapping
from tellwhy.tools.effects import checked_effects, declared_effect
from tellwhy.tools.mcp import served_tool
from tellwhy.tools.tool import Tool, tool

Schema = tuple[str, str, Json | None]  # a tool's name, description and parameters

_NO_LIMITS = Limits(10**9, None, None, None)
_POLICY_SECONDS = 1.0  # for which a policy's file is not read again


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
    ) -> None:
        self.name = checked.name(name)
        self._effects = checked_effects(effects)
        self._store = Store(locate(db))
        self._runs = OpenRuns(self._store)
        file = None if policy is None else file_of(policy)
        self._policy = file.absolute() if file else policy
        self._functions = (
            policy_functions if isinstance(policy_functions, Mapping) else [*policy_functions]
        )
        self._config = AgentConfig(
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
            talk_while_waiting=True,
        )
        self._schemas: dict[str, Schema] = {}
        self._source: PolicySource | None = None
        self._read_at, self._warned = 0.0, False
        self._ungated: set[str] = set()  # a framework's tools that were warned of
        self._sees_every_call = False  # as a gateway's policy does, which has no turns
        self._know([*map(_schema_of, tools)])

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
        prompt, said = checked.prompt(prompt), [*history]
        return self._turn("own loop", prompt, id, conversation, user, lambda: said, instructions)

    def __repr__(self) -> str:
        return f"Gate(name={self.name!r})"

    def _turn(
        self,
        framework: str,
        prompt: str,
        id: str | None,
        conversation: object,
        user: Mapping[str, Any] | None,
        history: Callable[[], list[Any]],
        instructions: str,
    ) -> Turn:
        name = None if conversation is None else checked_name(conversation, "conversation")

        def read() -> Json:
            given = plain_mapping(user, "user")
            scope = None if name is None or "id" not in given else checked_name(given["id"], "user")
            known = without_empty(user=given, conversation=name, scope=scope)
            return {"prompt": prompt and checked.prompt(prompt), "history": history, **known}

        key = self._digest(name, secrets.token_hex(16) if id is None else str(id))
        opening = Opening(key, framework, self._today(instructions, name), read)
        return Turn(self._runs, opening, self._digest, self._with_unlisted)

    def _today(self, instructions: str, conversation: str | None) -> AgentConfig:
        """Return the configuration, which is the same object for as long as it is the same."""
        config = self._config
        if self._source and abs(time.monotonic() - self._read_at) > _POLICY_SECONDS:
            policy, self._read_at = self._source.current(), time.monotonic()
            if self._sees_every_call and not policy.stated_history:
                policy = dataclasses.replace(policy, stated_history="conversation")
            if not config.policy or policy.version != config.policy.version:
                config = dataclasses.replace(config, policy=policy)
        if instructions and instructions != config.instructions:
            config = dataclasses.replace(config, instructions=str.__str__(instructions))
        if conversation and config.policy and config.policy.one_turn_warning and not self._warned:
            self._warned = True
            logging.getLogger("tellwhy").warning(
                "%s: %s", self.name, config.policy.one_turn_warning
            )
        self._config = config
        return config

    def _know(self, schemas: Sequence[Schema]) -> None:
        """Add tools, and check the policy against all that are known."""
        new = {one[0]: one for one in schemas if self._schemas.get(one[0]) != one}
        if not new and (self._source or self._policy is None):
            return
        tools = {**self._config.tools, **{name: self._tool(*one) for name, one in new.items()}}
        config = dataclasses.replace(self._config, tools=tools, all_tools=tools, policy=None)
        if self._policy is not None:
            specs = config.governed_specs if tools else None
            source = PolicySource(self._policy, specs, config.attributes, self._functions)
            config = dataclasses.replace(config, policy=source.current())
            self._source, self._read_at = source, float("-inf")
        self._config, self._schemas = config, self._schemas | new

    def _with_unlisted(self, config: AgentConfig, names: Iterable[str]) -> AgentConfig:
        """A gate that was given no tools takes any, with any arguments."""
        if self._schemas or not (new := [name for name in names if name not in config.tools]):
            return config
        tools = {**config.tools, **{name: self._tool(name, "", None) for name in new}}
        self._config = dataclasses.replace(config, tools=tools, all_tools=tools)
        return self._config

    def _tool(self, name: str, description: str, parameters: Json | None) -> Tool:
        effect = declared_effect(self._effects, name)
        entry = {"name": name, "description": description, "parameters": parameters}
        return served_tool(None, lambda **_: None, **entry, effect=effect)

    def _digest(self, *parts: object) -> str:
        written = dumps([self.name, *parts]).encode(errors="surrogatepass")
        return hashlib.blake2b(written, key=self._secret, digest_size=16).hexdigest()

    @cached_property
    def _secret(self) -> bytes:
        return self._store.vault.shared_secret


def _schema_of(given: Callable[..., Any] | Mapping[str, Any]) -> Schema:
    if not isinstance(given, Mapping):
        made = given if isinstance(given, Tool) else tool(given)
        return made.name, made.description, made.parameters
    entry = given.get("function", given)
    if "name" not in entry:
        raise UsageError(f"A tool's schema has a name, and this has only {', '.join(entry)}.")
    parameters = entry.get("parameters") or entry.get("input_schema")
    return entry["name"], entry.get("description") or "", parameters
