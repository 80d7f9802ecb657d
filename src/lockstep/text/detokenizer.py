"""Turns an answer's tokens into text as they come, and finds its stop strings."""

import codecs
from bisect import bisect_right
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
        self._stop_strings = tuple(sorted(stop_strings))
        self._max_length = max(map(len, stop_strings), default=0)
        self._keep_stop_string = keep_stop_string
        self._held = ""

    @property
    def has_stopped(self) -> bool:
        return self.found is not None

    def add(self, text: str, *, may_stop: bool = True) -> str:
        if not self._stop_strings:
            return text
        num_old, text = len(self._held), self._held + text
        for end in range(num_old + 1, len(text) + 1) if may_stop else ():
            if text.endswith(self._stop_strings, 0, end):
                ended = (stop for stop in self._stop_strings if text.endswith(stop, 0, end))
                self.found, self._held = max(ended, key=len), ""
                return text[: end if self._keep_stop_string else end - len(self.found)]
        certain = max(0, len(text) - self._max_length + 1)
        while certain < len(text) and not self._is_unfinished_stop(text[certain:]):
            certain += 1
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _is_unfinished_stop(self, text: str) -> bool:
        """In sorted order, whatever starts with a text comes straight after it."""
        index = bisect_right(self._stop_strings, text)
        return index < len(self._stop_strings) and self._stop_strings[index].startswith(text)


def start_of_prefix(text: str, stop: str) -> int:
    """Returns where the longest suffix of `text` starts that is an unfinished `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
