"""A replica's side: keeps a worker process on its node, and relays its messages unread."""

import secrets

from lockstep.base.errors import BackendLostError
from lockstep.runtime.workers.process import WorkerProcess


class Replica:
    """Runs one worker at a time. Each has a session id, so a late call cannot reach the next."""

    def __init__(self) -> None:
        self._workers: dict[str, WorkerProcess] = {}  # at most one, by its session id

    async def start(self, recipe: str, step_timeout: int) -> str:
        """Starts a worker in place of any other, and returns its session id."""
        self.stop()
        session = secrets.token_hex(8)
        self._workers[session] = WorkerProcess(step_timeout)
        self._workers[session].load(recipe)
        return session

    def stop(self) -> None:
        if self._workers:
            self._workers.popitem()[1].kill()

    async def send(self, session: str, message: bytes) -> bool:
        return session in self._workers and await self._workers[session].send(message)

    async def receive(self, session: str, is_awaited: bool) -> list[bytes] | str:
        """Returns the worker's messages, or how it was lost, since Ray would wrap an error."""
        if session not in self._workers:
            return "was replaced"
        try:
            return await self._workers[session].receive(is_awaited)
        except BackendLostError as error:
            if session in self._workers:
                self.stop()
            return str(error)
