"""From one request's prompts to the engine's requests, within the server's limits."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from lockstep.api.answers import PartReader
from lockstep.api.params import MAX_SEED, SamplingParams
from lockstep.api.requests import MAX_ALTERNATIVES, Conventions
from lockstep.base.errors import naming_prompt
from lockstep.loading.model import Model
from lockstep.server import costs
from lockstep.server.errors import check_limit, invalid
from lockstep.server.settings import ServerSettings
from lockstep.server.ticket import Ticket

# Each waiting choice holds a copy of its prompt, so their tokens are limited in all.
MAX_PROMPT_TOKENS = 50_000_000


def check_counts(settings: ServerSettings, num_prompts: int, n: int) -> None:
    """Checks the numbers of prompts and choices, which needs no tokenising."""
    check_limit("the number of prompts", num_prompts, settings.max_prompts, "--max-prompts")
    check_limit("n", n, settings.max_n, "--max-n", "n")
    most = max(settings.max_prompts, settings.max_n)
    check_limit("the number of prompts times n", num_prompts * n, most, "--max-prompts")


def require_logits(model: Model, what: str) -> None:
    if model.is_scripted:
        raise invalid(f"{what} needs a model's logits, and this server runs a script or a function")


def choice_readers(
    ticket: Ticket,
    prompts: Sequence[list[int]],
    params: SamplingParams,
    conventions: Conventions,
    default_max_tokens: int | None = None,
) -> list[PartReader]:
    """Returns a reader for each choice of each prompt, with the request for the engine."""
    service = ticket.service
    if params.prompt_logprobs is not None:
        require_logits(service.model, "scoring a prompt")
    seed = ticket.pick_seed(params.seed)
    ticket.report_seed(seed)
    params_with = functools.cache(functools.partial(replace, params))  # validating is slow
    num_repeats: Counter[tuple[int, ...]] = Counter()
    num_logprobs = num_prompt_tokens = 0
    readers: list[PartReader] = []
    num_listed = len(params.logit_bias) + len(params.stop_token_ids) + len(params.stop)
    choice_bytes = costs.CHOICE + costs.LISTED_ID * num_listed
    ticket.memory.take(sum(costs.TOKEN_ID * len(x) + params.n * choice_bytes for x in prompts))
    for index, prompt in enumerate(prompts):
        own_seed = seed
        if params.seed is None:
            # A repeated prompt with no seed is meant to get another sample.
            key = tuple(prompt)
            own_seed = (seed + num_repeats[key]) & MAX_SEED
            num_repeats[key] += 1
        with naming_prompt(index, len(prompts)):
            service.check_input_length(prompt)
            own = service.builder.with_defaults(params, prompt, conventions)
            max_tokens, room = own.max_tokens, service.model.full_context - len(prompt)
            if max_tokens is None and default_max_tokens is not None and room > 0:
                max_tokens = max(own.min_tokens, min(default_max_tokens, room))
            own = params_with(
                seed=own_seed, max_tokens=max_tokens, min_tokens=own.min_tokens, stop=own.stop
            )
            requests = service.builder.choices(prompt, own, conventions)
        readers += [PartReader(service.model, request, own) for request in requests]

        num_prompt_tokens += params.n * len(prompt)
        num_logprobs += params.n * requests[0].max_tokens * (params.logprobs or 0)
        if params.prompt_logprobs is not None:
            num_logprobs += params.n * len(prompt) * max(1, params.prompt_logprobs)
        for what, count, limit in [
            ("prompt tokens", num_prompt_tokens, MAX_PROMPT_TOKENS),
            ("logprobs", num_logprobs, MAX_ALTERNATIVES),
        ]:
            if count > limit:
                raise invalid(f"the choices come to more than {limit} {what}; split the request")
    return readers
