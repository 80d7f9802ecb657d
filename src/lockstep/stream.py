"""The typed stream of tokens. docs/protocols.md describes its client and its format."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lockstep.runtime.stream.chunks import Chunk, Scores
    from lockstep.runtime.stream.client import Client
    from lockstep.runtime.stream.connection import StreamError
    from lockstep.runtime.stream.frames import ServerInfo

__all__ = ["Chunk", "Client", "Scores", "ServerInfo", "StreamError"]

# Imported on first use, as the top module does.
_MODULES = {
    "Chunk": "chunks",
    "Client": "client",
    "Scores": "chunks",
    "ServerInfo": "frames",
    "StreamError": "connection",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'lockstep.stream' has no attribute {name!r}")
        return getattr(import_module(f"lockstep.runtime.stream.{_MODULES[name]}"), name)
