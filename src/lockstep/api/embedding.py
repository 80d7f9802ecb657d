"""Turns texts into requests for their vectors: embeddings, or a reranker's scores."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from lockstep.api.requests import RequestBuilder
from lockstep.base.checks import Checker, shown
from lockstep.base.errors import ContextError, RequestError, naming_prompt
from lockstep.engine.request import Request, Update
from lockstep.loading.model import Model
from lockstep.text.tokenizers.from_json import JsonTokenizer

Vectors = NDArray[np.float32]

_GROUP_CHARS = 32_000

_check = Checker(RequestError)


class VectorReader:
    def __init__(self, request: Request) -> None:
        self.request = request

    def read(self, update: Update) -> bytes:
        return update.vector

    def is_last(self, piece: bytes) -> bool:
        return True

    def join(self, pieces: Sequence[bytes]) -> bytes:
        return pieces[0]


class Embedding:
    """One call's options. It makes each text's request, and then the array of the results."""

    def __init__(
        self,
        model: Model,
        builder: RequestBuilder,
        *,
        is_reranking: bool = False,
        truncate: bool | int = False,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        cache_salt: bytes = b"",
    ) -> None:
        """A number for `truncate` is the most tokens to keep."""
        embedder, context = model.embedder, model.full_context
        if embedder is None or embedder.is_reranker != is_reranking:
            wanted = "reranker (a cross-encoder)" if is_reranking else "model for embeddings"
            raise RequestError(f"this needs a {wanted}, and the loaded one {model.job}")
        assert isinstance(model.tokenizer, JsonTokenizer)
        self._embedder, self._builder, self._tokenizer = embedder, builder, model.tokenizer
        self._cache_salt, self._cuts = cache_salt, truncate is not False
        self._frame = model.tokenizer.frame(1 + is_reranking)
        num_special = sum(map(len, self._frame))
        self._limit = context
        if not isinstance(truncate, bool):
            self._limit = _check.integer("truncate", truncate, num_special + 1, context)
        self._room = max(0, self._limit - num_special)
        self._prompt = embedder.default_prompt
        if prompt_name is not None:
            if _check.text("prompt_name", prompt_name) not in embedder.prompts:
                known = ", ".join(map(shown, embedder.prompts)) or "none"
                raise RequestError(f"the model has no prompt {shown(prompt_name)}; it has {known}")
            self._prompt = embedder.prompts[prompt_name]
        self.size = embedder.size
        if dimensions is not None:
            self.size = _check.integer("dimensions", dimensions, 1, embedder.size)

    def of_texts(self, inputs: Sequence[object]) -> list[VectorReader]:
        """Token ids are taken as they are, with no prompt and no special tokens added."""
        before, after = self._frame

        def checked(one: object) -> str | list[int]:
            if isinstance(one, str):
                return self._checked(self._prompt + one)
            return self._builder.token_ids(
                "a token id", _check.items("an input that is not text", one)
            )

        readers = []
        for index, ids in enumerate(self._encoded(inputs, checked)):
            if isinstance(inputs[index], str):
                ids = before + ids[: self._room if self._cuts else None] + after
            with naming_prompt(index, len(inputs)):
                readers.append(self._reader(ids[: self._limit] if self._cuts else ids))
        return readers

    def of_pairs(self, query: object, documents: Sequence[object]) -> list[VectorReader]:
        before, between, after = self._frame
        (query_ids,) = self._encoded(
            [self._prompt + _check.text("the query", query)], self._checked
        )
        readers = []
        for index, ids in enumerate(self._encoded(documents, self._checked)):
            first, second = (
                _cut_longer(query_ids, ids, self._room) if self._cuts else (query_ids, ids)
            )
            start = before + first + between
            with naming_prompt(index, len(documents)):
                readers.append(self._reader(start + second + after, len(start)))
        return readers

    def array(self, results: Sequence[bytes]) -> Vectors:
        """Returns a row for each result. A vector of length 1 that is shortened stays so."""
        rows = np.frombuffer(bytearray().join(results), np.float32).reshape(-1, self._embedder.size)
        if self.size == self._embedder.size:
            return rows
        wide = rows[:, : self.size].astype(np.float64)
        if self._embedder.is_normalized:
            # NumPy's own sums take an order that depends on the CPU.
            lengths = [math.sqrt(math.fsum(row)) or 1 for row in (wide * wide).tolist()]
            wide /= np.array(lengths)[:, None]
        return wide.astype(np.float32)

    def _encoded(
        self, inputs: Sequence[object], checked: Callable[[object], str | list[int]]
    ) -> Iterator[list[int]]:
        """Tokenises some texts at a time, since that takes many times their size in memory."""
        group: list[str | list[int]] = []
        num_chars = 0
        for index, one in enumerate(inputs):
            with naming_prompt(index, len(inputs)):
                group.append(checked(one))
            num_chars += len(group[-1])
            if num_chars > _GROUP_CHARS or index == len(inputs) - 1:
                # In a pair, special tokens mark where each text ends, so none may come from a text.
                texts = [x for x in group if isinstance(x, str)]
                ids = iter(self._tokenizer.encode_many(texts, is_plain=self._embedder.is_reranker))
                yield from (next(ids) if isinstance(x, str) else x for x in group)
                group, num_chars = [], 0

    def _checked(self, given: object) -> str:
        text = _check.text("a text", given)
        self._builder.check_text_length(text, may_be_cut=self._cuts)
        return text.lower() if self._embedder.lowercases else text

    def _reader(self, ids: list[int], second_start: int = 0) -> VectorReader:
        if len(ids) > self._limit:
            raise ContextError(
                f"the input has {len(ids)} tokens, and the model takes {self._limit}; "
                "split it, or set truncate to have its end cut off"
            )
        return VectorReader(self._builder.pooled(ids, second_start, self._cache_salt))


def _cut_longer(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    """The shorter text loses nothing unless it takes more than half of the room."""
    shorter = min(len(first), len(second), room // 2)
    if len(first) <= len(second):
        return first[:shorter], second[: room - shorter]
    return first[: room - shorter], second[:shorter]
