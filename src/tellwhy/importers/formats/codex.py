"""The rollout files of Codex, which wrap the items of the Responses API."""

import re
from collections import deque
from typing import Any

from tellwhy.events.event import without_empty
from tellwhy.importers.chat_logs import Conversation, read_usage, result_of
from tellwhy.importers.transcript import (
    ImportedCall,
    Transcript,
    has,
    text_or_none,
    time_or_none,
)
from tellwhy.text.json_text import Json, as_text

_TYPES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_NOT_SAID = ("ghost_snapshot", "compaction", "compaction_summary")
_CONTEXT = re.compile(r"<[a-z_ ]+>|# AGENTS\.md instructions")  # which Codex sends as the user
_HEADER = re.compile(r"((?:[A-Z][^\n]{0,80}\n){1,8}?)Output:\n?")
_EXIT = re.compile(r"^(?:Exit code:|Process exited with code) (-?\d{1,9})$", re.MULTILINE)
_NEVER_RAN = re.compile(
    r"failed (?:in sandbox|to parse)|execution error|aborted|unsupported call"
    r"|(?:exec command|patch) rejected|(?:apply_patch verification|exec_command|write_stdin) failed"
)


def is_line(value: Any) -> bool:
    return _is_start(value) or (has(value, "type", "payload") and value["type"] in _TYPES)


def sessions(lines: list[Any]) -> list[Any]:
    """Split lines where a session starts. A fork's start is followed by its parent's."""
    found: list[list[Any]] = [[]]
    for line in lines:
        if _is_start(line) and not all(map(_is_start, found[-1])):
            found.append([])
        found[-1].append(line)
    return found


def read(lines: list[Any]) -> Transcript:
    start = lines[0].get("payload", lines[0]) if _is_start(lines[0]) else {}
    reader = _Reader({as_text(event.get("message")) for event in _events(lines, "user_message")})
    for line in lines:
        reader.add(line)
    for call in reader.conversation.calls:
        _read_outcome(call)
    told = (start.get("base_instructions") or {}).get("text"), start.get("instructions")
    instructions = "\n\n".join(text for text in told if isinstance(text, str))
    return reader.conversation.transcript(
        "codex", start.get("id"), agent="codex", instructions=instructions
    )


class _Reader:
    def __init__(self, typed: set[str]) -> None:
        self.conversation = Conversation()
        self._typed = typed  # by the user
        self._model: str | None = None
        self._total: Any = None
        self._early: deque[Json] = deque()  # some versions count a reply before they write it

    def add(self, line: Any) -> None:
        if _is_start(line) or has(line, "record_type"):
            return
        if not has(line, "type", "payload"):  # the first versions wrote the items bare
            self._add_item(line, None)
        elif line["type"] == "response_item":
            self._add_item(line["payload"], time_or_none(line.get("timestamp")))
        elif line["type"] == "turn_context":
            self._model = text_or_none(line["payload"].get("model"))
        elif line["type"] == "event_msg" and line["payload"].get("type") == "token_count":
            self._count(line["payload"].get("info") or {})

    def _add_item(self, item: Any, time: str | None) -> None:
        kind = item.get("type") if has(item) else None
        if kind in _NOT_SAID:
            return
        if kind == "custom_tool_call":
            item = item | {"input": {"input": item.get("input")}}
        elif kind == "message" and item.get("role") == "user":
            text = result_of(item["content"][:1])
            if isinstance(text, str) and _CONTEXT.match(text) and text not in self._typed:
                item = item | {"role": "system"}
        turns = self.conversation.turns
        before = len(turns)
        self.conversation.add_all([item], skipping=True)
        for turn in turns[before:]:
            turn.time = time
            if turn.role == "assistant":
                counted = self._early.popleft() if self._early else {}
                turn.usage = without_empty(model=self._model) | counted

    def _count(self, info: Json) -> None:
        if info.get("total_token_usage") in (None, self._total):  # it repeats the last count
            return
        self._total = info["total_token_usage"]
        usage = read_usage({"usage": info.get("last_token_usage")})
        last = next((t for t in reversed(self.conversation.turns) if t.role == "assistant"), None)
        if last and "input_tokens" not in last.usage:
            last.usage |= usage
        else:
            self._early.append(usage)


def _is_start(line: Any) -> bool:
    if has(line, "type", "payload"):
        return bool(line["type"] == "session_meta")
    return has(line, "id", "timestamp", "instructions")


def _events(lines: list[Any], kind: str) -> list[Json]:
    payloads = (line["payload"] for line in lines if has(line, "payload"))
    return [one for one in payloads if has(one, "type") and one["type"] == kind]


def _read_outcome(call: ImportedCall) -> None:
    result = call.result
    if has(result, "output", "metadata") and has(result["metadata"], "exit_code"):
        call.exited(int(result["metadata"]["exit_code"]), result["output"])
    elif isinstance(result, str):
        header = _HEADER.match(result)
        if header and (exited := _EXIT.search(header[1])):
            call.exited(int(exited[1]), result[header.end() :])
        elif header and "Process running" in header[1]:
            call.stated = True
        elif _NEVER_RAN.match(result):
            call.failed = True
