"""Replicas on Ray Serve. Each is its own application, since a handle cannot pick a replica."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import threading
from collections.abc import Iterator
from typing import Any, Self

from ray import serve
from ray.exceptions import RayActorError
from ray.serve.schema import ApplicationStatus

from lockstep.base.errors import BackendLostError, LockstepError, one_line
from lockstep.integrations.ray.replica import Replica

# A healthy replica answers within a second, and a live server calls again at once.
_SILENCE_SECONDS = 10
_LEASE_SECONDS = 15
_POLL_SECONDS = 2  # between two checks of a deployment that has no replica
_WARN_AFTER_SECONDS = 120
_LOGGING = {"log_level": "WARNING", "enable_access_log": False}

_log = logging.getLogger("lockstep.server")


class LockstepReplica:
    """The Serve deployment. It deletes its own application once the server stops calling."""

    async def __init__(self) -> None:  # type: ignore[misc]  # Serve awaits it
        self._replica = Replica()
        self._idle_seconds = 0
        self._lease = asyncio.create_task(self._hold_lease(serve.get_replica_context().app_name))

    async def __call__(self, method: str, *arguments: object) -> Any:
        self._idle_seconds = 0
        return await getattr(self._replica, method)(*arguments)

    async def wait_for_death(self) -> None:
        """Never returns, so the call fails when this process dies."""
        await asyncio.Event().wait()

    async def _hold_lease(self, name: str) -> None:
        while True:
            await asyncio.sleep(1)
            self._idle_seconds += 1  # counted, so that a suspension does not use up the lease
            if self._idle_seconds % _LEASE_SECONDS == 0:
                self._replica.stop()
                await asyncio.to_thread(serve.delete, name, _blocking=False)


class Application:
    """A Serve application of one replica. Once it is started, it is that replica's `Worker`."""

    def __init__(self, name: str, num_cpus: int, step_timeout: int) -> None:
        self.name, self._num_cpus, self._step_timeout = name, num_cpus, step_timeout
        self._deploy()

    async def start(self, recipe: str) -> Self:
        """Starts a worker. Serve holds the call until it has a replica, and replaces a hung one."""
        with _as_loss():
            await asyncio.to_thread(self._ensure_deployed)
            call = _as_task(self._handle.remote("start", recipe, self._step_timeout))
            try:
                for num_polls in itertools.count(1):
                    if (await asyncio.wait([call], timeout=_POLL_SECONDS))[0]:
                        break
                    await asyncio.to_thread(self._ensure_deployed)
                    if num_polls * _POLL_SECONDS == _WARN_AFTER_SECONDS:
                        _log.warning("still waiting for a replica of %d CPUs", self._num_cpus)
                self._session = str(call.result())
            finally:
                call.cancel()
            # Serve holds a call that finds its replica dead, and fails only those under way.
            self._death = _as_task(self._handle.wait_for_death.remote())
            return self

    async def send(self, message: bytes) -> bool:
        return bool(await self._call("send", self._session, message))

    async def receive(self, is_awaited: bool) -> list[bytes]:
        if isinstance(result := await self._call("receive", self._session, is_awaited), str):
            raise BackendLostError(result)
        return list(result)

    def kill(self) -> None:
        """Stops watching the replica, whose worker ends at the next start."""
        self._death.cancel()

    async def _call(self, method: str, *arguments: object) -> Any:
        with _as_loss():
            call = _as_task(self._handle.remote(method, *arguments))
            try:
                async with asyncio.timeout(_SILENCE_SECONDS):
                    await asyncio.wait([call, self._death], return_when=asyncio.FIRST_COMPLETED)
                return (call if call.done() else self._death).result()
            finally:
                call.cancel()

    def _ensure_deployed(self) -> None:
        found = serve.status().applications.get(self.name)
        if found is None:  # its lease ran out, or someone deleted it
            self._deploy()
        elif found.status == ApplicationStatus.DEPLOY_FAILED:
            serve.delete(self.name)  # the next start tries afresh
            causes = [x.message for x in found.deployments.values()]
            raise LockstepError(_last_line(causes[0] if causes else found.message))

    def _deploy(self) -> None:
        deployment = serve.deployment(
            LockstepReplica,
            ray_actor_options={"num_cpus": self._num_cpus},
            # This counts the server's calls, three at a time. Each carries any number of requests.
            max_ongoing_requests=16,
            health_check_period_s=2,
            health_check_timeout_s=_SILENCE_SECONDS,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=1,
            max_constructor_retry_count=3,
            logging_config=_LOGGING,
        )
        target = serve.RunTarget(deployment.bind(), self.name, route_prefix=None)
        (self._handle,) = serve.run_many([target], wait_for_applications_running=False)


@contextlib.contextmanager
def deploy(num_replicas: int, num_cpus: int, step_timeout: int) -> Iterator[list[Application]]:
    prefix = f"lockstep-{secrets.token_hex(4)}"
    names = [f"{prefix}-{index}" for index in range(num_replicas)]
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    try:
        try:
            serve.start(proxy_location="Disabled")  # unless it runs already
            applications = [Application(name, num_cpus, step_timeout) for name in names]
        except Exception as error:
            raise LockstepError(f"cannot deploy on Ray Serve: {one_line(error)}") from None
        yield applications
    finally:
        deleting = threading.Thread(target=_delete, args=[names], daemon=True)
        deleting.start()
        deleting.join(_LEASE_SECONDS)  # the cluster may be gone, and the leases end anyway


def _delete(names: list[str]) -> None:
    with contextlib.suppress(Exception):
        for is_waiting, name in itertools.product([False, True], names):
            serve.delete(name, _blocking=is_waiting)


def _as_task(response: Any) -> asyncio.Task[Any]:
    """Wraps a Serve response in a task that cancels it, and whose error may go unread."""

    async def result() -> Any:
        try:
            return await response
        except asyncio.CancelledError:
            response.cancel()
            raise

    task = asyncio.create_task(result())
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task


@contextlib.contextmanager
def _as_loss() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise BackendLostError(f"did not answer for {_SILENCE_SECONDS} s") from None
    except RayActorError:
        raise BackendLostError("died or cannot be reached") from None
    except Exception as error:  # Ray and Serve have many kinds, and no base for them all
        raise BackendLostError(f"failed: {_last_line(str(error)) or one_line(error)}") from None


def _last_line(text: str) -> str:
    """Returns the cause at the end of a message of Ray's, without the traceback."""
    return text.strip().rpartition("\n")[2]
