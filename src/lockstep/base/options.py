"""The one set of engine options, shared by `LLM`, `AsyncLLM` and every command."""

import datetime
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypedDict

from lockstep.base import machine
from lockstep.base.checks import Checker, shown
from lockstep.base.errors import OptionError
from lockstep.base.sizes import parse_size

MAX_THREADS = 1024
MAX_RANKS = 64
MAX_BATCH_TOKENS = 65536
_CUDA_BATCH_TOKENS = 2048  # a GPU needs more rows than a CPU to be busy

_DRAFTERS = "off", "ngram", "mtp", "self"

_check = Checker(OptionError)


class EngineArguments(TypedDict, total=False):
    """The options as keyword arguments. None stands for the default."""

    revision: str | None
    expect_fingerprint: str | None
    device: str | None
    threads: int | None
    tp: int | None
    quantize: str | None
    activations: str | None
    kv_dtype: str | None
    kv_cache_size: int | str | None
    max_context: int | None
    max_batch_tokens: int | None
    prefix_cache: bool | None
    speculate: str | os.PathLike[str] | None
    lora: Mapping[str, str | os.PathLike[str]] | Sequence[str] | None
    isa: str | None
    chat_template: str | os.PathLike[str] | None
    generation_config: bool | None
    modalities: str | os.PathLike[str] | None
    date: str | datetime.date | None


@dataclass(frozen=True)
class EngineOptions:
    """The validated engine options. None leaves the choice to the model or the machine."""

    revision: str | None = None
    expect_fingerprint: str | None = None  # it fills in the arithmetic options that are None
    device: str = "cpu"
    is_device_optional: bool = field(default=False, compare=False)  # "auto" chose it
    threads: int | None = None
    tp: int = 1
    quantize: str | None = None
    activations: str | None = None
    kv_dtype: str | None = None
    kv_cache_size: int | None = None
    max_context: int | None = None
    max_batch_tokens: int = 512
    prefix_cache: bool = True
    speculate: str | None = None  # None is "auto"
    lora: tuple[tuple[str, str], ...] = ()  # each adapter's name, and its folder or hub id
    isa: str | None = None
    chat_template: str | None = None
    generation_config: bool = True
    modalities: str | None = None
    date: datetime.date | None = None

    @property
    def asks_to_speculate(self) -> bool:
        return self.speculate not in (None, "off")

    @property
    def may_use_mtp(self) -> bool:
        return self.speculate in (None, "mtp") and self.device == "cpu" and self.tp == 1

    @property
    def draft_model(self) -> str | None:
        """Returns the model that `speculate` names, if it names one."""
        return None if self.speculate in _DRAFTERS else self.speculate

    @property
    def sole_lora(self) -> str | None:
        """Returns the name of the adapter, for a program in which no request can choose one."""
        if len(self.lora) > 1:
            raise OptionError("here no request chooses among adapters, so give only one lora")
        return self.lora[0][0] if self.lora else None

    def on_cpu(self) -> Self:
        is_default = self.max_batch_tokens == _CUDA_BATCH_TOKENS
        num_tokens = EngineOptions.max_batch_tokens if is_default else self.max_batch_tokens
        return replace(self, device="cpu", is_device_optional=False, max_batch_tokens=num_tokens)

    @classmethod
    def parse(cls, arguments: EngineArguments) -> Self:
        known = list(EngineArguments.__annotations__)
        for name in arguments:
            _check.choice("an engine option", name, known)
        given = {name: value for name, value in arguments.items() if value is not None}
        if "quantize" in given and "activations" in given:
            raise OptionError("quantize makes the activations 8-bit, so leave out activations")
        if given.get("speculate") == "auto":
            del given["speculate"]
        parsed: dict[str, Any] = {name: _parse(name, value) for name, value in given.items()}
        if parsed.get("device") == "auto":
            drafts_on_cpu = parsed.get("speculate") in ("mtp", "self")
            has_gpus = not drafts_on_cpu and machine.has_usable_gpus(parsed.get("tp", 1))
            parsed |= {"device": "cuda" if has_gpus else "cpu", "is_device_optional": has_gpus}
        if parsed.get("device") == "cuda":
            parsed.setdefault("max_batch_tokens", _CUDA_BATCH_TOKENS)
        return cls(**parsed)


class MemoryShare(NamedTuple):
    """How much of the machine's free memory an engine may count on for its KV cache."""

    num_engines: int = 1  # that share the machine
    # A restarted worker must have the first one's cache, whatever memory is free by then.
    is_restart: bool = False


def _parse_adapters(value: object) -> tuple[tuple[str, str], ...]:
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        entries = _check.items("lora", [value] if isinstance(value, str) else value)
        pairs = [_check.text("each lora", entry).partition("=")[::2] for entry in entries]
    paths: dict[str, str] = {}
    for name, path in pairs:
        if not (
            _check.text("an adapter's name", name) and isinstance(path, str | os.PathLike) and path
        ):
            raise OptionError(f"lora takes NAME=PATH, and {shown(name)} lacks a name or a path")
        if name in paths:
            raise OptionError(f"lora names {shown(name)} twice")
        paths[name] = os.fspath(path)
    return tuple(paths.items())


def _parse(name: str, value: object) -> object:
    match name:
        case "device":
            return _check.choice(name, value, ["auto", "cpu", "cuda"])
        case "threads":
            return _check.integer(name, value, 1, MAX_THREADS)
        case "tp":
            return _check.integer(name, value, 1, MAX_RANKS)
        case "quantize":
            return _check.choice(name, value, ["q8", "q4"])
        case "activations":
            return _check.choice(name, value, ["f32", "bf16"])
        case "kv_dtype":
            return _check.choice(name, value, ["f16", "f32", "q8"])
        case "kv_cache_size":
            return parse_size(name, value)
        case "max_context":
            return _check.integer(name, value, 1)
        case "max_batch_tokens":
            return _check.integer(name, value, 1, MAX_BATCH_TOKENS)
        case "prefix_cache" | "generation_config":
            return _check.flag(name, value)
        case "speculate" if isinstance(value, os.PathLike):
            return (
                os.fspath(value) if os.fspath(value) not in _DRAFTERS else f"./{os.fspath(value)}"
            )
        case "chat_template" | "modalities" if isinstance(value, os.PathLike):
            return os.fspath(value)
        case "lora":
            return _parse_adapters(value)
        case "date":
            return _check.date(name, value)
        case _:
            return _check.text(name, value)
