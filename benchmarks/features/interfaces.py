"""The ways in, other than HTTP. Each has its model loaded, since start-up is timed apart."""

import contextlib
import io
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import typer
from cases import Ask, Json
from dialects import CHAT, Dialect, given
from lm_eval.api.instance import Instance

from lockstep import LLM, SamplingParams, cli
from lockstep.integrations.lm_eval import LockstepLM
from lockstep.stream import Client

Call = Callable[[], object]

_COMMAND = typer.main.get_command(cli.app)


class Interface(NamedTuple):
    name: str
    features: str  # the fields of an `Ask` that it has words for
    prepare: Callable[[list[Ask]], Call]  # only the call is timed
    replay: Callable[[bool], float]


def _params(ask: Ask) -> SamplingParams:
    own = given(ask, "max_tokens temperature n stop logprobs prompt_logprobs", json_schema="schema")
    return SamplingParams(**own, seed=0)


def python(llm: LLM, asks: list[Ask]) -> Call:
    ask, texts = asks[0], [x.text for x in asks]
    if ask.beams:
        return partial(llm.beam_search, texts, ask.beams, max_tokens=ask.max_tokens)
    if ask.tools:
        tools = [{"type": "function", "function": tool} for tool in ask.tools]
        return lambda: llm.chat(ask.messages, _params(ask), tools=tools, tool_choice="required")
    if ask.history:
        return lambda: llm.chat(ask.messages, _params(ask))
    return lambda: llm.generate(texts, _params(ask))


def stream(client: Client, asks: list[Ask]) -> Call:
    def call() -> None:
        for ask in asks:
            params = SamplingParams(max_tokens=ask.max_tokens) if ask.beams else _params(ask)
            client.submit(ask.messages if ask.history else ask.text, params, beam_width=ask.beams)
        errors = [chunk.error for frame in client.frames() for chunk in frame if chunk.error]
        assert not errors, errors

    return call


def evaluate(model: LockstepLM, asks: list[Ask]) -> Call:
    """The harness's calls of the model. Its own work on a task is no part of Lockstep."""

    def generate() -> None:
        requests = []
        for ask in asks:
            text = model.apply_chat_template(ask.messages) if ask.history else ask.text
            options = {"max_gen_toks": ask.max_tokens, "until": ask.stop or [], "do_sample": False}
            requests.append(Instance("generate_until", {}, (text, options), 0))
        model.generate_until(requests)

    scored = [Instance("loglikelihood", {}, ("", ask.text), 0) for ask in asks]
    score = partial(model.loglikelihood, scored, disable_tqdm=True)
    return score if asks[0].prompt_logprobs else generate


def generate(llm: LLM, asks: list[Ask]) -> Call:
    """It takes one prompt, so several requests at once become as many choices."""
    ask = asks[0]
    flags = given(ask, "max_tokens temperature n logprobs prompt_logprobs")
    if len(asks) > 1:
        flags["n"] = len(asks)
    words = [*as_flags(flags), *(f"--stop={stop}" for stop in ask.stop or ())]
    words += ["--json"] if flags.keys() - {"max_tokens", "temperature"} else []
    return _command("lockstep.cli.generate.open_llm", llm, "generate", "model", ask.text, *words)


def batch(answerer: Any, folder: Path, asks: list[Ask]) -> Call:
    files = write_requests(folder, asks, CHAT)
    return _command("lockstep.tools.batch.running.open_answerer", answerer, "batch", "-", *files)


def audit(answerer: Any, logger: Interface, folder: Path, asks: list[Ask]) -> Call:
    """Another engine writes the log, or the prefix cache would hold the answers."""
    logger.prepare(asks)()
    logger.replay(False)
    files = map(str, _files(folder))
    return _command("lockstep.tools.audit.running.open_answerer", answerer, "audit", "-", *files)


def write_requests(folder: Path, asks: list[Ask], dialect: Dialect) -> tuple[str, str]:
    """Returns the paths of a batch's input and of its output, which does not exist."""
    source, target = _files(folder)
    lines = [
        {"custom_id": str(index), "method": "POST", "url": dialect.path, "body": dialect.body(ask)}
        for index, ask in enumerate(asks)
    ]
    source.write_text("".join(json.dumps(line) + "\n" for line in lines))
    target.unlink(missing_ok=True)
    return str(source), str(target)


def as_flags(options: Json) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def _files(folder: Path) -> tuple[Path, Path]:
    return folder / "in.jsonl", folder / "out.jsonl"


def _command(opener: str, opened: object, *words: str) -> Call:
    """Runs a command from its flags to its output, but hands it what it would load."""
    loaded = mock.patch(opener, return_value=contextlib.nullcontext(opened))

    def call() -> None:
        output = io.StringIO()
        with loaded, contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            status = _COMMAND.main(words, "lockstep", standalone_mode=False)
        assert not status, output.getvalue()

    return call
