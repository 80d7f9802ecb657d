"""The public stream's two kinds of client: Lockstep's, and a bare socket."""

import contextlib
from collections import defaultdict

import msgspec
import zmq

from lockstep.stream import Client
from support.serving import PATIENCE

ANY_PORT = "tcp://127.0.0.1:0"


def connect(server, **options):
    return Client(server.listener.stream.endpoint, **options)


def read_all(client):
    """The chunks by their ids."""
    by_id = defaultdict(list)
    for frame in client.frames():
        for chunk in frame:
            by_id[chunk.id].append(chunk)
    return by_id


def ask(server, *arguments, **options):
    with connect(server) as client:
        id = client.submit(*arguments, **options)
        return read_all(client)[id]


def joined(chunks, name, choice=0):
    return [x for chunk in chunks if chunk.choice == choice for x in getattr(chunk, name).tolist()]


class Bare:
    """Knows only what docs/protocols.md says."""

    def __init__(self, socket):
        self.socket = socket

    def send(self, type, **values):
        self.socket.send(msgspec.msgpack.encode({"version": 1, "type": type} | values))

    def receive(self):
        """The next frame that says more than that the server lives."""
        while (frame := msgspec.msgpack.decode(self.socket.recv())) == {"version": 1}:
            pass
        return frame

    def entries(self):
        """Up to the end of a submission."""
        entries = []
        while not (entries and entries[-1].get("done")):
            entries += self.receive()["entries"]
        return entries


@contextlib.contextmanager
def bare(server, **socket_options):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        for name, value in ({"linger": 0, "rcvtimeo": 1000 * PATIENCE} | socket_options).items():
            setattr(socket, name, value)
        socket.connect(server.listener.stream.endpoint)
        yield Bare(socket)
