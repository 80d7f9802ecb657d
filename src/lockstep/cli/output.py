"""Prints answers. The text goes to standard output, and reasoning and facts to standard error."""

import json
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, TextIO

import typer

if TYPE_CHECKING:
    from lockstep import Completion

# A model may repeat its prompt's escape sequences, which a terminal would obey.
_CONTROLS = {
    code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\n\t"
}


def note(message: str) -> None:
    typer.secho(message, dim=True, err=True)


def print_answer(pieces: Iterable["Completion"]) -> str:
    """Prints the pieces as they come, then a line of facts. Returns the text."""
    texts, times = [], []
    num_tokens = 0
    is_reasoning = False  # its line is still open
    try:
        for piece in pieces:
            if piece.reasoning:
                typer.secho(_escaped(piece.reasoning, sys.stderr), dim=True, err=True, nl=False)
                is_reasoning = True
            if piece.text and is_reasoning:
                note("")
                is_reasoning = False
            print(_escaped(piece.text, sys.stdout), end="", flush=True)
            texts.append(piece.text)
            times.append(time.perf_counter())
            num_tokens += len(piece.token_ids)
    finally:
        if is_reasoning:
            note("")
        if texts:
            print(flush=True)
    facts = [f"{num_tokens} tokens", f"seed {piece.seed}"]
    if len(times) > 1:
        facts.insert(1, f"{(num_tokens - 1) / (times[-1] - times[0]):.1f} tokens/s")
    if piece.date is not None:
        facts.append(f"date {piece.date}")
    if piece.finish_reason == "length":
        facts.append("ended by the length limit")
    note(f"[{', '.join(facts)}]")
    return "".join(texts)


def print_json(answer: "Completion") -> None:
    print(json.dumps(answer, default=vars), flush=True)


def _escaped(text: str, stream: TextIO) -> str:
    return text.translate(_CONTROLS) if stream.isatty() else text
