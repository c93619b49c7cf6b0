"""mini-swe-agent's trajectories, whose commands are blocks in the text or calls of `bash`."""

import re
from typing import Any

from tellwhy.importers.chat_logs import Conversation, result_of
from tellwhy.importers.transcript import (
    ImportedCall,
    Transcript,
    as_list,
    first,
    has,
    head,
    structured,
    text_or_none,
)
from tellwhy.text.json_text import Json, as_text

_BLOCK = re.compile(
    r"```(?:mswea_bash_command|bash)[ \t]*\n(.*?)\n```|<(?:mswea_bash_command|bash_code)>(.*?)</",
    re.DOTALL,
)
_CODE = re.compile(r"<returncode>(-?\d{1,9})</returncode>\s*")
_SUBMITS = re.compile("COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT|MINI_SWE_AGENT_FINAL_OUTPUT")


def matches(value: Any) -> bool:
    if has(value, "messages") and str(value.get("trajectory_format")).startswith("mini-swe-agent"):
        return True
    messages = value.get("messages") if has(value) else value
    return isinstance(messages, list) and any(map(_is_its_own, messages))


def read(record: Any) -> Transcript:
    record = record if has(record) else {"messages": record}
    conversation = Conversation()
    ending = (record.get("info") or {}).get("exit_status")
    for message in record["messages"]:
        if not has(message):
            conversation.skip(message)
            continue
        extra = message.get("extra") or {}
        ending = extra.get("exit_status", ending)
        role = "tool" if message.get("type") == "function_call_output" else message.get("role")
        last = conversation.calls[-1] if conversation.calls else None
        if role == "assistant":
            conversation.add(_reply(message, extra))
        elif message.get("object") == "response":
            conversation.add_all(message["output"], skipping=True)
        elif role == "tool" or (role in ("user", "exit") and last and _answers(message, last)):
            _add_result(conversation, message, extra)
        elif role != "exit":
            conversation.add_all([message], skipping=True)
    return conversation.transcript(
        "mini-swe-agent",
        first(record, "instance_id", "id"),
        agent="mini-swe-agent",
        error=None if ending == "Submitted" else text_or_none(ending),
    )


def _is_its_own(message: Any) -> bool:
    if not has(message, "role"):
        return False
    if has(message.get("extra"), "returncode") or message["role"] == "exit":
        return True
    text = message.get("content")
    if has(part := head(text)):  # marked for a provider's cache
        text = part.get("text")
    if not isinstance(text, str):
        return False
    if message["role"] == "assistant":
        return "```mswea_bash_command" in text or (
            "```bash" in text and bool(_SUBMITS.search(text))
        )
    return message["role"] == "user" and bool(_CODE.match(text))


def _reply(message: Json, extra: Json) -> Json:
    response = extra["response"] if has(extra.get("response")) else {}
    reply = message | {key: response.get(key) for key in ("usage", "model")}
    reply["cost"] = extra.get("cost")
    if message.get("tool_calls"):
        return reply
    commands = [action["command"] for action in as_list(extra.get("actions"))]
    if "actions" not in extra:
        blocks = _BLOCK.findall(as_text(result_of(message.get("content"))))
        # It runs nothing unless there is exactly one.
        commands = ["".join(blocks[0]).strip()] if len(blocks) == 1 else []
    return reply | {"tool_calls": [{"name": "bash", "args": {"command": c}} for c in commands]}


def _answers(message: Json, call: ImportedCall) -> bool:
    """Tell whether a message of the user's, or the closing one, is a command's result."""
    if call.ended:
        return False
    return bool(_SUBMITS.search(as_text(call.arguments))) or (
        message["role"] == "user" and call.id is None
    )


def _add_result(conversation: Conversation, message: Json, extra: Json) -> None:
    named = {"id": first(message, "tool_call_id", "call_id")}
    if not (call := conversation.add_result(named, first(message, "content", "output") or "")):
        return
    shown = structured(call.result)
    if has(shown, "returncode"):
        rest = {key: value for key, value in shown.items() if key != "returncode"}
        call.exited(int(shown["returncode"]), rest["output"] if [*rest] == ["output"] else rest)
    elif isinstance(shown, str) and (code := _CODE.search(shown, 0, 2000)):
        output = shown[: code.start()] + shown[code.end() :]
        call.exited(int(code[1]), output.removeprefix("<output>\n").removesuffix("</output>"))
    elif extra.get("returncode") is not None:
        call.exited(int(extra["returncode"]), shown)
    else:  # a submission has no code, and neither has a command that timed out or was rejected
        call.failed, call.stated = not _SUBMITS.search(as_text(call.arguments)), True
