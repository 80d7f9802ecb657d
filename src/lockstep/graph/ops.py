"""The ops. Each also stands for its result, which is a row of `width` floats for every token.

A field marked "fused" is set by `fusion.py`, and never by a block.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, dataclass_transform

from lockstep.graph.weights import Matrix, Vector


@dataclass(frozen=True)
class Rope:
    """The rotation that RoPE gives each position."""

    frequencies: tuple[float, ...]  # radians per position, for each rotated pair
    amplitude: float = 1.0
    stretched_context: int = 0  # what scaling reaches, which a config may leave unsaid
    # LongRoPE's frequencies for all of a sequence that has more tokens than `short_context`.
    long_frequencies: tuple[float, ...] = ()
    short_context: int = 0


@dataclass(frozen=True)
class Paged:
    """One layer's share of the paged KV cache."""

    num_heads: int
    head_size: int
    window: int | None = None  # how many positions a token sees, its own included
    # Set by `memory.py`: whose page table it uses, and its place among that group's layers.
    group: int = field(default=0, repr=False)
    place: int = field(default=0, repr=False)


@dataclass_transform(eq_default=False, frozen_default=True)
class Op:
    def __init_subclass__(cls) -> None:
        # Comparing or printing an op by its fields would walk every path through the graph.
        dataclass(frozen=True, eq=False, repr=False)(cls)

    @property
    def width(self) -> int:
        return self.inputs[0].width

    @property
    def inputs(self) -> "list[Op]":
        return [value for value in vars(self).values() if isinstance(value, Op)]

    @property
    def matrices(self) -> list[Matrix]:
        return []

    @property
    def active_matrices(self) -> list[Matrix]:
        """Returns the matrices that one token is multiplied by."""
        return self.matrices

    def __add__(self, other: "Op") -> "Op":
        return Add(self, other)

    def __mul__(self, factor: float | Vector) -> "Op":
        return self if factor == 1 else Scale(self, factor)


class Embed(Op):
    """Looks up each token's row of a table."""

    table: Matrix
    by_position: bool = False  # the row of its position, and not that of its id
    scale: float = 1.0  # fused
    positions: Matrix | None = None  # fused: a table whose row for the position is added

    @property
    def width(self) -> int:
        return self.table.num_inputs

    @property
    def matrices(self) -> list[Matrix]:
        return [self.table, self.positions] if self.positions else [self.table]

    @property
    def active_matrices(self) -> list[Matrix]:
        return []


class Linear(Op):
    """Computes `activation(x @ matrix + bias) + residual`."""

    x: Op
    matrix: Matrix
    is_small: bool = False  # as a router is: it is never quantised, and every rank has it whole
    activation: str = "identity"  # fused
    residual: Op | None = None  # fused

    @property
    def width(self) -> int:
        return self.matrix.width

    @property
    def matrices(self) -> list[Matrix]:
        return [self.matrix]


class Head(Op):
    """Computes the logits. Back ends hand them to the sampler a few rows at a time."""

    x: Op
    matrix: Matrix
    cap: float | None = None  # if set, they are `cap * tanh(x @ matrix)`

    @property
    def activation(self) -> str:
        return "tanh" if self.cap else "identity"

    @property
    def width(self) -> int:
        return self.matrix.width

    @property
    def matrices(self) -> list[Matrix]:
        return [self.matrix]


class Norm(Op):
    """Normalises each run of `gains.size` columns: a layer norm with a bias, else an RMS norm."""

    x: Op
    gains: Vector
    epsilon: float
    bias: Vector | None = None
    residual: Op | None = None  # fused


class Split(Op):
    """Takes some of the columns."""

    x: Op
    columns: range

    @property
    def width(self) -> int:
        return len(self.columns)


class Add(Op):
    x: Op
    y: Op

    @property
    def width(self) -> int:
        return self.y.width  # `x` is the residual stream, which goes back to the first layer


class Scale(Op):
    """Computes `x * factor + residual`."""

    x: Op
    factor: float | Vector  # a vector of one value
    residual: Op | None = None  # fused


