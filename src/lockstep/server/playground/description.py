"""Describes the model and its limits to the playground, which asks before each request."""

from starlette.requests import Request
from starlette.responses import Response

from lockstep.api.params import MAX_BIAS, MAX_SEED, MAX_TEMPERATURE
from lockstep.api.requests import MAX_ALTERNATIVES
from lockstep.base.checks import MAX_COUNT
from lockstep.server.service import Service
from lockstep.server.tgi.common import max_input_tokens
from lockstep.server.wire import json_response
from lockstep.text.prompts.harmony import is_harmony


async def describe(request: Request) -> Response:
    service: Service = request.scope["exchange"].service
    model, settings = service.model, service.settings
    description = {
        "name": settings.served_model_name,
        "fingerprint": model.fingerprint,
        "canChat": model.chat_template.source is not None or is_harmony(model.tokenizer),
        "takesImages": model.sight.tiling is not None,
        "context": model.max_context,
        "maxPromptTokens": max_input_tokens(service, model.max_context),
        "maxChoices": settings.max_n,
        "maxAlternativesInAll": MAX_ALTERNATIVES,
        "ranges": {
            "seed": (0, str(MAX_SEED)),  # a number in JavaScript has only 53 bits
            "temperature": (0, MAX_TEMPERATURE),
            "top_p": (0, 1),
            "top_k": (0, MAX_COUNT),
            "min_p": (0, 1),
            "repetition_penalty": (1 / MAX_BIAS, MAX_BIAS),
            "max_tokens": (1, model.max_context),
            "alternatives": (0, min(settings.max_alternatives, model.vocab_size)),
        },
    }
    return json_response(description, headers={"cache-control": "no-store"})
