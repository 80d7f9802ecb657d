"""Defines what every answer format has: a grammar, and a streaming parser."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Literal, Protocol

from lockstep.text.conversation import Delta, Phase
from lockstep.text.grammars.grammar import Grammar, Notation

Kind = Literal["reasoning", "text", "call"]


class Parser(ABC):
    """A streaming parser of an answer, which accepts any text and never raises."""

    tags: Collection[str]  # the tokens that `add_tag` is to get, by their text
    end_tags: Collection[str] = ()  # those of them that it gets even as stop ids
    is_reasoning = False
    has_ended = False  # whatever the model says next is no part of the answer
    is_cut_off = False  # the answer has ended inside a call's arguments

    def __init__(self) -> None:
        self._deltas: list[Delta] = []
        self._num_items = 0
        self._item: Delta | None = None  # the one that is still open

    @abstractmethod
    def add_text(self, text: str) -> None: ...

    @abstractmethod
    def add_tag(self, tag: str) -> None: ...

    @abstractmethod
    def finish(self, is_cut: bool) -> None:
        """Emits whatever was held back. `is_cut` says that the length limit ended the answer."""

    def take(self) -> list[Delta]:
        """Returns the deltas that have become certain since the last call."""
        deltas, self._deltas = self._deltas, []
        return merge(deltas)

    def _begin(self, kind: Kind, name: str = "", phase: Phase | None = None) -> None:
        self._item = Delta(self._num_items, kind, "", name, phase)
        self._num_items += 1
        self._deltas.append(self._item)

    def _emit(self, kind: Kind, text: str, phase: Phase | None = None) -> None:
        if not text:
            return
        if self._item is None or self._item.kind != kind:
            self._begin(kind, phase=phase)
        assert self._item is not None
        self._deltas.append(self._item._replace(text=text))


class AnswerFormat(Protocol):
    """The format of the answers to one prompt."""

    notation: Notation | None  # of a call's arguments, if it is not JSON

    def grammar(self) -> Grammar | None:
        """Returns the grammar of the whole answer, or None if it is unconstrained."""

    def parser(self) -> Parser: ...


def merge(deltas: list[Delta]) -> list[Delta]:
    """Joins the deltas of each item into one."""
    if len(deltas) < 2:
        return deltas
    items: dict[int, list[Delta]] = {}
    for delta in deltas:
        items.setdefault(delta.item, []).append(delta)
    return [own[0]._replace(text="".join(delta.text for delta in own)) for own in items.values()]
