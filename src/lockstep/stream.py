"""The typed stream of tokens. docs/stream.md describes its client and its format."""

from lockstep.runtime.stream.chunks import Chunk, Scores
from lockstep.runtime.stream.client import Client
from lockstep.runtime.stream.connection import StreamError
from lockstep.runtime.stream.frames import ServerInfo

__all__ = ["Chunk", "Client", "Scores", "ServerInfo", "StreamError"]
