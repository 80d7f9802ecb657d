"""Stored responses. Each holds only its own items, and names the response that it follows."""

import asyncio
import contextlib
import errno
import logging
import sqlite3
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import msgspec

from lockstep.base.errors import one_line
from lockstep.base.sizes import format_size
from lockstep.server import costs
from lockstep.server.bodies import Json
from lockstep.server.errors import ApiError
from lockstep.server.memory import Share
from lockstep.server.openai.responses.database import Reserve, open_database, transaction
from lockstep.server.wire import encode

Result = TypeVar("Result")

DEFAULT_MEMORY_SIZE = 256 << 20

_BUSY_SECONDS = 0.02  # between two tries while another program writes to the file
_ROW_BYTES = 200  # what a row takes beside its body, with its index entries
# Responses stored by release 0.1.0 have no caller, and are open to whoever has their id.
_IS_CALLERS = "coalesce(caller = :caller, TRUE)"

_log = logging.getLogger("lockstep.server")


class History(NamedTuple):
    items: list[Json]
    size: int  # of their JSON


class Store:
    """The stored responses. SQLite runs on its own thread, so a slow disk holds up nothing else."""

    def __init__(self, path: str | None, size: int | None) -> None:
        self._database = open_database(path)
        self._is_file = path is not None
        self._size = size if self._is_file else size or DEFAULT_MEMORY_SIZE
        self._thread = ThreadPoolExecutor(1, "lockstep-store")
        self._has_evicted = False
        self._protected: WeakKeyDictionary[object, str] = WeakKeyDictionary()
        self._reserve = None if path is None else Reserve(path)
        with contextlib.suppress(OSError):  # each save tries again
            self._keep_reserve(self._size_of_largest())

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._database.close()

    def protect(self, id: str, request: object) -> None:
        """Has this response evicted last, for as long as `request`, which continues it, lives."""
        self._protected[request] = id

    async def check_room(self) -> None:
        """Refuses a request before it is answered if the file is full. A file never evicts."""
        if self._is_file and self._size is not None and await self._run(self._is_over_size):
            raise self._full("delete some responses")

    async def save(
        self, caller: str, response: Json, inputs: Sequence[Json], own_ids: Collection[str]
    ) -> None:
        """Stores a response. Only inputs in `own_ids` can be referred to, as others may clash."""
        protected = list(self._protected.values())

        def work() -> None:
            rest = encode({key: value for key, value in response.items() if key != "output"})
            items = [*inputs, *response["output"]]
            bodies = list(map(encode, items))
            self._keep_reserve(sum(len(body) + _ROW_BYTES for body in [rest, *bodies]))
            number = self._database.execute(
                "INSERT INTO responses (id, previous_id, body, caller) VALUES (?, ?, ?, ?)",
                (response["id"], response["previous_response_id"], rest.decode(), caller),
            ).lastrowid
            for position, (item, body) in enumerate(zip(items, bodies, strict=True)):
                is_output = position >= len(inputs)
                id = item["id"] if is_output or item["id"] in own_ids else None
                self._database.execute(
                    "INSERT INTO items VALUES (?, ?, ?, ?, ?)",
                    (number, position, is_output, id, body.decode()),
                )
            while not self._is_file and self._is_over_size():
                if not (self._evict([response["id"], *protected]) or self._evict([response["id"]])):
                    raise self._full("start a new conversation, since this one fills it")

        await self._run(work, writes=True)

    async def response(self, caller: str, id: str, memory: Share) -> Json:
        def work() -> Json:
            query = f"SELECT number, body FROM responses WHERE id = :id AND {_IS_CALLERS}"
            if (row := self._find(query, caller, id)) is None:
                raise self._missing(f"response {_quoted(id)}")
            query = "SELECT body FROM items WHERE response = ? AND is_output ORDER BY position"
            output = [_decode(body, memory) for (body,) in self._database.execute(query, (row[0],))]
            return _decode(row[1], memory) | {"output": output}

        return await self._run(work)

    async def history(self, caller: str, id: str, memory: Share, *, with_output: bool) -> History:
        """Returns all items that went into a response, from the start of its chain."""

        def work() -> History:
            items, size = [], 0
            query = (
                "SELECT body FROM items WHERE response = ? AND is_output <= ? "
                "ORDER BY position DESC"
            )
            for index, number in enumerate(self._chain(caller, id)):
                rows = self._database.execute(query, (number, with_output or index > 0))
                for (body,) in rows:
                    items.append(_decode(body, memory))
                    size += len(body)
            return History(items[::-1], size)

        return await self._run(work)

    async def items(self, caller: str, ids: Iterable[str], memory: Share, max_size: int) -> History:
        def work() -> History:
            items, size = [], 0
            query = (
                "SELECT items.body FROM items JOIN responses ON number = response "
                f"WHERE items.id = :id AND {_IS_CALLERS}"
            )
            for id in ids:
                if (row := self._find(query, caller, id)) is None:
                    raise self._missing(f"item {_quoted(id)}")
                if (size := size + len(row[0])) > max_size:
                    message = f"the items that are referred to have more than {max_size} bytes"
                    raise ApiError(413, "too_large", f"{message} (--max-body-size)", param="input")
                items.append(_decode(row[0], memory))
            return History(items, size)

        return await self._run(work)

    async def delete(self, caller: str, id: str) -> None:
        def work() -> None:
            query = f"SELECT number FROM responses WHERE id = :id AND {_IS_CALLERS}"
            if (row := self._find(query, caller, id)) is None:
                raise self._missing(f"response {_quoted(id)}")
            if self._reserve is not None:
                self._reserve.release()
            self._database.execute("DELETE FROM responses WHERE number = ?", row)

        await self._run(work, writes=True)
        with contextlib.suppress(OSError):  # each save tries again
            await asyncio.wrap_future(self._thread.submit(self._keep_reserve, 0))

    async def _run(self, work: Callable[[], Result], *, writes: bool = False) -> Result:
        """Runs `work` in a transaction, and retries while another program writes to the file."""

        def transact() -> Result:
            with transaction(self._database, writes=writes):
                return work()

        while True:
            try:
                return await asyncio.wrap_future(self._thread.submit(transact))
            except (sqlite3.Error, msgspec.DecodeError, OSError) as error:
                if _code_of(error) != sqlite3.SQLITE_BUSY:
                    raise _failure(error) from None
            await asyncio.sleep(_BUSY_SECONDS)

    def _find(self, query: str, caller: str, id: str) -> Any:
        return self._database.execute(query, {"caller": caller, "id": id}).fetchone()

    def _keep_reserve(self, response_bytes: int) -> None:
        if self._reserve is not None:
            self._reserve.keep(response_bytes)

    def _size_of_largest(self) -> int:
        size = f"length(CAST(body AS BLOB)) + {_ROW_BYTES}"
        of_items = f"SELECT total({size}) FROM items WHERE response = number"
        query = f"SELECT max({size} + ({of_items})) FROM responses"
        return int(self._database.execute(query).fetchone()[0] or 0)

    def _chain(self, caller: str, id: str) -> list[int]:
        """Returns the row numbers of a response and its ancestors, the latest first."""
        numbers: list[int] = []
        wanted: str | None = id
        query = f"SELECT number, previous_id FROM responses WHERE id = :id AND {_IS_CALLERS}"
        while wanted is not None:
            row = self._find(query, caller, wanted)
            if row is None:
                later = f", which {_quoted(id)} continues," if numbers else ""
                raise self._missing(f"response {_quoted(wanted)}{later}")
            if numbers and row[0] >= numbers[-1]:
                raise sqlite3.DatabaseError("a response has an ancestor that is no older")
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
        """Deletes the oldest response that no other continues, or returns False if none can go."""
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
        causes = "it was deleted, or never stored, or stored with other credentials"
        if not self._is_file:
            causes += ", or lost to a restart or to --store-size (--store FILE keeps them all)"
        return ApiError(404, "not_found", f"the {what} is not in the store: {causes}")

    def _full(self, remedy: str) -> ApiError:
        return _no_room(f"is at its limit of {format_size(self._size or 0)} (--store-size)", remedy)


def _quoted(id: str) -> str:
    """Quotes an id in full if it could be ours, since a client may not know it otherwise."""
    return repr(id[:64])


def _decode(body: str, memory: Share) -> Json:
    memory.take(costs.of_parsing(data := body.encode()))
    return msgspec.json.decode(data, type=Json)


def _no_room(state: str, remedy: str) -> ApiError:
    message = f"the store {state}; send `store: false`, or {remedy}"
    # Without the header, OpenAI's clients would have the answer generated twice more.
    return ApiError(507, "store_full", message, headers={"x-should-retry": "false"})


def _code_of(error: Exception) -> int:
    """Returns SQLite's primary result code."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return sqlite3.SQLITE_FULL
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _failure(error: Exception) -> ApiError:
    _log.error("the store of responses failed: %s", one_line(error))
    if _code_of(error) == sqlite3.SQLITE_FULL:
        return _no_room("has filled its disk", "make room there")
    return ApiError(500, "store", f"the store of responses failed: {one_line(error)}")
