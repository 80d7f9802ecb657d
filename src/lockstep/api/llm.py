"""The blocking API."""

import os
import queue
from collections.abc import Generator, Sequence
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


class LLM(BaseLLM):
    """A loaded model. Threads may share one; their requests are batched together."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def generate(self, prompts: Prompts, params: Params = None) -> list[Completion]:
        """Continues each prompt, given as text or ids. A prompt's `n` answers are adjacent."""
        return self._finish(self._generation(prompts, params))

    def chat(
        self,
        messages: Conversations,
        params: Params = None,
        *,
        tools: Tools = None,
        tool_choice: str = "auto",
    ) -> list[Completion]:
        """Answers a conversation, or each of a list of them. docs/python.md describes `tools`."""
        return self._finish(self._chatting(messages, params, tools, tool_choice))

    def stream(
        self, prompt: Prompt | Sequence[Message], params: SamplingParams | None = None
    ) -> Generator[Completion, None, None]:
        """Yields the answer to a prompt or a conversation in pieces.

        Closing or dropping the generator cancels the request.
        """
        return self._run(self._streaming(prompt, params))

    def score(self, prompts: Prompts, *, logprobs: int = 0) -> list[PromptScores]:
        """Returns the logprob of each token of each prompt, with `logprobs` alternatives."""
        return self._finish(self._scoring(prompts, logprobs))

    def beam_search(
        self,
        prompts: Prompts,
        width: int,
        *,
        max_tokens: int = 64,
        length_penalty: float = 1.0,
        stop_token_ids: Sequence[int] = (),
        ignore_eos: bool = False,
    ) -> list[Beam]:
        """Returns the `width` best answers to each prompt, prompt by prompt and best first."""
        call = self._searching(
            prompts, width, max_tokens, length_penalty, stop_token_ids, ignore_eos
        )
        return [beam for beams in self._finish(call) for beam in beams]

    def embed(
        self,
        texts: Prompts,
        *,
        truncate: bool | int = False,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Vectors:
        """Returns a row for each text. One that is too long is refused, unless `truncate`."""
        embedding, call = self._embedding(
            texts, truncate=truncate, prompt_name=prompt_name, dimensions=dimensions
        )
        return embedding.array(self._finish(call))

    def rerank(
        self, query: str, documents: Sequence[str], *, truncate: bool | int = False
    ) -> Vectors:
        """Returns each document's score for the query, in the order given. Higher is better."""
        embedding, call = self._reranking(query, documents, truncate)
        return embedding.array(self._finish(call)).ravel()

    def load_weights(self, path: str | os.PathLike[str]) -> str:
        """Has later calls use the weights in a folder, and returns their fingerprint.

        Calls under way end on the old weights. If the folder is refused, nothing changes.
        """
        return self._update(path)

    # These are methods so that a running stream keeps its LLM alive.
    def _run(self, call: Call[Piece]) -> Generator[Piece, None, None]:
        inbox: queue.SimpleQueue[list[Update]] = queue.SimpleQueue()
        try:
            call.start(inbox.put)
            while not call.is_done:
                yield from call.read(inbox.get())
        finally:
            call.cancel()
        call.raise_errors()

    def _finish(self, call: Call[Piece]) -> list[Piece]:
        for _ in self._run(call):
            pass
        return call.results()
