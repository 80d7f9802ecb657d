"""The asyncio API. Tokenising happens off the event loop, and cancelling a task frees its pages."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Self

from lockstep.api.answers import Piece
from lockstep.api.base import BaseLLM, Conversations, Params, Prompt, Prompts
from lockstep.api.call import Call
from lockstep.api.embedding import Vectors
from lockstep.api.params import SamplingParams
from lockstep.api.results import Beam, Completion, PromptScores
from lockstep.api.tools import Tools
from lockstep.engine.request import Update
from lockstep.text.conversation import Message


class AsyncLLM(BaseLLM):
    """The asyncio form of `LLM`. Loading blocks, so create it at start-up or in a thread."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def generate(self, prompts: Prompts, params: Params = None) -> list[Completion]:
        return await self._finish(lambda: self._generation(prompts, params))

    async def chat(
        self,
        messages: Conversations,
        params: Params = None,
        *,
        tools: Tools = None,
        tool_choice: str = "auto",
    ) -> list[Completion]:
        return await self._finish(lambda: self._chatting(messages, params, tools, tool_choice))

    async def stream(
        self, prompt: Prompt | Sequence[Message], params: SamplingParams | None = None
    ) -> AsyncGenerator[Completion, None]:
        call = await asyncio.to_thread(self._streaming, prompt, params)
        async with contextlib.aclosing(_run(call)) as pieces:
            async for piece in pieces:
                yield piece

    async def score(self, prompts: Prompts, *, logprobs: int = 0) -> list[PromptScores]:
        return await self._finish(lambda: self._scoring(prompts, logprobs))

    async def beam_search(
        self,
        prompts: Prompts,
        width: int,
        *,
        max_tokens: int = 64,
        length_penalty: float = 1.0,
        stop_token_ids: Sequence[int] = (),
        ignore_eos: bool = False,
    ) -> list[Beam]:
        results = await self._finish(
            lambda: self._searching(
                prompts, width, max_tokens, length_penalty, stop_token_ids, ignore_eos
            )
        )
        return [beam for beams in results for beam in beams]

    async def embed(
        self,
        texts: Prompts,
        *,
        truncate: bool | int = False,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Vectors:
        embedding, call = await asyncio.to_thread(
            self._embedding,
            texts,
            truncate=truncate,
            prompt_name=prompt_name,
            dimensions=dimensions,
        )
        return embedding.array(await _results(call))

    async def rerank(
        self, query: str, documents: Sequence[str], *, truncate: bool | int = False
    ) -> Vectors:
        embedding, call = await asyncio.to_thread(self._reranking, query, documents, truncate)
        return embedding.array(await _results(call)).ravel()

    async def load_weights(self, path: str | os.PathLike[str]) -> str:
        return await asyncio.to_thread(self._update, path)

    async def _finish(self, prepare: Callable[[], Call[Piece]]) -> list[Piece]:
        return await _results(await asyncio.to_thread(prepare))


async def _results(call: Call[Piece]) -> list[Piece]:
    async for _ in _run(call):
        pass
    return call.results()


async def _run(call: Call[Piece]) -> AsyncGenerator[Piece, None]:
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[list[Update]] = asyncio.Queue()

    def deliver(updates: list[Update]) -> None:
        try:
            loop.call_soon_threadsafe(inbox.put_nowait, updates)
        except RuntimeError:  # the loop has closed, so no one is listening
            call.cancel()

    try:
        call.start(deliver)
        while not call.is_done:
            for piece in call.read(await inbox.get()):
                yield piece
    finally:
        call.cancel()
    call.raise_errors()
