"""The one Temporal workflow: advance a run, and sleep until it is woken or its wait expires."""

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

ACTIVITY = "advance"
HEARTBEAT_TIMEOUT = timedelta(seconds=10)

_RETRIES = RetryPolicy(maximum_interval=timedelta(seconds=10))


@workflow.defn(name="tellwhy-run", sandboxed=False)
class RunFlow:
    def __init__(self) -> None:
        self._woken = False

    @workflow.signal
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, run_id: str) -> None:
        while not workflow.info().is_continue_as_new_suggested():
            self._woken = False
            pause: float | None = await workflow.execute_activity(
                ACTIVITY,
                run_id,
                start_to_close_timeout=timedelta(days=365),
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                retry_policy=_RETRIES,
            )
            if pause is None and not self._woken:
                return  # waking it starts another
            if pause:
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=pause)
        workflow.continue_as_new(run_id)
