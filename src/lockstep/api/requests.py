"""Checks prompts and options against the model, and turns them into the engine's requests."""

import copy
import itertools
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from lockstep.api.images import CountMemory
from lockstep.api.params import SamplingParams, grammar_of
from lockstep.base.checks import Checker, shown
from lockstep.base.errors import CacheTooSmallError, ContextError, RequestError
from lockstep.engine.constraint import Constraint
from lockstep.engine.request import BeamSettings, Request, Sampling, Tile
from lockstep.loading.generation_config import SAMPLER_DEFAULTS
from lockstep.loading.model import Model
from lockstep.text.grammars.compiler import GrammarCompiler
from lockstep.text.grammars.grammar import Grammar

MAX_BEAM_WIDTH = 256
MAX_LENGTH_PENALTY = 20
# For one prompt, over all its tokens and choices. Each takes about 150 bytes.
MAX_ALTERNATIVES = 10_000_000

_check = Checker(RequestError)


@dataclass(frozen=True)
class Conventions:
    """What only some of the server's dialects ask for. engine/request.py has the same fields."""

    cache_salt: bytes = b""
    stop_pairs: tuple[tuple[int, int], ...] = ()
    barred_pairs: tuple[tuple[int, int], ...] = ()
    share_penalty: float = 0.0
    top_p_decay: float = 1.0
    top_p_floor: float = 0.0
    top_p_exceeds: bool = False
    rival_may_be_finished: bool = False
    grammar: Grammar | None = None  # of the whole answer, in place of the one in the options
    lowers_max_tokens: bool = False  # one that does not fit stands for the rest of the context
    tiles: tuple[Tile, ...] = ()  # of the prompt's images


_USUAL = Conventions()
_NO_SAMPLING = Sampling()


def draw_seed() -> int:
    return secrets.randbits(52)  # it and its neighbours survive a trip through any JSON parser


def _count(defaults: dict[str, Any], bound: str, prompt: list[int]) -> int | None:
    """Returns the model's default for the `min` or `max` number of new tokens."""
    if (length := defaults.get(f"{bound}_length")) is not None:
        return int(length) - len(prompt)
    return defaults.get(f"{bound}_new_tokens")


