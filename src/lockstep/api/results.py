"""What `LLM` and `AsyncLLM` return. Logprobs are the model's own, before any sampling option."""

from dataclasses import dataclass, field

from lockstep.engine.request import FinishReason


@dataclass(frozen=True, kw_only=True)
class PromptScores:
    """Entry i of each list is about token i. The first token has nothing before it, so None."""

    token_ids: list[int]
    logprobs: list[float | None]
    top_logprobs: list[dict[int, float] | None]
    """The likeliest ids at each place, best first."""
    num_cached_tokens: int = field(default=0, compare=False)


@dataclass(frozen=True, kw_only=True)
class Completion:
    """An answer or, in a stream, the next piece of one."""

    text: str
    reasoning: str = ""
    """In the answer to a conversation, what the model thought first. It is no part of `text`."""
    token_ids: list[int]
    """With the token that ended the answer, even if its text is left out."""
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    """For each token, the `logprobs` likeliest ids, best first."""
    finish_reason: FinishReason | None
    """None in a stream's pieces before the last."""
    prompt_index: int = field(compare=False)
    """Which of the call's prompts this answers."""
    index: int
    """Which of the prompt's `n` choices this is."""
    seed: int
    fingerprint: str
    date: str | None = None
    """The day that the chat template saw, as YYYY-MM-DD, if it reads the date."""
    prompt_token_ids: list[int]
    prompt_scores: PromptScores | None
    """With `prompt_logprobs`; in a stream, in the first piece."""
    num_cached_tokens: int = field(compare=False)
    """How much of the prompt the prefix cache spared."""


@dataclass(frozen=True, kw_only=True)
class Beam:
    text: str
    token_ids: list[int]
    logprobs: list[float]
    score: float
    """sum(logprobs) / len(logprobs) ** length_penalty"""
    finish_reason: FinishReason
    prompt_index: int = field(compare=False)
    """Which of the call's prompts this answers."""
    index: int
    """The rank among the prompt's beams; 0 is the best."""
