"""What goes into the engine and what comes out. Requests arrive already checked."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from lockstep.engine.adapter import Adapter
from lockstep.engine.constraint import Constraint

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, eq=False)
class Sampling:
    """How one sequence picks its tokens. csrc/sampler/sampler.h defines each field."""

    barred_pairs: tuple[tuple[int, int], ...] = ()
    logit_bias: tuple[tuple[int, float], ...] = ()
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    share_penalty: float = 0.0
    stop_token_ids: tuple[int, ...] = ()
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    top_p_decay: float = 1.0
    top_p_floor: float = 0.0
    top_p_exceeds: bool = False
    top_p_min_tokens: int = 1
    min_p: float = 0.0
    typical_p: float = 1.0
    seed: int = 0
    choice_index: int = 0
    num_prompt_tokens: int = 0
    num_alternatives: int = 0
    processed_logprobs: bool = False


@dataclass(frozen=True)
class BeamSettings:
    width: int
    length_penalty: float
    # Whether the finished beams must beat this round's best candidate even if it finishes too.
    rival_may_be_finished: bool = False


class Tile(msgspec.Struct, frozen=True):
    """What a vision tower sees at once: an image, or a part of one."""

    start: int  # of its tokens in the prompt, which go row by row
    height: int  # in tokens
    width: int
    pixels: bytes  # in RGB
    digest: bytes  # of its shape and its pixels

    @property
    def stop(self) -> int:
        return self.start + self.height * self.width


@dataclass(frozen=True, slots=True)
class Request:
    """One answer to one prompt. Several choices are several requests, which share their pages."""

    id: int
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling
    num_prompt_alternatives: int | None = None  # None: the prompt is not scored
    beams: BeamSettings | None = None  # of `sampling`, beams use the stop ids and barred pairs
    stop_pairs: tuple[tuple[int, int], ...] = ()  # (a, b): b ends the answer if it follows a
    stop_endings: bytes = b""  # each stop string's last byte; a token with one is reported at once
    turn_end_ids: Collection[int] = ()  # a later prompt is likely to part from this one after one
    cache_salt: bytes = b""  # only requests with the same one share cached pages
    constraint: Constraint | None = None  # not with beams
    # The answer's first tokens, which another engine gave. Updates go on from there.
    answered: Sequence[int] = ()
    # A guess at the whole answer, such as a log's. It is checked as drafts, so it changes no token.
    expected: Sequence[int] = ()
    # If `max_tokens` is only what the KV cache holds: why an answer that reaches it fails.
    cache_limit: str | None = None
    is_pooled: bool = False  # it asks for the prompt's vector, and for no tokens
    second_start: int = 0  # if that prompt is a pair of texts
    tiles: tuple[Tile, ...] = ()  # of the prompt's images, in order; not with beams
    adapter: Adapter | None = None

    @property
    def page_salt(self) -> bytes:
        """Returns all that its pages depend on besides the tokens."""
        return self.adapter.digest.encode() + self.cache_salt if self.adapter else self.cache_salt


class Load(NamedTuple):
    """How busy an engine is."""

    num_waiting: int = 0
    num_running: int = 0
    num_pages_in_use: int = 0
    # Since the start.
    num_preemptions: int = 0
    num_drafted: int = 0
    num_accepted: int = 0
    num_restarts: int = 0


def sum_of_loads(*loads: Load) -> Load:
    return Load(*map(sum, zip(*loads, strict=True)))


class TokenScore(NamedTuple):
    token_id: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...] = ()  # (id, logprob), best first


class Hypothesis(NamedTuple):
    tokens: tuple[TokenScore, ...]
    score: float
    finish_reason: FinishReason


class Update(msgspec.Struct, gc=False):  # several times as quick to make as a named tuple
    """A step's news for one request. Unless it is cancelled, exactly one of them is final."""

    request_id: int
    tokens: Sequence[TokenScore] = ()
    finish_reason: FinishReason | None = None
    # In the first update only. The scores start at the prompt's second token, and may hold more
    # alternatives than were asked for.
    prompt_scores: Sequence[TokenScore] = ()
    num_cached_tokens: int = 0
    hypotheses: Sequence[Hypothesis] = ()
    error: str | None = None
    started_at: float = 0.0  # in the first update: time.monotonic() when it left the queue
    num_drafted: int = 0
    num_accepted: int = 0  # of those, and among the tokens
    vector: bytes = b""  # in fp32

    @property
    def is_final(self) -> bool:
        return self.finish_reason is not None or self.error is not None