class Activate(Op):
    """Applies an activation. If gated, the first half is activated and multiplies the second."""

    x: Op
    activation: str
    gated: bool = False

    @property
    def width(self) -> int:
        return self.x.width // 2 if self.gated else self.x.width


class Gate(Op):
    """Computes `x * activation(gates) + residual`. With fewer gates, each serves a run of `x`."""

    x: Op
    gates: Op
    activation: str
    residual: Op | None = None  # fused


class Rotate(Op):
    """Applies RoPE to each head."""

    x: Op
    rope: Rope
    head_size: int


class Store(Op):
    """Writes keys and values to the KV cache. `Attend` takes it in place of them."""

    keys: Op
    values: Op
    memory: Paged


class RotateAndStore(Op):
    """Fuses all between a projection and `Attend`: the split, head norms, RoPE and `Store`.

    Its result is the queries. Without `memory`, `x` holds nothing else.
    """

    x: Op
    heads: range  # this rank's query heads
    head_size: int
    gains: tuple[Vector, ...]  # of RMS norms, if any: on queries, then keys, then perhaps values
    epsilon: float
    rope: Rope | None
    memory: Paged | None


class Attend(Op):
    """Computes causal attention over the keys and values that this or an earlier layer stored."""

    queries: Op
    cache: Store | RotateAndStore
    num_heads: int
    scale: float
    sinks: Vector | None = None  # one extra logit for each head, in the softmax's denominator

    @property
    def memory(self) -> Paged:
        assert self.cache.memory
        return self.cache.memory

    @property
    def shares_cache(self) -> bool:
        """In a fused graph, returns whether it only reads what an earlier layer stored."""
        return self.queries is not self.cache

    @property
    def width(self) -> int:
        return self.num_heads * self.memory.head_size

    @property
    def heads(self) -> range:
        """Returns the query heads that this rank computes."""
        queries = self.queries
        return queries.heads if isinstance(queries, RotateAndStore) else range(self.num_heads)

    @property
    def columns(self) -> range:
        """Returns the columns of those heads."""
        size = self.memory.head_size
        return range(self.heads.start * size, self.heads.stop * size)


class Convolve(Op):
    """Convolves each channel over the last few tokens, which are its state, and activates it."""

    x: Op
    taps: Vector
    activation: str


class DeltaHeads(NamedTuple):
    num_keys: int
    num_values: int
    key_size: int
    value_size: int
    is_tiled: bool  # value head h uses key head `h % num_keys`, and not that of its run


class Scan(Op):
    """Runs the gated delta rule over the tokens. Each value head's state is a matrix.

    `x` is queries, keys and values. `gates` is each head's b and then each head's a: a token writes
    with strength `sigmoid(b)`, after a decay of `exp(rate * softplus(a + bias))`.
    """

    x: Op
    gates: Op
    shape: DeltaHeads
    rates: Vector
    biases: Vector
    heads: range  # this rank's value heads

    @property
    def width(self) -> int:
        return self.shape.num_values * self.shape.value_size

    @property
    def columns(self) -> range:
        size = self.shape.value_size
        return range(self.heads.start * size, self.heads.stop * size)


class Experts(Op):
    """Routes each token to the gated MLPs with the best scores, and adds up what they give."""

    x: Op
    scores: Op
    num_active: int
    renormalizes: bool  # the weights of the active experts add up to 1
    ups: tuple[Matrix, ...]
    activation: str
    downs: tuple[Matrix, ...]
    gains: Vector | None = None  # a factor on each expert's result
    # If set, the weights are the scores and not their softmax, and this is added to choose by.
    biases: Vector | None = None
    residual: Op | None = None  # fused

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for pair in zip(self.ups, self.downs, strict=True) for matrix in pair]

    @property
    def active_matrices(self) -> list[Matrix]:
        return [*self.ups[: self.num_active], *self.downs[: self.num_active]]


class Select(Op):
    """Keeps only the rows whose logits are wanted."""

    x: Op


class Gather(Op):
    """Fills in the columns that other ranks computed."""

    x: Op
    own: range
