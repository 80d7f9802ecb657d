"""Lockstep: a fast LLM inference engine that gives the same bits in any batch, on any CPU."""

from importlib import import_module
from typing import TYPE_CHECKING

from lockstep.base.errors import (
    GenerationError,
    LockstepError,
    ModelError,
    OptionError,
    RequestError,
)

if TYPE_CHECKING:
    from lockstep.api.async_llm import AsyncLLM
    from lockstep.api.llm import LLM
    from lockstep.api.params import SamplingParams
    from lockstep.api.results import Beam, Completion, PromptScores, ToolCall
    from lockstep.server.function_server import FunctionServer

__all__ = [
    "LLM",
    "AsyncLLM",
    "Beam",
    "Completion",
    "FunctionServer",
    "GenerationError",
    "LockstepError",
    "ModelError",
    "OptionError",
    "PromptScores",
    "RequestError",
    "SamplingParams",
    "ToolCall",
]

# Imported on first use, so that a command pays only for what it needs.
_MODULES = {
    "AsyncLLM": "api.async_llm",
    "LLM": "api.llm",
    "SamplingParams": "api.params",
    "Beam": "api.results",
    "Completion": "api.results",
    "PromptScores": "api.results",
    "ToolCall": "api.results",
    "FunctionServer": "server.function_server",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
        return getattr(import_module(f"lockstep.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
