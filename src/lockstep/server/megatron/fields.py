"""The body of `PUT /api`, checked in Megatron's order and with its words."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lockstep.server.bodies import Json
from lockstep.server.errors import ApiError, check_limit, invalid
from lockstep.server.fields import Fields
from lockstep.server.settings import ServerSettings

MAX_PROMPTS = 128
_RETIRED = {"max_len": "tokens_to_generate", "sentences": "prompts"}


@dataclass(kw_only=True)
class ApiBody:
    prompts: list[str] | list[list[int]]
    tokens_to_generate: int = 64
    logprobs: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 0.0
    top_p_decay: float = 0.0
    top_p_bound: float = 0.0
    add_BOS: bool = False  # noqa: N815
    stop_on_double_eol: bool = False
    stop_on_eol: bool = False
    prevent_newline_after_colon: bool = False
    random_seed: int | None = None
    no_log: bool = False
    beam_width: int | None = None
    stop_token: int | None = None
    length_penalty: float = 1.0


FIELDS = Fields([*ApiBody.__annotations__, "cache_salt"], _RETIRED)


def refusal_with_200(message: str) -> ApiError:
    """Returns an error with status 200, as Megatron sends a few of its refusals."""
    return ApiError(200, "validation", message)


def require_list(values: Json, name: str) -> list[Any]:
    _require(name in values, f"{name} argument required")
    _require(isinstance(values[name], list), f"{name} is not a list of strings")
    _require(values[name], f"{name} is empty")
    return values[name]  # type: ignore[no-any-return]


def read_api_body(values: Json, settings: ServerSettings) -> ApiBody:
    _require("prompts" in values, "prompts argument required")
    for old, new in _RETIRED.items():
        _require(old not in values, f"{old} is no longer used.  Replace with {new}")
    body = ApiBody(prompts=require_list(values, "prompts"))
    most = min(MAX_PROMPTS, settings.max_prompts)
    _require(len(body.prompts) <= most, f"Maximum number of prompts is {most}")
    kinds = {type(prompt) for prompt in body.prompts}
    _require(kinds in ({str}, {list}), "prompts is not a list of strings")

    def take(name: str, types: tuple[type, ...], message: str) -> bool:
        if name in values:
            _require(type(values[name]) in types, f"{name} must be {message}")
            setattr(body, name, values[name])
        return name in values

    def take_flags(*names: str) -> None:
        for name in names:
            take(name, (bool,), "a boolean value")

    take("tokens_to_generate", (int,), "an integer greater than 0")
    _require(
        body.tokens_to_generate >= 0,
        "tokens_to_generate must be an integer greater than or equal to 0",
    )
    take_flags("logprobs")
    _require(
        body.logprobs or body.tokens_to_generate,
        "tokens_to_generate=0 implies logprobs should be True",
    )
    _take_sampling(body, take)
    take_flags("add_BOS")
    if not body.add_BOS and not all(body.prompts):
        raise refusal_with_200("Empty prompts require add_BOS=true")
    take_flags("stop_on_double_eol", "stop_on_eol", "prevent_newline_after_colon")
    take("random_seed", (int,), "integer")
    _require((body.random_seed or 0) >= 0, "random_seed must be a positive integer")
    take_flags("no_log")
    if take("beam_width", (int,), "integer"):
        width = values["beam_width"]
        _require(width >= 1, "beam_width must be an integer > 1")
        check_limit("beam_width", width, settings.max_beam_width, "--max-beam-width")
    take("stop_token", (int,), "an integer")
    take("length_penalty", (float,), "a float")
    return body


def _take_sampling(body: ApiBody, take: Callable[[str, tuple[type, ...], str], bool]) -> None:
    span = "a positive number less than or equal to 100.0"
    take("temperature", (int, float), span)
    _require(0 < body.temperature <= 100, f"temperature must be {span}")
    span = "equal to or greater than 0 and less than or equal to 1000"
    take("top_k", (int,), f"an integer {span}")
    _require(0 <= body.top_k <= 1000, f"top_k must be {span}")
    take("top_p", (float,), "a positive float less than or equal to 1.0")
    _require(body.top_p <= 0 or body.top_k == 0, "cannot set both top-k and top-p samplings.")
    _require(0 <= body.top_p <= 1, "top_p must be less than or equal to 1.0")
    if take("top_p_decay", (float,), "a positive float less than or equal to 1.0"):
        _require(body.top_p, "top_p_decay cannot be set without top_p")
        _require(0 <= body.top_p_decay <= 1, "top_p_decay must be less than or equal to 1.0")
    if take("top_p_bound", (float,), "a positive float less than or equal to top_p"):
        _require(body.top_p, "top_p_bound cannot be set without top_p")
        _require(
            0 < body.top_p_bound <= body.top_p,
            "top_p_bound must be greater than 0 and less than top_p",
        )


def _require(condition: object, message: str) -> None:
    if not condition:
        raise invalid(message)
