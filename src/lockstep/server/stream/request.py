"""From a submission's bytes to the engine's requests, within the server's limits."""

import json
import logging
from dataclasses import fields, replace
from typing import Any

from lockstep.api.answers import BeamReader, PartReader
from lockstep.api.params import SamplingParams, date_of
from lockstep.api.requests import Conventions
from lockstep.api.turns import Turn, TurnReader
from lockstep.base.checks import Checker
from lockstep.base.errors import RequestError
from lockstep.server.bodies import MAX_VALUES
from lockstep.server.choices import check_counts, choice_readers, require_logits
from lockstep.server.errors import check_limit, invalid
from lockstep.server.fields import Fields
from lockstep.server.openai.common import MAX_LISTED_IDS, check_alternatives
from lockstep.server.redacting import without_secrets
from lockstep.server.service import Service
from lockstep.server.stream.messages import read_values
from lockstep.server.ticket import Ticket
from lockstep.text.conversation import Conversation

AnyReader = PartReader | TurnReader | BeamReader

_KEYS = ("version", "type", "id", "prompt", "params", "beam_width", "length_penalty", "cache_salt")
_OPTIONS = [option.name for option in fields(SamplingParams)]
_FIELDS = Fields(_KEYS, objects={"params": Fields(_OPTIONS)})
_BEAM_OPTIONS = ("max_tokens", "stop_token_ids", "ignore_eos", "date", "lora")
_DEFAULTS = SamplingParams()

_check = Checker(RequestError)
_log = logging.getLogger("lockstep.server")


def read_request(ticket: Ticket, data: bytes | bytearray) -> list[AnyReader]:
    """Returns a reader for each choice, or one for a beam search. It runs on a helper thread."""
    service = ticket.service
    max_values = MAX_VALUES + service.model.full_context
    values = read_values(data, service.settings.max_json_depth, max_values, ticket.memory.take)
    if service.settings.log_prompts:
        _log.info("%s body %s", ticket.id, ascii(without_secrets(values)))
    ticket.check_fields(_FIELDS, values)
    for key in values:  # no other engine's clients speak this protocol, so unknown keys are errors
        _check.choice("a key of a submission", key, _KEYS)
    params = _params(service, values.get("params"))
    if params.lora is not None:
        ticket.use_adapter(params.lora, service.versions.adapter(params.lora))
    conventions = Conventions(ticket.cache_salt(values.get("cache_salt")))
    width, length_penalty = values.get("beam_width"), values.get("length_penalty")

    if (prompt := values.get("prompt")) is None:
        raise invalid("a submission needs a prompt")
    turn = None
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        conversation = Conversation(_as_json(prompt), date=date_of(params))
        turn = Turn(service.builder, service.model, conversation)
        ticket.reported_date, conventions = turn.date, replace(conventions, tiles=turn.tiles)
    ids = service.builder.prompt_ids(prompt) if turn is None else turn.prompt

    if width is not None:
        _check_search(service, ids, width, params)
        length_penalty = 1.0 if length_penalty is None else length_penalty
        request = service.builder.beam_search(ids, width, length_penalty, params, conventions)
        return [BeamReader(service.model, request, 0)]
    if length_penalty is not None:
        raise invalid("length_penalty needs a beam_width")
    readers = choice_readers(ticket, [ids], params, conventions)
    return [reader if turn is None else turn.reader(reader) for reader in readers]


def _params(service: Service, given: object) -> SamplingParams:
    if not isinstance(given, dict | None):
        raise _check.refuse("params", "a map", given)
    options = {_check.choice("a key of params", k, _OPTIONS): x for k, x in (given or {}).items()}
    for name in ("logit_bias", "stop_token_ids"):
        if isinstance(listed := options.get(name), list | dict):
            _check.integer(f"the number of entries in {name}", len(listed), 0, MAX_LISTED_IDS)
    params = SamplingParams(**{name: x for name, x in options.items() if x is not None})
    limit = service.settings.max_stop_strings
    check_limit("the number of stop strings", len(params.stop), limit, "--max-stop-strings")
    check_counts(service.settings, 1, params.n)
    check_alternatives(service, "logprobs", params.logprobs)
    check_alternatives(service, "prompt_logprobs", params.prompt_logprobs)
    return params


def _check_search(service: Service, ids: list[int], width: object, params: SamplingParams) -> None:
    require_logits(service.model, "beam search")
    service.check_input_length(ids)
    width = _check.integer("beam_width", width, 1)
    check_limit("beam_width", width, service.settings.max_beam_width, "--max-beam-width")
    for name in _OPTIONS:
        if name not in _BEAM_OPTIONS and getattr(params, name) != getattr(_DEFAULTS, name):
            raise invalid(f"beam search takes only {', '.join(_BEAM_OPTIONS)}; leave out {name}")


def _as_json(messages: object) -> Any:
    """Refuses what JSON cannot hold, since templates expect JSON and MessagePack allows more."""
    try:
        return json.loads(json.dumps(messages, allow_nan=False))
    except (TypeError, ValueError):
        raise _check.refuse("a conversation", "of values that JSON can hold", messages) from None
