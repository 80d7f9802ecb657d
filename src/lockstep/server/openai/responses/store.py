"""Stored responses. Each holds only its own items, and names the response that it follows."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import msgspec

from lockstep.errors import one_line
from lockstep.server.bodies import Json
from lockstep.server.errors import ApiError
from lockstep.server.openai.responses.database import open_database, transaction
from lockstep.server.wire import encode
from lockstep.sizes import format_size

Result = TypeVar("Result")

DEFAULT_MEMORY_SIZE = 256 << 20

_log = logging.getLogger("lockstep.server")


class History(NamedTuple):
    items: list[Json]
    size: int  # of their JSON


class Store:
    """Its database is used on one thread of its own, so that a slow disk holds up nothing else."""

    def __init__(self, path: str | None, size: int | None) -> None:
        self._database = open_database(path)
        self._is_file = path is not None
        self._size = size if self._is_file else size or DEFAULT_MEMORY_SIZE
        self._thread = ThreadPoolExecutor(1, "lockstep-store")
        self._has_evicted = False
        self._favoured: WeakKeyDictionary[object, str] = WeakKeyDictionary()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._database.close()

    def favour(self, id: str, request: object) -> None:
        """For as long as a request that continues this response lives, any other goes first."""
        self._favoured[request] = id

    async def check_room(self) -> None:
        """Before the work of answering. A file loses nothing, so when it is full it refuses."""
        if self._is_file and self._size is not None and await self._run(self._is_over_size):
            raise self._full("delete some responses")

    async def save(self, response: Json, inputs: Sequence[Json], own_ids: Collection[str]) -> None:
        """Of the inputs, a reference finds only `own_ids`: a client's ids may be anyone's."""
        favoured = list(self._favoured.values())

        def work() -> None:
            rest = {key: value for key, value in response.items() if key != "output"}
            number = self._database.execute(
                "INSERT INTO responses (id, previous_id, body) VALUES (?, ?, ?)",
                (response["id"], response["previous_response_id"], encode(rest).decode()),
            ).lastrowid
            for position, item in enumerate([*inputs, *response["output"]]):
                is_output = position >= len(inputs)
                id = item["id"] if is_output or item["id"] in own_ids else None
                self._database.execute(
                    "INSERT INTO items VALUES (?, ?, ?, ?, ?)",
                    (number, position, is_output, id, encode(item).decode()),
                )
            while not self._is_file and self._is_over_size():
                if not (self._evict([response["id"], *favoured]) or self._evict([response["id"]])):
                    raise self._full("start a new conversation, since this one fills it")

        await self._run(work, writes=True)

    async def response(self, id: str) -> Json:
        def work() -> Json:
            query = "SELECT number, body FROM responses WHERE id = ?"
            if (row := self._database.execute(query, (id,)).fetchone()) is None:
                raise self._missing(f"response {_quoted(id)}")
            query = "SELECT body FROM items WHERE response = ? AND is_output ORDER BY position"
            output = [_decode(body) for (body,) in self._database.execute(query, (row[0],))]
            return _decode(row[1]) | {"output": output}

        return await self._run(work)

    async def history(self, id: str, *, with_output: bool) -> History:
        """All that went into a response, from the start of its chain."""

        def work() -> History:
            bodies: list[str] = []
            query = (
                "SELECT body FROM items WHERE response = ? AND is_output <= ? "
                "ORDER BY position DESC"
            )
            for index, number in enumerate(self._chain(id)):
                rows = self._database.execute(query, (number, with_output or index > 0))
                bodies += [body for (body,) in rows]
            return History([_decode(body) for body in reversed(bodies)], sum(map(len, bodies)))

        return await self._run(work)

    async def items(self, ids: Iterable[str], max_size: int) -> History:
        def work() -> History:
            items, size = [], 0
            for id in ids:
                row = self._database.execute(
                    "SELECT body FROM items WHERE id = ?", (id,)
                ).fetchone()
                if row is None:
                    raise self._missing(f"item {_quoted(id)}")
                if (size := size + len(row[0])) > max_size:
                    message = f"the items that are referred to have more than {max_size} bytes"
                    raise ApiError(413, "too_large", f"{message} (--max-body-size)", param="input")
                items.append(_decode(row[0]))
            return History(items, size)

        return await self._run(work)

    async def delete(self, id: str) -> None:
        def work() -> None:
            if not self._database.execute("DELETE FROM responses WHERE id = ?", (id,)).rowcount:
                raise self._missing(f"response {_quoted(id)}")

        await self._run(work, writes=True)

    async def _run(self, work: Callable[[], Result], *, writes: bool = False) -> Result:
        def transact() -> Result:
            try:
                with transaction(self._database, writes=writes):
                    return work()
            except (sqlite3.Error, msgspec.DecodeError) as error:
                raise _failure(error) from None

        return await asyncio.get_running_loop().run_in_executor(self._thread, transact)

    def _chain(self, id: str) -> list[int]:
        """The latest first."""
        numbers: list[int] = []
        wanted: str | None = id
        query = "SELECT number, previous_id FROM responses WHERE id = ?"
        while wanted is not None:
            row = self._database.execute(query, (wanted,)).fetchone()
            if row is None:
                later = f", which {_quoted(id)} continues," if numbers else ""
                raise self._missing(f"response {_quoted(wanted)}{later}")
            if numbers and row[0] >= numbers[-1]:
                raise sqlite3.DatabaseError(f"{_quoted(id)} has an ancestor that is no older")
            numbers.append(row[0])
            wanted = row[1]
        return numbers

    def _is_over_size(self) -> bool:
        (used,) = self._database.execute(
            "SELECT (page_count - freelist_count) * page_size "
            "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        ).fetchone()
        return self._size is not None and used > self._size

    def _evict(self, spared: list[str]) -> bool:
        """The oldest response that none continues, so that what stays has its whole chain."""
        if not self._database.execute(
            """DELETE FROM responses WHERE number = (
                SELECT number FROM responses AS old
                WHERE id NOT IN (SELECT value FROM json_each(?))
                AND NOT EXISTS (SELECT 1 FROM responses WHERE previous_id = old.id)
                ORDER BY number LIMIT 1
            )""",
            (encode(spared).decode(),),
        ).rowcount:
            return False
        if not self._has_evicted:
            self._has_evicted = True
            _log.warning("stored responses have reached --store-size; from now on the oldest go")
        return True

    def _missing(self, what: str) -> ApiError:
        causes = "it was deleted, or never stored"
        if not self._is_file:
            causes += ", or lost to a restart or to --store-size (--store FILE keeps them all)"
        return ApiError(404, "not_found", f"the {what} is not in the store: {causes}")

    def _full(self, remedy: str) -> ApiError:
        return _no_room(f"is at its limit of {format_size(self._size or 0)} (--store-size)", remedy)


def _quoted(id: str) -> str:
    """Whole if it could be one of ours, since a client may have no other way to learn it."""
    return repr(id[:64])


def _decode(body: str) -> Json:
    return msgspec.json.decode(body, type=Json)


def _no_room(state: str, remedy: str) -> ApiError:
    message = f"the store {state}; send `store: false`, or {remedy}"
    # Without the header, OpenAI's clients would have the answer generated twice more.
    return ApiError(507, "store_full", message, headers={"x-should-retry": "false"})


def _failure(error: Exception) -> ApiError:
    _log.error("the store of responses failed: %s", one_line(error))
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
        return _no_room("has filled its disk", "make room there")
    return ApiError(500, "store", f"the store of responses failed: {one_line(error)}")
