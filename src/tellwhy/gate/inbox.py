"""All that waits for a person in a journal."""

from collections.abc import Callable, Iterator

from tellwhy.events.event import timestamp
from tellwhy.events.pending import Approval, all_pending, killed_writes
from tellwhy.events.state import RunState
from tellwhy.storage.store import Store, skip_damaged


def requests(
    store: Store, load: Callable[[str], RunState], damaged: list[str] | None
) -> list[tuple[RunState, Approval]]:
    """Return each open request with its run, oldest first."""
    runs = skip_damaged(load, store.awaiting_human(), damaged)
    found = [(run, approval) for run in runs for approval in requests_of(store, run)]
    return sorted(found, key=lambda one: one[1].asked_at)


def requests_of(store: Store, run: RunState) -> Iterator[Approval]:
    """Yield a run's own open requests, without those of the children that it waits for."""
    # It may have gone on and ended since it was loaded, which frees its lease too.
    is_free = run.status == "running" and not store.is_held(run.id)
    return _requests(run, is_free and store.last_seq(run.id) == run.last.seq)


def _requests(run: RunState, is_unheld: bool) -> Iterator[Approval]:
    yield from (one for one in all_pending(run) if one.run_id == run.id)
    if is_unheld:
        yield from killed_writes(run)


class OpenRequests:
    """The ids of `requests`, for a caller who asks often. A run is read once for each change."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[tuple[str, int], list[Approval]] = {}  # by a run and its last seq

    def ids(self) -> list[str]:
        before, now = self._known, timestamp()
        runs = self._store.awaiting_human().items()
        self._known = known = {at: before[at] if at in before else self._read(*at) for at in runs}
        found = (one for requests in known.values() for one in requests)
        return sorted(one.id for one in found if not one.expires_at or one.expires_at > now)

    def _read(self, run_id: str, seq: int) -> list[Approval]:
        runs = skip_damaged(self._store.load_facts, [run_id], [])
        return [one for run in runs for one in _requests(run, run.last.seq == seq)]
