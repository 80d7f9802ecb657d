"""A script's file, and the replaying of its turns."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from weakref import WeakKeyDictionary

from lockstep.base.checks import Checker, shown
from lockstep.base.errors import GenerationError, ModelError
from lockstep.checkpoint.contents import read_json
from lockstep.engine.request import Sampling

_KEYS = ("tokenizer", "turns")

_check = Checker(ModelError)


@dataclass(frozen=True)
class Script:
    name: str  # for messages
    tokenizer: str | Path
    turns: list[list[int]]

    @classmethod
    def read(cls, path: Path) -> Self:
        values = read_json(path)
        if not isinstance(values, dict):
            raise _check.refuse(str(path), "an object with tokenizer and turns", values)
        for key in values:
            _check.choice(f"each key of {path}", key, _KEYS)
        for key in _KEYS:
            if key not in values:
                raise ModelError(f"{path} lacks {key}")
        tokenizer = _find_tokenizer(path, values["tokenizer"])
        return cls(str(path), tokenizer, _read_turns(path, values["turns"]))

    def check_ids(self, vocab_size: int) -> None:
        for index, turn in enumerate(self.turns):
            if (largest := max(turn, default=0)) >= vocab_size:
                raise ModelError(
                    f"turns[{index}][{turn.index(largest)}] in {self.name} is {largest}, "
                    f"and the tokenizer's ids end at {vocab_size - 1}"
                )


def _find_tokenizer(path: Path, name: object) -> str | Path:
    """A folder beside the script, wherever the server was started; or else a hub id."""
    if not (isinstance(name, str) and name and name.isprintable()):
        raise _check.refuse(f"tokenizer in {path}", "a hub id or a folder", name)
    if name.startswith("~"):
        return name
    folder = path.parent / name
    try:
        if folder.exists():
            return folder
        if name.startswith((".", "/")) or Path(name).exists():
            raise ModelError(f"the tokenizer of {path} would be {folder}, which does not exist")
    except OSError as error:
        raise ModelError(f"cannot look for {shown(name)}: {error.strerror}") from None
    return name


def _read_turns(path: Path, turns: object) -> list[list[int]]:
    if not isinstance(turns, list) or not turns:
        raise _check.refuse(f"turns in {path}", "a list of at least one list of ids", turns)
    for index, turn in enumerate(turns):
        if not isinstance(turn, list):
            raise _check.refuse(f"turns[{index}] in {path}", "a list of token ids", turn)
        for place, token_id in enumerate(turn):
            _check.integer(f"turns[{index}][{place}] in {path}", token_id, 0)
    return turns


class Replay:
    """The next token follows from the sequence alone, so no request disturbs another."""

    def __init__(
        self, turns: list[list[int]], count_turns: Callable[[Sequence[int]], int], end_id: int
    ) -> None:
        self._turns = turns
        self._count_turns = count_turns
        self._end_id = end_id
        self._chosen: WeakKeyDictionary[Sampling, list[int]] = WeakKeyDictionary()

    def __call__(self, tokens: "array[int]", sampling: Sampling) -> int:
        if (turn := self._chosen.get(sampling)) is None:
            turn = self._chosen[sampling] = self._choose(tokens[: sampling.num_prompt_tokens])
        index = len(tokens) - sampling.num_prompt_tokens
        return turn[index] if index < len(turn) else self._end_id

    def _choose(self, prompt: Sequence[int]) -> list[int]:
        index = self._count_turns(prompt)
        if index >= len(self._turns):
            raise GenerationError(
                f"the script is over: the prompt asks for assistant turn {index + 1}, "
                f"and the script has {len(self._turns)}"
            )
        return self._turns[index]
