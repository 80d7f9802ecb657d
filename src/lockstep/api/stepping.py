"""Gives one token for each call, on the caller's thread, to programs that run their own loop."""

import math
import threading
from array import array
from collections.abc import Sequence

from lockstep.api.params import SamplingParams
from lockstep.api.requests import RequestBuilder
from lockstep.base.errors import GenerationError
from lockstep.base.options import EngineOptions
from lockstep.engine.limits import MAX_RUNNING
from lockstep.engine.memory.pages import PagePool
from lockstep.engine.plan import Backend, Plan, Segment, short_context_of
from lockstep.engine.request import Sampling, TokenScore
from lockstep.engine.sequence import TokenSequence
from lockstep.loading.model import Model


class Stepper:
    """Calls name no request and none says that it is the last.

    So recent sequences stay open, with their partly filled last page, and a call goes on from the
    one that lacks only its last token. Any other starts from the prefix cache. An `Engine` would
    take each call as a request, and so compute that last page again for every token.
    """

    def __init__(
        self, model: Model, backend: Backend, options: EngineOptions, seed: int | None
    ) -> None:
        self._builder = RequestBuilder(model)
        self._backend = backend
        self._max_batch_tokens = options.max_batch_tokens
        self._seed = seed
        self._pool = PagePool(
            backend.num_pages, backend.page_size, options.prefix_cache, short_context_of(backend)
        )
        self._open: list[TokenSequence] = []  # the least recently used first
        self._lock = threading.Lock()

    def __call__(
        self, tokens: Sequence[int], temperature: float = 0.0, new_request: bool = False
    ) -> int:
        """`new_request` changes nothing: the tokens say which sequence is meant."""
        params = SamplingParams(max_tokens=1, temperature=temperature, seed=self._seed)
        with self._lock:
            earlier = self._find_open(tokens)
            if earlier is None:
                ids = self._builder.prompt_ids(tokens)
            else:  # the rest was checked when it came
                ids = [*tokens[:-1], *self._builder.token_ids("a token id", tokens[-1:])]
            (request,) = self._builder.choices(ids, params)
            if earlier is None:
                self._start(sequence := TokenSequence(ids, self._pool))
            else:
                self._open.remove(sequence := earlier)
                sequence.tokens.append(ids[-1])
                if sequence.needs_long:
                    sequence.switch_to_long()
                    self._start(sequence)
            try:
                picked = self._compute(sequence, request.sampling)
            except BaseException:
                sequence.release()
                raise
            if picked in request.sampling.stop_token_ids:
                sequence.release()
            else:
                self._open.append(sequence)
            return picked

    def _find_open(self, tokens: Sequence[int]) -> TokenSequence | None:
        try:
            known = array("i", tokens)[:-1]
        except (TypeError, ValueError, OverflowError):  # a new prompt's checks name the fault
            return None
        return next((s for s in reversed(self._open) if s.tokens == known), None)

    def _start(self, sequence: TokenSequence) -> None:
        pages = [hit.page for hit in self._pool.match(sequence.page_keys())]
        # The last token is always computed: its logits are the point.
        sequence.start_on(pages, min(len(pages) * self._pool.page_size, len(sequence.tokens) - 1))

    def _compute(self, sequence: TokenSequence, sampling: Sampling) -> int:
        while (
            sequence.num_missing_pages() > self._pool.num_available
            or len(self._open) >= MAX_RUNNING
        ):
            self._open.pop(0).release()  # its full pages stay cached for as long as there is room
        sequence.grow([])
        results: list[TokenScore] = []
        while sequence.num_pending:
            start = sequence.num_computed
            stop = start + min(sequence.num_pending, self._max_batch_tokens)
            segment = Segment(sequence.tokens, sequence.pages, start, stop, sequence.num_stored)
            segment.sampling = sampling if stop == len(sequence.tokens) else None
            segment.is_long = sequence.is_long
            results = self._backend.run(Plan([segment], []))
            sequence.advance(stop)
        if math.isnan(results[0].logprob):
            raise GenerationError("the model gave a NaN or an infinity among its logits")
        return results[0].token_id
