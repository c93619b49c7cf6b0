"""Claude Code's session files, and its output with `--output-format stream-json`."""

import re
from collections import defaultdict
from typing import Any

from tellwhy.importers.chat_logs import Conversation, result_of
from tellwhy.importers.transcript import Transcript, Turn, as_list, first, has, time_or_none
from tellwhy.text.json_text import Json, as_text

_EXIT = re.compile(r"(?:Error: )?Exit code (-?\d{1,9})\b\n?")
_LOCAL = ("<command-name>", "<local-command-", "<bash-", "<system-reminder>")
_SESSION = ("sessionId", "session_id")


def is_line(value: Any) -> bool:
    if not has(value, "type") or "role" in value:
        return False
    if value["type"] in ("summary", "file-history-snapshot"):
        return "leafUuid" in value or "snapshot" in value
    return "sessionId" in value or has(value, "session_id", "subtype") or _is_said(value)


def sessions(lines: list[Any]) -> list[Any]:
    """Split lines by their session. Those that name none stay with the line before."""
    by_session: dict[str, list[Any]] = defaultdict(list)
    session = None
    for line in lines:
        if _is_said(line):
            session = str(first(line, *_SESSION))
        if session:
            by_session[session].append(line)
    return [*by_session.values()]


def read(lines: list[Any]) -> Transcript:
    """Read a session. A sub-agent is a child, or the run itself if the file holds only that."""
    threads = _threads(lines)
    session = first(lines[0], *_SESSION)
    own = "" if "" in threads else next(iter(threads))
    runs = {
        name: _read_thread(thread, f"{session}/{name}" if name else session)
        for name, thread in threads.items()
    }
    run = runs.pop(own)
    run.children = [*runs.values()]
    return run


def _is_said(line: Any) -> bool:
    return has(line, "message") and has(line["message"], "role") and bool(line.keys() & _SESSION)


def _threads(lines: list[Any]) -> dict[str, list[Any]]:
    """Split lines between the main agent, whose name is empty, and its sub-agents."""
    threads: dict[str, list[Any]] = defaultdict(list)
    owners: dict[Any, str] = {}  # by the line
    name = ""
    for line in lines:
        if has(line, "uuid"):
            if line["uuid"] in owners:  # a resumed session writes lines again
                continue
            name = line.get("parent_tool_use_id") or ""
            if line.get("isSidechain"):
                name = line.get("agentId") or owners.get(line.get("parentUuid")) or line["uuid"]
            owners[line["uuid"]] = name
        if _is_said(line) or name in threads:
            threads[name].append(line)
    return threads


def _read_thread(lines: list[Any], name: str) -> Transcript:
    conversation = Conversation()
    for line in _with_whole_replies(lines):
        if not has(line, "type"):
            conversation.skip(line)
        elif line["type"] == "attachment":
            conversation.add({"role": "system", "content": as_text(line.get("attachment", ""))})
        elif _is_said(line):  # any other line is bookkeeping, which the model is not shown
            _add_message(conversation, line)
    for call in conversation.calls:
        call.stated = not call.tool.startswith("mcp__")  # a server may return an error as text
        if call.failed and (exited := _EXIT.match(as_text(call.result))):
            call.exited(int(exited[1]), call.result[exited.end() :])
    if not any(turn.role == "user" for turn in conversation.turns):  # a stream lacks the prompt
        conversation.turns.insert(0, Turn("user", withheld=True))
    # The system prompt is not on record, but the model was told these in it.
    told = (f"{key}: {lines[0][key]}" for key in ("cwd", "gitBranch") if lines[0].get(key))
    return conversation.transcript(
        "claude-code", name, agent="claude-code", instructions="\n".join(told)
    )


def _with_whole_replies(lines: list[Any]) -> list[Any]:
    """Join each reply, which is written a block to a line, with the usage on every one."""
    joined: list[Any] = []
    replies: dict[str, Json] = {}
    for line in lines:
        id = line["message"].get("id") if _is_said(line) else None
        if id in replies:
            blocks = as_list(replies[id]["content"]) + as_list(line["message"]["content"])
            replies[id] |= line["message"] | {"content": blocks}
            continue
        if id:
            replies[id] = line["message"]
        joined.append(line)
    return joined


def _add_message(conversation: Conversation, line: Json) -> None:
    message = line["message"] | {"timestamp": line.get("timestamp")}
    content = message.get("content")
    is_local = isinstance(content, str) and content.startswith(_LOCAL)
    if line.get("isApiErrorMessage"):
        error, time = as_text(result_of(content)), time_or_none(message["timestamp"])
        conversation.turns.append(Turn("assistant", error=error, time=time))
    elif message["role"] == "user" and (is_local or line.get("isMeta")):
        conversation.add(message | {"role": "system"})
    elif message.get("model") != "<synthetic>":
        conversation.add(message)
