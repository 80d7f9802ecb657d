"""Replicas on Ray Serve. Each is its own application, since a handle cannot pick a replica."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ray import serve
from ray.exceptions import RayActorError
from ray.serve.schema import ApplicationStatus

from lockstep.base.errors import BackendLostError, LockstepError, one_line
from lockstep.integrations.ray.replica import Replica

# A sound replica answers within a second, and a living server asks again at once.
_SILENCE_SECONDS = 10
_LEASE_SECONDS = 15
_LOOK_SECONDS = 2  # between two looks at a deployment that has no replica
_PATIENT_SECONDS = 120
_LOGGING = {"log_level": "WARNING", "enable_access_log": False}

_log = logging.getLogger("lockstep.server")


class LockstepReplica:
    """Serve's applications outlive whoever made them, so this deletes its own if none calls."""

    def __init__(self) -> None:
        self._replica = Replica()
        self._was_called = threading.Event()
        name = serve.get_replica_context().app_name
        threading.Thread(target=self._hold_lease, args=[name], daemon=True).start()

    async def __call__(self, method: str, *arguments: object) -> Any:
        self._was_called.set()
        return await asyncio.to_thread(getattr(self._replica, method), *arguments)

    async def keep_vigil(self) -> None:
        """Ends only when it is cancelled, or with this process."""
        await asyncio.Event().wait()

    def _hold_lease(self, name: str) -> None:
        while True:
            self._was_called.clear()
            for _ in range(_LEASE_SECONDS):  # counted, so that a suspension does not use it up
                time.sleep(1)
                if self._was_called.is_set():
                    break
            else:
                self._replica.stop()
                serve.delete(name, _blocking=False)


class Application:
    """The `Remote` for one replica."""

    def __init__(self, name: str, num_cpus: int) -> None:
        self.name, self._num_cpus = name, num_cpus
        self._deploy()
        # Serve holds a call that finds its replica dead, and fails only those that are under way.
        self._vigil: asyncio.Task[Any]
        self._end_vigil: Callable[[], object] = lambda: None

    async def start(self, recipe: str, step_timeout: int) -> str:
        """Serve holds the call until it has a replica, and replaces one that hangs."""
        self._end_vigil()
        with _as_loss():
            await asyncio.to_thread(self._see_to_deployment)
            call = _as_task(self._handle.remote("start", recipe, step_timeout))
            try:
                for num_looks in itertools.count(1):
                    if (await asyncio.wait([call], timeout=_LOOK_SECONDS))[0]:
                        break
                    await asyncio.to_thread(self._see_to_deployment)
                    if num_looks * _LOOK_SECONDS == _PATIENT_SECONDS:
                        _log.warning("still waiting for a replica of %d CPUs", self._num_cpus)
                session = str(call.result())
            finally:
                call.cancel()
            self._vigil = _as_task(self._handle.keep_vigil.remote())
            self._end_vigil = self._vigil.cancel
            return session

    async def call(self, method: str, *arguments: object) -> Any:
        with _as_loss():
            call = _as_task(self._handle.remote(method, *arguments))
            try:
                async with asyncio.timeout(_SILENCE_SECONDS):
                    await asyncio.wait([call, self._vigil], return_when=asyncio.FIRST_COMPLETED)
                return (call if call.done() else self._vigil).result()
            finally:
                call.cancel()

    def _see_to_deployment(self) -> None:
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
            # These are the server's calls, three at a time, and one carries any number of requests.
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
def deploy(num_replicas: int, num_cpus: int) -> Iterator[list[Application]]:
    prefix = f"lockstep-{secrets.token_hex(4)}"
    names = [f"{prefix}-{index}" for index in range(num_replicas)]
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    try:
        try:
            serve.start(proxy_location="Disabled")  # unless it runs already
            applications = [Application(name, num_cpus) for name in names]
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
    """Cancelling it cancels the call. No one need look at its error."""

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
    """Ray's messages hold tracebacks."""
    return text.strip().rpartition("\n")[2]
