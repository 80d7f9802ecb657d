"""Gives each token id its kind, and cuts answers into runs of one kind."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal["text", "vision", "video", "audio"]
Layout = Literal["imagegpt", "orpheus", "commavq"]


class IdRange(NamedTuple):
    first: int
    last: int
    kind: Kind


class Run(NamedTuple):
    """A slice of a list of ids."""

    kind: Kind
    start: int
    stop: int


@dataclass(frozen=True)
class Modalities:
    ranges: tuple[IdRange, ...] = ()  # sorted; every id outside them is text
    frame_tokens: int | None = None  # in one frame of video
    layout: Layout | None = None  # what the ids mean, if Lockstep knows

    @property
    def is_text_only(self) -> bool:
        return not self.ranges

    @property
    def num_ids(self) -> int:
        """Returns the number of ids that are not text."""
        return sum(last + 1 - first for first, last, _ in self.ranges)

    def kind_of(self, token_id: int) -> Kind:
        index = bisect_right(self.ranges, (token_id + 1,)) - 1
        if index >= 0 and token_id <= self.ranges[index].last:
            return self.ranges[index].kind
        return "text"

    def runs(self, token_ids: Sequence[int], after: Sequence[int] = ()) -> list[Run]:
        """Cuts ids into runs of one kind, and video into frames, which `after` may have begun."""
        if self.is_text_only:
            return [Run("text", 0, len(token_ids))] if token_ids else []
        return self.cut(token_ids, self.count_open(after))[0]

    def count_open(self, token_ids: Sequence[int]) -> int:
        """Returns how many tokens of an unfinished frame of video the ids end with."""
        if self.frame_tokens is None:
            return 0
        start = len(token_ids)
        while start and self.kind_of(token_ids[start - 1]) == "video":
            start -= 1
        return (len(token_ids) - start) % self.frame_tokens

    def cut(self, token_ids: Sequence[int], num_open: int) -> tuple[list[Run], int]:
        """Returns the runs, and the size of the unfinished frame, which was `num_open` before."""
        runs: list[Run] = []
        for index, kind in enumerate(map(self.kind_of, token_ids)):
            is_framed = kind == "video" and self.frame_tokens is not None
            if runs and runs[-1].kind == kind and not (is_framed and num_open == 0):
                runs[-1] = Run(kind, runs[-1].start, index + 1)
            else:
                runs.append(Run(kind, index, index + 1))
            num_open = (num_open + 1) % (self.frame_tokens or 1) if is_framed else 0
        return runs, num_open
