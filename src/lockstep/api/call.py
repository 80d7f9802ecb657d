"""The requests of one API call, from their submission to their last update."""

from collections.abc import Callable, Sequence
from typing import Generic

from msgspec.structs import replace

from lockstep.api.answers import Piece, Reader
from lockstep.base.errors import CacheTooSmallError, GenerationError
from lockstep.engine.handle import EngineHandle, Sink
from lockstep.engine.request import Update

# Pieces are joined in groups of this size, which cuts their memory to a quarter.
_PIECES_PER_JOIN = 32


class Call(Generic[Piece]):
    """The requests of one API call. It never blocks, so `LLM` and `AsyncLLM` both use it."""

    def __init__(
        self, engine: EngineHandle, readers: Sequence[Reader[Piece]], *, keeps_pieces: bool = True
    ) -> None:
        """Prepares the call. Unless it `keeps_pieces`, they are only returned by `read`."""
        self._keeps_pieces = keeps_pieces
        self._engine = engine
        self._readers = {reader.request.id: reader for reader in readers}
        self._pieces: dict[int, list[Piece]] = {id: [] for id in self._readers}
        self._num_joined = dict.fromkeys(self._readers, 0)  # leading pieces that are joined groups
        self._unfinished = set(self._readers)
        self._errors: dict[int, GenerationError] = {}
        self.on_end: Callable[[], object] = lambda: None  # called by `cancel`

    @property
    def is_done(self) -> bool:
        return not self._unfinished

    @property
    def num_unfinished(self) -> int:
        return len(self._unfinished)

    @property
    def pieces(self) -> list[list[Piece]]:
        """Returns each reader's pieces so far."""
        return list(self._pieces.values())

    def awaits(self, request_id: int) -> bool:
        return request_id in self._unfinished

    def start(self, sink: Sink) -> None:
        self._engine.submit([reader.request for reader in self._readers.values()], sink)

    def cancel(self) -> None:
        if self._unfinished:
            self._engine.cancel(self._unfinished)
        self.on_end()

    def read(self, updates: list[Update]) -> list[Piece]:
        pieces = []
        for update in updates:
            id = update.request_id
            if id not in self._unfinished:  # the engine ran on past a stop string
                continue
            if update.error is not None:
                self._errors[id] = GenerationError(update.error)
                self._unfinished.remove(id)
                continue
            reader = self._readers[id]
            is_cut = update.finish_reason == "length" and reader.request.cache_limit is not None
            # Its last tokens may still hold a stop string.
            piece = reader.read(replace(update, finish_reason=None) if is_cut else update)
            pieces.append(piece)
            if self._keeps_pieces:
                self._keep(id, piece)
            if reader.is_last(piece):
                self._unfinished.remove(id)
                if not update.is_final:
                    self._engine.cancel([id])
            elif is_cut:
                why = reader.request.cache_limit
                self._errors[id] = CacheTooSmallError(f"the answer would go on, but {why}")
                self._unfinished.remove(id)
        return pieces

    def _keep(self, id: int, piece: Piece) -> None:
        reader, own, start = self._readers[id], self._pieces[id], self._num_joined[id]
        own.append(piece)
        if len(own) - start == _PIECES_PER_JOIN or reader.is_last(piece):
            own[start:] = [reader.join(own[start:])]
            self._num_joined[id] += 1

    def results(self) -> list[Piece]:
        """Returns the whole answers, in order."""
        return [reader.join(self._pieces[id]) for id, reader in self._readers.items()]

    def raise_errors(self) -> None:
        """Raises the first failure of a finished call, with the answers that did not fail."""
        if not self._errors:
            return
        first = min(self._errors)
        message = str(self._errors[first])
        if len(self._readers) > 1:
            message = (
                f"{len(self._errors)} of {len(self._readers)} requests failed, "
                f"first the one at index {list(self._readers).index(first)}: {message}"
            )
        others = [
            None if id in self._errors or not self._keeps_pieces else reader.join(self._pieces[id])
            for id, reader in self._readers.items()
        ]
        raise type(self._errors[first])(message, others)
