"""Compiles each new grammar in another process first, where it can do no harm.

llguidance cannot be interrupted, and its own limits miss some grammars: a long chain of rules
overflows the stack, and a short schema can take minutes and all memory.
"""

import contextlib
import functools
import json
import os
import resource
import signal
import sys
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe

from llguidance import LLTokenizer

from lockstep.base.errors import BackendLostError
from lockstep.base.processes import TICK_SECONDS, Child, bind_to_parent
from lockstep.text.grammars.grammar import GrammarLimitError
from lockstep.text.grammars.library import NOT_TEXT, compile_source, index_tokens

MAX_CPU_SECONDS = 1.0
_MAX_BYTES = 1 << 30
# Half of the least that Python's threads get, so what passes here is safe on any of them.
_STACK_BYTES = 1 << 20
_MAX_IDLE = 2
_MAX_TRIES = _MAX_IDLE + 2  # every idle helper may have been stopped
_WARM_UP = [60, 'start: "a"', 0, []]


class _Helper:
    def __init__(self) -> None:
        self.how_ended = ""
        self.is_new = True  # it has finished no job
        self._connection, theirs = Pipe()
        with theirs:
            file = theirs.fileno()
            note_exit = functools.partial(setattr, self, "how_ended")
            self.child = Child(__name__, [str(file)], note_exit, descriptors=[file], is_quiet=True)

    def has_died(self) -> bool:
        """Returns whether an idle helper has died, which is all that makes its pipe readable."""
        return self._connection.poll()

    def finishes(self, job: object) -> bool:
        """Runs a job, and returns whether the helper finished it. If not, the helper has exited."""
        try:
            self._connection.send_bytes(json.dumps(job).encode())
            while not self._connection.poll(TICK_SECONDS):
                self.child.note_silence()
            self._connection.recv_bytes()
        except (EOFError, OSError):
            self.child.wait()
            self._connection.close()
            return False
        except BaseException:
            self.end()
            raise
        self.child.note_reply()
        self.is_new = False
        return True

    def end(self) -> None:
        self.child.kill()
        self._connection.close()


_idle: list[_Helper] = []  # each thread takes its own, so none waits for another


def start_helper() -> None:
    """Has a helper do its imports while the caller does something else."""
    if not _idle:
        _idle.append(_Helper())


def try_compiling(source: str, vocab_size: int, special_tokens: Mapping[int, str]) -> None:
    """Raises GrammarLimitError unless compiling terminates, with or without an error.

    A helper may also be killed from outside. So the grammar is blamed only if it uses up its time,
    or if two helpers crash on it.
    """
    job = [MAX_CPU_SECONDS, source, vocab_size, list(special_tokens.items())]
    num_crashes = 0
    for _ in range(_MAX_TRIES):
        helper = _take_helper()
        if helper.is_new and not helper.finishes(_WARM_UP):
            continue
        if helper.finishes(job):
            if len(_idle) < _MAX_IDLE:
                _idle.append(helper)
            else:
                helper.end()
            return
        if helper.child.status != -signal.SIGKILL:
            num_crashes += 1
        if helper.child.status == -signal.SIGPROF or num_crashes == 2:
            raise GrammarLimitError(
                "the schema or grammar is too complex: compiling it takes more than "
                f"{MAX_CPU_SECONDS:g} s or {_MAX_BYTES >> 30} GiB, or goes too deep"
            )
    raise BackendLostError(f"cannot compile grammars: the helper process {helper.how_ended}")


def _take_helper() -> _Helper:
    """Returns an idle helper or a new one."""
    with contextlib.suppress(IndexError):
        while (helper := _idle.pop()).has_died():
            helper.end()
        return helper
    return _Helper()


os.register_at_fork(after_in_child=_idle.clear)


@functools.lru_cache(maxsize=4)
def _stand_in(vocab_size: int, special_tokens: tuple[tuple[int, str], ...]) -> LLTokenizer:
    """Returns a vocabulary of single bytes, with every id and special token of the real one."""
    tokens = [b""] * vocab_size + [bytes([byte]) for byte in range(256)]
    for id, text in special_tokens:
        tokens[id] = NOT_TEXT + text.encode()
    return index_tokens(tokens)


def _work(connection: Connection) -> None:
    while True:
        seconds, source, vocab_size, special_tokens = json.loads(connection.recv_bytes())
        tokenizer = _stand_in(vocab_size, tuple(map(tuple, special_tokens)))
        signal.setitimer(signal.ITIMER_PROF, seconds)  # CPU time, so that load does not count
        compile_source(tokenizer, source).compute_bitmask()
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.send_bytes(b"done")


if __name__ == "__main__":
    bind_to_parent()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for kind, limit in [(resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, _MAX_BYTES)]:
        with contextlib.suppress(ValueError, OSError):  # it is lower already, or not to be had
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_work, args=[Connection(int(sys.argv[1]))]).start()
