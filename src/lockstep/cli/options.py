"""Defines the groups of flags that commands share. Each group reaches its command as one dict."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from lockstep.base.checks import shown
from lockstep.base.errors import RequestError

if TYPE_CHECKING:
    from lockstep import LLM, SamplingParams

MODEL_HELP = "A hub id, a folder or a GGUF file. ID:Q4_K_M chooses among GGUF files."
Model = Annotated[str, typer.Argument(help=MODEL_HELP, show_default=False)]
Command = Callable[..., None]


class Flag(NamedTuple):
    type: Any
    metavar: str | None
    help: str | None  # None hides the flag
    spelling: str | None = None  # if not derived from the name; several are parted by spaces


ENGINE_FLAGS = {
    "revision": Flag(str, "NAME", "A branch, tag or commit on the hub."),
    "expect_fingerprint": Flag(str, "FP", "Take the settings that give it, or refuse to start."),
    "device": Flag(str, "auto|cpu|cuda", "auto takes a usable GPU. Default: cpu."),
    "threads": Flag(int, "N", "Default: the cores that this process may use."),
    "tp": Flag(int, "N", "Share the weights and the threads out among N processes. Default: 1."),
    "quantize": Flag(str, "q8|q4", "Multiply 8- or 4-bit weights by 8-bit activations."),
    "activations": Flag(str, "f32|bf16", "Default: bf16 for bf16 weights, and else f32."),
    "kv_dtype": Flag(
        str, "f16|f32|q8", "q8 is half of f16, and faster. Default: f16; GPT-NeoX: f32."
    ),
    "kv_cache_size": Flag(str, "SIZE", "The most that the KV cache takes, such as 2GiB."),
    "max_context": Flag(int, "N", "Default: the model's."),
    "max_batch_tokens": Flag(int, "N", "The most tokens in one step. Default: 512; cuda: 2048."),
    "prefix_cache": Flag(
        bool,
        None,
        "Reuse the work of earlier prompts. Default: on.",
        "--prefix-cache/--no-prefix-cache",
    ),
    "speculate": Flag(
        str, "auto|off|ngram|mtp|self|MODEL", "How tokens are guessed ahead. Default: auto."
    ),
    "lora": Flag(list[str], "NAME=PATH", "A peft adapter, by folder or hub id. May be repeated."),
    "isa": Flag(
        str,
        "NAME",
        "scalar, avx2, avx2zen, avxvnni, avx512bw, avx512, avx512bf16, amx or neon. "
        "Default: the best.",
    ),
    "chat_template": Flag(
        str, "FILE", "A Jinja template, or JSON with one, in place of the model's."
    ),
    "generation_config": Flag(
        bool,
        None,
        "Take defaults from the model's generation config. Default: on.",
        "--use-generation-config/--no-generation-config",
    ),
    "modalities": Flag(str, "FILE", "JSON that says which ids are vision, video or audio."),
    "date": Flag(str, "YYYY-MM-DD", "The date that a chat template sees. Default: today in UTC."),
}

SAMPLING_FLAGS = {
    "max_tokens": Flag(int, "N", "Default: until the model stops or the context is full."),
    "min_tokens": Flag(int, "N", "Do not stop before this many tokens."),
    "temperature": Flag(float, "T", "0 is greedy. Default: the model's, or 1."),
    "top_k": Flag(int, "K", "Draw among the K likeliest tokens."),
    "top_p": Flag(float, "P", "Draw among the likeliest tokens that hold this mass."),
    "min_p": Flag(float, "P", "Drop tokens below this share of the best one's probability."),
    "typical_p": Flag(float, "P", "Draw among the most typical tokens that hold this mass."),
    "repetition_penalty": Flag(float, "R", "Above 1, holds back every token seen."),
    "frequency_penalty": Flag(float, "F", "Subtracted for each use in the answer."),
    "presence_penalty": Flag(float, "F", "Subtracted once a token is in the answer."),
    "logit_bias": Flag(list[str], "ID=BIAS", "Added to that token's logit. May be repeated."),
    "seed": Flag(int, "S", "Default: a random one, which is reported."),
    "stop": Flag(list[str], "TEXT", "End the answer before this text. May be repeated."),
    "stop_token_ids": Flag(
        list[int], "ID", "End the answer here. May be repeated.", "--stop-token-id"
    ),
    "ignore_eos": Flag(bool, None, "Go on past the model's end of text."),
}


def with_flags(group: str, flags: dict[str, Flag]) -> Callable[[Command], Command]:
    """Adds the flags to a command, whose parameter named `group` gets those that were given."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in flags}
            command(**arguments, **{group: {k: v for k, v in values.items() if v is not None}})

        own = [p for p in inspect.signature(command).parameters.values() if p.name != group]
        added = [_parameter(name, flag) for name, flag in flags.items()]
        wrapper.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in own + added}
        return wrapper

    return decorate


def _parameter(name: str, flag: Flag) -> inspect.Parameter:
    option = typer.Option(
        *(flag.spelling or "--" + name.replace("_", "-")).split(),
        metavar=flag.metavar,
        help=flag.help,
        hidden=flag.help is None,
        show_default=False,
    )
    annotation = Annotated[flag.type | None, option]  # type: ignore[name-defined]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


@contextlib.contextmanager
def open_llm(model: str, engine: Any) -> Iterator["LLM"]:
    """Loads a model for a command in which no request picks an adapter, so --lora holds for all."""
    from lockstep import LLM
    from lockstep.base.options import EngineOptions

    lora = EngineOptions.parse(engine).sole_lora
    with LLM(model, **engine) as llm:
        yield llm.with_lora(lora)


def sampling_params(flags: dict[str, Any], **more: Any) -> "SamplingParams":
    from lockstep import SamplingParams

    return SamplingParams(**sampling_arguments(flags), **more)


def sampling_arguments(flags: dict[str, Any]) -> dict[str, Any]:
    if "logit_bias" not in flags:
        return flags
    logit_bias = {}
    for entry in flags["logit_bias"]:
        token_id, _, bias = entry.partition("=")
        try:
            logit_bias[int(token_id)] = float(bias)
        except ValueError:
            raise RequestError(f"--logit-bias must look like 42=-1.5, not {shown(entry)}") from None
    return flags | {"logit_bias": logit_bias}
