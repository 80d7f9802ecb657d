"""Tries the promise on this card, driver and compiler, with the loaded model, before any request.

The tests do so in depth, but they have run on few kinds of card.
"""

from array import array
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from lockstep.backends.loaded import LoadedBackend
from lockstep.base.errors import CardError
from lockstep.engine.memory.states import StateUse
from lockstep.engine.plan import Plan, Segment
from lockstep.engine.request import Sampling, TokenScore

Run = Callable[[Plan], list[TokenScore]]

_LENGTHS = 1, 20, 40, 80, 160, 1100  # they take different tiles, and the last two splits of keys
_CPU_LENGTH = 40
_SAMPLING = Sampling(temperature=1, top_p=0.9, seed=1)


def check_bits(backend: LoadedBackend, most_tokens: int, on_cpu: Run | None) -> None:
    """Refuses a card on which a token's bits depend on its batch, or differ from the CPU's."""
    cache, vocab_size = backend.cache, backend.graph.vocab_size
    num_groups = len(cache.windows)
    most_tokens = min(most_tokens, cache.num_pages // num_groups * cache.page_size)

    def segment_of(count: int) -> Segment:
        """It scores all but the first of so many tokens, and picks one more."""
        length = -(-count // cache.page_size)
        pages = [[*range(group * length, (group + 1) * length)] for group in range(num_groups)]
        tokens = array("i", (index * index * 7919 % vocab_size for index in range(count)))
        segment = Segment(tokens, pages, 0, count, 0, range(1, count), sampling=_SAMPLING)
        segment.state = StateUse(0, 0, count, []) if cache.num_states else None
        return segment

    def logprobs(run: Run, segment: Segment) -> NDArray[np.float32]:
        return np.array([score.logprob for score in run(Plan([segment], []))], np.float32)

    counts = sorted({min(length + 1, most_tokens) for length in _LENGTHS})
    results = [logprobs(backend.run, segment_of(count)) for count in counts]
    pairs = [(x[:-1], results[-1][: len(x) - 1]) for x in results]
    if (count := counts[-1]) > 1 and not cache.num_states:  # one row takes the decoding kernel
        whole = segment_of(count)
        row = Segment(whole.tokens, whole.pages, count - 2, count - 1, count, whole.scored[-1:])
        pairs.append((logprobs(backend.run, row), results[-1][-2:-1]))
    if not all(np.array_equal(*pair, equal_nan=True) for pair in pairs):
        raise _refusal(backend, "a token's bits depend on its batch")
    count = min(_CPU_LENGTH + 1, most_tokens)
    if on_cpu and not np.array_equal(
        results[counts.index(count)], logprobs(on_cpu, segment_of(count)), equal_nan=True
    ):
        raise _refusal(backend, "the bits differ from the CPU's")


def _refusal(backend: LoadedBackend, cause: str) -> CardError:
    return CardError(f"with {backend.kernels}, {cause}; give --device cpu, and report this")
