"""`lockstep chat` holds a conversation in the terminal."""

import contextlib
import io
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from lockstep.base.errors import ContextError, GenerationError, RequestError
from lockstep.base.text_files import not_text, open_text
from lockstep.cli.options import (
    ENGINE_FLAGS,
    SAMPLING_FLAGS,
    Model,
    open_llm,
    sampling_params,
    with_flags,
)
from lockstep.cli.output import note, print_answer
from lockstep.cli.status import Status

if TYPE_CHECKING:
    from lockstep import LLM

_ANSWER_TOKENS = 2048  # kept free for an answer with no limit, or a quarter of the context
_COMMAND = re.compile(r"/\w*")
_HELP = "/clear starts again, /exit or Ctrl-D leaves, Ctrl-C drops the line or the answer."


@with_flags("engine", ENGINE_FLAGS)
@with_flags("sampling", SAMPLING_FLAGS)
def chat(
    model: Model,
    *,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Talk with a model. The prefix cache keeps the earlier turns."""
    params = sampling_params(sampling)
    opening = [] if system is None else [{"role": "system", "content": system}]
    history, has_failed, is_terminal = opening, False, sys.stdin.isatty()
    with open_llm(model, engine) as llm:
        # A model that cannot chat says so before anyone types.
        llm.tokenize_chat([*opening, {"role": "user", "content": "Hi"}])
        note(_HELP)
        for line in filter(str.strip, _typed_turns() if is_terminal else _piped_turns()):
            if line.strip() == "/exit":
                break
            if line.strip() == "/clear":
                history = opening
                continue
            if _COMMAND.fullmatch(line.strip()):
                note(_HELP)
                continue
            whole = [*history, {"role": "user", "content": line}]
            try:
                asked = _fitted(llm, whole, params.max_tokens)
                with contextlib.closing(llm.stream(asked, params)) as pieces:
                    if count := (len(whole) - len(asked)) // 2:
                        turns = "turn is" if count == 1 else f"{count} turns are"
                        note(f"[the oldest {turns} dropped, to fit {llm.max_context} tokens]")
                    history = [*asked, {"role": "assistant", "content": print_answer(pieces)}]
            except KeyboardInterrupt:
                note("[stopped; this turn is not kept]")
            except (RequestError, GenerationError) as error:
                typer.echo(f"error: {error}", err=True)
                has_failed = True
    # A script needs the status to see a failure; a person has seen the error.
    raise typer.Exit(Status.INCOMPLETE if has_failed and not is_terminal else Status.OK)


def _fitted(
    llm: "LLM", messages: list[dict[str, str]], max_tokens: int | None
) -> list[dict[str, str]]:
    """Returns the messages, less the oldest turns if they leave no room for the answer."""
    from lockstep.text.prompts.truncation import truncated

    def fit(some: list[dict[str, str]], num_tokens: int) -> bool:
        try:
            return len(llm.tokenize_chat(some)) <= num_tokens
        except ContextError:
            return False

    room = llm.max_context - (max_tokens or min(_ANSWER_TOKENS, llm.max_context // 4))
    if fit(messages, room):
        return messages
    # What is left must be computed again, so a quarter more goes, which spares the next turns that.
    return truncated(messages, lambda some: fit(some, room * 3 // 4))


def _piped_turns() -> Iterator[str]:
    """Yields each line of standard input as one turn."""
    pipe = cast(io.BufferedReader, sys.stdin.buffer)
    try:
        yield from (line.removesuffix("\n") for line in open_text(pipe))
    except UnicodeDecodeError as error:
        raise RequestError(not_text("standard input", error)) from None


def _typed_turns() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("enter")
    def send_unless_pasted(event: KeyPressEvent) -> None:
        """Sends the line, unless more keys are queued: that is a paste, even if it is unmarked."""
        buffer = event.current_buffer
        if event.key_processor.input_queue and not _COMMAND.fullmatch(buffer.text):
            buffer.newline(copy_margin=False)
        else:
            buffer.validate_and_handle()

    screen = create_output(sys.stderr)  # standard output has only the answers
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=screen)
    while True:
        try:
            yield session.prompt().rstrip("\n")
        except EOFError:
            return
        except KeyboardInterrupt:
            continue
