"""Turns texts into requests for their vectors: embeddings, or a reranker's scores."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from lockstep.api.requests import RequestBuilder
from lockstep.base.checks import Checker, shown
from lockstep.base.errors import ContextError, RequestError
from lockstep.engine.request import Request, Update
from lockstep.loading.model import Model
from lockstep.text.tokenizers.from_json import JsonTokenizer

Vectors = NDArray[np.float32]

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
        self._num_special = sum(map(len, self._frame))
        self._limit = context
        if not isinstance(truncate, bool):
            self._limit = _check.integer("truncate", truncate, self._num_special + 1, context)
        self._prompt = embedder.default_prompt
        if prompt_name is not None:
            if _check.text("prompt_name", prompt_name) not in embedder.prompts:
                known = ", ".join(map(shown, embedder.prompts)) or "none"
                raise RequestError(f"the model has no prompt {shown(prompt_name)}; it has {known}")
            self._prompt = embedder.prompts[prompt_name]
        self.size = embedder.size
        if dimensions is not None:
            self.size = _check.integer("dimensions", dimensions, 1, embedder.size)

    def of_text(self, text: object) -> VectorReader:
        """Token ids are taken as they are, with no prompt and no special tokens added."""
        if not isinstance(text, str):
            ids = self._builder.token_ids(
                "a token id", _check.items("an input that is not text", text)
            )
            return self._reader(ids[: self._limit] if self._cuts else ids)
        before, after = self._frame
        ids = self._tokenizer.encode(self._checked(self._prompt + text), add_special_tokens=False)
        if self._cuts:
            del ids[max(0, self._limit - self._num_special) :]
        return self._reader(before + ids + after)

    def pairs_with(self, query: object) -> Callable[[object], VectorReader]:
        """Neither text of a pair can hold a special token, since those mark where each one ends."""

        def encode(text: str) -> list[int]:
            return self._tokenizer.encode_plain(self._checked(text), at_start=True)

        query_ids = encode(self._prompt + _check.text("the query", query))
        before, between, after = self._frame

        def of_document(document: object) -> VectorReader:
            first, second = query_ids, encode(_check.text("a document", document))
            if self._cuts:
                first, second = _cut_longer(first, second, max(0, self._limit - self._num_special))
            start = before + first + between
            return self._reader(start + second + after, len(start))

        return of_document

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

    def _checked(self, text: str) -> str:
        self._builder.check_text_length(text, may_be_cut=self._cuts)
        text = _check.text("a text", text)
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
