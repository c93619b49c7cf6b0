"""A run and its children as one OTLP trace, in OpenTelemetry's GenAI vocabulary."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tellwhy.events.event import without_empty
from tellwhy.events.kinds import Decision
from tellwhy.events.messages import AssistantMessage, Message, ToolResult
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Step, message_of
from tellwhy.text.json_text import Json, as_text, dumps, encodable

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_FINISHES = {"length": "length", "refused": "content_filter"}


def request_of(runs: Iterable[RunState], *, content: bool) -> bytes:
    """Encode runs for OTLP. A span's id follows from its run's, so a repeat is the same."""
    request = ExportTraceServiceRequest()
    for run in runs:
        resource = request.resource_spans.add()
        resource.resource.attributes.extend(_pairs({"service.name": run.start.agent}))
        scope = resource.scope_spans.add()
        scope.scope.name = "tellwhy"
        scope.spans.extend(_Trace(run.id, content).of_run(run, b""))
    return bytes(request.SerializeToString())


class _Trace:
    def __init__(self, root: str, content: bool) -> None:
        self._id = sha256(root.encode()).digest()[:16]
        self._content = content

    def of_run(self, run: RunState, parent: bytes) -> Iterator[Span]:
        agent, failed = run.start.agent, run.status in ("failed", "stopped")
        facts = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.provider.name": _provider(next(iter(run.manifest.get("models", ())), "")),
            "gen_ai.agent.name": agent,
            "tellwhy.run.id": run.id,
            "tellwhy.status": run.status,
            "tellwhy.findings": " ".join(run.finding_kinds),
        }
        said = {"gen_ai.conversation.id": run.start.conversation}
        times = _nanoseconds(run.start.time), _nanoseconds(run.active_until)
        span = self._span(run.id, parent, f"invoke_agent {agent}", times, facts, said)
        yield self._failed(span, run.status, run.cause) if failed else span
        told = 0
        for step in run.steps:
            if step.decision:
                yield self._of_step(run, step, step.decision, told, span.span_id)
                told = step.shown + 1
            for call in step.calls:
                yield from self._of_call(run, call, span.span_id)

    def _of_step(self, run: RunState, step: Step, made: Decision, told: int, parent: bytes) -> Span:
        """Make a step's span. Its input is only what was new, so a trace grows linearly."""
        model, why = made.model, made.explanation
        facts: Json = {
            "tellwhy.action": made.action,
            "tellwhy.state": made.state,
            "tellwhy.via": made.via,
            "tellwhy.confidence": made.confidence,
            "tellwhy.confidence_method": made.confidence_method,
            "tellwhy.cost": made.cost,
            "tellwhy.step": step.number,
        }
        said = {f"tellwhy.{name}": why.get(name) for name in ("reason", "reason_method")}
        said["tellwhy.action"] = made.action_as_said
        name = f"state {made.state}"
        if not made.state:
            provider, _, short = str(model or "").partition(":")
            name = f"chat {short or provider}"
            finish = "tool_call" if step.calls else _FINISHES.get(made.finish or "", "stop")
            facts |= {
                "gen_ai.operation.name": "chat",
                "gen_ai.provider.name": _provider(model),
                "gen_ai.request.model": short or provider,
                "gen_ai.usage.input_tokens": made.input_tokens,
                "gen_ai.usage.output_tokens": made.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": made.cached_tokens,
                "gen_ai.response.finish_reasons": [finish],
            }
            instructions = None if told else step.manifest.get("instructions")
            parts = [*_text(made.text), *map(_call_part, step.calls)]
            said |= {
                "gen_ai.system_instructions": dumps(_text(instructions)) if instructions else None,
                "gen_ai.input.messages": dumps([*map(_message, run.messages[told : step.shown])]),
                "gen_ai.output.messages": dumps(
                    [{"role": "assistant", "parts": parts, "finish_reason": finish}]
                ),
            }
        key = f"{run.id} {step.number}"
        return self._span(key, parent, name.strip(), _until(made), facts, said)

    def _of_call(self, run: RunState, call: Call, parent: bytes) -> Iterator[Span]:
        if not call.intent:
            return
        tool = call.tool if self._content else call.listed_tool
        value = call.result.value if call.result else None
        facts = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": tool,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call.id,
            "tellwhy.status": call.status,
            "tellwhy.effect": call.intent.effect,
            "tellwhy.verdict": call.intent.verdict,
            "tellwhy.rule": call.intent.rule,
        }
        said = {
            "gen_ai.tool.call.arguments": dumps(call.arguments),
            "gen_ai.tool.call.result": None if value is None else as_text(value),
            "tellwhy.sources": dumps(call.intent.sources),
        }
        times = _nanoseconds(call.intent.time), _nanoseconds((call.result or call.intent).time)
        span = self._span(f"{run.id} {call.id}", parent, f"execute_tool {tool}", times, facts, said)
        fine = call.status == "ok" or not call.result
        yield span if fine else self._failed(span, call.status, value and message_of(value))
        if (child := run.children.get(call.child or "")) and not call.inherited:
            yield from self.of_run(child, span.span_id)

    def _span(
        self, key: str, parent: bytes, name: str, times: tuple[int, int], facts: Json, said: Json
    ) -> Span:
        return Span(
            trace_id=self._id,
            span_id=sha256(key.encode()).digest()[:8],
            parent_span_id=parent,
            name=encodable(name),
            kind=Span.SPAN_KIND_CLIENT if name.startswith("chat") else Span.SPAN_KIND_INTERNAL,
            start_time_unix_nano=times[0],
            end_time_unix_nano=max(times),
            attributes=_pairs(facts | said if self._content else facts),
        )

    def _failed(self, span: Span, kind: str, message: str | None) -> Span:
        span.attributes.extend(_pairs({"error.type": kind}))
        told = encodable(message or "") if self._content else ""
        span.status.CopyFrom(Status(code=Status.STATUS_CODE_ERROR, message=told))
        return span


def _provider(model: str | None) -> str:
    """Name the provider, as the conventions require. One that is not known is this program."""
    prefix, colon, _ = (model or "").partition(":")
    return prefix.removesuffix("-chat").removesuffix("-responses") if colon else "tellwhy"


def _message(message: Message) -> Json:
    if isinstance(message, ToolResult):
        part = {"type": "tool_call_response", "id": message.call_id, "response": message.text}
        return {"role": "tool", "parts": [part]}
    if not isinstance(message, AssistantMessage):
        return {"role": "user", "parts": _text(message.text)}
    return {"role": "assistant", "parts": [*_text(message.text), *map(_call_part, message.calls)]}


def _text(text: str) -> list[Json]:
    return [{"type": "text", "content": text}] if text else []


def _call_part(call: Any) -> Json:
    return {"type": "tool_call", "id": call.id, "name": call.tool, "arguments": call.arguments}


def _pairs(attributes: Json) -> list[KeyValue]:
    return [
        KeyValue(key=key, value=_value(one)) for key, one in without_empty(**attributes).items()
    ]


def _value(value: Any) -> AnyValue:
    if isinstance(value, list):
        return AnyValue(array_value=ArrayValue(values=map(_value, value)))
    if isinstance(value, int | float):
        return AnyValue(int_value=value) if isinstance(value, int) else AnyValue(double_value=value)
    return AnyValue(string_value=encodable(value))


def _until(event: Decision) -> tuple[int, int]:
    end = _nanoseconds(event.time)
    return max(end - int((event.duration_ms or 0) * 1e6), 0), end


def _nanoseconds(time: str) -> int:
    return max((datetime.fromisoformat(time) - _EPOCH) // timedelta(microseconds=1) * 1000, 0)
