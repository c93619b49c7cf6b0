"""Logs of messages in any dialect: a bare list, a request with its response, or tau-bench's."""

import re
from typing import Any

from tellwhy.events.event import without_empty
from tellwhy.events.steps import message_of
from tellwhy.importers import payloads
from tellwhy.importers.chat_logs import Conversation, is_message
from tellwhy.importers.dialects import DIALECTS
from tellwhy.importers.transcript import Transcript, Turn, as_list, first, has, head, text_or_none
from tellwhy.text.json_text import Json

TITLE = f"messages of OpenAI, Anthropic, {', '.join(dialect.title for dialect in DIALECTS)}"

_CALL_IN_TEXT = re.compile(r"<tool_call>|<function[=_]|<functioncall>|\[TOOL_CALLS\]")


def matches(value: Any) -> bool:
    return has(value) and _request(value) is not None


def has_simulations(value: Any) -> bool:
    """Tell a tau2-bench file, which keeps all its runs in one object."""
    return has(value) and isinstance(value.get("simulations"), list) and bool(value["simulations"])


def simulations(record: Json) -> list[Any]:
    return list(record["simulations"])


def read(record: Any) -> Transcript:
    """Read one conversation. tau-bench's `info` holds the answers, and is not read."""
    record = {"messages": record} if isinstance(record, list) else record
    if (request := _request(record)) is None:
        raise ValueError("it has no messages")
    response = record["response"] if isinstance(record.get("response"), dict) else {}
    asked, reply = payloads.request_messages(request), payloads.reply_messages(response)
    if asked and not any(map(is_message, asked)):
        raise ValueError(f"its messages have no role, and so are not the {TITLE}")
    conversation = Conversation()
    conversation.add_all([*asked, *reply], skipping=True)
    if response.get("error"):
        conversation.turns.append(Turn("assistant", error=message_of(response)))
    elif "request" in record and record.get("response") and not reply:
        conversation.unread.add("the response")
    note_missed_calls(conversation)
    model = text_or_none(first(request, "model", "modelId"))
    for turn in conversation.turns:
        if turn.role == "assistant":
            turn.usage = without_empty(model=model) | turn.usage
    tau = "task_id" in record and ("traj" in record or "trial" in record)
    named = first(record, "id") if "id" in record else first(response, "id", "responseId")
    if named is None and tau:
        named = "-".join(str(record[key]) for key in ("task_id", "trial") if key in record)
    return conversation.transcript(
        "tau-bench" if tau else conversation.dialect or "messages",
        named,
        agent=text_or_none(record.get("agent")),
        tools=payloads.request_tools(request) + conversation.tools,
        instructions=_system_prompt(request),
    )


def note_missed_calls(conversation: Conversation) -> None:
    """Mark a log that shows signs of calls, though none was read."""
    if conversation.calls:
        return
    for turn in conversation.turns:
        if turn.role == "tool":
            conversation.unread.add("a result without its call")
        elif turn.role == "assistant" and _CALL_IN_TEXT.search(turn.text):
            conversation.unread.add("a call written as text")


def _request(record: Json) -> Json | None:
    """Return the part of a record that holds its messages."""
    if record.keys() & {"messages", "traj"} or has(head(record.get("contents")), "parts"):
        return record
    if has(asked := record.get("request")) and asked.keys() & payloads.MESSAGES:
        return asked
    state = first(record, "values", "channel_values")  # of a LangGraph thread or checkpoint
    return state if has(state, "messages") else None


def _system_prompt(request: Json) -> str:
    blocks = as_list(request.get("system_prompt"))
    texts = (block.get("text") if has(block) else block for block in blocks)
    return "\n".join(text for text in texts if isinstance(text, str))
