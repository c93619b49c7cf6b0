"""SWE-agent's .traj files. Their `history` is what the model was shown."""

from typing import Any

from tellwhy.importers.chat_logs import Conversation
from tellwhy.importers.transcript import Transcript, as_list, has, head
from tellwhy.text.json_text import Json


def matches(value: Any) -> bool:
    return has(value, "trajectory", "history") and has(head(value["history"]), "role")


def read(record: Json) -> Transcript:
    conversation = Conversation()
    for message in record["history"]:
        calls = conversation.calls
        if message.get("is_demo"):
            conversation.add({"role": "system", "content": message["content"]})
        elif message["role"] == "assistant":
            conversation.add(_reply(message))
        elif message["role"] != "system" and calls and not calls[-1].ended:
            for id in as_list(message.get("tool_call_ids")) or [None]:
                conversation.add_result({"id": id}, message["content"])
        else:
            conversation.add(message)
    # The history ends before the last result, since no model was shown that.
    steps, action = record["trajectory"], record["history"][-1].get("action")
    if steps and action and action.strip() == steps[-1]["action"].strip():
        conversation.add_result({}, steps[-1].get("observation") or "")
    ending = str((record.get("info") or {}).get("exit_status"))
    gave_up = ending.startswith("exit_") and ending != "exit_command"
    return conversation.transcript(
        "swe-agent", agent="swe-agent", error=ending if gave_up else None
    )


def _reply(message: Json) -> Json:
    """Without function calling, a reply is a thought and then a command for the shell."""
    if message.get("tool_calls") or not message.get("action"):
        return message
    call = {"name": "bash", "args": {"command": message["action"].strip()}}
    return {"role": "assistant", "content": message.get("thought"), "tool_calls": [call]}
