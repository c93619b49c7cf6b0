"""Inspect's eval logs as JSON. Each sample is a run, and its target and scores are not read."""

from typing import Any

from tellwhy.importers.chat_logs import Conversation
from tellwhy.importers.tool_definitions import read_tools
from tellwhy.importers.transcript import Transcript, has, head, text_or_none
from tellwhy.text.json_text import Json


def matches(value: Any) -> bool:
    return has(value, "eval", "status") and has(value["eval"], "task")


def samples(log: Json) -> list[Any]:
    return [(log["eval"], sample) for sample in log.get("samples") or ()]


def read(run: tuple[Json, Json]) -> Transcript:
    evaluation, sample = run
    requests = [event for event in sample.get("events") or () if event.get("event") == "model"]
    measures = dict(filter(None, map(_measures, requests)))
    attached = {f"attachment://{k}": v for k, v in (sample.get("attachments") or {}).items()}
    conversation = Conversation()
    conversation.add_all(
        measures.get(message.get("id"), {}) | message | {"content": _content(message, attached)}
        for message in sample["messages"]
    )
    offered = {tool["name"]: tool for one in requests for tool in read_tools(one.get("tools"))}
    return conversation.transcript(
        "inspect",
        f"{evaluation['task']}/{sample['id']}/{sample.get('epoch', 1)}",
        agent=text_or_none(evaluation["task"]),
        tools=[*offered.values()],
        error=text_or_none((sample.get("error") or {}).get("message")),
    )


def _measures(request: Json) -> tuple[str, Json] | None:
    """Return the id of a request's reply, and what only the request's event says of it."""
    output = request.get("output") or {}
    if not (choice := head(output.get("choices"))) or not choice["message"].get("id"):
        return None
    usage = output.get("usage") or {}
    cached = {
        "cache_read_input_tokens": usage.get("input_tokens_cache_read"),
        "cache_creation_input_tokens": usage.get("input_tokens_cache_write"),
    }
    return choice["message"]["id"], {
        "usage": usage | cached,
        "stop_reason": choice.get("stop_reason"),
        "timestamp": request.get("timestamp"),
    }


def _content(message: Json, attached: Json) -> Any:
    content = message.get("content")
    if isinstance(content, str):
        return attached.get(content, content)
    return [
        part | {"text": attached.get(part["text"], part["text"])} if has(part, "text") else part
        for part in content or ()
    ]
