"""`GateMiddleware`, for LangChain's `create_agent` and the LangGraph graph that it makes."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from tellwhy.integrations._shared import (
    User,
    check_version,
    described,
    user_of,
    warn_of_ungated,
    with_why,
)

check_version("langchain", "langchain", (1, 7), (2, 0))

from langchain.agents.middleware import (
    AgentMiddleware,
    ModelRequest,
    ModelResponse,
    TracePolicy,
    omit_payload,
)
from langchain_core.messages import AIMessage, AnyMessage, ToolMessage, convert_to_openai_messages
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command, interrupt

from tellwhy.errors import ToolError
from tellwhy.external.gate import Gate, core_of
from tellwhy.external.gate_core import Schema
from tellwhy.external.turn_core import Postponed, Proposal, Result, TurnCore, wait_for

__all__ = ["GateMiddleware"]

_Reply = ToolMessage | Command[Any]


class GateMiddleware(AgentMiddleware):
    """Put it last in the list, so that it judges a call as the tool will get it.

    The conversation is the `thread_id`. `user` is a mapping, or a function of the runtime's
    context. A call that must wait interrupts the graph, which needs a checkpointer.
    """

    trace_policy = TracePolicy(process_inputs=omit_payload, process_outputs=omit_payload)

    def __init__(self, gate: Gate, *, user: User = None) -> None:
        self._gate, self._user = core_of(gate), user
        self._schemas: dict[str, tuple[BaseTool, Schema]] = {}  # making one takes a millisecond

    def wrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], ModelResponse]
    ) -> ModelResponse:
        response = handler(self._prepared(request))
        wait_for(self._recording(request, response))
        return response

    async def awrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        response = await handler(self._prepared(request))
        await self._recording(request, response)
        return response

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], _Reply]
    ) -> _Reply:
        (turn, proposal), attempt = self._proposed(request), _Attempt(request)

        def run(**arguments: Any) -> Any:
            with attempt:
                return attempt.got(handler(attempt.request(arguments)))

        while (result := turn.call(proposal, run)).approval:
            interrupt(described(result.approval))  # a resume only brings it to the gate again
        return attempt.reply(result)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_Reply]]
    ) -> _Reply:
        (turn, proposal), attempt = self._proposed(request), _Attempt(request)

        async def run(**arguments: Any) -> Any:
            with attempt:
                return attempt.got(await handler(attempt.request(arguments)))

        while (result := await turn.acall(proposal, run)).approval:
            interrupt(described(result.approval))
        return attempt.reply(result)

    def _prepared(self, request: ModelRequest) -> ModelRequest:
        schemas = self._register_tools(request.tools)
        others = [one for one in request.tools if not isinstance(one, BaseTool)]
        warn_of_ungated(self._gate, (str(one.get("name") or one.get("type")) for one in others))
        if self._gate.explain == "off":
            return request
        offered = (
            {"name": name, "description": about, "parameters": with_why(self._gate, schema or {})}
            for name, about, schema in schemas
        )
        return request.override(tools=[*map(convert_to_openai_tool, offered), *others])

    def _register_tools(self, tools: Sequence[Any]) -> list[Schema]:
        own = [one for one in tools if isinstance(one, BaseTool)]
        for one in own:
            if self._schemas.get(one.name, (None,))[0] is not one:
                entry = convert_to_openai_tool(one)["function"]
                self._schemas[one.name] = one, (one.name, one.description, entry.get("parameters"))
        self._gate.add_tools(schemas := [self._schemas[one.name][1] for one in own])
        return schemas

    def _recording(self, request: ModelRequest, response: ModelResponse) -> Any:
        """Return a coroutine that records the reply. The graph's config is read here and now."""
        instructions = request.system_message.text if request.system_message else ""
        turn, step = self._turn(request.state["messages"], request.runtime.context, instructions)
        said = next(one for one in response.result if isinstance(one, AIMessage))
        usage, model = said.usage_metadata, said.response_metadata.get("model_name")
        tokens = (usage["input_tokens"], usage["output_tokens"]) if usage else None
        answered = {one.tool_call_id for one in response.result if isinstance(one, ToolMessage)}
        calls = [(one["name"], one["args"]) for one in said.tool_calls if one["id"] not in answered]
        if calls:
            return turn.record(turn.propose(step + 1, calls, said.text, model, tokens))
        return turn.answer(said.text or str(response.structured_response or ""), model, tokens)

    def _proposed(self, request: ToolCallRequest) -> tuple[TurnCore, Proposal]:
        self._register_tools([*request.runtime.tools, request.tool])
        messages, own = request.state["messages"], request.tool_call
        turn, step = self._turn(messages, request.runtime.context)
        said = next(one for one in reversed(messages) if isinstance(one, AIMessage))
        # Another middleware may have changed this call, or made it.
        at = next((at for at, one in enumerate(said.tool_calls) if one["id"] == own["id"]), 0)
        made = [*said.tool_calls[:at], own, *said.tool_calls[at + 1 :]]
        calls = [(one["name"], one["args"]) for one in made]
        return turn, turn.propose(step, calls, said.text)[at]

    def _turn(
        self, messages: Sequence[AnyMessage], context: Any, instructions: str = ""
    ) -> tuple[TurnCore, int]:
        """Return the turn of the latest request, and how many replies it has had."""
        at = next((at for at in range(len(messages) - 1, 0, -1) if messages[at].type == "human"), 0)
        settings = get_config().get("configurable", {})
        turn = TurnCore(
            self._gate,
            "langchain",
            messages[at].text or "(no text)",
            messages[at].id,
            settings.get("thread_id"),
            user_of(self._user, context, settings),
            lambda: convert_to_openai_messages(messages[:at]),
            instructions,
            # A new message drops any interrupt that the graph was waiting on.
            supersedes=lambda: (one.id for one in reversed(messages[:at]) if one.type == "human"),
        )
        return turn, sum(one.type == "ai" for one in messages[at:])


class _Attempt:
    """One call on its way through the framework, which gets back just what its tool gave."""

    def __init__(self, request: ToolCallRequest) -> None:
        self._request = request
        self._reply: _Reply | None = None
        self._raised: BaseException | None = None

    def __enter__(self) -> None:
        self._reply = self._raised = None

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        self._raised = error if self._reply is None else None
        if isinstance(error, GraphBubbleUp) and not isinstance(error, ParentCommand):
            raise Postponed
        return isinstance(error, ParentCommand)  # a handoff, which has worked

    def request(self, arguments: dict[str, Any]) -> ToolCallRequest:
        return self._request.override(tool_call={**self._request.tool_call, "args": arguments})

    def got(self, reply: _Reply) -> Any:
        self._reply = reply
        if isinstance(reply, Command):
            said = reply.update.get("messages") if isinstance(reply.update, dict) else None
            return getattr(said[-1], "text", None) if said else None
        if reply.status == "error":
            raise ToolError(reply.text)
        return reply.text

    def reply(self, result: Result) -> _Reply:
        if result.ran and self._raised:
            raise self._raised
        if result.ran and self._reply is not None:
            if isinstance(self._reply, ToolMessage) and result.was_changed:
                self._reply.content = result.text
            return self._reply
        call, failed = self._request.tool_call, result.status != "ok"
        status = "error" if failed else "success"
        return ToolMessage(result.text, tool_call_id=call["id"], name=call["name"], status=status)
