"""Keeps text that spells a special token from becoming that token on its way through a template.

A character that no text holds breaks up each look-alike until the real tokens are found.
"""

import json
import re
from collections.abc import Collection

from lockstep.base.errors import RequestError
from lockstep.text.answers.tagged import CALL_FORMATS, DSML, RESULT, RESULT_END, THINKINGS
from lockstep.text.tokenizers.base import Tags, Tokenizer, any_of

THINKING_TAGS = frozenset(tag for thinking in THINKINGS for tag in thinking[:2])
_KNOWN_TAGS = {
    *THINKING_TAGS,
    *(tag for calls in CALL_FORMATS for tag in (*calls.openers, *calls.inner_tags)),
    *(piece for calls in CALL_FORMATS for piece in calls.pieces if piece.startswith("<")),
    *(RESULT, RESULT_END, DSML, "<tools>", "</tools>"),
}
_BRACKETED = re.compile(r"<\S+>|\[\S+\]")
_BARRED = re.compile(r"<[|｜].+[|｜]>")
# Rare ideographs: they have no case, and a template that prints a list leaves them as they are.
_GUARDS = range(0x20000, 0x2A6D7)
_ESCAPED = re.compile(r"\\ud8\w\w\\ud\w{3}")  # as JSON may write one


def find_tags(tokenizer: Tokenizer, template: str) -> Tags:
    """Returns the added tokens that structure a chat, although they are not special.

    Other added tokens, such as runs of spaces and HTML's tags, are words like any other.
    """
    return frozenset(
        text
        for text in tokenizer.added_ids.keys() - tokenizer.special_ids.keys()
        if text in _KNOWN_TAGS
        or _BARRED.fullmatch(text)
        or (_BRACKETED.fullmatch(text) and text in template)
    )


class Guard:
    def __init__(self, special_tokens: Collection[str], all_text: str) -> None:
        used = {*all_text, *_ESCAPED.findall(all_text)}
        for code in _GUARDS:
            self._guard, self._escaped = chr(code), json.dumps(chr(code)).strip('"')
            if used.isdisjoint([self._guard, self._escaped]):
                break
        else:
            raise RequestError("the messages use every rare ideograph")
        odd = [token for token in special_tokens if token[0] not in "<["]
        self._odd_start = re.compile(f"(?={any_of(odd).pattern}).", re.DOTALL) if odd else None

    def protect(self, text: str) -> str:
        """Inserts the guard at every bracket, since a template may join a token from halves."""
        guard = self._guard
        if self._odd_start is not None:
            text = self._odd_start.sub(rf"\g<0>{guard}", text)
        for opening, closing in ("<>", "[]"):
            text = text.replace(opening, opening + guard).replace(closing, guard + closing)
        return text

    def protect_all_but(self, text: str, tags: re.Pattern[str]) -> str:
        parts = tags.split(text)
        parts[::2] = map(self.protect, parts[::2])
        return "".join(parts)

    def restore(self, text: str) -> str:
        return text.replace(self._guard, "").replace(self._escaped, "")
