"""Get one reply: retry with backoff, then fall back on the next model. Each attempt is recorded."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from tellwhy.core.errors import JournalError, ModelError, RunHeld, TellwhyError
from tellwhy.core.events import present
from tellwhy.core.jsontext import Json
from tellwhy.core.model import Model, Reply, Request
from tellwhy.core.wording import describe_error
from tellwhy.runtime.backoff import backoff
from tellwhy.runtime.recorder import milliseconds_since
from tellwhy.runtime.request_logs import RequestLog

ATTEMPTS = 4  # per model and step
LONGEST_WAIT = 120
MOST_CALLS = 999  # in one step


class Asker:
    def __init__(self, models: Sequence[Model], log: RequestLog) -> None:
        self._models = list(models)
        self._log = log

    async def ask(self, request: Request) -> tuple[Reply, Json]:
        """The reply, and the facts of who gave it and at what cost."""
        failures = []
        for model in list(self._models):
            try:
                return await self._insist(model, request)
            except ModelError as error:
                failures.append(f"{model.name}: {error}")
                # The rest of the run does not wait for a model that has let it down.
                self._models.append(self._models.pop(0))
        raise ModelError(" ".join(failures))

    async def poll(
        self, voters: Sequence[Model | None], request: Request
    ) -> list[tuple[Reply, Json]]:
        """The replies of those that gave one. None is the model that has just been asked."""
        asking = (self._insist(model or self._models[0], request) for model in voters)
        outcomes = await asyncio.gather(*asking, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException) and not isinstance(outcome, ModelError):
                raise outcome
        return [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]

    async def _insist(self, model: Model, request: Request) -> tuple[Reply, Json]:
        for attempt in count(1):
            started = time.perf_counter()
            try:
                reply = await self._attempt(model, request)
            except ModelError as error:
                wait = _wait(error, attempt)
                facts = present(
                    model=model.name, duration_ms=milliseconds_since(started), retry_in=wait
                )
                await self._log.failed(facts, str(error))
                if wait is None:
                    raise
                await asyncio.sleep(wait)
            else:
                break
        return reply, present(
            model=model.name,
            duration_ms=milliseconds_since(started),
            input_tokens=reply.usage.input_tokens,
            output_tokens=reply.usage.output_tokens,
            cost=reply.usage.cost,
            context_window=reply.usage.context_window,
        )

    async def _attempt(self, model: Model, request: Request) -> Reply:
        with as_model_error():
            rendered = model.render(request)
            await self._log.sending(model.name, rendered)
            reply = await model.send(request, rendered)
        if len(reply.calls) > MOST_CALLS:
            raise ModelError(f"It asked for {len(reply.calls):,} calls at once, over {MOST_CALLS}.")
        return reply


@contextmanager
def as_model_error() -> Iterator[None]:
    """Turn whatever an attempt raises into a `ModelError`, so that the run ends on record."""
    try:
        yield
    except (ModelError, JournalError, RunHeld):
        raise
    except TellwhyError as error:
        raise ModelError(str(error)) from error
    except Exception as error:
        raise ModelError(describe_error(error)) from error


def _wait(error: ModelError, attempt: int) -> float | None:
    """Seconds until the next attempt, or None if there is to be none."""
    if not error.retryable or attempt == ATTEMPTS:
        return None
    if error.retry_after is not None:
        return error.retry_after if error.retry_after <= LONGEST_WAIT else None
    return backoff(attempt)
