"""Reach Temporal, which is told ids and nothing else, and define its one workflow."""

import asyncio
import re
import secrets
from contextlib import suppress
from datetime import timedelta
from hashlib import sha256

from temporalio import workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError

from tellwhy.errors import TellwhyError, UsageError
from tellwhy.storage.store import Store

ACTIVITY = "advance"
HEARTBEAT_TIMEOUT = timedelta(seconds=10)

_RETRIES = RetryPolicy(maximum_interval=timedelta(seconds=10))
_DEFAULT_ADDRESS = "localhost:7233"
_SECONDS = 5  # for one request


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


class NoTemporal(TellwhyError):
    """It did not answer, or refused."""


class Temporal:
    """A client. TLS, the key and the namespace come from Temporal's variables and its file."""

    def __init__(self, address: str | None) -> None:
        try:
            self._settings = ClientConfig.load_client_connect_config()
        except (RuntimeError, OSError, ValueError) as error:
            raise UsageError(f"Temporal's client settings cannot be read: {error}") from None
        self.address = (address or self._settings.get("target_host") or _DEFAULT_ADDRESS).strip()
        port = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", self.address)
        if not (port and 0 < int(port[1]) < 2**16):  # not quoted, as it may hold a password
            raise UsageError(f"Temporal's address is HOST:PORT, such as {_DEFAULT_ADDRESS}.")
        self._settings["target_host"] = self.address
        self._client: Client | None = None

    async def client(self) -> Client:
        if not self._client:
            try:
                self._client = await asyncio.wait_for(Client.connect(**self._settings), _SECONDS)
            except (RuntimeError, TimeoutError) as error:
                raise self._unreachable(error) from None
        return self._client

    async def wake(self, queue: str, run_id: str) -> None:
        """Start the run's workflow, or signal the one that it has."""
        client = await self.client()
        try:
            await client.start_workflow(
                RunFlow.run,
                run_id,
                id=f"{queue}-{run_id}",
                task_queue=queue,
                start_signal="wake",
                rpc_timeout=timedelta(seconds=_SECONDS),
            )
        except RPCError as error:
            raise self._unreachable(error) from None

    def _unreachable(self, error: Exception) -> NoTemporal:
        said = re.findall(r'(?:message|error): "([^"]+)"', str(error))  # among Rust's debug text
        problem = said[-1] if said else str(error) or "no answer"
        return NoTemporal(f"Cannot use Temporal at {self.address}: {problem.rstrip('.')}.")


def queue_of(store: Store, agent: str) -> str:
    """Name the task queue, of which each agent of each journal has one."""
    journal = store.setting("identity", default=secrets.token_hex(16))
    return f"tellwhy-{sha256(f'{journal} {agent}'.encode()).hexdigest()[:16]}"
