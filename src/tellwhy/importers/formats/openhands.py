"""OpenHands' actions and observations: a saved trajectory, or the `history` of an evaluation."""

from typing import Any

from tellwhy.importers.chat_logs import Conversation
from tellwhy.importers.tool_definitions import read_tools
from tellwhy.importers.transcript import Transcript, as_list, first, has, head, text_or_none
from tellwhy.text.json_text import Json, as_text

_NOT_ACTS = ("null", "change_agent_state", "initialize", "recall", "condensation_request")
_NOT_SEEN = ("null", "agent_state_changed")
_STATE_OUTCOME = ("read", "write", "edit", "think", "browse")


def is_event(value: Any) -> bool:
    return has(value, "source") and (
        has(value, "action", "args") or has(value, "observation", "extras")
    )


def matches(value: Any) -> bool:
    return has(value, "history") and is_event(head(as_list(head(value["history"]))))


def read(record: Any) -> Transcript:
    record = record if has(record) else {"history": record}
    reader = _Reader()
    for entry in record["history"]:
        for event in entry if isinstance(entry, list) else [entry]:  # older ones are in pairs
            if has(event, "action", "args"):
                reader.add_action(event)
            elif has(event, "observation"):
                reader.add_observation(event)
            else:
                reader.conversation.skip(event)
    return reader.conversation.transcript(
        "openhands",
        record.get("instance_id"),
        agent="openhands",
        tools=reader.tools,
        error=text_or_none(record.get("error")) or reader.error,
    )


class _Reader:
    def __init__(self) -> None:
        self.conversation = Conversation()
        self.tools: list[Json] = []
        self.error: str | None = None
        self._calls: dict[Any, str] = {}  # their ids, by those of their actions
        self._announced: set[str] = set()  # the latest reply's calls whose actions are to come

    def add_action(self, event: Json) -> None:
        action, args, add = event["action"], event["args"], self.conversation.add
        about = event.get("tool_call_metadata") or {}
        response = about.get("model_response") or {}
        measures = {key: response.get(key) for key in ("usage", "model")}
        reply = {"role": "assistant", "timestamp": event.get("timestamp"), **measures}
        if action == "system":
            self.tools = read_tools(args.get("tools"))
            add({"role": "system", "content": args.get("content")})
        elif action == "message":
            pictures = [{"type": "image"}] if first(args, "image_urls", "images_urls") else []
            role = "assistant" if event.get("source") == "agent" else "user"
            add(reply | {"role": role, "content": [args.get("content") or "", *pictures]})
        elif action == "finish":
            add(reply | {"content": args.get("final_thought") or event.get("message")})
        elif action == "condensation":
            add({"role": "system", "content": args.get("summary")})
        elif action not in _NOT_ACTS and event.get("source") == "agent":
            self._add_call(event, about, reply)

    def add_observation(self, event: Json) -> None:
        kind, extras = event["observation"], event.get("extras") or {}
        content = event.get("content") or ""
        if kind == "agent_state_changed" and extras.get("agent_state") in ("error", "running"):
            failed = extras["agent_state"] == "error"
            self.error = as_text(extras.get("reason") or "The agent failed.") if failed else None
        if kind in _NOT_SEEN:
            return
        id = (event.get("tool_call_metadata") or {}).get("tool_call_id")
        if not (id := self._calls.get(event.get("cause"), id)):
            # What was recalled about the workspace is in the extras.
            told = as_text(extras) if kind == "recall" else content
            self.conversation.add({"role": "system", "content": told})
        elif call := self.conversation.add_result({"id": id}, content):
            call.failed = kind in ("error", "user_rejected") or extras.get("error") is True
            call.failed |= content.startswith("ERROR:")  # the editor's only sign
            call.stated = kind in _STATE_OUTCOME
            code = first((extras.get("metadata") or {}) | extras, "exit_code")
            if kind == "run" and code is not None:
                call.exited(int(code), content)

    def _add_call(self, event: Json, about: Json, reply: Json) -> None:
        """Add the reply that an action came from. Each of its actions holds all of it."""
        id = self._calls[event.get("id")] = about.get("tool_call_id") or f"event-{event.get('id')}"
        if id not in self._announced:
            choice = head((about.get("model_response") or {}).get("choices"))
            said = choice["message"] if choice else {}
            if not said.get("tool_calls"):
                args = {key: value for key, value in event["args"].items() if key != "thought"}
                call = {"id": id, "name": about.get("function_name", event["action"]), "args": args}
                said = {"content": event["args"].get("thought"), "tool_calls": [call]}
            self.conversation.add(said | reply)
            self._announced = {call.get("id") for call in said["tool_calls"]}
        self._announced.discard(id)
