"""Builds answers from the engine's updates. A whole answer is its stream, joined."""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

from lockstep.api.params import SamplingParams
from lockstep.api.results import Beam, Completion, PromptScores
from lockstep.engine.request import FinishReason, Request, TokenScore, Update
from lockstep.loading.model import Model
from lockstep.media.modalities import Modalities
from lockstep.text.detokenizer import Detokenizer

Piece = TypeVar("Piece")


class Reader(Protocol[Piece]):
    """Turns each update of one request into a piece of its answer."""

    request: Request

    def read(self, update: Update) -> Piece: ...

    def is_last(self, piece: Piece) -> bool: ...

    def join(self, pieces: Sequence[Piece]) -> Piece: ...


class Part(NamedTuple):
    """An engine's update with its detokenised text, cut off at any stop string."""

    request: Request
    text: str
    tokens: Sequence[TokenScore]
    finish_reason: FinishReason | None
    is_first: bool
    prompt_scores: Sequence[TokenScore]  # empty except in the first part
    num_cached_tokens: int  # repeated in every part


class _OrNotText:
    """The given token ids, together with every id that is not text."""

    def __init__(self, ids: Container[int], modalities: Modalities) -> None:
        self._ids = ids
        self._kind_of = modalities.kind_of

    def __contains__(self, token_id: Any) -> bool:
        return token_id in self._ids or self._kind_of(token_id) != "text"


class PartReader:
    """Detokenises one request's updates, and ends the answer at a stop string."""

    def __init__(self, model: Model, request: Request, params: SamplingParams) -> None:
        self.request = request
        self.params = params
        self._num_tokens = self._num_cached_tokens = 0
        shown_ids = params.stop_token_ids if params.include_stop_str_in_output else ()
        self.silent_ids: Container[int] = {*request.sampling.stop_token_ids}.difference(shown_ids)
        if not model.modalities.is_text_only:
            self.silent_ids = _OrNotText(self.silent_ids, model.modalities)
        self._detokenizer = Detokenizer(
            model.tokenizer,
            # A stop string would cut the answer where its grammar does not let it end.
            params.stop if request.constraint is None else (),
            keep_stop_string=params.include_stop_str_in_output,
            keep_special_tokens=not params.skip_special_tokens,
        )

    def read(self, update: Update) -> Part:
        sampling = self.request.sampling
        if is_first := self._num_tokens == 0:
            self._num_cached_tokens = update.num_cached_tokens
        text, finish_reason = "", update.finish_reason
        tokens: list[TokenScore] = []
        for token in update.tokens:
            tokens.append(token)
            self._num_tokens += 1
            if token.token_id not in self.silent_ids:
                may_stop = self._num_tokens > sampling.min_tokens
                text += self._detokenizer.add(token.token_id, may_stop=may_stop)
            if self._detokenizer.has_stopped:
                finish_reason = "stop"
                break
        if finish_reason is not None:
            text += self._detokenizer.flush()
        return Part(
            self.request,
            text,
            tokens,
            finish_reason,
            is_first,
            update.prompt_scores,
            self._num_cached_tokens,
        )

    @staticmethod
    def is_last(piece: Part) -> bool:
        return piece.finish_reason is not None

    @staticmethod
    def join(pieces: Sequence[Part]) -> Part:
        return pieces[0]._replace(
            text="".join(piece.text for piece in pieces),
            tokens=[token for piece in pieces for token in piece.tokens],
            finish_reason=pieces[-1].finish_reason,
        )


class ChoiceReader:
    """Turns one request's updates into `Completion`s."""

    def __init__(
        self, model: Model, request: Request, prompt_index: int, params: SamplingParams
    ) -> None:
        self.request = request
        self._parts = PartReader(model, request, params)
        self._prompt_index = prompt_index
        self._fingerprint = model.fingerprint
        self._prompt = list(request.prompt)

    def read(self, update: Update) -> Completion:
        return self._completion(self._parts.read(update), update)

    def _completion(self, part: Part, update: Update) -> Completion:
        return Completion(
            text=part.text,
            token_ids=[token.token_id for token in part.tokens],
            logprobs=[token.logprob for token in part.tokens],
            top_logprobs=[dict(token.alternatives) for token in part.tokens],
            finish_reason=part.finish_reason,
            prompt_index=self._prompt_index,
            index=self.request.sampling.choice_index,
            seed=self.request.sampling.seed,
            fingerprint=self._fingerprint,
            prompt_token_ids=self._prompt,
            prompt_scores=_prompt_scores(self.request, update) if part.is_first else None,
            num_cached_tokens=part.num_cached_tokens,
        )

    @staticmethod
    def is_last(piece: Completion) -> bool:
        return piece.finish_reason is not None

    @staticmethod
    def join(pieces: Sequence[Completion]) -> Completion:
        return replace(
            pieces[0],
            text="".join(piece.text for piece in pieces),
            reasoning="".join(piece.reasoning for piece in pieces),
            tool_calls=pieces[-1].tool_calls,
            token_ids=[id for piece in pieces for id in piece.token_ids],
            logprobs=[logprob for piece in pieces for logprob in piece.logprobs],
            top_logprobs=[top for piece in pieces for top in piece.top_logprobs],
            finish_reason=pieces[-1].finish_reason,
        )


class _OneUpdate:
    """The base of readers whose request has one update, which is the whole answer."""

    def __init__(self, request: Request) -> None:
        self.request = request

    @staticmethod
    def is_last(piece: object) -> bool:
        return True

    @staticmethod
    def join(pieces: Sequence[Piece]) -> Piece:
        return pieces[0]


class ScoreReader(_OneUpdate):
    def read(self, update: Update) -> PromptScores:
        scores = _prompt_scores(self.request, update)
        assert scores is not None
        return scores


class BeamReader(_OneUpdate):
    def __init__(self, model: Model, request: Request, prompt_index: int) -> None:
        super().__init__(request)
        self._prompt_index = prompt_index
        self._model = model

    def read(self, update: Update) -> list[Beam]:
        beams, params = [], SamplingParams()
        for index, (tokens, score, finish_reason) in enumerate(update.hypotheses):
            whole = Update(update.request_id, tokens, finish_reason)
            beams.append(
                Beam(
                    text=PartReader(self._model, self.request, params).read(whole).text,
                    token_ids=[token.token_id for token in tokens],
                    logprobs=[token.logprob for token in tokens],
                    score=score,
                    finish_reason=finish_reason,
                    prompt_index=self._prompt_index,
                    index=index,
                )
            )
        return beams


def _prompt_scores(request: Request, update: Update) -> PromptScores | None:
    count = request.num_prompt_alternatives
    if count is None:
        return None
    return PromptScores(
        token_ids=list(request.prompt),
        logprobs=[None, *(score.logprob for score in update.prompt_scores)],
        top_logprobs=[None, *(dict(score.alternatives[:count]) for score in update.prompt_scores)],
        num_cached_tokens=update.num_cached_tokens,
    )
