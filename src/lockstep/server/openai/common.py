"""What both kinds of completion share: errors, the model's name, options, and token text."""

from collections.abc import Callable
from typing import Literal

from starlette.responses import Response

from lockstep.api.params import MAX_SEED, SamplingParams
from lockstep.base.checks import Checker, shown
from lockstep.base.errors import RequestError
from lockstep.server.bodies import Json, Unsupported
from lockstep.server.errors import ApiError, check_limit, invalid
from lockstep.server.fields import Fields
from lockstep.server.openai.schemas import Alternative, SamplingBody, StreamOptions
from lockstep.server.service import Service
from lockstep.server.ticket import Ticket
from lockstep.server.wire import finite, json_response

ToolMode = Literal["none", "auto", "required"]

MAX_LISTED_IDS = 1024  # each choice keeps its own copy

# OpenAI's, vLLM's, llama.cpp's and TGI's fields for what Lockstep lacks.
UNSUPPORTED: Unsupported = {
    "use_beam_search": (False,),
    "num_beams": (1,),
    "logits_processors": ([],),
    "watermark": (False,),
    "watermarking": (False,),
    "include_reasoning": (True,),
    **dict.fromkeys(["thinking_token_budget", "repetition_detection", "kv_transfer_params"], ()),
    "bad_words": ([],),
    **dict.fromkeys(["prompt_embeds", "allowed_token_ids"], ()),
    **dict.fromkeys(["logprob_token_ids", "truncate_prompt_tokens"], ()),
}
# Fields that are checked apart from a body's schema.
PASSED = (*UNSUPPORTED, "best_of", "store", "guided_whitespace_pattern", "structural_tag")
STREAM_OPTIONS = Fields(StreamOptions.model_fields)
# lm-eval sends these with every generation.
_LM_EVAL_KEYS = ("temperature", "stop", "seed")
_SAME_IN_PARAMS = (
    "n",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "typical_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "min_tokens",
    "ignore_eos",
    "stop_token_ids",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "logprobs_mode",
    "prompt_logprobs",
)
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}

_check = Checker(RequestError)


def error_body(error: ApiError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def write_error(error: ApiError) -> Response:
    return json_response(error_body(error), error.status, error.headers)


def pick_model(ticket: Ticket, name: str | None) -> None:
    """Gives the request the adapter that it names. Call it before reading the ticket's model."""
    settings, adapters = ticket.service.settings, ticket.service.versions.adapters
    if name and (adapter := adapters.get(name)):
        ticket.use_adapter(name, adapter)
    # A script stands in for whichever model its client names.
    elif not (settings.means_base_model(name) or ticket.service.model.is_scripted):
        served = " or ".join(map(repr, settings.served_names))
        others = f"the adapters {shown(list(adapters))}" if adapters else "no adapters"
        message = f"this server has the model {served} and {others}, so not {shown(name)}"
        raise ApiError(404, "model_not_found", message, param="model")


def check_fields(ticket: Ticket, fields: Fields, values: Json) -> None:
    """Checks for unknown fields, but lets pass the `max_new_tokens` that lm-eval's tasks add."""
    has_limit = "max_tokens" in values or "max_completion_tokens" in values
    is_from_lm_eval = all(values.get(key) is not None for key in _LM_EVAL_KEYS)
    if has_limit and "model" in values and is_from_lm_eval and "max_new_tokens" in values:
        ticket.service.field_checker.log_once("max_new_tokens")
        values = values | {"max_new_tokens": None}
    ticket.check_fields(fields, values)


def check_alternatives(service: Service, name: str, count: int | None) -> None:
    if count is not None:
        _check.integer(name, count, 0)
        check_limit(name, count, service.settings.max_alternatives, "--max-alternatives", name)


def optional_text(name: str, fields: Json, key: str) -> str | None:
    """Returns the string `fields[key]`, or None. Errors call the object `name`."""
    return None if fields.get(key) is None else _check.text(f"{name}.{key}", fields[key])


def names_a_tool(tool_choice: object) -> bool:
    """Returns whether `tool_choice` names one tool, which asks for exactly one call."""
    if isinstance(tool_choice, dict):
        return tool_choice.get("type") != "allowed_tools"
    return tool_choice not in (None, "none", "auto", "required")


def sampling_params(service: Service, body: SamplingBody, **more: int | None) -> SamplingParams:
    check_alternatives(service, "prompt_logprobs", body.prompt_logprobs)
    given = {name: value for name in _SAME_IN_PARAMS if (value := getattr(body, name)) is not None}
    if body.top_p == 0:  # OpenAI keeps the best token
        given |= {"top_p": 1, "top_k": 1}
    if body.seed not in (None, -1):  # -1 asks vLLM and llama.cpp to draw one
        given["seed"] = _check.integer("seed", body.seed, -(2**63), MAX_SEED) & MAX_SEED
    given |= {"stop": _stop_strings(service, body.stop), "logit_bias": _biases(body.logit_bias)}
    given |= more
    params = SamplingParams(**given)
    _check.integer("the number of stop_token_ids", len(params.stop_token_ids), 0, MAX_LISTED_IDS)
    return params


def token_text(data: bytes) -> str:
    """Decodes a token. Part of a character is escaped as OpenAI does, to keep tokens distinct."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def describe_token(
    token_bytes: Callable[[int], bytes], token_id: int, logprob: float
) -> Alternative:
    data = token_bytes(token_id)
    return {"token": token_text(data), "logprob": finite(logprob), "bytes": list(data)}


def _stop_strings(service: Service, stop: object) -> list[object]:
    strings = (
        [stop] if isinstance(stop, str) else _check.items("stop", [] if stop is None else stop)
    )
    limit = service.settings.max_stop_strings
    check_limit("the number of stop strings", len(strings), limit, "--max-stop-strings", "stop")
    return [string for string in strings if string != ""]  # some lm-eval tasks have one


def _biases(logit_bias: object) -> object:
    if not isinstance(logit_bias, dict):
        return logit_bias
    _check.integer("the number of entries in logit_bias", len(logit_bias), 0, MAX_LISTED_IDS)
    for key in logit_bias:
        if not (key.isascii() and key.isdecimal() and len(key) <= 10):
            raise invalid(f"a key of logit_bias must be a token id, not {shown(key)}", "logit_bias")
    return {int(key): bias for key, bias in logit_bias.items()}
