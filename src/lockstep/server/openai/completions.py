"""Answers `/v1/completions`."""

from collections import defaultdict
from collections.abc import Iterable

from lockstep.api.answers import Part
from lockstep.api.requests import Conventions
from lockstep.base.checks import shown
from lockstep.base.errors import naming_prompt
from lockstep.engine.request import TokenScore
from lockstep.server import costs
from lockstep.server.bodies import Json, refuse_unsupported
from lockstep.server.choices import check_counts, choice_readers
from lockstep.server.errors import invalid
from lockstep.server.exchange import Exchange
from lockstep.server.fields import Fields
from lockstep.server.openai.answering import Answer
from lockstep.server.openai.common import (
    PASSED,
    STREAM_OPTIONS,
    UNSUPPORTED,
    check_alternatives,
    check_fields,
    pick_model,
    sampling_params,
)
from lockstep.server.openai.formats import read_grammar
from lockstep.server.openai.schemas import CompletionBody, CompletionChoice, CompletionLogprobs
from lockstep.server.openai.scores import prompt_logprobs, token_namer
from lockstep.server.wire import finite
from lockstep.text.detokenizer import Utf8Decoder
from lockstep.text.tokenizers.spans import character_offsets

DEFAULT_MAX_TOKENS = 16

_FIELDS = Fields(
    CompletionBody.model_fields, {*PASSED, "suffix"}, {"stream_options": STREAM_OPTIONS}
)


class _Cursor:
    """Counts the characters of a choice's text as its tokens come."""

    def __init__(self) -> None:
        self.offset = 0
        self._decoder = Utf8Decoder(errors="replace")

    def advance(self, data: bytes) -> None:
        self.offset += len(self._decoder.decode(data))


class CompletionsAnswer(Answer):
    PATH = "/v1/completions"
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, exchange: Exchange, values: Json) -> None:
        service = self._service = exchange.service
        check_fields(exchange, _FIELDS, values)
        body = self._body = CompletionBody.read(values)
        pick_model(exchange, body.model)
        refuse_unsupported(values, UNSUPPORTED | {"suffix": ("",), "best_of": (1, body.n)})
        check_alternatives(service, "logprobs", body.logprobs)
        counts = [body.prompt_logprobs, body.logprobs if body.echo else None]
        params = self._params = sampling_params(
            service,
            body,
            max_tokens=body.max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=max((count for count in counts if count is not None), default=None),
        )
        self._name = token_namer(service, body)
        self._prompts = as_batch(body.prompt)
        check_counts(service.settings, len(self._prompts), params.n)
        conventions = Conventions(
            cache_salt=exchange.cache_salt(body.cache_salt), grammar=read_grammar(values)
        )
        ids = []
        for index, prompt in enumerate(self._prompts):
            with naming_prompt(index, len(self._prompts)):
                adds = body.add_special_tokens is not False
                ids.append(service.builder.prompt_ids(prompt, add_special_tokens=adds))
            exchange.memory.reserve(costs.TOKEN_ID * len(ids[-1]))
        readers = choice_readers(exchange, ids, params, conventions, DEFAULT_MAX_TOKENS)
        super().__init__(exchange, body, readers)

    def _begin(self) -> None:
        super()._begin()
        self._cursors: defaultdict[int, _Cursor] = defaultdict(_Cursor)

    def choice(self, index: int, part: Part) -> CompletionChoice:
        body, prompt_ids = self._body, part.request.prompt
        echo = None
        if body.echo and part.is_first:
            prompt = self._prompts[index // self._params.n]
            tokenizer = self._service.model.tokenizer
            echo = prompt if isinstance(prompt, str) else tokenizer.decode(prompt_ids)
        choice = CompletionChoice(
            index=index,
            text=(echo or "") + part.text,
            logprobs=None if body.logprobs is None else self._logprobs(index, part, echo),
            finish_reason=part.finish_reason,
            seed=part.request.sampling.seed,
        )
        if body.prompt_logprobs is not None and part.is_first:
            choice["prompt_logprobs"] = prompt_logprobs(self._service, part, body.prompt_logprobs)
        if body.return_token_ids:
            choice["token_ids"] = [token.token_id for token in part.tokens]
            if part.is_first:
                choice["prompt_token_ids"] = list(prompt_ids)
        return choice

    def _logprobs(self, index: int, part: Part, echo: str | None) -> CompletionLogprobs:
        token_bytes, cursor = self._service.token_bytes, self._cursors[index]
        logprobs = CompletionLogprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[])
        if echo is not None:
            prompt = part.request.prompt
            logprobs["tokens"].append(self._name(prompt[0]))
            logprobs["token_logprobs"].append(None)
            logprobs["top_logprobs"].append(None)
            self._add_scores(logprobs, part.prompt_scores)
            logprobs["text_offset"] += character_offsets(echo, map(token_bytes, prompt))
            cursor.offset = len(echo)
        self._add_scores(logprobs, part.tokens)
        markers = self._service.model.tokenizer.special_token_ids
        for token in part.tokens:
            logprobs["text_offset"].append(cursor.offset)
            if not (self._params.skip_special_tokens and token.token_id in markers):
                cursor.advance(token_bytes(token.token_id))
        return logprobs

    def _add_scores(self, logprobs: CompletionLogprobs, scores: Iterable[TokenScore]) -> None:
        for token_id, logprob, alternatives in scores:
            text, top = self._name(token_id), dict[str, float]()
            # Best first, so that of two tokens with one text the better stays.
            for other_id, other_logprob in alternatives[: self._params.logprobs]:
                top.setdefault(self._name(other_id), finite(other_logprob))
            top.setdefault(text, finite(logprob))
            logprobs["tokens"].append(text)
            logprobs["token_logprobs"].append(finite(logprob))
            logprobs["top_logprobs"].append(top)


def as_batch(prompt: object, name: str = "prompt") -> list[object]:
    if isinstance(prompt, str):
        return [prompt]
    if not isinstance(prompt, list):
        wanted = "a string, a list of token ids, or a list of either"
        raise invalid(f"{name} must be {wanted}, not {shown(prompt)}", name)
    return prompt if prompt and isinstance(prompt[0], str | list) else [prompt]
