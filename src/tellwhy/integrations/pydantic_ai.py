"""`GateCapability`, for a Pydantic AI agent."""

import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from tellwhy.integrations._shared import (
    User,
    called,
    check_version,
    described,
    user_of,
    warn_of_ungated,
    with_why,
    without_why,
)

check_version("pydantic-ai-slim", "pydantic-ai", (2, 82), (3, 0))

from pydantic_ai import AgentRunResult, DeferredToolRequests, RunContext, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import (
    ApprovalRequired,
    CallDeferred,
    ModelRetry,
    ToolFailed,
    ToolFailedError,
    ToolRetryError,
)
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    ToolCallPart,
    ToolReturn,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import ModelRequestContext
from pydantic_core import to_json

from tellwhy.errors import ToolError
from tellwhy.events.explanation import WHY
from tellwhy.external.gate import Gate, core_of
from tellwhy.external.turn_core import Postponed, Proposal, TurnCore, canonical
from tellwhy.text.json_text import Json

__all__ = ["GateCapability"]


class GateCapability(AbstractCapability[Any]):
    """The conversation is the `conversation_id`. `user` is a mapping, or a function of `deps`.

    A call that must wait is deferred, so the agent's `output_type` needs `DeferredToolRequests`.
    """

    def __init__(self, gate: Gate, *, user: User = None) -> None:
        self._gate, self._user = core_of(gate), user

    async def prepare_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        schemas = [without_why(one.parameters_json_schema) for one in tool_defs]
        pairs = [*zip(tool_defs, schemas, strict=True)]
        self._gate.add_tools([(one.name, one.description or "", schema) for one, schema in pairs])
        if self._gate.explain == "off":
            return tool_defs
        return [
            dataclasses.replace(one, parameters_json_schema=with_why(self._gate, schema))
            for one, schema in pairs
        ]

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        offered = request_context.model_request_parameters
        warn_of_ungated(self._gate, (one.kind for one in offered.native_tools))
        outputs = {one.name for one in offered.output_tools}
        if calls := [
            (c.tool_name, c.args) for c in response.tool_calls if c.tool_name not in outputs
        ]:
            turn, step = self._turn(ctx, [one for one in ctx.messages if one is not response])
            proposals = turn.propose(step + 1, calls, response.text or "", *_measures(response))
            await turn.record(proposals)
        return response

    async def before_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any
    ) -> Any:
        if ctx.tool_call_approved:  # perhaps with other arguments, which only the journal can give
            turn, proposal = self._proposed(ctx, call)
            return (await turn.peek(proposal))[1]
        if self._gate.explain == "off":
            return args
        return {name: one for name, one in call.args_as_dict().items() if name != WHY}

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: Any,
    ) -> Any:
        turn, proposal = self._proposed(ctx, call)
        returned: Any = None

        async def run(**judged: Any) -> Any:
            nonlocal returned
            name = call.tool_name
            is_changed = canonical(name, judged) != canonical(name, proposal.arguments)
            try:
                # An approver's change holds even if the run was not resumed as an approval.
                returned = await handler(
                    await _validated(ctx, name, judged) if is_changed else args
                )
            except (ApprovalRequired, CallDeferred) as pause:
                raise Postponed from pause
            except (ModelRetry, ToolRetryError, ToolFailed, ToolFailedError) as refusal:
                returned = refusal
                raise ToolError(str(refusal)) from None
            return returned.return_value if isinstance(returned, ToolReturn) else returned

        result = await turn.acall(proposal, run)
        if result.approval:
            raise ApprovalRequired(described(result.approval))
        if isinstance(result.error, Postponed) and result.error.__cause__:
            raise result.error.__cause__
        if result.error:
            raise returned if isinstance(returned, Exception) else result.error
        return returned if result.ran and not result.was_changed else result.value

    async def after_run(
        self, ctx: RunContext[Any], *, result: AgentRunResult[Any]
    ) -> AgentRunResult[Any]:
        if not isinstance(output := result.output, DeferredToolRequests):
            text = output if isinstance(output, str) else to_json(output, fallback=str).decode()
            turn = self._turn(ctx, result.all_messages())[0]
            await turn.answer(text, *_measures(result.response))
        return result

    def _proposed(self, ctx: RunContext[Any], own: ToolCallPart) -> tuple[TurnCore, Proposal]:
        turn, step = self._turn(ctx, ctx.messages)
        said = next(one for one in reversed(ctx.messages) if isinstance(one, ModelResponse))
        made = [one for one in said.tool_calls if one.tool_name in self._gate.schemas]
        at = next((at for at, one in enumerate(made) if one.tool_call_id == own.tool_call_id), None)
        made, at = ([own], 0) if at is None else (made, at)  # a call from within another
        calls = [(one.tool_name, one.args) for one in made]
        return turn, turn.propose(step, calls, said.text or "")[at]

    def _turn(self, ctx: RunContext[Any], messages: Sequence[ModelMessage]) -> tuple[TurnCore, int]:
        """Return the turn of the latest request, and how many replies it has had."""
        at = next((at for at in range(len(messages) - 1, 0, -1) if _request_in(messages[at])), 0)
        asked = _request_in(messages[at])
        turn = TurnCore(
            self._gate,
            "pydantic-ai",
            (asked and _text_of(asked)) or "(no text)",
            asked.timestamp.isoformat() if asked else "",
            ctx.conversation_id,
            user_of(self._user, ctx.deps, ctx),
            lambda: [one for message in messages[:at] for one in _as_chat(message)],
            getattr(messages[at], "instructions", None) or "",
        )
        return turn, sum(isinstance(one, ModelResponse) for one in messages[at:])


async def _validated(ctx: RunContext[Any], name: str, arguments: Json) -> Json:
    """Put arguments through a tool's validators, as the framework did the model's."""
    assert ctx.tool_manager and ctx.tool_manager.tools
    tool = ctx.tool_manager.tools[name]
    valid: Json = tool.args_validator.validate_python(arguments, context=ctx.validation_context)
    if tool.args_validator_func:
        checking = tool.args_validator_func(ctx, **valid)
        if inspect.isawaitable(checking):
            await checking
    return valid


def _request_in(message: ModelMessage) -> UserPromptPart | None:
    """Return what a user said. Beside results, it is a tool's doing."""
    if isinstance(message, ModelResponse) or any(
        isinstance(p, ToolReturnPart) for p in message.parts
    ):
        return None
    return next((one for one in message.parts if isinstance(one, UserPromptPart)), None)


def _text_of(part: UserPromptPart) -> str:
    said = [part.content] if isinstance(part.content, str) else part.content
    return "\n".join(one for one in said if isinstance(one, str))


def _measures(response: ModelResponse) -> tuple[str | None, tuple[int, int]]:
    return response.model_name, (response.usage.input_tokens, response.usage.output_tokens)


def _as_chat(message: ModelMessage) -> Iterator[Json]:
    if isinstance(message, ModelResponse):
        calls = [called(c.tool_call_id, c.tool_name, c.args or {}) for c in message.tool_calls]
        yield {"role": "assistant", "content": message.text, "tool_calls": calls}
        return
    for part in message.parts:
        if isinstance(part, UserPromptPart):
            yield {"role": "user", "content": _text_of(part)}
        elif isinstance(part, ToolReturnPart):
            text = part.model_response_str()
            yield {"role": "tool", "tool_call_id": part.tool_call_id, "content": text}
