"""Runs a model once while it is being quantised, so that each matrix learns which inputs are large.

Random tokens find the same inputs as text does, and favour no language or task.
"""

from array import array
from collections.abc import Callable

from lockstep import _native
from lockstep.backends.cpu.lowering import Lowering, Weights, cache_layers
from lockstep.backends.cpu.team import Team
from lockstep.engine.memory.states import StateUse
from lockstep.engine.plan import Segment
from lockstep.graph.graph import Graph
from lockstep.graph.weights import Matrix


def calibrate(
    graph: Graph,
    weights: Weights,
    runtime: _native.Runtime,
    team: Team,
    fill: Callable[[Matrix], None],
    num_tokens: int = 128,
) -> None:
    """Sets each matrix's input scales, and calls `fill` on it just before it is multiplied."""
    count = min(num_tokens, graph.max_context)
    length, num_groups = -(-count // _native.PAGE_SIZE), len(graph.windows)
    pages = [list(range(group * length, (group + 1) * length)) for group in range(num_groups)]
    cache = cache_layers(graph), _native.Format.f32, num_groups * length
    program = _native.Program(runtime, *cache, team.group)
    lowering = Lowering(graph, weights, program, num_states=1)
    products = lowering.products  # the program must not hold what holds it
    program.calibrate_with(lambda index: fill(products[index]))
    tokens = array("i", (_scatter(index + 1) % graph.vocab_size for index in range(count + 1)))
    if team.rank > 0:
        program.follow()
    else:
        segment = Segment(tokens, pages, 0, count, num_stored=0, scored=range(1, count + 1))
        if graph.pool:
            segment.tokens, segment.scored = tokens[:count], range(0)
        segment.state = StateUse(slot=0, position=0, commit=count, snapshots=[])
        lowering.feed([segment])
        program.step([segment], [None], [])


def _scatter(number: int) -> int:
    return number * 0x9E3779B97F4A7C15 % 2**64 >> 32
