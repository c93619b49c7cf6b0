"""Collect messages into turns. The common form is that of OpenAI, Anthropic and OpenTelemetry."""

import re
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

from tellwhy.events.event import without_empty
from tellwhy.importers.dialects import dialect_of
from tellwhy.importers.tool_definitions import read_tools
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
    has,
    structured,
    text_or_none,
    time_or_none,
)
from tellwhy.models.reasoning import reasoning_of
from tellwhy.text.json_text import Json, as_text, flatten

ROLES: Json = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
_TEXTS = ("text", "input_text", "output_text", "refusal")
_CALLS = ("tool_use", "tool_call", "function_call")
_PROVIDERS_CALLS = ("server_tool_use", "server_tool_call", "mcp_tool_use")
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_PICTURES = ("image", "image_url", "input_image")
_MEDIA = re.compile(r"(?:input_)?(?:image|audio|video|file|document|media|blob|uri)(?:_url)?")
_NAMES_CALLS = re.compile(r"(?:tool|function)_?(?:call|use|invocation|request)s?|actions?", re.I)
_ENDED = attrgetter("ended")

# Items of the Responses API
_ITEM = re.compile(r"\w+_call(?:_output)?|tool_definition")
_SILENT_ITEMS = ("reasoning", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response")
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation")
_NOT_APPROVED = "Tool execution was not approved."  # the Agents SDK's only sign of a denial


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if "role" in value or (kind := str(value.get("type"))) in _SILENT_ITEMS:
        return True
    return bool(_ITEM.fullmatch(kind) or dialect_of(value))


class Conversation:
    """Collects messages into turns, and pairs each result with its call.

    `awaited` names, by their ids, the tools of calls that were made before these messages.
    """

    def __init__(self, awaited: Mapping[str | None, str] | None = None) -> None:
        self.turns: list[Turn] = []
        self.calls: list[ImportedCall] = []
        self.tools: list[Json] = []  # those that were defined among the messages
        self.unread: set[str] = set()  # the kinds of what was not understood
        self.dialect: str | None = None  # the first that was met
        self._awaited = awaited or {}
        self._by_id = OpenCalls(_ENDED)
        self._step = OpenCalls(_ENDED)  # the calls of the latest turn that made any
        self._answered = False  # a result has come since the latest turn began
        self._skipped = False  # something was left out since then

    def add_all(self, messages: Iterable[Any], *, skipping: bool = False) -> None:
        """Add messages. With `skipping`, what is no message is noted in `unread`, not refused."""
        for number, message in enumerate(messages, 1):
            try:
                if skipping and not is_message(message):
                    self.skip(message)
                else:
                    self.add(message)
            except ValueError as error:
                raise ValueError(f"message {number} {error}") from None

    def add(self, message: Any) -> None:
        if not is_message(message):
            raise ValueError("has no role")
        if dialect := dialect_of(message):
            self.dialect = self.dialect or dialect.name
            for translated in dialect.translate(message):
                self.add(translated)
        elif "role" in message:
            self._add_message(message)
        else:
            self._add_item(message)

    def add_result(self, message: Json, content: Any) -> ImportedCall | None:
        """Give a result to the call that `message` names, and return that call."""
        self._answered = True
        error = message.get("error") if isinstance(message.get("error"), str | dict) else None
        value = result_of(content or error or content)
        if not (call := self._call_of(message)):
            self._append(Turn("tool", as_text(value)))
            return None
        call.ended, call.answered = True, value != REDACTED
        call.result = value if call.answered else None
        call.withheld = isinstance(content, list) and any(_kind(p) in _PICTURES for p in content)
        call.failed = any(map(message.get, ("is_error", "error"))) or (
            message.get("status") in ("error", "failed")
        )
        return call

    def skip(self, entry: Any) -> None:
        """Note something that is not understood. None stands for a broken line."""
        kind = first(entry, "type", "kind") if isinstance(entry, dict) else None
        self.unread.add(text_or_none(kind) or ("a broken line" if entry is None else "an entry"))
        self._skipped = True

    def transcript(self, format: str, external_id: Any = None, **fields: Any) -> Transcript:
        named = None if external_id is None else as_text(external_id)
        return Transcript(format, self.turns, named, unread=sorted(self.unread), **fields)

    def _add_message(self, message: Json) -> None:
        role = ROLES.get(str(message["role"]).strip().lower())
        if role is None:
            raise ValueError(f"has the unknown role {as_text(message['role'])[:40]}")
        content = first(message, "content", "parts", "contents")
        if role == "tool" and not any(map(_is_result, _parts(content))):
            for result in message.get("tool_messages") or [message]:
                if result.get("requestor") != "user":  # tau2's users have tools of their own
                    self.add_result(result, first(result, "content", "parts", "contents"))
            return
        turn = Turn(role, time=time_or_none(message.get("timestamp")))
        answers = self._answered = self._read_parts(turn, content)
        if role == "assistant":
            self._read_reply(turn, message)
        self._expect(turn.calls, anew=True)
        if turn.text or turn.calls or turn.withheld or not (answers or role == "tool"):
            self._append(turn)

    def _read_parts(self, turn: Turn, content: Any) -> bool:
        """Read a message's parts into `turn`, and tell whether any was a tool's result."""
        texts, answers = [], False
        for part in _parts(content):
            kind = _kind(part)
            if _is_result(part):  # a provider's own tool is answered in the same message
                self.add_result(part, first(part, "content", "result", "response", "output"))
                answers = True
            elif kind in _CALLS or kind in _PROVIDERS_CALLS:
                self._add_call(turn, _read_call(part))
            elif kind in _TEXTS:
                texts.append(_text(part))
                if isinstance(content, list) and _is_bare_data(part):
                    self.unread.add(next(iter(part)))
            elif kind not in _THOUGHTS:
                turn.withheld = True  # a picture or a file may be where a value came from
                if not _MEDIA.fullmatch(kind):
                    self.unread.add(kind)
        turn.text = "\n".join(filter(None, texts))
        if turn.text == REDACTED:
            turn.text, turn.withheld = "", True
        return answers

    def _read_reply(self, turn: Turn, message: Json) -> None:
        legacy = [message["function_call"]] if message.get("function_call") else []
        in_parts = {call.id for call in turn.calls if call.id}  # LangChain gives them twice
        for call in map(_read_call, as_list(message.get("tool_calls")) or legacy):
            if call.id not in in_parts:
                self._add_call(turn, call)
        if not turn.calls:
            held = (key for key, value in message.items() if value and type(value) in (list, dict))
            self.unread.update(filter(_NAMES_CALLS.fullmatch, held))
        turn.text = turn.text or text_or_none(message.get("refusal")) or ""
        turn.usage, turn.reasoning = read_usage(message), reasoning_of(message)
        self.calls += turn.calls

    def _add_item(self, item: Json) -> None:
        if item["type"] == "tool_definition":
            self.tools += read_tools([item.get("tool")])
        elif item["type"].endswith("_output"):
            if call := self.add_result(item, item.get("output")):
                call.failed |= call.result == _NOT_APPROVED
                if item["type"] == "shell_call_output":
                    _judge_by_exit_codes(call)
        elif item["type"] not in _SILENT_ITEMS:
            self._add_call_item(item)

    def _add_call_item(self, item: Json) -> None:
        last = self.turns[-1] if self.turns else None
        if not last or last.role != "assistant" or self._answered:
            self._append(last := Turn("assistant"))
            self._answered = False
        kind = item["type"].removesuffix("_call")
        named = {"name": kind, "arguments": first(item, "action", "operation")}
        self._add_call(last, call := _read_call(item if "name" in item else item | named))
        self.calls.append(call)
        self._expect([call], anew=len(last.calls) == 1)
        call.withheld = kind in _HOSTED
        if kind == "mcp" and first(item, "output", "error") is not None:
            self.add_result(item, item.get("output"))

    def _append(self, turn: Turn) -> None:
        turn.after_gap, self._skipped = self._skipped, False
        self.turns.append(turn)

    def _add_call(self, turn: Turn, call: ImportedCall) -> None:
        turn.calls.append(call)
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


def result_of(content: Any) -> Any:
    parts = content if isinstance(content, list) else ()
    if parts and all(isinstance(part, dict) and part.get("type") in _TEXTS for part in parts):
        content = "\n".join(map(_text, parts))
    return structured(content)


def _parts(content: Any) -> list[Any]:
    """List a message's parts. OpenInference wraps each part in `message_content`."""
    return [p.get("message_content", p) if isinstance(p, dict) else p for p in as_list(content)]


def _kind(part: Any) -> str:
    return str(part["type"]) if has(part, "type") else "text"


def _is_result(part: Any) -> bool:
    return _kind(part).endswith(("tool_result", "tool_call_response"))


def _is_bare_data(part: Any) -> bool:
    if not isinstance(part, dict) or not part or "type" in part:
        return False
    return first(part, "text", "content", "refusal") is None


def _judge_by_exit_codes(call: ImportedCall) -> None:
    codes = [code for path, code in flatten(call.result) if path.endswith(".exit_code")]
    call.failed, call.stated = call.failed or any(codes), bool(codes)


def _text(part: Any) -> str:
    if not isinstance(part, dict):
        return as_text(part)
    text = first(part, "text", "content", "refusal")
    return as_text(part if text is None and "type" not in part else text or "")


def _read_call(call: Any) -> ImportedCall:
    call = call.get("tool_call", call) if isinstance(call, dict) else {}
    inner = first(call, "function", "custom")
    function = inner if isinstance(inner, dict) else call
    if not (name := text_or_none(function.get("name")) or text_or_none(inner)):
        raise ValueError("has a tool call without a name")
    arguments = first(function, "arguments", "input", "args")
    named = first(call, "call_id", "id")
    return ImportedCall(name, str(named) if named else None, {} if arguments is None else arguments)


def read_usage(message: Json) -> Json:
    usage = message["usage"] if isinstance(message.get("usage"), dict) else {}
    given = count_or_none(first(usage, "prompt_tokens", "input_tokens"))
    # Anthropic's input_tokens leave out cached tokens, and LiteLLM's prompt_tokens include them.
    if given is not None and usage.get("prompt_tokens") is None:
        for how in ("read", "creation"):
            given += count_or_none(usage.get(f"cache_{how}_input_tokens")) or 0
    return without_empty(
        model=text_or_none(message.get("model")),
        finish=finish_of(first(message, "finish_reason", "stop_reason")),
        input_tokens=given,
        output_tokens=count_or_none(first(usage, "completion_tokens", "output_tokens")),
        cost=cost_or_none(message.get("cost")),
    )
