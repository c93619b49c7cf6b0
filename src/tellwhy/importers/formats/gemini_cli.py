"""Gemini CLI's saved chats: one object, or a line for the session and then for each change."""

import re
from typing import Any

from tellwhy.importers.chat_logs import Conversation
from tellwhy.importers.transcript import ImportedCall, Transcript, as_list, has
from tellwhy.text.json_text import Json

_EXIT = re.compile(r"\nExit Code: (-?\d{1,9})$", re.MULTILINE)
_NOT_SAID = ("info", "warning", "error")
_OVER = ("success", "error", "cancelled")


def matches(value: Any) -> bool:
    return has(value, "sessionId", "projectHash", "messages")


def is_line(value: Any) -> bool:
    return has(value, "sessionId", "projectHash")


def sessions(record: Any) -> list[Any]:
    found: list[list[Any]] = []
    for line in as_list(record):
        if is_line(line) and not (found and found[-1][0]["sessionId"] == line["sessionId"]):
            found.append([])
        found[-1].append(line)
    return found


def read(lines: list[Any]) -> Transcript:
    conversation = Conversation()
    answered: set[str] = set()
    for message in _latest_messages(lines):
        kind = message.get("type") if has(message) else None
        if kind == "gemini":
            answered |= _add_reply(conversation, message)
        elif kind == "user":
            # Some versions write the results once more, as the model is sent them.
            parts = [
                p for p in as_list(message["content"]) if _response(p).get("id") not in answered
            ]
            if parts:
                conversation.add({"role": "user", "parts": parts, **_time(message)})
        elif kind not in _NOT_SAID:
            conversation.skip(message)
    if any(has(line, "$patch") for line in lines):
        conversation.unread.add("$patch")
    return conversation.transcript("gemini-cli", lines[0]["sessionId"], agent="gemini-cli")


def _latest_messages(lines: list[Any]) -> list[Any]:
    """A message is written again whenever it grows. One that was rewound still took place."""
    messages: dict[Any, Any] = {}
    for at, line in enumerate(lines):
        if is_line(line) or has(line, "$set"):
            held = as_list(line.get("$set", line).get("messages"))
            messages |= {one.get("id", (at, n)): one for n, one in enumerate(held)}
        elif not (has(line, "$rewindTo") or has(line, "$patch")):
            messages[line["id"] if has(line, "id") else at] = line
    return [*messages.values()]


def _add_reply(conversation: Conversation, message: Json) -> set[str]:
    """Add a reply and its calls' results, and return the ids of those calls."""
    calls, tokens = as_list(message.get("toolCalls")), message.get("tokens") or {}
    written = tokens["output"] + (tokens.get("thoughts") or 0) if "output" in tokens else None
    reply = {"role": "assistant", "parts": as_list(message.get("content")), "tool_calls": calls}
    usage = {"input_tokens": tokens.get("input"), "output_tokens": written}
    conversation.add(reply | {"model": message.get("model"), "usage": usage, **_time(message)})
    over = [given for given in calls if given.get("status") in _OVER]
    for given in over:
        parts = as_list(given.get("result"))
        value = next((r.get("response") for r in map(_response, parts) if r), given.get("result"))
        value = value["output"] if has(value, "output") and len(value) == 1 else value
        if call := conversation.add_result({"id": given.get("id")}, value or ""):
            call.failed, call.stated = given["status"] != "success", True
            call.withheld = any(has(part, "inlineData") for part in parts)
            _read_exit_code(call)
    return {given["id"] for given in over if given.get("id")}


def _response(part: Any) -> Json:
    return dict(part["functionResponse"]) if has(part, "functionResponse") else {}


def _time(message: Json) -> Json:
    return {"timestamp": message.get("timestamp")}


def _read_exit_code(call: ImportedCall) -> None:
    """The code follows the output, which may hold such a line itself."""
    is_command = call.tool == "run_shell_command" and isinstance(call.result, str)
    if is_command and not call.failed and (found := [*_EXIT.finditer(call.result)]):
        call.exited(int(found[-1][1]), call.result[: found[-1].start()])
