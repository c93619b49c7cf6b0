"""`Turn`, which a loop of one's own tells of its replies and brings its calls."""

from collections.abc import Callable, Iterable
from typing import Any

from tellwhy.external.turn_core import Proposal, Result, TurnCore, wait_for
from tellwhy.run import Run


class Turn:
    """One message's work. Tell it each of the model's replies, and bring it each call."""

    def __init__(self, core: TurnCore) -> None:
        self._core, self._steps = core, 0

    def decide(
        self,
        calls: Iterable[tuple[str, Any]],
        *,
        text: str = "",
        model: str | None = None,
        tokens: tuple[int, int] | None = None,
    ) -> list[Proposal]:
        """Record a reply that has calls, each a tool's name and its arguments, as JSON text or not.

        `tokens` are those of its input and its output.
        """
        return wait_for(self.adecide(calls, text=text, model=model, tokens=tokens))

    async def adecide(
        self,
        calls: Iterable[tuple[str, Any]],
        *,
        text: str = "",
        model: str | None = None,
        tokens: tuple[int, int] | None = None,
    ) -> list[Proposal]:
        """`decide`, for an async loop."""
        self._steps += 1
        proposals = self._core.propose(self._steps, calls, text, model, tokens)
        await self._core.record(proposals)
        return proposals

    def call(self, proposal: Proposal, function: Callable[..., Any]) -> Result:
        """Judge a call, and if it may run, call `function` with its arguments as keywords."""
        return self._core.call(proposal, function)

    async def acall(self, proposal: Proposal, function: Callable[..., Any]) -> Result:
        """`call`, for an async loop. A sync function runs in a thread."""
        return await self._core.acall(proposal, function)

    def answer(
        self, text: str, *, model: str | None = None, tokens: tuple[int, int] | None = None
    ) -> Run:
        """Record the model's last reply, which ends the run."""
        return wait_for(self._core.answer(text, model, tokens))

    async def aanswer(
        self, text: str, *, model: str | None = None, tokens: tuple[int, int] | None = None
    ) -> Run:
        """`answer`, for an async loop."""
        return await self._core.answer(text, model, tokens)
