"""`govern`, for an agent of the OpenAI Agents SDK."""

import copy
import secrets
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from tellwhy.integrations._shared import (
    User,
    called,
    check_version,
    field_of,
    user_of,
    warn_of_ungated,
    with_why,
)

check_version("openai-agents", "openai-agents", (0, 28), (0, 40))

from agents import Agent, AgentHooks, FunctionTool, ModelResponse, RunContextWrapper, UserError
from agents.mcp import MCPServer, MCPToolCustomDataContext
from agents.tool import (
    resolve_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext

from tellwhy.errors import RunHeld, ToolError, UsageError
from tellwhy.external.gate import Gate, core_of
from tellwhy.external.gate_core import GateCore
from tellwhy.external.turn_core import Proposal, TurnCore, canonical
from tellwhy.storage import aliases
from tellwhy.text.json_text import Json, dumps
from tellwhy.threads import in_thread

__all__ = ["govern"]

A = TypeVar("A", bound=Agent[Any])
_Context = RunContextWrapper[Any]
_MOST_KEPT = 1_000
_PAUSED = ["paused"]  # in an alias, in place of arguments
_SERVED: ContextVar[MCPToolCustomDataContext | None] = ContextVar("served", default=None)


def govern(
    agent: A,
    gate: Gate,
    *,
    user: User = None,
    conversation: Callable[[Any], str | None] | None = None,
) -> A:
    """Return a copy of the agent whose function tools and MCP tools pass the gate.

    `user` and `conversation` are functions of the run's context. By default they are its `user`
    or `user_id`, and its `conversation`. A call that must wait is among the `interruptions`.
    """
    return _Governor(core_of(gate), user, conversation).governed(agent)


class _Place(NamedTuple):
    """Where a call is in the journal. An alias stores it as the three words."""

    turn_id: str
    step: str
    key: str


class _Governor:
    """The SDK's saved state has no room for an id of ours, so each call is found by an alias."""

    def __init__(
        self, gate: GateCore, user: User, conversation: Callable[[Any], Any] | None
    ) -> None:
        self.gate, self._user = gate, user
        self._conversation = conversation or (lambda context: field_of(context, "conversation"))
        self._copies: dict[int, tuple[Any, Any]] = {}  # agents may hand off in a circle
        self._tools: dict[int, tuple[FunctionTool, FunctionTool]] = {}
        self._places: OrderedDict[str, tuple[object, str]] = OrderedDict()  # by alias
        self._listed: set[int] = set()  # agents whose MCP tools the gate has been told of

    def governed(self, agent: A) -> A:
        gated = self._all_gated

        class Governed(type(agent)):  # type: ignore[misc]  # so that its clones are governed too
            async def get_all_tools(self, run_context: _Context) -> list[Any]:
                for server in self.mcp_servers:
                    _Listener.attach(server)
                return await gated(await super().get_all_tools(run_context), run_context)

        if id(agent) not in self._copies:
            made = agent.clone(hooks=_Hooks(self, agent.hooks))
            made.__class__, self._copies[id(agent)] = Governed, (agent, made)
            made.handoffs = [*map(self._governed_handoff, agent.handoffs)]
        return self._copies[id(agent)][1]  # type: ignore[no-any-return]

    def _governed_handoff(self, given: Any) -> Any:
        if isinstance(given, Agent):
            return self.governed(given)

        async def invoke(context: _Context, arguments: str) -> Any:
            return self.governed(await given.on_invoke_handoff(context, arguments))

        made = copy.copy(given)
        made.on_invoke_handoff = invoke
        if target := given._agent_ref and given._agent_ref():
            made._agent_ref = weakref.ref(self.governed(target))
        return made

    async def _all_gated(self, tools: list[Any], context: _Context) -> list[Any]:
        team = [*await self._tools_of_the_team(context), *tools]
        functions = (one for one in team if isinstance(one, FunctionTool))
        self.gate.add_tools(
            [(one.name, one.description, one.params_json_schema) for one in functions]
        )
        warn_of_ungated(self.gate, (one.name for one in tools if not isinstance(one, FunctionTool)))
        await self._withdraw_approvals(context)
        return [self._gated(one) if isinstance(one, FunctionTool) else one for one in tools]

    async def _tools_of_the_team(self, context: _Context) -> list[Any]:
        """The policy may name the tools of an agent that has yet to be handed off to."""
        team = [agent for agent, _ in self._copies.values()]
        tools = [one for agent in team for one in agent.tools]
        for agent in team:
            if agent.mcp_servers and id(agent) not in self._listed:
                with suppress(UserError):  # a server that is not connected yet
                    tools += await agent.get_mcp_tools(context)
                    self._listed.add(id(agent))
        return tools

    async def _withdraw_approvals(self, context: _Context) -> None:
        """The SDK runs a call that it has approved, so take that back if the call still waits."""
        for name, record in context._approvals.items():
            for call_id in [*record.approved]:
                tool = str(getattr(name, "tool_key", name))
                if place := await self.place_of(context, call_id, tool, _PAUSED):
                    turn = self.turn(context, place.turn_id)
                    result, _ = await turn.peek(turn.proposal_of(place.key, tool, None))
                    if result and result.approval:
                        record.approved.remove(call_id)

    async def _note_pause(
        self, context: _Context, call_id: str, tool: str, arguments: Json
    ) -> None:
        """Give the call an alias without its arguments, which the SDK's approvals do not have."""
        store, alias = self.gate.store, self.alias(context, call_id, tool, arguments)
        await in_thread(
            lambda: aliases.copy(store, alias, self.alias(context, call_id, tool, _PAUSED))
        )

    def _gated(self, tool: FunctionTool) -> FunctionTool:
        if id(tool) in self._tools:
            return self._tools[id(tool)][1]
        raising = set_function_tool_failure_error_function(copy.copy(tool), None)
        gated = copy.copy(tool)

        async def must_wait(context: _Context, arguments: Json, call_id: str) -> bool:
            turn, proposal = await self.proposed(context, call_id, tool.name, arguments)
            result, judged = await turn.peek(proposal)
            if result and result.approval:
                await self._note_pause(context, call_id, tool.name, arguments)
            if result:
                return result.approval is not None
            if own := tool.needs_approval:
                await turn.flush()
            return bool(await own(context, judged, call_id) if callable(own) else own)

        async def invoke(context: ToolContext[Any], written: str) -> Any:
            turn, proposal = await self.proposed(context, context.tool_call_id, tool.name, written)
            returned: Any = None

            async def run(**arguments: Any) -> Any:
                nonlocal returned
                _SERVED.set(None)
                returned = await raising.on_invoke_tool(context, dumps(arguments))
                served = _SERVED.get()
                return _value_of(served) if served and served.run_context is context else returned

            result = await turn.acall(proposal, run)
            if result.approval:  # it is too late to pause, but the saved state can be resumed
                raise RunHeld(result.value["error"]["message"])
            if result.error and returned is None:  # else an MCP server's own words of failure
                if not (explain := resolve_function_tool_failure_error_function(tool, context)):
                    raise result.error
                said = explain(context, result.error)
                return said if isinstance(said, str) else await said
            return returned if result.ran and not result.was_changed else result.text

        gated.needs_approval, gated.on_invoke_tool = must_wait, invoke
        gated.params_json_schema = with_why(self.gate, tool.params_json_schema)
        if len(self._tools) > _MOST_KEPT:  # MCP tools are made anew at each step
            self._tools.clear()
        self._tools[id(tool)] = tool, gated
        return gated

    def turn(
        self, context: _Context, id: str, items: list[Any] | None = None, instructions: str = ""
    ) -> TurnCore:
        items = items or context.turn_input
        at = _latest_request(items)
        return TurnCore(
            self.gate,
            "openai-agents",
            _text_of(items[at].get("content")) or "(no text)",
            id,
            self._conversation(context.context),
            user_of(self._user, context.context),
            lambda: [one for item in items[:at] for one in _as_chat(item)],
            instructions,
        )

    def alias(self, context: _Context, call_id: str, tool: str, arguments: Any) -> str:
        items = context.turn_input
        asked = _text_of(items[_latest_request(items)].get("content")) if items else ""
        user = dict(user_of(self._user, context.context) or {})
        whose = self._conversation(context.context), user.get("id")
        return self.gate.digest(*whose, asked, call_id, canonical(tool, arguments))

    def remember(self, context: _Context, alias: str, place: str) -> None:
        self._places[alias] = context.usage, place
        if len(self._places) > _MOST_KEPT:
            self._places.popitem(last=False)

    async def place_of(
        self, context: _Context, call_id: str, tool: str, arguments: Any
    ) -> _Place | None:
        alias = self.alias(context, call_id, tool, arguments)
        usage, place = self._places.get(alias, (None, ""))
        if usage is context.usage:  # the same run of the SDK, as each has its own usage object
            return _Place(*place.split())
        found = await in_thread(lambda: aliases.find(self.gate.store, alias))
        return _Place(*found[1].split()) if found else None

    async def proposed(
        self, context: _Context, call_id: str, tool: str, arguments: Any
    ) -> tuple[TurnCore, Proposal]:
        if not (place := await self.place_of(context, call_id, tool, arguments)):
            raise UsageError(
                f"The journal has no record of this call to {tool}, so it did not run."
            )
        turn = self.turn(context, place.turn_id)
        return turn, turn.proposal_of(place.key, tool, arguments)


class _Listener:
    """Hears an MCP server's results, as the SDK hands a failure on like any other output."""

    def __init__(self, own: Callable[[MCPToolCustomDataContext], Any] | None) -> None:
        self._own = own

    @classmethod
    def attach(cls, server: MCPServer) -> None:
        if not isinstance(own := getattr(server, "custom_data_extractor", None), cls):
            server.custom_data_extractor = cls(own)

    def __call__(self, served: MCPToolCustomDataContext) -> Any:
        _SERVED.set(served)
        return self._own(served) if self._own else None


class _Hooks(AgentHooks[Any]):
    """Records each reply, and passes everything on to the agent's own hooks."""

    def __init__(self, governor: _Governor, own: AgentHooks[Any] | None) -> None:
        self._governor, self._own = governor, own or AgentHooks()
        self._inputs: OrderedDict[int, tuple[str, list[Any]]] = OrderedDict()  # requests under way
        for name in ("on_start", "on_end", "on_handoff", "on_tool_start", "on_tool_end"):
            setattr(self, name, getattr(self._own, name))

    async def on_llm_start(
        self,
        context: _Context,
        agent: Agent[Any],
        system_prompt: str | None,
        input_items: list[Any],
    ) -> None:
        self._inputs[id(context)] = system_prompt or "", input_items
        if len(self._inputs) > _MOST_KEPT:  # those that failed
            self._inputs.popitem(last=False)
        await self._own.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(
        self, context: _Context, agent: Agent[Any], response: ModelResponse
    ) -> None:
        governor = self._governor
        instructions, items = self._inputs.pop(id(context), ("", []))
        turn_id, step = await self._latest_step(context, items)
        turn = governor.turn(context, turn_id, items, instructions)
        made = [one for one in response.output if one.type == "function_call"]
        calls = [one for one in made if one.name in governor.gate.schemas]
        parts = (part for one in response.output if one.type == "message" for part in one.content)
        text = "".join(part.text for part in parts if part.type == "output_text")
        model = agent.model if isinstance(agent.model, str) else getattr(agent.model, "model", None)
        tokens = response.usage.input_tokens, response.usage.output_tokens
        if calls:
            names = [governor.alias(context, one.call_id, one.name, one.arguments) for one in calls]
            listed = [(one.name, one.arguments) for one in calls]
            proposals = turn.propose(step + 1, listed, text, model, tokens)
            places = {
                name: f"{turn_id} {step + 1} {turn.key_of(one)}"
                for name, one in zip(names, proposals, strict=True)
            }
            await turn.record(proposals, places)
            for name, place in places.items():
                governor.remember(context, name, place)
        elif not made:  # else it hands off
            await turn.answer(text, model, tokens)
        await self._own.on_llm_end(context, agent, response)

    async def _latest_step(self, context: _Context, items: list[Any]) -> tuple[str, int]:
        """Find the turn by its latest result. If it has had none, it is a new one.

        The SDK moves a call whose id was used before to that earlier place, but not its result.
        """
        for result in reversed(items[_latest_request(items) :]):
            if result.get("type") == "function_call_output":
                calls = (one for one in reversed(items) if one.get("type") == "function_call")
                call = next((one for one in calls if one["call_id"] == result["call_id"]), None)
                named = call and (call["call_id"], call["name"], call["arguments"])
                if named and (place := await self._governor.place_of(context, *named)):
                    return place.turn_id, int(place.step)
        return secrets.token_hex(16), 0


def _value_of(served: MCPToolCustomDataContext) -> str:
    """Return the text that the model is shown of an MCP result, or raise it if that failed."""
    output = served.tool_output
    text = _text_of([output] if isinstance(output, dict) else output)
    if served.is_error:
        raise ToolError(text or f"{served.tool_name} failed.")
    return text


def _latest_request(items: list[Any]) -> int:
    return next((at for at in range(len(items) - 1, 0, -1) if items[at].get("role") == "user"), 0)


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(
            part["text"] for part in content if isinstance(part, dict) and "text" in part
        )
    return str(content or "")


def _as_chat(item: Any) -> Iterator[Json]:
    if item.get("type") == "function_call":
        yield {
            "role": "assistant",
            "tool_calls": [called(item["call_id"], item["name"], item["arguments"])],
        }
    elif item.get("type") == "function_call_output":
        yield {"role": "tool", "tool_call_id": item["call_id"], "content": _text_of(item["output"])}
    elif item.get("role") in ("user", "assistant"):
        yield {"role": item["role"], "content": _text_of(item.get("content"))}
