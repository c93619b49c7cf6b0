"""Read chat logs as OpenAI, Anthropic, tau-bench, GenAI and OpenInference write them."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from operator import attrgetter
from typing import Any

from tellwhy.events.event import timestamp, without_empty
from tellwhy.events.steps import message_of
from tellwhy.importers.transcript import (
    REDACTED,
    ImportedCall,
    OpenCalls,
    Transcript,
    Turn,
    as_list,
    cost_or_none,
    count_or_none,
    finish_of,
    first,
    structured,
    text_or_none,
)
from tellwhy.text.json_text import Json, as_text

_ROLES: Json = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
_ITEM = re.compile(r"reasoning|\w+_call(?:_output)?")  # of the Responses API
_TEXTS = ("text", "input_text", "output_text", "refusal")
_CALLS = ("tool_use", "tool_call", "server_tool_use", "mcp_tool_use")
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")
_ENDED = attrgetter("ended")


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and (
        "role" in value or bool(_ITEM.fullmatch(str(value.get("type"))))
    )


def read_tools(definitions: Any) -> list[Json]:
    if not isinstance(definitions, list):
        return []
    tools = []
    for given in map(structured, definitions):
        entry = given.get("function", given) if isinstance(given, dict) else None
        if isinstance(entry, dict) and isinstance(entry.get("name"), str):
            schema = entry.get("parameters") or entry.get("input_schema")
            details = without_empty(
                description=text_or_none(entry.get("description")),
                parameters=schema if isinstance(schema, dict) else None,
            )
            tools.append({"name": entry["name"], **details})
    return tools


class Conversation:
    """Collects messages into turns, and pairs each result with its call.

    `awaited` names, by their ids, the tools of calls that were made before these messages.
    """

    def __init__(self, awaited: Mapping[str | None, str] | None = None) -> None:
        self.turns: list[Turn] = []
        self.calls: list[ImportedCall] = []
        self._awaited = awaited or {}
        self._by_id = OpenCalls(_ENDED)
        self._step = OpenCalls(_ENDED)  # the calls of the latest turn that made any
        self._answered = False  # a result has come since the latest turn began

    def add_all(self, messages: Iterable[Any]) -> None:
        for number, message in enumerate(messages, 1):
            try:
                self.add(message)
            except ValueError as error:
                raise ValueError(f"message {number} {error}") from None

    def add(self, message: Any) -> None:
        if not is_message(message):
            raise ValueError("has no role")
        if "role" not in message:
            return self._add_item(message)
        role = _ROLES.get(str(message["role"]).strip().lower())
        if role is None:
            raise ValueError(f"has the unknown role {as_text(message['role'])[:40]}")
        content = first(message, "content", "parts", "contents")
        if role == "tool" and not any(map(_is_result, _parts(content))):
            for result in message.get("tool_messages") or [message]:
                if result.get("requestor") != "user":  # tau2's users have tools of their own
                    self._add_result(result, first(result, "content", "parts", "contents"))
            return None
        turn = Turn(role, time=_time(message.get("timestamp")))
        answers = self._answered = self._read_parts(turn, _parts(content))
        if role == "assistant":
            legacy = [message["function_call"]] if message.get("function_call") else []
            for call in as_list(message.get("tool_calls")) or legacy:
                self._add_call(turn, call)
            turn.text = turn.text or text_or_none(message.get("refusal")) or ""
            turn.usage = _usage(message)
            self.calls += turn.calls
        self._expect(turn.calls, anew=True)
        if turn.text or turn.withheld or not (answers or role == "tool"):
            self.turns.append(turn)
        return None

    def _read_parts(self, turn: Turn, parts: list[Any]) -> bool:
        """Read a message's parts into `turn`, and tell whether any was a tool's result."""
        texts, answers = [], False
        for part in parts:
            kind = part.get("type", "text") if isinstance(part, dict) else "text"
            if _is_result(part):  # a provider's own tool is answered in the same message
                self._add_result(part, first(part, "content", "result", "response"))
                answers = True
            elif kind in _CALLS:
                self._add_call(turn, part)
            elif kind in _TEXTS:
                texts.append(_text(part))
            elif kind not in _THOUGHTS:
                turn.withheld = True  # a picture or a file may be where a value came from
        turn.text = "\n".join(filter(None, texts))
        if turn.text == REDACTED:
            turn.text, turn.withheld = "", True
        return answers

    def _add_item(self, item: Json) -> None:
        if item["type"].endswith("_output"):
            self._add_result(item, item.get("output"))
        elif item["type"] != "reasoning":
            last = self.turns[-1] if self.turns else None
            if not last or last.role != "assistant" or self._answered:
                self.turns.append(last := Turn("assistant"))
                self._answered = False
            named = {"name": item["type"].removesuffix("_call"), "arguments": item.get("action")}
            self._add_call(last, item if "name" in item else item | named)
            self.calls += last.calls[-1:]
            self._expect(last.calls[-1:], anew=len(last.calls) == 1)

    def _add_call(self, turn: Turn, given: Any) -> None:
        turn.calls.append(call := _read_call(given))
        self._by_id.add(call, [call.id])

    def _expect(self, calls: list[ImportedCall], *, anew: bool) -> None:
        if calls and anew:
            self._step = OpenCalls(_ENDED)
        for call in calls:
            self._step.add(call, [("id", call.id), ("tool", call.tool), "any"])

    def _call_of(self, result: Json) -> ImportedCall | None:
        """Find a result's call by its id, or else by its tool's name and then the order."""
        by_name = "tool", text_or_none(result.get("name"))
        if not (named := first(result, "tool_call_id", "tool_use_id", "call_id", "id")):
            return self._step.earliest(by_name, "any")
        call = self._step.earliest(("id", id := str(named))) or self._by_id.latest(id)
        if not call and id in self._awaited:
            self.calls.append(call := ImportedCall(self._awaited[id], id))
        return call or self._step.earliest(by_name, ("id", None))

    def _add_result(self, message: Json, content: Any) -> None:
        self._answered = True
        error = message.get("error") if isinstance(message.get("error"), str | dict) else None
        value = result_of(content or error or content)
        if not (call := self._call_of(message)):
            self.turns.append(Turn("tool", as_text(value)))
            return
        call.ended, call.answered = True, value != REDACTED
        call.result = value if call.answered else None
        call.failed = any(map(message.get, ("is_error", "error"))) or (
            message.get("status") == "error"
        )


def result_of(content: Any) -> Any:
    parts = content if isinstance(content, list) else ()
    if parts and all(isinstance(part, dict) and part.get("type") in _TEXTS for part in parts):
        content = "\n".join(map(_text, parts))
    return structured(content)


def _parts(content: Any) -> list[Any]:
    """List a message's parts. OpenInference wraps each part in `message_content`."""
    return [p.get("message_content", p) if isinstance(p, dict) else p for p in as_list(content)]


