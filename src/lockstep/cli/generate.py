"""`lockstep generate` answers one prompt as a stream, as JSON, or as a picture or speech."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lockstep.base.checks import shown
from lockstep.base.errors import RequestError
from lockstep.cli.options import (
    ENGINE_FLAGS,
    SAMPLING_FLAGS,
    Model,
    open_llm,
    sampling_params,
    with_flags,
)
from lockstep.cli.output import note, print_answer, print_json
from lockstep.cli.piping import read_if_piped, read_standard_input

if TYPE_CHECKING:
    from lockstep import LLM, Completion

DEFAULT_CODEC = "hubertsiuzdak/snac_24khz"


@with_flags("engine", ENGINE_FLAGS)
@with_flags("sampling", SAMPLING_FLAGS)
def generate(
    model: Model,
    prompt: Annotated[
        str | None,
        typer.Argument(help="The text, which any piped text follows; - is only standard input."),
    ] = None,
    *,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send the text as a user's message.")
    ] = False,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A system message. Implies --chat.")
    ] = None,
    as_ids: Annotated[
        bool, typer.Option("--ids", help="The prompt is token ids, parted by spaces or commas.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each answer as a line of JSON, with logprobs.")
    ] = False,
    output: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A .png from ImageGPT, or a .wav from Orpheus."),
    ] = None,
    codec: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help=f"For a .wav: a hub id or a folder. Default: {DEFAULT_CODEC}."
        ),
    ] = None,
    n: Annotated[int, typer.Option("--n", "-n", metavar="N", help="How many answers.")] = 1,
    logprobs: Annotated[
        int | None, typer.Option(metavar="N", help="With --json: alternatives for each token.")
    ] = None,
    prompt_logprobs: Annotated[
        int | None,
        typer.Option(metavar="N", help="With --json: score the prompt, with N alternatives."),
    ] = None,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Continue a prompt. --chat answers it, and --output makes a picture or speech."""
    suffix = None if output is None else Path(output).suffix.lower()
    params = sampling_params(sampling, n=n, logprobs=logprobs, prompt_logprobs=prompt_logprobs)
    if not as_json and (n > 1 or logprobs is not None or prompt_logprobs is not None):
        raise RequestError("--n, --logprobs and --prompt-logprobs need --json")
    chat = chat or system is not None
    if not chat and engine.keys() & {"chat_template", "date"}:
        raise RequestError("--chat-template and --date need --chat")
    if chat and (as_ids or output is not None):
        raise RequestError("--chat and --system cannot go with --ids or --output")
    if codec is not None and suffix != ".wav":
        raise RequestError("--codec needs --output FILE.wav")
    if prompt == "-":
        parts = [read_standard_input()]
    else:
        parts = [prompt or "", "" if "/dev/stdin" in engine.values() else read_if_piped()]
    text = "\n\n".join(filter(None, parts))
    if prompt is None and not text and (output is None or suffix == ".wav" or as_ids):
        raise typer.BadParameter("it is missing", param_hint="PROMPT")
    given = _parse_ids(parts) if as_ids else text

    if output is not None:
        from lockstep.cli.saving import save_answer

        codec = DEFAULT_CODEC if codec is None else codec
        save_answer(Path(output), model, engine, codec, given, params, as_json=as_json)
        return
    with open_llm(model, engine) as llm:
        opening = [] if system is None else [{"role": "system", "content": system}]
        messages = [*opening, {"role": "user", "content": text}]
        if as_json:
            for answer in llm.chat(messages, params) if chat else llm.generate(given, params):
                print_json(answer)
            return
        kinds: Counter[str] = Counter()
        print_answer(_counting(llm, llm.stream(messages if chat else given, params), kinds))
        if unseen := [f"{count} {kind}" for kind, count in kinds.items() if kind != "text"]:
            note(f"[{' and '.join(unseen)} tokens have no text; see --json and --output]")


def _counting(
    llm: "LLM", pieces: Iterable["Completion"], kinds: Counter[str]
) -> Iterator["Completion"]:
    for piece in pieces:
        kinds.update(kind for kind, ids in llm.runs(piece.token_ids) for _ in ids)
        yield piece


def _parse_ids(parts: list[str]) -> list[int]:
    """Returns the token ids in the parts, each of which may be a list in brackets."""
    text = " ".join(part.strip().removeprefix("[").removesuffix("]") for part in parts)
    words = text.replace(",", " ").split()
    for word in words:
        if not re.fullmatch("[0-9]{1,18}", word):
            raise RequestError(f"with --ids the prompt is token ids, and {shown(word)} is not one")
    if not words:
        raise RequestError("with --ids the prompt needs at least one token id")
    return list(map(int, words))
