"""The options of one request."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from lockstep.api.tools import schema_of
from lockstep.base.checks import Checker
from lockstep.base.errors import RequestError
from lockstep.text.grammars.grammar import Grammar, Kind, read_schema

MAX_CHOICES = 4096
MAX_STOP_STRINGS = 256
MAX_STOP_CHARS = 1024
MAX_SEED = 2**64 - 1
MAX_TEMPERATURE = 1000
MAX_BIAS = 100

LogprobsMode = Literal["raw", "processed"]

# The values that None stands for in these options.
_EMPTY: dict[str, object] = {"logit_bias": {}, "stop": (), "stop_token_ids": ()}
_GRAMMARS: tuple[Kind, ...] = get_args(Kind)

_check = Checker(RequestError)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The options of one request. docs/sampling.md gives their order and formulas.

    Options that default to None take the value in the model's `generation_config.json`, and are
    otherwise neutral. A value out of range raises RequestError.
    """

    max_tokens: int | None = None
    """With None, the answer runs until the model stops or the context is full."""
    min_tokens: int = 0
    temperature: float | None = None
    """A temperature of 0 is greedy decoding."""
    top_k: int | None = None
    """Both 0 and -1 turn it off."""
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    seed: int | None = None
    """With None, a seed is drawn at random, and the answer reports it."""
    date: str | datetime.date | None = None
    """A chat template sees this day, given as YYYY-MM-DD. With None, it sees the engine's."""
    lora: str | None = None
    """The answer comes from this adapter, among those of the engine option `lora`."""
    n: int = 1
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    """This many alternatives are reported for each generated token."""
    logprobs_mode: LogprobsMode = "raw"
    """With "processed", generated tokens' logprobs are those of the distribution drawn from."""
    prompt_logprobs: int | None = None
    """If it is set, the prompt is scored too, with this many alternatives for each token."""
    json_schema: Mapping[str, Any] | bool | str | type | None = field(default=None, hash=False)
    """The answer is JSON that follows this schema or pydantic model; see docs/tools.md."""
    regex: str | None = None
    """The whole answer matches this regular expression."""
    lark: str | None = None
    """The answer follows this Lark grammar."""

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if value is None and option.name in _EMPTY:
                value = _EMPTY[option.name]
            if value is not None or option.default is not None:
                object.__setattr__(self, option.name, _parse(option.name, value))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})"
            )
        if len(given := [name for name in _GRAMMARS if getattr(self, name) is not None]) > 1:
            raise RequestError(f"{' and '.join(given)} rule each other out")


def grammar_of(params: SamplingParams) -> Grammar | None:
    for kind in _GRAMMARS:
        if (source := getattr(params, kind)) is not None:
            return Grammar(kind, source)
    return None


def date_of(params: SamplingParams) -> datetime.date | None:
    return None if params.date is None else _check.date("date", params.date)


def _parse(name: str, value: object) -> object:
    match name:
        case "max_tokens" | "min_tokens" | "logprobs" | "prompt_logprobs":
            return _check.integer(name, value, 0)
        case "logprobs_mode":
            return _check.choice(name, value, get_args(LogprobsMode))
        case "top_k":
            return max(0, _check.integer(name, value, -1))
        case "n":
            return _check.integer(name, value, 1, MAX_CHOICES)
        case "seed":
            return _check.integer(name, value, 0, MAX_SEED)
        case "date":
            return _check.date(name, value).isoformat()
        case "temperature":
            return _check.number(name, value, 0, MAX_TEMPERATURE)
        case "top_p" | "typical_p":
            return _check.number(name, value, 0, 1, above_low=True)
        case "min_p":
            return _check.number(name, value, 0, 1)
        case "repetition_penalty":
            return _check.number(name, value, 1 / MAX_BIAS, MAX_BIAS)
        case "frequency_penalty" | "presence_penalty":
            return _check.number(name, value, -MAX_BIAS, MAX_BIAS)
        case "logit_bias":
            return _parse_logit_bias(value)
        case "stop":
            return _parse_stop_strings([value] if isinstance(value, str) else value)
        case "stop_token_ids":
            value = list(value) if isinstance(value, set | frozenset) else value
            return tuple(
                _check.integer("a stop token id", id, 0) for id in _check.items(name, value)
            )
        case "json_schema":
            return read_schema(name, schema_of(name, value) if isinstance(value, type) else value)
        case "regex" | "lark" | "lora":
            return _check.text(name, value)
        case _:
            return _check.flag(name, value)


def _parse_logit_bias(value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise _check.refuse("logit_bias", "a mapping from token ids to numbers", value)
    return {
        _check.integer("a token id in logit_bias", id, 0): _check.number(
            f"logit_bias[{id}]", bias, -MAX_BIAS, MAX_BIAS
        )
        for id, bias in value.items()
    }


def _parse_stop_strings(value: object) -> tuple[str, ...]:
    strings = tuple(_check.text("a stop string", stop) for stop in _check.items("stop", value))
    _check.integer("the number of stop strings", len(strings), 0, MAX_STOP_STRINGS)
    for stop in strings:
        _check.integer("the length of a stop string", len(stop), 1, MAX_STOP_CHARS)
    return strings
