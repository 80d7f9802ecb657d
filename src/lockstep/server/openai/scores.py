"""Writes tokens and their logprobs in the forms that vLLM adds to OpenAI's."""

from lockstep.api.answers import Part
from lockstep.server.openai.common import token_text
from lockstep.server.openai.schemas import PromptLogprobs, RankedToken, SamplingBody
from lockstep.server.service import Service
from lockstep.server.wire import finite


def token_name(service: Service, body: SamplingBody, token_id: int) -> str:
    """Returns what stands for a token among logprobs: its text, or its id if that is asked for."""
    if body.return_tokens_as_token_ids:
        return f"token_id:{token_id}"
    return token_text(service.token_bytes(token_id))


def prompt_logprobs(service: Service, part: Part, count: int) -> PromptLogprobs:
    """Returns each of the prompt's tokens and then `count` alternatives, by their ids."""
    rows: PromptLogprobs = [None]
    for token_id, logprob, alternatives in part.prompt_scores:
        # The cache may hold more than were asked for, which must not show in a rank.
        best = dict(alternatives[:count])
        ranks = {id: rank for rank, id in enumerate(best, 1)}
        rows.append(
            {
                str(id): RankedToken(
                    logprob=finite(value),
                    rank=ranks.get(id),
                    decoded_token=token_text(service.token_bytes(id)),
                )
                for id, value in ({token_id: logprob} | best).items()
            }
        )
    return rows
