"""The requests that every axis answers. They follow from what the fingerprint covers, alone."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lockstep.api.images import cut, tile_of
from lockstep.api.params import SamplingParams
from lockstep.api.requests import RequestBuilder
from lockstep.base.errors import OptionError, RequestError
from lockstep.engine.request import Request
from lockstep.loading.model import Model
from lockstep.tools.verify.prose import PROSE

# Raise it with any change to the cases, since digests are then no longer comparable.
VERSION = 1
ANSWER_TOKENS = 20
NUM_ALTERNATIVES = 3
# Past the first of attention's splits, which have 256 keys.
_LONG_PROMPT_TOKENS = 262
_LEAST_CONTEXT = 128


class Cases(NamedTuple):
    """In the order of their lengths."""

    short_greedy: Request
    short_sampled: Request
    greedy: Request
    sampled: Request
    # These two can only pick among two tokens, so that any model gives prompt lookup its chance.
    refrain_greedy: Request
    refrain_sampled: Request
    long_sampled: Request


class CaseWriter:
    def __init__(self, model: Model, own_context: int) -> None:
        """`own_context` is the model's, whatever the options and the memory leave of it."""
        self._num_long = min(_LONG_PROMPT_TOKENS, own_context - ANSWER_TOKENS)
        if model.max_context < (needed := max(_LEAST_CONTEXT, self._num_long + ANSWER_TOKENS)):
            raise OptionError(
                f"verify needs a context of {needed} tokens, and this one is {model.max_context}"
            )
        self._builder, self._embedder = RequestBuilder(model), model.embedder
        self._model = model
        try:
            self._ids = model.tokenizer.encode(PROSE)
        except RequestError:  # the model has no tokenizer
            self._ids = [ord(character) * 7919 % (model.vocab_size - 1) for character in PROSE]

    def cases(self) -> Cases:
        a, b = list(dict.fromkeys(self._prompt(140, 20)))[:2]
        refrain = [a, b, b, a, a, b] * 4
        narrowed = {"logit_bias": {a: 100, b: 100}}
        return Cases(
            self._request(self._prompt(0, 3), temperature=0),
            self._request(self._prompt(0, 4), temperature=1, seed=1),
            self._request(self._prompt(20, 29), temperature=0),
            self._request(
                self._prompt(60, 32), temperature=0.8, top_p=0.9, repetition_penalty=1.1, seed=2
            ),
            self._request(self._prompt(100, 17) + refrain, temperature=0, **narrowed),
            self._request(self._prompt(120, 21) + refrain, temperature=0.7, seed=3, **narrowed),
            self._request(self._prompt(0, self._num_long), temperature=1, top_k=40, seed=4),
        )

    def neighbours(self) -> list[Request]:
        """With options that no case has, which must not spill over."""
        if self._embedder:
            return [self._request(self._prompt(160 + size, size)) for size in (9, 18, 7, 1)]
        beams = SamplingParams(max_tokens=6, ignore_eos=True)
        return [
            self._request(self._prompt(160, 9), temperature=1.5, min_p=0.02, seed=5, logprobs=10),
            self._request(self._prompt(170, 18), temperature=0, prompt_logprobs=2, max_tokens=3),
            self._builder.beam_search(self._prompt(190, 7), 2, 1.0, beams),
            self._request(self._prompt(200, 1), typical_p=0.8, frequency_penalty=1, seed=6),
        ]

    def with_images(self) -> list[Request]:
        """Returns two that differ only in their pixels, if the model takes those.

        Each has one tile, which starts in the middle of a page. More would only take longer.
        """
        if not (tiling := self._model.sight.tiling):
            return []
        token_id, requests = self._model.tokenizer.special_ids[tiling.tokens[1]], []
        rows, columns, colours = np.indices((47, 61, 3))
        for shade in (0, 100):
            pixels = (rows * columns + 40 * colours * (rows // 8) + shade).astype(np.uint8)
            tile = tile_of(cut(tiling, pixels)[-1], tiling.unit, start=5)
            prompt = self._prompt(210, tile.start + 20)
            prompt[tile.start : tile.start] = [token_id] * (tile.stop - tile.start)
            if len(prompt) + ANSWER_TOKENS > self._model.max_context:
                raise OptionError(f"verify needs a context of {len(prompt) + ANSWER_TOKENS} tokens")
            requests.append(replace(self._request(prompt, temperature=1, seed=7), tiles=(tile,)))
        return requests

    def _prompt(self, start: int, count: int) -> list[int]:
        return list(itertools.islice(itertools.cycle(self._ids), start, start + count))

    def _request(self, prompt: list[int], **options: Any) -> Request:
        if self._embedder:
            return self._builder.pooled(prompt, len(prompt) // 2 * self._embedder.is_reranker, b"")
        usual: dict[str, Any] = {"max_tokens": ANSWER_TOKENS, "logprobs": NUM_ALTERNATIVES}
        usual |= {"ignore_eos": True, "seed": 0}
        params = SamplingParams(**usual | options)
        (request,) = self._builder.choices(self._builder.prompt_ids(prompt), params)
        return request


def is_sampled(request: Request) -> bool:
    return request.sampling.temperature > 0
