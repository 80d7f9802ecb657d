"""Reads completions and chat completions, whole or in chunks, in the shapes that servers give."""

import json
from dataclasses import dataclass, field
from typing import Any

import msgspec

from lockstep.base.errors import LockstepError, one_line
from lockstep.tools.verify.answers import Token


class ServerError(LockstepError):
    """A server could not be reached, or did not answer as OpenAI's API says."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None: there was no response


class _Entry(msgspec.Struct):
    token: str = ""
    id: int | None = None  # llama-server's
    logprob: float | None = None
    top_logprobs: "list[_Entry] | None" = None


class _Logprobs(msgspec.Struct):
    content: list[_Entry] | None = None  # in a chat, and in llama-server's completions too
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Message(msgspec.Struct):
    reasoning_content: str | None = None
    reasoning: str | None = None
    content: str | None = None


class _Choice(msgspec.Struct):
    index: int = 0
    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _Details | None = None


class _Timings(msgspec.Struct):
    cache_n: int | None = None  # llama-server's


class _Body(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    system_fingerprint: str | None = None
    error: Any = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


@dataclass
class Reply:
    """All that has come for one request."""

    texts: dict[int, str] = field(default_factory=dict)  # by the choice's index
    tokens: dict[int, list[Token]] = field(default_factory=dict)
    num_cached_tokens: int | None = None
    fingerprint: str | None = None
    is_finished: bool = False

    def add(self, data: str | bytes) -> bool:
        """Adds a whole body or a chunk, and returns whether it held any of an answer."""
        body: _Body = _read(data, _Body)
        if body.error:
            raise ServerError(
                f"the server reports an error: {excerpt(json.dumps(body.error))}", 200
            )
        if body.usage and (details := body.usage.prompt_tokens_details):
            self.num_cached_tokens = details.cached_tokens
        elif body.timings:
            self.num_cached_tokens = body.timings.cache_n
        self.fingerprint = body.system_fingerprint or self.fingerprint
        has_news = False
        for choice in body.choices or []:
            text, tokens = _text_of(choice), _tokens_of(choice.logprobs or _Logprobs())
            self.texts[choice.index] = self.texts.get(choice.index, "") + text
            self.tokens.setdefault(choice.index, []).extend(tokens)
            self.is_finished |= choice.finish_reason is not None
            has_news |= bool(text or tokens)
        return has_news


def read_model_names(data: bytes) -> list[str]:
    return [model.id for model in _read(data, _Models).data]


def excerpt(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 200 else text[:200] + "..."


def _read(data: str | bytes, shape: type[Any]) -> Any:
    try:
        # The standard library also takes the -Infinity that Python's servers write.
        return msgspec.convert(json.loads(data), shape)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ServerError(f"this is not OpenAI's JSON: {excerpt(one_line(error))}", 200) from None


def _text_of(choice: _Choice) -> str:
    if message := choice.message or choice.delta:
        return (message.reasoning_content or message.reasoning or "") + (message.content or "")
    return choice.text or ""


def _tokens_of(logprobs: _Logprobs) -> list[Token]:
    if logprobs.content is not None:
        return [
            Token(x.token, x.id, x.logprob, _ranked(_by_key(x.top_logprobs or [])))
            for x in logprobs.content
        ]
    values = iter(logprobs.token_logprobs or [])
    tops = (_ranked(top or {}) for top in logprobs.top_logprobs or [])
    return [Token(text, None, next(values, None), next(tops, ())) for text in logprobs.tokens or []]


def _by_key(entries: list[_Entry]) -> dict[Any, float | None]:
    """Maps each id or text to its logprob. Of two with one text, the better is kept."""
    return {x.token if x.id is None else x.id: x.logprob for x in reversed(entries)}


def _ranked(logprobs: dict[Any, float | None]) -> tuple[tuple[int | str, float], ...]:
    """Sorts the alternatives best first, since the order of a JSON object's keys means nothing."""
    known = [(key, logprob) for key, logprob in logprobs.items() if logprob is not None]
    return tuple(sorted(known, key=lambda pair: (-pair[1], str(pair[0]))))
