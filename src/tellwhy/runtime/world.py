"""All that the loop gets from outside itself: decisions, results and the time.

A run meets the live world. A replay meets a record, through the same loop.
"""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count
from typing import Any, Protocol

from tellwhy.core.model import Request
from tellwhy.core.outcome import Outcome
from tellwhy.core.state import Call
from tellwhy.runtime.asking import Asker
from tellwhy.runtime.backoff import backoff
from tellwhy.runtime.decisions import read_decision
from tellwhy.runtime.gate import Admitted
from tellwhy.runtime.recorder import Recorder
from tellwhy.runtime.setup import Setup
from tellwhy.runtime.voting import Ballot, count_votes
from tellwhy.tools.running import reconcile, run_tool
from tellwhy.tools.tool import Tool


class World(Protocol):
    async def decide(self, request: Request) -> Ballot: ...

    async def perform(self, admitted: Admitted) -> Outcome: ...

    async def reconcile(self, tool: Tool, call: Call) -> tuple[bool | None, Any]:
        """Whether a write of unknown outcome took effect, and its result if it did."""

    def now(self, call: Call) -> datetime:
        """The time at which the policy judges `call`."""


class Live:
    def __init__(self, setup: Setup, recorder: Recorder) -> None:
        self._setup = setup
        self._recorder = recorder
        self._asker = Asker(setup.models, recorder)

    async def decide(self, request: Request) -> Ballot:
        setup = self._setup
        replies = [await self._asker.ask(request)]
        replies += await self._asker.poll(setup.voters, request) if setup.voters else ()
        ballots = [read_decision(reply, measures, request) for reply, measures in replies]
        if not setup.voters:
            return ballots[0]
        winner, votes = count_votes(ballots, len(setup.voters) + 1)
        for facts, body in votes:
            self._recorder.record("vote", request.step, facts, body)
        return winner

    async def perform(self, admitted: Admitted) -> Outcome:
        call, tool = admitted.call, admitted.tool
        sure = not admitted.repeated
        for attempt in count(1):
            outcome = await run_tool(tool, admitted.keywords, self._key(call))
            sure &= outcome.sure
            if attempt > tool.retries or not outcome.error.get("retryable"):
                break
            wait = backoff(attempt)
            facts, body = {"call": call.id, "retry_in": wait}, {"error": outcome.error["message"]}
            self._recorder.record("retry", call.step, facts, body)
            self._recorder.commit()
            await asyncio.sleep(wait)
            self._recorder.commit()  # which proves that the run is still ours
            if self._recorder.lease.cancel:
                break
        return replace(outcome, sure=sure or outcome.status == "ok")

    async def reconcile(self, tool: Tool, call: Call) -> tuple[bool | None, Any]:
        return await reconcile(tool, call.arguments, self._key(call))

    def now(self, call: Call) -> datetime:
        return datetime.now(UTC)

    def _key(self, call: Call) -> str:
        return f"{self._recorder.state.id}-{call.id}"
