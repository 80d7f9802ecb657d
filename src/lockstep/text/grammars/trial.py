"""Compiles each new grammar in another process first, where it can do no harm.

llguidance cannot be interrupted, and its own limits miss some grammars: a long chain of rules
overflows the stack, and a short schema can take minutes and all memory.
"""

import atexit
import contextlib
import functools
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping

from llguidance import LLTokenizer

from lockstep.errors import LockstepError
from lockstep.text.grammars.grammar import GrammarLimitError
from lockstep.text.grammars.library import NOT_TEXT, compile_source, index_tokens

MAX_CPU_SECONDS = 1.0
_MAX_BYTES = 1 << 30
# Half of the least that Python's threads get, so what passes here is safe on any of them.
_STACK_BYTES = 1 << 20
_MAX_IDLE = 2

_idle: "list[subprocess.Popen[bytes]]" = []  # each thread takes its own, so none waits for another


def try_compiling(source: str, vocab_size: int, markers: Mapping[int, str]) -> None:
    """Raises GrammarLimitError unless compiling comes to an end, be it with an error."""
    worker = _take_worker()
    try:
        if not _ask(worker, [MAX_CPU_SECONDS, source, vocab_size, list(markers.items())]):
            raise GrammarLimitError(
                "the schema or grammar is too complex: compiling it takes more than "
                f"{MAX_CPU_SECONDS:g} s or {_MAX_BYTES >> 30} GiB, or goes too deep"
            )
    except BaseException:
        _end(worker)
        raise
    if len(_idle) < _MAX_IDLE:
        _idle.append(worker)
    else:
        _end(worker)


def _take_worker() -> "subprocess.Popen[bytes]":
    with contextlib.suppress(IndexError):
        while (worker := _idle.pop()).poll() is not None:
            _end(worker)
        return worker
    worker = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        start_new_session=True,  # Ctrl-C is not for it. It ends when its input does
    )
    if not _ask(worker, [60, 'start: "a"', 0, []]):
        _end(worker)
        raise LockstepError(f"cannot compile grammars: `{sys.executable} -m {__name__}` failed")
    return worker


def _ask(worker: "subprocess.Popen[bytes]", job: object) -> bool:
    assert worker.stdin is not None
    assert worker.stdout is not None
    with contextlib.suppress(BrokenPipeError):
        worker.stdin.write(json.dumps(job).encode() + b"\n")
        worker.stdin.flush()
    return b"done\n" in iter(worker.stdout.readline, b"")


def _end(worker: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()


@atexit.register
def _end_idle() -> None:
    while _idle:
        _end(_idle.pop())


os.register_at_fork(after_in_child=_idle.clear)


@functools.lru_cache(maxsize=4)
def _stand_in(vocab_size: int, markers: tuple[tuple[int, str], ...]) -> LLTokenizer:
    """It has every id and marker that a grammar may name, and spells text byte by byte."""
    tokens = [b""] * vocab_size + [bytes([byte]) for byte in range(256)]
    for id, text in markers:
        tokens[id] = NOT_TEXT + text.encode()
    return index_tokens(tokens)


def _work() -> None:
    for line in sys.stdin:
        seconds, source, vocab_size, markers = json.loads(line)
        tokenizer = _stand_in(vocab_size, tuple(map(tuple, markers)))
        signal.setitimer(signal.ITIMER_PROF, seconds)  # CPU time, which a busy machine spares
        compile_source(tokenizer, source).compute_bitmask()
        signal.setitimer(signal.ITIMER_PROF, 0)
        print("done", flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for kind, limit in [(resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, _MAX_BYTES)]:
        with contextlib.suppress(ValueError, OSError):  # it is lower already, or not to be had
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_work).start()
