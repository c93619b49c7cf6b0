"""Hold a logged conversation again, live: its replies come from the log, and so do its results."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from tellwhy import Agent, Journal, Tool
from tellwhy.events.model_protocol import ProposedCall, Reply, Request, Usage
from tellwhy.run import Call

Json = dict[str, Any]

ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}
WRITES = {
    "airline": [
        "book_reservation",
        "cancel_reservation",
        "send_certificate",
        "update_reservation_baggages",
        "update_reservation_flights",
        "update_reservation_passengers",
    ],
    "shop": [
        "cancel_pending_order",
        "exchange_delivered_order_items",
        "modify_pending_order_address",
        "modify_pending_order_items",
        "modify_pending_order_payment",
        "modify_user_address",
        "return_delivered_order_items",
    ],
}


def calls_in(messages: Iterable[Json]) -> list[Json]:
    return [call for message in messages for call in message.get("tool_calls") or ()]


def arguments_of(call: Json) -> Any:
    """Text that is no JSON stays text, for the agent to refuse."""
    try:
        return json.loads(call["function"]["arguments"])
    except ValueError:
        return call["function"]["arguments"]


class Log:
    def __init__(self, messages: list[Json]) -> None:
        self.instructions = messages[0]["content"]
        self.results = {m["tool_call_id"]: m["content"] for m in messages if m["role"] == "tool"}
        self.greeting: list[Json] = []
        self.turns: list[tuple[str, list[Json]]] = []  # what the user said, and the replies
        for message in messages:
            if message["role"] == "user":
                self.turns.append((message["content"], []))
            elif message["role"] == "assistant":
                (self.turns[-1][1] if self.turns else self.greeting).append(message)


class Player:
    """An agent's model and its tools. It goes on as logged, even after a call that was blocked."""

    name = "log"

    def __init__(self, domain: str, tools: set[str], db: Path, policy: str | None) -> None:
        self._log: Log
        self._open: list[Json] = []  # the latest reply's calls that have not run
        self._db = db
        self._agent = Agent(
            name=domain,
            instructions=lambda context: self._log.instructions,
            model=self,
            tools=[
                Tool(
                    name=name,
                    parameters=ANY_ARGUMENTS,
                    function=partial(self._result, name),
                    effect="write" if name in WRITES[domain] else "read",
                )
                for name in sorted(tools)
            ],
            policy=policy,
            db=db,
            explain="off",
            max_steps=1000,
        )

    def play(self, record: Json) -> dict[str, Call]:
        """Return the calls by their logged ids. One that waits is approved, as it ran in the log.

        A turn that is stopped as a loop lacks its later calls.
        """
        self._log, calls = Log(record["messages"]), {}
        for said, replies in self._log.turns:
            run = self._agent.run(said, conversation=record["id"], history=self._log.greeting)
            while run.approval:
                Journal(self._db).approve(run.approval.id, by="the log")
                run = self._agent.resume(run.id)
            if run.status not in ("done", "stopped"):
                raise RuntimeError(f"{record['id']} could not be replayed.\n{run.why()}")
            calls.update(zip((one["id"] for one in calls_in(replies)), run.calls, strict=False))
        return calls

    def render(self, request: Request) -> Json:
        return {}

    async def send(self, request: Request, rendered: Json) -> Reply:
        replies = self._log.turns[request.turn - 1][1]
        reply = replies[request.step - 1] if request.step <= len(replies) else {}
        self._open = calls_in([reply])
        calls = [ProposedCall(one["function"]["name"], arguments_of(one)) for one in self._open]
        text = reply.get("content") or ("" if calls else "(The log ends here.)")
        return Reply(text=text, calls=calls, usage=Usage(0, 0, 0))

    async def _result(self, tool: str, /, **arguments: Any) -> Any:
        made = [(one["function"]["name"], arguments_of(one)) for one in self._open]
        return self._log.results.get(self._open.pop(made.index((tool, arguments)))["id"])
