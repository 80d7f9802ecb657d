"""Measures a text's perplexity, in windows of the model's context."""

import itertools
import math
from typing import NamedTuple

from lockstep.api.llm import LLM
from lockstep.base import exact
from lockstep.base.errors import RequestError
from lockstep.base.progress import progress_bar

_TOKENS_PER_CALL = 2048  # short windows share a call, to fill the engine's steps


class Perplexity(NamedTuple):
    perplexity: float
    nll: float  # the mean for a token, in nats
    num_tokens: int  # that were scored
    num_windows: int
    context: int
    fingerprint: str


def measure_perplexity(llm: LLM, text: str) -> Perplexity:
    """Scores each token but the first once. A window opens with BOS, or else the token before."""
    ids, context = llm.tokenize(text), llm._model.full_context  # whatever the KV cache holds
    if min(len(ids), context) < 2:
        what = "text" if len(ids) < 2 else "context"
        raise RequestError(f"a perplexity needs two tokens or more, and the {what} has fewer")
    has_bos = llm.tokenize("")[:1] == ids[:1]
    starts = range(1, len(ids), context - 1)
    windows = ([ids[0 if has_bos else x - 1], *ids[x : x + context - 1]] for x in starts)
    sums = []
    with progress_bar("Scoring", len(starts)) as advance:
        while some := list(itertools.islice(windows, max(1, _TOKENS_PER_CALL // context))):
            sums += [math.fsum(filter(None, scores.logprobs)) for scores in llm.score(some)]
            advance(len(some))
    nll = -math.fsum(sums) / (len(ids) - 1)
    return Perplexity(exact.exp(nll), nll, len(ids) - 1, len(starts), context, llm.fingerprint)
