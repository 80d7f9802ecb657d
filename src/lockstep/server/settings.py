"""The server's own options. docs/options.md describes them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from lockstep.api.params import MAX_CHOICES, MAX_SEED, MAX_STOP_STRINGS
from lockstep.api.requests import MAX_BEAM_WIDTH, draw_seed
from lockstep.base.checks import MAX_COUNT, Checker
from lockstep.base.errors import OptionError
from lockstep.base.sizes import parse_size

KEY_VARIABLE = "LOCKSTEP_API_KEY"

_RANGES = {
    "port": (0, 65535),
    "drain_timeout": (0, MAX_COUNT),
    "step_timeout": (1, MAX_COUNT),
    "replicas": (1, 1024),
    "default_seed": (0, MAX_SEED),
    "max_text_length": (1, MAX_COUNT),
    "max_json_depth": (8, 256),
    "max_prompts": (1, MAX_COUNT),
    "max_n": (1, MAX_CHOICES),
    "max_beam_width": (1, MAX_BEAM_WIDTH),
    "max_stop_strings": (0, MAX_STOP_STRINGS),
    "max_alternatives": (0, MAX_COUNT),
    "max_input_tokens": (1, MAX_COUNT),
    "max_queue": (1, MAX_COUNT),
    "max_connections": (1, MAX_COUNT),
}

# What TGI's clients and huggingface_hub's send when their user names no model.
_PLACEHOLDER_NAMES = (None, "", "tgi", "dummy")

_check = Checker(OptionError)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    served_model_name: str  # answers and records have this one
    served_model_aliases: tuple[str, ...] = ()  # requests may give these too
    host: str = "127.0.0.1"
    port: int = 8000
    stream_bind: str | None = None
    api_key: str | None = None
    no_api_key: bool = False  # it may listen beyond loopback without one
    cors_allow_origin: tuple[str, ...] = ()
    log_prompts: bool = False
    record: str | None = None  # a folder
    admin: tuple[str, ...] = ()  # folders, with their links followed
    drain_timeout: int = 90
    step_timeout: int = 600
    ray: str | None = None
    replicas: int = 1
    default_seed: int | None = None
    store: str | None = None  # None keeps the responses in memory
    store_size: int | None = None  # its default depends on `store`

    max_body_size: int = 16 << 20
    # The Megatron client sends all the texts of a task in one call.
    max_tokenize_size: int = 256 << 20
    max_text_length: int | None = None
    max_json_depth: int = 64
    max_prompts: int = 2048
    max_n: int = 128
    max_beam_width: int = 32
    max_stop_strings: int = 64
    max_alternatives: int = 20
    max_input_tokens: int | None = None
    max_queue: int = 4096
    max_connections: int = 8192
    request_memory: int | None = None  # its default depends on the machine

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> Self:
        """Validates the options, among which None stands for the default."""
        known = [field.name for field in fields(cls)]
        for name in arguments:
            _check.choice("a server option", name, known)
        if isinstance(names := arguments.get("served_model_name"), list | tuple) and names:
            first, *others = dict.fromkeys(_parse("served_model_name", x) for x in names)
            arguments = {**arguments, "served_model_name": first, "served_model_aliases": others}
        values = {name: _parse(name, x) for name, x in arguments.items() if x is not None}
        if "max_body_size" in values:
            values.setdefault("max_tokenize_size", values["max_body_size"])
        if "replicas" in values and "ray" not in values:
            raise OptionError("--replicas needs --ray, with a cluster's address or `local`")
        if values.get("admin") and "ray" in values:
            raise OptionError("replicas on Ray cannot load new weights, so leave out --admin")
        if "api_key" in values and values.get("no_api_key"):
            raise OptionError("an API key is given, so leave out --no-api-key")
        if "record" in values and "stream_bind" in values:
            raise OptionError(
                "--record keeps every answer, and a recording has no place for those of "
                "--stream-bind; give only one"
            )
        return cls(**values)

    @property
    def served_names(self) -> tuple[str, ...]:
        return self.served_model_name, *self.served_model_aliases

    def means_base_model(self, name: str | None) -> bool:
        return name in (*self.served_names, *_PLACEHOLDER_NAMES)

    def pick_seed(self, given: int | None) -> int:
        """Returns the request's own seed, or else the server's default, or else a random one."""
        if given is not None:
            return given
        return draw_seed() if self.default_seed is None else self.default_seed


def key_from_environment() -> str | None:
    if (key := os.environ.get(KEY_VARIABLE)) == "":
        raise OptionError(f"the variable {KEY_VARIABLE} is empty; give it a key, or unset it")
    return key


def _admin_folder(value: object) -> str:
    if not (isinstance(value, str | os.PathLike) and os.path.isdir(value)):  # noqa: PTH112
        raise _check.refuse("admin", "a folder that exists", value)
    return os.path.realpath(os.fspath(value))


def _parse(name: str, value: Any) -> Any:
    match name:
        case _ if name in _RANGES:
            return _check.integer(name, value, *_RANGES[name])
        case "max_body_size" | "max_tokenize_size":
            return _check.integer(name, parse_size(name, value), 1, 1 << 40)
        case "request_memory":
            return _check.integer(name, parse_size(name, value), 1 << 20, 1 << 50)
        case "store_size":
            return _check.integer(name, parse_size(name, value), 64 << 10, 1 << 50)
        case "cors_allow_origin":
            lists = _check.items(name, [value] if isinstance(value, str) else value)
            origins = (origin for x in lists for origin in _check.text(name, x).split(","))
            return tuple(origin.strip().rstrip("/") for origin in origins)
        case "served_model_aliases":
            return tuple(_check.items(name, value))
        case "admin":
            given = [value] if isinstance(value, str | os.PathLike) else value
            return tuple(map(_admin_folder, _check.items(name, given)))
        case "store" | "record" if isinstance(value, os.PathLike):
            return os.fspath(value)
        case "log_prompts" | "no_api_key":
            return _check.flag(name, value)
        # An empty one is most likely an unset shell variable, and would leave the server open.
        case "api_key" if not (isinstance(value, str) and re.fullmatch(r"[!-~]+", value)):
            raise OptionError("api_key must be printable ASCII with no spaces, and not empty")
        case _ if not _check.text(name, value):
            raise OptionError(f"{name} must not be empty")
        case _:
            return value
