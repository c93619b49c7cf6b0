"""From a logged conversation, or a logged request and its response, to a transcript."""

from typing import Any

from tellwhy.core.events import present
from tellwhy.core.jsontext import Json, as_text
from tellwhy.core.outcome import message_of
from tellwhy.interop.fields import first, listed, text_or_none
from tellwhy.interop.messages import Conversation, is_message, read_tools
from tellwhy.interop.transcript import Transcript, Turn


def simulations(value: Any) -> list[Any] | None:
    """tau2-bench keeps all its runs in one object."""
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
    """A conversation. tau-bench's `info` holds the answers, and is not read."""
    record = {"messages": record} if isinstance(record, list) else record
    request = record if record.keys() & {"messages", "traj"} else record["request"]
    response = record["response"] if isinstance(record.get("response"), dict) else {}
    messages = first(request, "traj", "messages", "input")
    if isinstance(messages, str) and "input" in request:
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, list):
        raise ValueError("its messages are not a list")
    conversation = Conversation()
    if told := first(request, "system", "instructions"):
        conversation.add({"role": "system", "content": told})
    conversation.add_all([*messages, *_reply_in(response)])
    if response.get("error"):
        conversation.turns.append(Turn("assistant", error=message_of(response)))
    for turn in conversation.turns:
        if turn.role == "assistant":
            turn.facts = present(model=text_or_none(request.get("model"))) | turn.facts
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
    return listed(response.get("output"))
