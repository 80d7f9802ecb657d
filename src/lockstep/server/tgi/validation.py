"""Checks a generation's parameters, in TGI's order and words, and makes the engine's requests."""

from lockstep.api.answers import PartReader
from lockstep.api.params import SamplingParams
from lockstep.api.requests import Conventions
from lockstep.base.checks import Checker
from lockstep.base.errors import RequestError
from lockstep.server.bodies import Json, Unsupported, refuse_unsupported
from lockstep.server.choices import choice_readers
from lockstep.server.errors import invalid
from lockstep.server.exchange import Exchange
from lockstep.server.fields import Fields
from lockstep.server.openai.formats import read_tgi_grammar
from lockstep.server.service import Service
from lockstep.server.settings import ServerSettings
from lockstep.server.tgi.common import max_input_tokens
from lockstep.server.tgi.schemas import GenerateBody, Parameters, RootBody

_UNSUPPORTED: Unsupported = {"watermark": (False,)}
# Clients send `stream` to whichever route their user names.
FIELDS = Fields(
    RootBody.model_fields, (), {"parameters": Fields(Parameters.model_fields, _UNSUPPORTED)}
)

_check = Checker(RequestError)


def parameters_of(body: GenerateBody) -> Parameters:
    return body.parameters or Parameters(do_sample=True)


def is_sampled(given: Parameters) -> bool:
    warpers = given.top_k, given.top_p, given.typical_p
    return bool(given.do_sample) or given.temperature not in (None, 1) or warpers != (None,) * 3


def make_readers(
    exchange: Exchange, values: Json, body: GenerateBody, *, stream: bool
) -> list[PartReader]:
    """Returns a reader for each of the `best_of` sequences."""
    service, given = exchange.service, parameters_of(body)
    exchange.check_fields(FIELDS, values)
    refuse_unsupported(values.get("parameters") or {}, _UNSUPPORTED)
    if name := given.adapter_id:
        exchange.use_adapter(name, service.versions.adapter(name))
    stop = _check.items("`stop`", [] if given.stop is None else given.stop)
    _check_parameters(given, len(stop), service.settings, stream)
    params = SamplingParams(
        max_tokens=given.max_new_tokens,
        # A model's own sampling defaults do not count in TGI.
        temperature=(given.temperature or 1) if is_sampled(given) else 0,
        top_k=given.top_k or 0,
        top_p=given.top_p or 1,
        min_p=0,
        typical_p=given.typical_p or 1,
        repetition_penalty=given.repetition_penalty or 1,
        seed=given.seed,
        stop=[string for string in stop if string != ""],  # type: ignore[misc]
        include_stop_str_in_output=True,
        logprobs=given.top_n_tokens,
        logprobs_mode="processed",
        prompt_logprobs=0 if given.decoder_input_details else None,
    )
    conventions = Conventions(
        cache_salt=exchange.cache_salt(body.cache_salt),
        share_penalty=given.frequency_penalty or 0,
        grammar=read_tgi_grammar("grammar", given.grammar),
    )
    prompt = _prompt(service, body.inputs, given)
    # Each unseeded repeat gets a seed of its own, with which it can be reproduced alone.
    return choice_readers(exchange, [prompt] * (given.best_of or 1), params, conventions)


def _prompt(service: Service, inputs: str, given: Parameters) -> list[int]:
    limit = max_input_tokens(service, context := service.model.full_context)
    if not inputs:
        raise invalid("`inputs` cannot be empty")
    if (count := given.truncate) is None:
        ids = service.builder.encode(inputs)
    elif not 0 < count <= limit:
        raise invalid(f"`truncate` must be strictly positive and less than {limit}. Given: {count}")
    elif len(ids := service.encode(inputs)) > count:
        keeps_bos = count > 1 and service.encode("")[:1] == ids[:1]
        ids = ids[:1] + ids[1 - count :] if keeps_bos else ids[-count:]
    if len(ids) > limit:
        raise invalid(f"`inputs` must have less than {limit} tokens. Given: {len(ids)}")
    if len(ids) + (given.max_new_tokens or 0) > context:
        raise invalid(
            f"`inputs` tokens + `max_new_tokens` must be <= {context}. "
            f"Given: {len(ids)} `inputs` tokens and {given.max_new_tokens} `max_new_tokens`"
        )
    return service.builder.prompt_ids(ids)


def _check_parameters(
    given: Parameters, num_stops: int, settings: ServerSettings, stream: bool
) -> None:
    best_of = 1 if given.best_of is None else given.best_of
    if stream and best_of != 1:
        raise invalid("`best_of` != 1 is not supported when streaming tokens")
    if stream and given.decoder_input_details:
        raise invalid("`decoder_input_details` == true is not supported when streaming tokens")
    if not 0 < best_of <= settings.max_n:
        raise invalid(f"`best_of` must be > 0 and <= {settings.max_n}. Given: {best_of}")
    # In this check TGI counts any temperature as sampling, though at 1 it decodes greedily.
    if best_of > 1 and not is_sampled(given) and given.temperature is None:
        raise invalid("you must use sampling when `best_of` is > 1")
    if best_of > 1 and given.seed is not None:
        raise invalid("`seed` must not be set when `best_of` > 1")
    for name in ("temperature", "repetition_penalty", "top_k", "max_new_tokens"):
        if (value := getattr(given, name)) is not None and value <= 0:
            raise invalid(f"`{name}` must be strictly positive")
    for name in ("top_p", "typical_p"):
        if (value := getattr(given, name)) is not None and not 0 < value < 1:
            raise invalid(f"`{name}` must be > 0.0 and < 1.0")
    if not -2 <= (given.frequency_penalty or 0) <= 2:
        raise invalid("`frequency_penalty` must be >= -2.0 and <= 2.0")
    if num_stops > (most := settings.max_stop_strings):
        raise invalid(f"`stop` supports up to {most} stop sequences. Given: {num_stops}")
    if not 0 <= (count := given.top_n_tokens or 0) <= (most := settings.max_alternatives):
        raise invalid(f"`top_n_tokens` must be >= 0 and <= {most}. Given: {count}")
