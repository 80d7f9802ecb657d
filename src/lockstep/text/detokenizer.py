"""Turns an answer's tokens into text as they come, and finds its stop strings."""

import codecs
from collections.abc import Sequence

from lockstep.text.tokenizers.base import Tokenizer

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Holds back an unfinished character, and text that may yet become a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop_strings: Sequence[str] = (),
        *,
        keep_stop_string: bool = False,
        keep_special_tokens: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._keep_special_tokens = keep_special_tokens
        self._decoder = Utf8Decoder(errors="replace")
        self._stops = StopFinder(stop_strings, keep_stop_string)

    @property
    def has_stopped(self) -> bool:
        return self._stops.has_stopped

    def add(self, token_id: int, *, may_stop: bool = True) -> str:
        """Returns the text that is now certain. Check `has_stopped` afterwards."""
        if token_id in self._tokenizer.special_token_ids and not self._keep_special_tokens:
            return ""
        text = self._decoder.decode(self._tokenizer.cached_token_bytes(token_id))
        return self._stops.add(text, may_stop=may_stop)

    def flush(self) -> str:
        """Returns what was held back, at the end of a text."""
        if self.has_stopped:
            return ""
        return self._stops.flush() + self._decoder.decode(b"", final=True)


class StopFinder:
    """Finds stop strings in streamed text, and holds back what may be the start of one."""

    def __init__(self, stop_strings: Sequence[str], keep_stop_string: bool) -> None:
        self.found: str | None = None
        self._stop_strings = stop_strings
        self._keep_stop_string = keep_stop_string
        self._held = ""
        # Where in the held text each stop string may have begun. None of them ever moves back.
        self._starts = [0] * len(stop_strings)

    @property
    def has_stopped(self) -> bool:
        return self.found is not None

    def add(self, text: str, *, may_stop: bool = True) -> str:
        if not self._stop_strings:
            return text
        text = self._held + text
        if may_stop and (match := self._find_stop(text)):
            end, start = match
            self.found, self._held = text[start:end], ""
            return text[: end if self._keep_stop_string else start]
        starts = [
            start_of_prefix(text, *x) for x in zip(self._stop_strings, self._starts, strict=True)
        ]
        certain = min(starts)
        self._held, self._starts = text[certain:], [start - certain for start in starts]
        return text[:certain]

    def flush(self) -> str:
        held, self._held, self._starts = self._held, "", [0] * len(self._starts)
        return held

    def _find_stop(self, text: str) -> tuple[int, int] | None:
        """Returns the end and the start of the stop string that is complete first."""
        matches = []
        for stop, earliest in zip(self._stop_strings, self._starts, strict=True):
            if (start := text.find(stop, earliest)) >= 0:
                matches.append((start + len(stop), start))
        return min(matches, default=None)


def start_of_prefix(text: str, stop: str, earliest: int = 0) -> int:
    """Returns where the longest suffix of `text` starts that is an unfinished `stop`."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
