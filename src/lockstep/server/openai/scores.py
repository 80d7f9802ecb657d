"""Writes tokens and their logprobs in the forms that vLLM adds to OpenAI's."""

from collections.abc import Callable

from lockstep.api.answers import Part
from lockstep.server.openai.common import token_text
from lockstep.server.openai.schemas import PromptLogprobs, SamplingBody
from lockstep.server.service import Service
from lockstep.server.wire import finite


def token_namer(service: Service, body: SamplingBody) -> Callable[[int], str]:
    """Names a token among logprobs by its text, or by its id if that is asked for."""
    if body.return_tokens_as_token_ids:
        return "token_id:{}".format
    token_bytes = service.token_bytes
    return lambda token_id: token_text(token_bytes(token_id))


def prompt_logprobs(service: Service, part: Part, count: int) -> PromptLogprobs:
    """Returns each of the prompt's tokens and then `count` alternatives, by their ids."""
    rows: PromptLogprobs = [None]
    token_bytes = service.token_bytes
    for token_id, logprob, alternatives in part.prompt_scores:
        # The cache may hold more than were asked for, which must not show in a rank.
        best = dict(alternatives[:count])
        ranks = {id: rank for rank, id in enumerate(best, 1)}
        rows.append(
            {
                str(id): {
                    "logprob": finite(value),
                    "rank": ranks.get(id),
                    "decoded_token": token_text(token_bytes(id)),
                }
                for id, value in ({token_id: logprob} | best).items()
            }
        )
    return rows
