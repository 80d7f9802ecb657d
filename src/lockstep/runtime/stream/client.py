"""The client of `lockstep serve --stream-bind`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from lockstep.base.checks import Checker
from lockstep.base.errors import OptionError, RequestError, one_line
from lockstep.runtime.stream.chunks import Chunk, read_frame
from lockstep.runtime.stream.connection import Connection, StreamError
from lockstep.runtime.stream.endpoints import check_key, parse_endpoint
from lockstep.runtime.stream.frames import VERSION, ServerInfo

if TYPE_CHECKING:
    from lockstep.api.params import SamplingParams

_MAX_TIMEOUT_SECONDS = 1_000_000  # ZeroMQ counts milliseconds in 31 bits


class Client:
    """One connection, for one thread at a time. Closing it cancels what is not done."""

    def __init__(self, endpoint: str, *, api_key: str | None = None, timeout: float = 60) -> None:
        """Connects. The server may be silent for `timeout` s; at work, it sends every second."""
        parse_endpoint("endpoint", endpoint)
        key = None if api_key is None else check_key(api_key)
        timeout = Checker(OptionError).number(
            "timeout", timeout, 0, _MAX_TIMEOUT_SECONDS, above_low=True
        )
        self._ids = itertools.count()
        self._next_seqs: dict[int, int] = {}  # of the submissions that are not done
        self._connection = Connection(endpoint, key, timeout)
        try:
            self._connection.send(_encode("hello"))
            if (server := self._receive()[0]) is None:
                raise StreamError(f"what listens at {endpoint} is not a Lockstep stream")
        except BaseException:
            self.close()
            raise
        self.server: ServerInfo = server

    def submit(
        self,
        prompt: str | Sequence[int] | NDArray[np.integer[Any]] | Sequence[Mapping[str, Any]],
        params: "SamplingParams | None" = None,
        *,
        beam_width: int | None = None,
        length_penalty: float | None = None,
        cache_salt: str | None = None,
    ) -> int:
        """Sends a text, token ids or a conversation, and returns the id that its chunks have.

        It waits for no answer: if the server refuses, the submission's only chunk says why.
        """
        if params is not None and not is_dataclass(params):
            raise Checker(RequestError).refuse("params", "a SamplingParams", params)
        id = next(self._ids)
        data = _encode(
            "submit",
            id=id,
            prompt=prompt,
            params=params,
            beam_width=beam_width,
            length_penalty=length_penalty,
            cache_salt=cache_salt,
        )
        if len(data) > (limit := self.server.max_message_size):
            raise RequestError(
                f"the submission has {len(data)} bytes, and the server's limit is {limit} "
                "(--max-body-size)"
            )
        self._connection.send(data)
        self._next_seqs[id] = 0
        return id

    def cancel(self, id: int) -> None:
        """Cancels a submission. Chunks on their way still arrive, and then one that is done."""
        if id in self._next_seqs:
            self._connection.send(_encode("cancel", id=id))

    def frames(self) -> Iterator[list[Chunk]]:
        """Yields each frame's chunks, until every submission is done.

        The loop may submit and cancel. If it is left early, the next one goes on from there.
        """
        while self._next_seqs:
            if chunks := self._receive()[1]:
                yield chunks

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _receive(self) -> tuple[ServerInfo | None, list[Chunk]]:
        try:
            server, chunks = read_frame(self._connection.receive())
            for chunk in chunks:
                if self._next_seqs.pop(chunk.id, None) != chunk.seq:
                    raise StreamError(f"entry {chunk.seq} of submission {chunk.id} is out of turn")
                if not chunk.done:
                    self._next_seqs[chunk.id] = chunk.seq + 1
        except StreamError:
            self.close()
            raise
        return server, chunks


def _encode(type: str, **values: object) -> bytes:
    try:
        return msgspec.msgpack.encode({"version": VERSION, "type": type} | values, enc_hook=_plain)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise RequestError(f"the submission cannot be sent: {one_line(error)}") from None


def _plain(value: object) -> object:
    if hasattr(value, "tolist"):  # an array, a tensor, or one of their numbers
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")