def _is_result(part: Any) -> bool:
    kind = str(part.get("type")) if isinstance(part, dict) else ""
    return kind.endswith(("tool_result", "tool_call_response"))


def _text(part: Any) -> str:
    if not isinstance(part, dict):
        return as_text(part)
    text = first(part, "text", "content", "refusal")
    return as_text(part if text is None and "type" not in part else text or "")


def _read_call(call: Any) -> ImportedCall:
    call = call.get("tool_call", call) if isinstance(call, dict) else {}
    inner = first(call, "function", "custom")
    function = inner if isinstance(inner, dict) else call
    if not text_or_none(function.get("name")):
        raise ValueError("has a tool call without a name")
    arguments = first(function, "arguments", "input", "args")
    named = first(call, "call_id", "id")
    return ImportedCall(
        function["name"], str(named) if named else None, {} if arguments is None else arguments
    )


def _usage(message: Json) -> Json:
    usage = message["usage"] if isinstance(message.get("usage"), dict) else {}
    given = count_or_none(first(usage, "prompt_tokens", "input_tokens"))
    if given:
        for how in ("read", "creation"):
            given += count_or_none(usage.get(f"cache_{how}_input_tokens")) or 0
    return without_empty(
        model=text_or_none(message.get("model")),
        finish=finish_of(first(message, "finish_reason", "stop_reason")),
        input_tokens=given,
        output_tokens=count_or_none(first(usage, "completion_tokens", "output_tokens")),
        cost=cost_or_none(message.get("cost")),
    )


def _time(text: Any) -> str | None:
    """Read a time. One without a zone could be any of 26 hours, so it is left out."""
    try:
        moment = datetime.fromisoformat(text)
        return timestamp(moment) if moment.tzinfo else None
    except (TypeError, ValueError, OverflowError):
        return None


def simulations(value: Any) -> list[Any] | None:
    """Return the runs of a tau2-bench file, which keeps them all in one object."""
    runs = value.get("simulations") if isinstance(value, dict) else None
    return runs if isinstance(runs, list) else None


def is_log(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and is_message(value[0])
    if not isinstance(value, dict):
        return False
    asked = value.get("request")
    return (
        "messages" in value
        or "traj" in value
        or (isinstance(asked, dict) and bool(asked.keys() & {"messages", "input"}))
    )


def read_log(record: Any) -> Transcript:
    """Read one conversation. tau-bench's `info` holds the answers, and is not read."""
    record = {"messages": record} if isinstance(record, list) else record
    request = record if record.keys() & {"messages", "traj"} else record["request"]
    response = record["response"] if isinstance(record.get("response"), dict) else {}
    messages = first(request, "traj", "messages", "input")
    if isinstance(messages, str) and "input" in request:
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, list):
        raise ValueError("its messages are not a list")
    conversation = Conversation()
    if instructions := first(request, "system", "instructions"):
        conversation.add({"role": "system", "content": instructions})
    conversation.add_all([*messages, *_reply_in(response)])
    if response.get("error"):
        conversation.turns.append(Turn("assistant", error=message_of(response)))
    for turn in conversation.turns:
        if turn.role == "assistant":
            turn.usage = without_empty(model=text_or_none(request.get("model"))) | turn.usage
    tau = "task_id" in record and ("traj" in record or "trial" in record)
    named = first(record, "id") if "id" in record else response.get("id")
    if named is None and tau:
        named = "-".join(str(record[key]) for key in ("task_id", "trial") if key in record)
    return Transcript(
        "tau-bench" if tau else "messages",
        conversation.turns,
        external_id=None if named is None else as_text(named),
        agent=text_or_none(record.get("agent")),
        tools=read_tools(request.get("tools")),
    )


def _reply_in(response: Json) -> list[Any]:
    if is_message(response):
        return [response]
    if choices := response.get("choices"):
        return [response | choices[0] | choices[0]["message"]]
    return as_list(response.get("output"))
