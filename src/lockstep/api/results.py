"""What `LLM` and `AsyncLLM` return. By default, logprobs are the model's own."""

from dataclasses import dataclass, field
from typing import Any

from lockstep.engine.request import FinishReason


@dataclass(frozen=True, kw_only=True)
class PromptScores:
    """A prompt's logprobs, with an entry for each token. The first token's are None."""

    token_ids: list[int]
    logprobs: list[float | None]
    top_logprobs: list[dict[int, float] | None]
    """Each entry has the likeliest ids at that position, best first."""
    num_cached_tokens: int = field(default=0, compare=False)


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """They are JSON, which is incomplete if the answer was cut short."""


@dataclass(frozen=True, kw_only=True)
class Completion:
    """An answer or, in a stream, the next piece of one."""

    text: str
    reasoning: str = ""
    """In a chat, this is what the model thought first. It is not part of `text`."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int]
    """They include the token that ended the answer, even if its text is left out."""
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    """Each token has the `logprobs` likeliest ids, best first."""
    finish_reason: FinishReason | None
    """In a stream, it is None in every piece but the last."""
    prompt_index: int = field(compare=False)
    """This is the index of the prompt among those of the call."""
    index: int
    """This is the index among the prompt's `n` choices."""
    seed: int
    fingerprint: str
    date: str | None = None
    """If the chat template reads the date, this is the day that it saw, as YYYY-MM-DD."""
    prompt_token_ids: list[int]
    prompt_scores: PromptScores | None
    """It is set with `prompt_logprobs`; in a stream, only in the first piece."""
    num_cached_tokens: int = field(compare=False)
    """This many prompt tokens came from the prefix cache."""

    @property
    def message(self) -> dict[str, Any]:
        """Returns the answer as the assistant's message, to go on with the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message


@dataclass(frozen=True, kw_only=True)
class Beam:
    text: str
    token_ids: list[int]
    logprobs: list[float]
    score: float
    """It equals sum(logprobs) / len(logprobs) ** length_penalty."""
    finish_reason: FinishReason
    prompt_index: int = field(compare=False)
    """This is the index of the prompt among those of the call."""
    index: int
    """This is the rank among the prompt's beams, where 0 is the best."""
