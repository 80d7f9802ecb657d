"""`PUT /api`: sampling, scoring and beam search."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from starlette.responses import Response
from typing_extensions import TypedDict

from lockstep.api.answers import BeamReader, Part, PartReader, Reader
from lockstep.api.params import MAX_SEED, SamplingParams
from lockstep.api.requests import Conventions
from lockstep.api.results import Beam
from lockstep.base.checks import Checker
from lockstep.base.errors import ContextError, RequestError, naming_prompt
from lockstep.server import costs
from lockstep.server.bodies import Json
from lockstep.server.choices import choice_readers, require_logits
from lockstep.server.errors import invalid
from lockstep.server.exchange import Exchange
from lockstep.server.megatron.fields import FIELDS, read_api_body, refusal_with_200
from lockstep.server.wire import finite
from lockstep.text.tokenizers.base import Tokenizer

_TOO_LONG = "Length of prompt + tokens_to_generate longer than allowed"
_TOO_LONG_FOR_BEAMS = "context length + tokens_to_generate too large"

_Rows = Callable[[], Iterator[list[int]]]

_check = Checker(RequestError)


class Texts(TypedDict):
    text: list[str]
    tokens: list[list[int]]
    segments: list[list[str]]


class Sampled(Texts):
    logprobs: list[list[float]] | None
    is_max_logprobs: list[list[bool]] | None
    seeds: list[int]


class Searched(Texts):
    scores: list[float]


async def api(exchange: Exchange) -> Response:
    values = await exchange.json()
    exchange.take_place()
    job = await exchange.offload(lambda: _Job(exchange, values))
    results = await exchange.start(job.readers).results()
    describe = job.sampled if job.body.beam_width is None else job.searched
    return await exchange.write(lambda: exchange.respond(describe(results)))


class _Job:
    def __init__(self, exchange: Exchange, values: Json) -> None:
        self._exchange = exchange
        self._service = exchange.service
        self._model = self._service.model
        body = self.body = read_api_body(values, self._service.settings)
        exchange.check_fields(FIELDS, values)
        _check.integer("random_seed", body.random_seed or 0, 0, MAX_SEED)
        if body.add_BOS and self._model.end_of_text_id is None:
            raise invalid("add_BOS needs an end-of-document token, and this model names none")
        self._prompts = [self._prompt_ids(index) for index in range(len(body.prompts))]

        ids_of = functools.partial(_ids_with_text, self._model.tokenizer, self._model.vocab_size)
        self._stop_ids: tuple[int, ...] = ()
        stop_pairs = barred_pairs = tuple[tuple[int, int], ...]()
        if body.stop_on_double_eol:
            self._stop_ids = ids_of("\n\n")
            stop_pairs = tuple(itertools.product(ids_of("\n"), ids_of("\n")))
        elif body.stop_on_eol:
            self._stop_ids = ids_of("\n") + ids_of("\n\n")
        if body.prevent_newline_after_colon:
            barred_pairs = tuple(itertools.product(ids_of(":"), ids_of("\n")))
        self._conventions = Conventions(
            cache_salt=exchange.cache_salt(values.get("cache_salt")),
            stop_pairs=stop_pairs,
            barred_pairs=barred_pairs,
            top_p_decay=body.top_p_decay or 1,
            top_p_floor=body.top_p_bound,
            top_p_exceeds=True,
            rival_may_be_finished=True,
        )
        width = body.beam_width
        self.readers: Sequence[Reader[Any]] = (
            self._choice_readers() if width is None else self._beam_readers(width)
        )

    def _choice_readers(self) -> list[PartReader]:
        body = self.body
        params = SamplingParams(
            max_tokens=body.tokens_to_generate,
            # A model's own sampling defaults do not count in Megatron.
            temperature=0 if body.top_k == 1 else body.temperature,
            top_k=body.top_k,
            top_p=body.top_p or 1,
            min_p=0,
            typical_p=1,
            repetition_penalty=1,
            seed=body.random_seed,
            stop_token_ids=self._stop_ids,
            prompt_logprobs=1 if body.logprobs else None,
        )
        return choice_readers(self._exchange, self._prompts, params, self._conventions)

    def _beam_readers(self, width: int) -> list[BeamReader]:
        require_logits(self._model, "beam search")
        body, readers = self.body, []
        self._exchange.report_seed(self._exchange.pick_seed(body.random_seed))
        for index, prompt in enumerate(self._prompts):
            params = SamplingParams(
                max_tokens=self._beam_length(prompt),
                stop_token_ids=[] if body.stop_token is None else [body.stop_token],
                ignore_eos=body.stop_token is not None,
            )
            with naming_prompt(index, len(self._prompts)):
                request = self._service.builder.beam_search(
                    prompt, width, body.length_penalty, params, self._conventions
                )
            readers.append(BeamReader(self._model, request, index))
        return readers

    def sampled(self, parts: list[Part]) -> Json:
        """Returns a `Sampled` whose rows are made lazily, as they are written."""

        def rows() -> Iterator[list[int]]:
            return ([*x.request.prompt, *(token.token_id for token in x.tokens)] for x in parts)

        self._exchange.memory.need_scratch(costs.of_describing(parts))
        seeds = [part.request.sampling.seed for part in parts]
        answer = self._texts(rows, rows) | {"logprobs": None, "is_max_logprobs": None}
        if self.body.logprobs:
            answer["logprobs"] = (
                [finite(score.logprob) for score in [*part.prompt_scores, *part.tokens]]
                for part in parts
            )
        if self.body.tokens_to_generate == 0:
            answer["is_max_logprobs"] = (
                [score.logprob == score.alternatives[0][1] for score in part.prompt_scores]
                for part in parts
            )
        return answer | {"seeds": seeds}

    def searched(self, results: list[list[Beam]]) -> Json:
        """Returns a `Searched` whose rows are made lazily, as they are written."""
        beams = [beam for of_one_prompt in results for beam in of_one_prompt]
        eod = [] if self._model.end_of_text_id is None else [self._model.end_of_text_id]

        def rows(padding: list[int]) -> Iterator[list[int]]:
            for beam in beams:
                prompt = self._prompts[beam.prompt_index]
                ids = beam.token_ids[:-1] if beam.finish_reason == "stop" else beam.token_ids
                yield prompt + ids + padding * (self._beam_length(prompt) - len(ids))

        texts = self._texts(lambda: rows([]), lambda: rows(eod))
        return texts | {"scores": [finite(beam.score) for beam in beams]}

    def _prompt_ids(self, index: int) -> list[int]:
        """Tokenises and checks one prompt. As in Megatron, it adds no BOS unless asked to."""
        body, builder = self.body, self._service.builder
        prompt: object = body.prompts[index]
        is_search = body.beam_width is not None
        too_long = refusal_with_200(_TOO_LONG_FOR_BEAMS if is_search else _TOO_LONG)
        with naming_prompt(index, len(body.prompts)):
            try:
                if isinstance(prompt, str):
                    prompt = builder.encode(prompt, add_special_tokens=False)
                opening = [self._model.end_of_text_id] if body.add_BOS else []
                ids = builder.prompt_ids([*opening, *_check.items("a prompt", prompt)])
            except ContextError:
                raise too_long from None
            self._service.check_input_length(ids)
        self._exchange.memory.reserve(costs.TOKEN_ID * len(ids))
        room = self._model.full_context - len(ids)
        if self._beam_length(ids) < 1 if is_search else body.tokens_to_generate > room:
            raise too_long
        return ids

    def _beam_length(self, prompt: list[int]) -> int:
        return min(self.body.tokens_to_generate, self._model.full_context - len(prompt))

    def _texts(self, rows: _Rows, padded_rows: _Rows) -> Json:
        return {
            "text": map(self._model.tokenizer.decode, rows()),
            "tokens": padded_rows(),
            "segments": (list(map(self._segment, row)) for row in padded_rows()),
        }

    def _segment(self, token_id: int) -> str:
        if self._model.tokenizer.is_byte_level:
            return self._service.token_bytes(token_id).decode(errors="replace")
        return self._model.tokenizer.piece(token_id)


@functools.lru_cache(maxsize=8)
def _ids_with_text(tokenizer: Tokenizer, vocab_size: int, text: str) -> tuple[int, ...]:
    """Returns the ids that spell exactly this text: maybe none, or a piece and a byte token."""
    data = text.encode()
    return tuple(id for id in range(vocab_size) if tokenizer.token_bytes(id) == data)
