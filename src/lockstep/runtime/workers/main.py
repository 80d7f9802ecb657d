"""The worker process: loads the weights, and runs the engine for the server that started it."""

import gc
import logging
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import msgspec
import zmq

from lockstep import _native
from lockstep.base import heap
from lockstep.base.errors import BackendLostError, LockstepError
from lockstep.base.processes import bind_to_parent
from lockstep.loading.blueprint import follow_recipe
from lockstep.loading.drafters import load_drafter
from lockstep.loading.model import Capacity, build_model, load_backend
from lockstep.loading.starting import describe_backend, make_engine
from lockstep.runtime.workers.core import EngineCore
from lockstep.runtime.workers.messages import Command, LoadFailure, Ready
from lockstep.runtime.workers.pacing import Pacer
from lockstep.runtime.workers.sockets import is_ready_for, listen_at
from lockstep.text.grammars.compiler import GrammarCompiler
from lockstep.text.tokenizers.base import Tokenizer

_NUM_COMPILERS = 4
_IDLE_MILLISECONDS = 500  # between two checks that the other ranks are alive
_COMPILING_SECONDS = 0.001  # between two checks for commands
_RESUMING_MILLISECONDS = 50
# Python's default of 5 ms would be added to a step while a grammar is compiled.
_SWITCH_SECONDS = 0.0005


def main(listener: int) -> NoReturn:
    socket = listen_at(listener)
    recipe = socket.recv_string()
    try:
        core, ready, why_lost, tokenizer = _load(recipe)
    except LockstepError as error:
        socket.send(msgspec.msgpack.encode(LoadFailure.of(error)))
        socket.poll()  # the server ends this process once it has read that
        sys.exit(1)
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()
    socket.send(msgspec.msgpack.encode(ready))
    if not socket.poll(_RESUMING_MILLISECONDS):  # resumed answers come first
        core.prepare_for_grammars()
    pacer = Pacer(core, tokenizer.cached_token_bytes, lambda: is_ready_for(socket, zmq.POLLIN))
    _serve(socket, core, pacer, why_lost)


def _load(recipe: str) -> tuple[EngineCore, Ready, Callable[[], str | None], Tokenizer]:
    blueprint = follow_recipe(recipe)
    options, helpers = blueprint.options, ThreadPoolExecutor(_NUM_COMPILERS)
    grammars = GrammarCompiler(blueprint.source.tokenizer, blueprint.graph.vocab_size)
    backend = load_backend(blueprint)
    capacity = Capacity.of(backend)
    model = build_model(blueprint, capacity)
    engine = make_engine(backend, options, load_drafter(model, backend, options))
    core = EngineCore(engine, model.modalities, grammars, helpers)
    ready = Ready(capacity, describe_backend(backend, options))
    return core, ready, lambda: backend.why_lost, model.tokenizer


def _serve(
    socket: "zmq.Socket[bytes]", core: EngineCore, pacer: Pacer, why_lost: Callable[[], str | None]
) -> NoReturn:
    decoder = msgspec.msgpack.Decoder(list[Command])
    encoder = msgspec.msgpack.Encoder()
    is_trimmed = False
    while True:
        if core.is_compiling and not core.has_work:
            core.await_grammar(_COMPILING_SECONDS)
        timeout = 0 if core.is_compiling else _IDLE_MILLISECONDS
        if core.has_work or socket.poll(timeout):
            while is_ready_for(socket, zmq.POLLIN):
                for command in decoder.decode(socket.recv()):
                    core.apply(command)
            socket.send(encoder.encode(pacer.steps()))  # waits while the server is behind
            is_trimmed = False
        elif why := why_lost():
            raise BackendLostError(why)
        elif timeout and not is_trimmed:
            heap.trim()
            is_trimmed = True


if __name__ == "__main__":
    bind_to_parent()
    logging.basicConfig(format="warning: %(message)s")
    try:
        with _native.StandardFloatMode():  # beam scores are summed in Python
            main(int(sys.argv[1]))
    except BackendLostError as lost:
        print(lost)
        sys.exit(1)
