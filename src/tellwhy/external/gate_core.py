"""The inside of a `Gate`, which its adapters and the gateway use too: today's tools and policy."""

import dataclasses
import hashlib
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from tellwhy.events.kinds import Effect
from tellwhy.external.open_runs import OpenRuns
from tellwhy.policy.functions import PolicyFunctions
from tellwhy.policy.loader import PolicyGiven, PolicySource, file_of
from tellwhy.runtime.config import AgentConfig
from tellwhy.storage.store import Store
from tellwhy.text.json_text import Json, dumps
from tellwhy.threads import Lock
from tellwhy.tools.effects import declared_effect
from tellwhy.tools.mcp import served_tool
from tellwhy.tools.tool import Tool

Schema = tuple[str, str, Json | None]  # a tool's name, description and parameters

POLICY_SECONDS = 1.0  # for which a policy's file is not read again


class GateCore:
    """Turns of any thread share it, so it keeps nothing of any one of them."""

    def __init__(
        self,
        config: AgentConfig,
        store: Store,
        effects: Mapping[str, Effect],
        policy: PolicyGiven | None,
        functions: PolicyFunctions,
    ) -> None:
        self.name, self.explain = config.name, config.explain
        self.store, self.runs = store, OpenRuns(store)
        self.schemas: dict[str, Schema] = {}
        self.has_turns = True  # without them, a policy sees all earlier calls unless it says not to
        self._effects = effects
        file = None if policy is None else file_of(policy)
        self._policy = file.absolute() if file else policy
        self._functions = functions if isinstance(functions, Mapping) else [*functions]
        self._source: PolicySource | None = None
        self._read_at = 0.0
        self._warned: set[str] = set()
        self._lock = Lock()
        self._set_config(config)

    def config(self, instructions: str, tools: Iterable[str] = ()) -> AgentConfig:
        """Return the configuration, which is the same object for as long as it is the same.

        A gate that was given no schemas takes any `tools`, with any arguments.
        """
        with self._lock:
            if self._source and abs(time.monotonic() - self._read_at) > POLICY_SECONDS:
                self._read_policy(self._source)
            known = self._config.tools
            if not self.schemas and (new := [(one, "", None) for one in tools if one not in known]):
                self._set_config(self._with_tools(new))
            return self._instructed(str.__str__(instructions))

    def add_tools(self, schemas: Sequence[Schema]) -> None:
        """Add tools, and check the policy against all that are known."""
        with self._lock:
            new = {one[0]: one for one in schemas if self.schemas.get(one[0]) != one}
            if not new and (self._source or self._policy is None):
                return
            config = self._with_tools(new.values())
            if self._policy is not None:
                specs = config.governed_specs if config.tools else None
                source = PolicySource(self._policy, specs, config.attributes, self._functions)
                source.current()  # which raises if it does not fit them
                config = dataclasses.replace(config, policy=None)
                self._source, self._read_at = source, float("-inf")
            self._set_config(config)
            self.schemas = self.schemas | new

    def only_reads(self, tool: str) -> bool:
        return declared_effect(self._effects, tool) == "read"

    def digest(self, *parts: object) -> str:
        written = dumps([self.name, *parts]).encode(errors="surrogatepass")
        return hashlib.blake2b(written, key=self._secret, digest_size=16).hexdigest()

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            logging.getLogger("tellwhy").warning("%s: %s", self.name, text)

    def _read_policy(self, source: PolicySource) -> None:
        policy, self._read_at = source.current(), time.monotonic()
        if not (self.has_turns or policy.stated_history):
            policy = dataclasses.replace(policy, stated_history="conversation")
        if not self._config.policy or policy.version != self._config.policy.version:
            self._set_config(dataclasses.replace(self._config, policy=policy))

    def _set_config(self, config: AgentConfig) -> None:
        @lru_cache
        def instructed(text: str) -> AgentConfig:
            return dataclasses.replace(config, instructions=text)

        self._config, self._instructed = config, instructed

    def _with_tools(self, schemas: Iterable[Schema]) -> AgentConfig:
        tools = {**self._config.tools, **{one[0]: self._tool(*one) for one in schemas}}
        return dataclasses.replace(self._config, tools=tools, all_tools=tools)

    def _tool(self, name: str, description: str, parameters: Json | None) -> Tool:
        entry: dict[str, Any] = {"name": name, "description": description, "parameters": parameters}
        effect = declared_effect(self._effects, name)
        return served_tool(None, lambda **_: None, **entry, effect=effect)

    @cached_property
    def _secret(self) -> bytes:
        return self.store.vault.shared_secret
