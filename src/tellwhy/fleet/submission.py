"""Queue a run, and tell Temporal of the runs that are due."""

import asyncio
import logging
import time
from functools import lru_cache

from tellwhy.fleet.temporal import NoTemporal, Temporal, queue_of
from tellwhy.run import Run
from tellwhy.runner import Runner
from tellwhy.storage import wakeups
from tellwhy.storage.store import Store
from tellwhy.text.json_text import Json
from tellwhy.threads import off_loop

PATIENCE = 3.0  # seconds for which `submit` keeps trying Temporal

_connection = lru_cache(8)(Temporal)  # so that many submissions share a connection


async def submit(agent: Runner, opening: Json, key: str | None, address: str | None) -> Run:
    """Queue a run in the journal. Telling Temporal only makes it start sooner."""
    temporal, store = _connection(address), agent.store
    queue = await off_loop(lambda: queue_of(store, agent.name))
    run = await off_loop(lambda: agent.queue(opening, key, queue))
    deadline = time.monotonic() + PATIENCE
    while run.status == "queued":
        if not (token := await off_loop(lambda: wakeups.token_of(store, run.id))):
            break
        try:
            await tell(temporal, store, queue, {run.id: token})
            break
        except NoTemporal as error:
            if time.monotonic() > deadline:
                waits = "%s Run %s is queued all the same: a worker will tell Temporal of it."
                logging.getLogger("tellwhy").warning(waits, error, run.id)
                break
            await asyncio.sleep(0.5)
    return run


async def tell(temporal: Temporal, store: Store, queue: str, tokens: dict[str, str]) -> None:
    await temporal.client()
    await asyncio.gather(*(temporal.wake(queue, run_id) for run_id in tokens))
    await asyncio.to_thread(wakeups.mark_notified, store, tokens)