class RequestBuilder:
    def __init__(
        self,
        model: Model,
        check_text: Callable[[str], None] | None = None,
        count_memory: CountMemory = lambda *_: None,
    ) -> None:
        """`check_text` may refuse a text before it is tokenised, and `count_memory` images."""
        self._check_text, self.count_memory = check_text, count_memory
        self._model = model
        self._ids = itertools.count()
        # An id that the model cannot give needs no ban.
        defaults, size = model.sampling_defaults, model.vocab_size
        self._default_biases = {id: x for id, x in defaults.get("logit_bias", ()) if id < size}
        self._default_pairs = tuple(x for x in defaults.get("barred_pairs", ()) if x[1] < size)
        self.grammars = GrammarCompiler(model.tokenizer, model.vocab_size)

    def adapted(self, model: Model) -> Self:
        """Returns a builder for this model with an adapter. It shares the ids and the grammars."""
        view = copy.copy(self)
        view._model = model
        return view

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids are not checked yet, but a text far beyond the context is refused."""
        self.check_text_length(text)
        text = _check.text("the prompt", text)
        return self._model.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def check_text_length(self, text: str, *, may_be_cut: bool = False) -> None:
        """Spares tokenising a text that could not fit even if all its tokens were the longest."""
        context = self._model.full_context
        is_long = len(text) > 8 * context and not may_be_cut
        if is_long and len(text) > context * self._model.tokenizer.max_token_chars:
            raise ContextError(
                f"the prompt has {len(text)} characters, too many for a context of {context} tokens"
            )
        if self._check_text is not None:
            self._check_text(text)

    def prompt_ids(self, prompt: object, *, add_special_tokens: bool = True) -> list[int]:
        if isinstance(prompt, str):
            return self._checked(self.encode(prompt, add_special_tokens=add_special_tokens))
        ids = _check.items("a prompt that is not text", prompt)
        self._check_length(len(ids))
        return self._checked(self.token_ids("a prompt's token id", ids))

    def token_ids(self, name: str, ids: Iterable[object]) -> list[int]:
        last = self._model.vocab_size - 1
        return [
            id if type(id) is int and 0 <= id <= last else _check.integer(name, id, 0, last)
            for id in ids
        ]

    def with_defaults(
        self, params: SamplingParams, prompt: list[int], conventions: Conventions = _USUAL
    ) -> SamplingParams:
        """Fills in where the model says that an answer ends, if the request does not."""
        defaults, changes = self._model.sampling_defaults, dict[str, Any]()
        max_tokens, room = params.max_tokens, self._model.full_context - len(prompt)
        if max_tokens is None and (count := _count(defaults, "max", prompt)) is not None:
            if count < 1:
                raise ContextError(
                    f"the prompt has {len(prompt)} tokens, and the model's generation config has "
                    f"a max_length of {defaults['max_length']}; give max_tokens"
                )
            if count < room:
                max_tokens = changes["max_tokens"] = max(count, params.min_tokens)
        is_free = not (conventions.grammar or grammar_of(params))  # or that says where it may end
        if is_free and not params.min_tokens and (count := _count(defaults, "min", prompt)):
            changes["min_tokens"] = max(0, min(count, room if max_tokens is None else max_tokens))
        if not params.stop and "stop" in defaults:
            changes["stop"] = defaults["stop"]
        return replace(params, **changes) if changes else params

    def choices(
        self, prompt: list[int], params: SamplingParams, conventions: Conventions = _USUAL
    ) -> list[Request]:
        """One request for each of the `n` answers."""
        self._check_generates()
        asked = params.max_tokens
        if conventions.lowers_max_tokens and len(prompt) + (asked or 0) > self._model.max_context:
            asked = None
        max_tokens = self._fit_answer(prompt, asked)
        if params.min_tokens > max_tokens:
            raise RequestError(
                f"min_tokens is {params.min_tokens}, but the context has room for {max_tokens}"
            )
        for name in ("logprobs", "prompt_logprobs"):
            _check.integer(name, getattr(params, name) or 0, 0, self._model.vocab_size)
        num_alternatives = params.n * (
            max_tokens * (params.logprobs or 0) + len(prompt) * (params.prompt_logprobs or 0)
        )
        if num_alternatives > MAX_ALTERNATIVES:
            raise RequestError(
                f"logprobs and prompt_logprobs ask for up to {num_alternatives} alternatives in "
                f"all, and the limit is {MAX_ALTERNATIVES}; lower them, n or max_tokens"
            )
        self.token_ids("a token id in logit_bias", params.logit_bias)
        defaults = self._model.sampling_defaults
        chosen = {
            name: defaults[name] if (given := getattr(params, name)) is None else given
            for name in SAMPLER_DEFAULTS
        }
        sampling = Sampling(
            **chosen,
            logit_bias=tuple({**self._default_biases, **params.logit_bias}.items()),
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            stop_token_ids=self._stop_ids(params),
            min_tokens=params.min_tokens,
            seed=draw_seed() if params.seed is None else params.seed,
            num_prompt_tokens=len(prompt),
            num_alternatives=params.logprobs or 0,
            barred_pairs=conventions.barred_pairs + self._default_pairs,
            share_penalty=conventions.share_penalty,
            top_p_decay=conventions.top_p_decay,
            top_p_floor=conventions.top_p_floor,
            top_p_exceeds=conventions.top_p_exceeds,
            processed_logprobs=params.logprobs_mode == "processed",
        )
        cache_limit = None
        if asked is None and self._model.max_context < self._model.full_context:
            cache_limit = self._model.cache_limit
        constraint = self._constraint(conventions.grammar or grammar_of(params), params, sampling)
        stop_endings = bytes({stop.encode()[-1] for stop in params.stop})
        return [
            Request(
                next(self._ids),
                prompt,
                max_tokens,
                replace(sampling, choice_index=index),
                params.prompt_logprobs,
                stop_pairs=conventions.stop_pairs,
                stop_endings=stop_endings,
                turn_end_ids=self._model.eos_token_ids,
                cache_salt=conventions.cache_salt,
                constraint=constraint,
                cache_limit=cache_limit,
                adapter=self._model.adapter,
                tiles=conventions.tiles,
            )
            for index in range(params.n)
        ]

    def beam_search(
        self,
        prompt: list[int],
        width: int,
        length_penalty: float,
        params: SamplingParams,
        conventions: Conventions = _USUAL,
    ) -> Request:
        """Of `params`, only the length and the stop ids count."""
        self._check_generates()
        if conventions.grammar or grammar_of(params):
            raise RequestError("beam search cannot follow a grammar")
        if conventions.tiles:
            raise RequestError("beam search takes no images")
        model = self._model
        width = _check.integer("width", width, 1, min(MAX_BEAM_WIDTH, model.vocab_size))
        limit = MAX_LENGTH_PENALTY
        length_penalty = _check.number("length_penalty", length_penalty, -limit, limit)
        settings = BeamSettings(width, length_penalty, conventions.rival_may_be_finished)
        max_tokens = self._fit_answer(prompt, _check.integer("max_tokens", params.max_tokens, 1))
        cache = model.cache
        if (num_pages := cache.count_beam_pages(len(prompt), max_tokens, width)) > cache.num_pages:
            raise RequestError(
                f"{width} beams of {max_tokens} tokens may need {cache.count_tokens(num_pages)} "
                f"tokens of KV cache, and it holds {cache.count_tokens(cache.num_pages)}"
            )
        if 0 < cache.num_states < width:
            raise RequestError(
                f"{width} beams need as many recurrent states, and the KV cache holds "
                f"{cache.num_states}; raise --kv-cache-size"
            )
        sampling = Sampling(
            stop_token_ids=self._stop_ids(params), barred_pairs=conventions.barred_pairs
        )
        return Request(
            next(self._ids),
            prompt,
            max_tokens,
            sampling,
            beams=settings,
            turn_end_ids=self._model.eos_token_ids,
            cache_salt=conventions.cache_salt,
            adapter=model.adapter,
        )

    def pooled(self, prompt: list[int], second_start: int, cache_salt: bytes) -> Request:
        """The request for a prompt's vector."""
        self._fit_answer(self._checked(prompt), 0)
        return Request(
            next(self._ids),
            prompt,
            0,
            _NO_SAMPLING,
            cache_salt=cache_salt,
            is_pooled=True,
            second_start=second_start,
            adapter=self._model.adapter,
        )

    def _check_generates(self) -> None:
        if self._model.embedder:
            raise RequestError(f"this model {self._model.job}, and cannot generate or score text")

    def _constraint(
        self, grammar: Grammar | None, params: SamplingParams, sampling: Sampling
    ) -> Constraint | None:
        if grammar is None:
            return None
        for name in ("min_tokens", "ignore_eos"):
            if getattr(params, name):
                raise RequestError(
                    f"{name} cannot go with a schema or grammar, which decides where the answer "
                    "may end"
                )
        if not sampling.stop_token_ids:
            raise RequestError(
                "this model has no end-of-text id, so a schema or grammar needs stop_token_ids"
            )
        return self.grammars.compile(grammar)

    def _stop_ids(self, params: SamplingParams) -> tuple[int, ...]:
        ids = self.token_ids("a stop token id", params.stop_token_ids)
        # A marker is one token, and by default no part of the text that stop strings are sought in.
        markers = self._model.tokenizer.special_ids
        if params.skip_special_tokens:
            ids += self.token_ids(
                "a stop marker's id", [markers[s] for s in params.stop if s in markers]
            )
        return tuple({*ids, *(() if params.ignore_eos else self._model.eos_token_ids)})

    def _fit_answer(self, prompt: list[int], max_tokens: int | None) -> int:
        context = self._model.full_context
        room = context - len(prompt)
        if max_tokens is None and room == 0:
            raise ContextError(
                f"the prompt fills the context of {context} tokens, leaving no answer"
            )
        if max_tokens is not None and max_tokens > room:
            raise ContextError(
                f"the prompt's {len(prompt)} tokens and max_tokens of {max_tokens} "
                f"do not fit the context of {context}"
            )
        held = self._model.max_context
        if (needed := len(prompt) + (1 if max_tokens is None else max_tokens)) > held:
            why = self._model.cache_limit
            raise CacheTooSmallError(f"the prompt and its answer need {needed} tokens, and {why}")
        return held - len(prompt) if max_tokens is None else max_tokens

    def _checked(self, ids: list[int]) -> list[int]:
        self._check_length(len(ids))
        if (largest := max(ids)) >= self._model.vocab_size:
            token = shown(self._model.tokenizer.decode([largest]))
            raise RequestError(f"the tokenizer has {token} as id {largest}, which the model lacks")
        return ids

    def _check_length(self, num_tokens: int) -> None:
        context = self._model.full_context
        if num_tokens == 0:
            raise RequestError("the prompt is empty, and the model needs at least one token")
        if num_tokens > context:
            raise ContextError(f"the prompt has {num_tokens} tokens, and the context is {context}")
