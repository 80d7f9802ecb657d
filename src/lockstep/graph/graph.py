"""The graph of a whole model, and the walk over it that every pass uses."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeVar

from lockstep.graph.ops import (
    Attend,
    Convolve,
    Embed,
    Head,
    Linear,
    Op,
    Output,
    Pool,
    Rope,
    Rotate,
    RotateAndStore,
    Scan,
    Select,
    Take,
)
from lockstep.graph.tower import Tower
from lockstep.graph.weights import Matrix
from lockstep.media.modalities import Layout

SomeOp = TypeVar("SomeOp", bound=Op)


@dataclass(frozen=True)
class Graph:
    last: Head | Output
    max_context: int
    # Other spellings of the tensors' names: if a name is absent, each (old, new) is tried in it.
    renames: tuple[tuple[str, str], ...] = ()
    ignored: tuple[str, ...] = ()  # modules that a checkpoint may hold, and the model never uses
    kv_dtype: str = "f16"  # the default
    layout: Layout | None = None  # if the family's ids are not text
    windows: tuple[int | None, ...] = (None,)  # of each KV cache group; see `memory.py`
    mtp: "Graph | None" = None  # a layer that guesses the token after the next
    tower: Tower | None = None  # if it reads images

    @property
    def head(self) -> Head:
        assert isinstance(self.last, Head)
        return self.last

    @cached_property
    def pool(self) -> Pool | None:
        return next(iter(self.all(Pool)), None)

    @cached_property
    def is_causal(self) -> bool:
        return all(op.is_causal for op in self.all(Attend))

    @property
    def max_span(self) -> int:
        """Returns the most tokens of an image, if those see each other and so need one step."""
        if self.tower and any(op.sees_images for op in self.all(Attend)):
            return self.tower.graph.max_context // self.tower.merge**2
        return 0

    @property
    def needs_whole_sequences(self) -> bool:
        """Returns whether a sequence must be computed in one step, with nothing from a cache."""
        return self.pool is not None and not (self.is_causal and self.pool.mode == "last")

    @cached_property
    def ops(self) -> list[Op]:
        """Returns the ops in the order of running: first those on every row, then the rest."""
        ops = ancestors([self.last])
        return ancestors([*(op.x for op in ops if isinstance(op, Select)), self.last])

    def all(self, kind: type[SomeOp]) -> list[SomeOp]:
        return [op for op in self.ops if isinstance(op, kind)]

    def rewrite(self, change: Callable[[Op], Op]) -> Self:
        """Replaces each op by what `change` makes of it. Its inputs are replaced before it."""
        new: dict[Op, Op] = {}
        for op in self.ops:
            new[op] = change(op.rewired(new))
        return self.ending_in(new[self.last])

    def ending_in(self, last: Op) -> Self:
        assert isinstance(last, Head | Output)
        return replace(self, last=last)

    @property
    def matrices(self) -> list[Matrix]:
        """Returns each matrix once, in the order of use."""
        return list(dict.fromkeys(matrix for op in self.ops for matrix in op.matrices))

    @cached_property
    def body(self) -> set[Op]:
        """Returns the ops of a fused graph that later tokens depend on, so every row needs them."""
        storing = [op for op in self.all(Attend) if not op.shares_cache]
        hidden = [self.head.hidden] if self.mtp and self.head.hidden else []
        return set(ancestors([*storing, *self.keeping, *hidden]))

    @property
    def keeping(self) -> list[Op]:
        """Returns the ops of a fused graph that write to the KV cache or to a state."""
        storing = [op for op in self.all(RotateAndStore) if op.memory]
        return [*storing, *self.all(Scan), *self.all(Convolve)]

    @property
    def small_matrices(self) -> set[Matrix]:
        return {op.matrix for op in self.all(Linear) if op.is_small}

    @cached_property
    def embedding(self) -> Matrix:
        return self.tables[0]

    @property
    def tables(self) -> list[Matrix]:
        """Returns the matrices in which tokens are looked up, the embedding first."""
        return [op.table for op in self.all(Embed) if not op.by_position]

    @property
    def vocab_size(self) -> int:
        return self.embedding.num_outputs

    @property
    def is_tied(self) -> bool:
        """A rank may hold all of the table, and its own share of the head."""
        return not self.pool and self.head.matrix.parts[0].module == self.embedding.parts[0].module

    @property
    def ropes(self) -> list[Rope]:
        return [op.rope for op in self.ops if isinstance(op, Rotate | RotateAndStore) and op.rope]

    @property
    def short_context(self) -> int:
        """Returns the length past which LongRoPE's long factors apply, or 0 if none do."""
        switching = (x for x in self.ropes if x.long_frequencies != x.frequencies)
        return max((rope.short_context for rope in switching), default=0)

    def __str__(self) -> str:
        """Lists the ops, one to a line, with all that their results depend on."""
        names = {op: f"%{index}" for index, op in enumerate(self.ops)}

        def line(op: Op) -> str:
            own = vars(op) | ({"sources": [*map(names.get, op.inputs)]} if type(op) is Take else {})
            fields = (f"{k}={names[x] if isinstance(x, Op) else x}" for k, x in own.items())
            return f"{names[op]} = {type(op).__name__}({', '.join(fields)})"

        return "\n".join(map(line, self.ops))


def changed(op: SomeOp, **fields: Any) -> SomeOp:
    """Returns a copy of an op with other values in those fields."""
    return type(op)(**vars(op) | fields)


def ancestors(roots: Iterable[Op]) -> list[Op]:
    """Returns the roots and all that they depend on, each after its inputs."""
    done: dict[Op, None] = {}
    stack = list(roots)[::-1]  # not by recursion, since a model can be thousands of ops deep
    while stack:
        if waiting := [x for x in stack[-1].inputs if x not in done]:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return list(done)
