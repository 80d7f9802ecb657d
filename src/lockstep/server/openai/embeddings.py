"""Answers `/v1/embeddings`, and `/v1/rerank` in the form that Cohere, Jina and vLLM share."""

import base64
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NotRequired

from pydantic import SkipValidation
from starlette.responses import Response
from typing_extensions import TypedDict

from lockstep.api.embedding import Embedding, VectorReader, Vectors
from lockstep.base.errors import naming_prompt
from lockstep.server import costs
from lockstep.server.bodies import Body, Json
from lockstep.server.choices import check_counts
from lockstep.server.errors import invalid
from lockstep.server.exchange import Exchange
from lockstep.server.fields import Fields
from lockstep.server.openai.common import pick_model
from lockstep.server.openai.completions import as_batch
from lockstep.server.recording.entry import Transcript
from lockstep.server.routes import Route
from lockstep.server.wire import json_pieces


class _Body(Body):
    model: str | None = None
    truncate: bool | int | None = None
    cache_salt: SkipValidation[str | None] = None


class EmbeddingBody(_Body):
    input: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    user: str | None = None


class RerankBody(_Body):
    query: str
    documents: SkipValidation[list[str | dict[str, str]]]
    top_n: int | None = None
    return_documents: bool | None = None


class Embedded(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, str]]


class _Envelope(TypedDict):
    object: Literal["list"]
    model: str
    system_fingerprint: str
    usage: dict[str, int]


class EmbeddingList(_Envelope):
    data: list[Embedded]


class Ranking(_Envelope):
    results: list[Ranked]


class _Answer(ABC):
    """One request, checked and tokenised, and the writing of its answer."""

    PATH: ClassVar[str]

    def _prepare(
        self,
        exchange: Exchange,
        embedding: Embedding,
        inputs: Sequence[object],
        readers_for: Callable[[Sequence[object]], list[VectorReader]],
    ) -> None:
        service, self._embedding = exchange.service, embedding
        check_counts(service.settings, len(inputs), 1)
        exchange.memory.take(len(inputs) * costs.of_vector(service.model))
        self.readers = readers_for(inputs)
        count = sum(len(reader.request.prompt) for reader in self.readers)
        exchange.memory.take(costs.TOKEN_ID * count)
        for index, reader in enumerate(self.readers):
            with naming_prompt(index, len(inputs)):
                service.check_input_length(reader.request.prompt)
        self._envelope = _Envelope(
            object="list",
            model=service.model_name,
            system_fingerprint=service.model.fingerprint,
            usage={"prompt_tokens": count, "total_tokens": count},
        )

    def whole(self, results: list[bytes]) -> Json:
        return {**self._envelope, **self._describe(self._embedding.array(results))}

    def transcribe(self, results: list[bytes]) -> bytes:
        return b"".join(json_pieces(self.whole(results)))

    @abstractmethod
    def _describe(self, vectors: Vectors) -> Json: ...


class _Embeddings(_Answer):
    PATH, FIELDS = "/v1/embeddings", Fields(EmbeddingBody.model_fields)

    def __init__(self, exchange: Exchange, values: Json) -> None:
        exchange.check_fields(self.FIELDS, values)
        body = EmbeddingBody.read(values)
        self._is_base64 = body.encoding_format == "base64"
        own = _embedding(exchange, body, prompt_name=body.prompt_name, dimensions=body.dimensions)
        self._prepare(exchange, own, as_batch(body.input, "input"), own.of_texts)

    def _describe(self, vectors: Vectors) -> Json:
        rows = (
            base64.b64encode(x.data).decode() if self._is_base64 else x.tolist() for x in vectors
        )
        each = (Embedded(object="embedding", index=i, embedding=x) for i, x in enumerate(rows))
        return {"data": each}


class _Reranking(_Answer):
    PATH, FIELDS = "/v1/rerank", Fields(RerankBody.model_fields)

    def __init__(self, exchange: Exchange, values: Json) -> None:
        exchange.check_fields(self.FIELDS, values)
        body = self._body = RerankBody.read(values)
        if not (isinstance(body.documents, list) and body.documents):
            raise invalid("documents must be a list of at least one text", "documents")
        if (body.top_n or 0) < 0:
            raise invalid(f"top_n cannot be negative, and is {body.top_n}", "top_n")
        self._texts: list[Any] = [
            x.get("text") if isinstance(x, dict) else x for x in body.documents
        ]
        own = _embedding(exchange, body, is_reranking=True)
        self._prepare(exchange, own, self._texts, functools.partial(own.of_pairs, body.query))

    def _describe(self, vectors: Vectors) -> Json:
        results = [Ranked(index=i, relevance_score=x) for i, (x,) in enumerate(vectors.tolist())]
        results.sort(key=lambda result: -result["relevance_score"])
        for result in results if self._body.return_documents else ():
            result["document"] = {"text": self._texts[result["index"]]}
        return {"results": results[: self._body.top_n or None]}


def _embedding(exchange: Exchange, body: _Body, **options: Any) -> Embedding:
    service = exchange.service
    pick_model(exchange, body.model)
    options |= {"cache_salt": exchange.cache_salt(body.cache_salt)}
    return Embedding(service.model, service.builder, truncate=body.truncate or False, **options)


async def _respond(exchange: Exchange, prepare: Callable[[Exchange, Json], _Answer]) -> Response:
    values = await exchange.json()
    exchange.take_place()
    answer = await exchange.offload(lambda: prepare(exchange, values))
    exchange.record(Transcript(answer.PATH, answer.readers, answer.transcribe))
    results = await exchange.start(answer.readers).results()
    return await exchange.offload(lambda: exchange.respond(answer.whole(results)))


async def embeddings(exchange: Exchange) -> Response:
    return await _respond(exchange, _Embeddings)


async def rerank(exchange: Exchange) -> Response:
    return await _respond(exchange, _Reranking)


ROUTES = [
    Route("POST", _Embeddings.PATH, embeddings, "Embed texts", EmbeddingBody, EmbeddingList),
    Route("POST", _Reranking.PATH, rerank, "Rank documents for a query", RerankBody, Ranking),
]
PATHS = tuple(route.path for route in ROUTES)
