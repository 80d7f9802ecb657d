"""The ops. Each also stands for its result, which is a row of `width` floats for every token.

A field marked "fused" is set by `fusion.py`, and never by a block.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self, dataclass_transform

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
    delay: int = 0  # a row turns as if it were so many positions earlier
    # Queries are scaled by `1 + query_growth * log(1 + position // growth_period)`.
    query_growth: float = 0.0
    growth_period: int = 1
    axes: tuple[int, ...] = ()  # if any: whether time (0), row (1) or column (2) turns each pair


@dataclass(frozen=True)
class Paged:
    """One layer's share of the paged KV cache."""

    num_heads: int
    head_size: int
    window: int | None = None  # how many positions a token sees, its own included
    has_values: bool = True  # without them, attention takes the keys for the values too
    pool: int = 1  # one key is kept for so many tokens: that of the last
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

    def rewired(self, new: "Mapping[Op, Op]") -> Self:
        """Returns a copy that takes the new form of each input."""
        return type(self)(**{k: new[x] if isinstance(x, Op) else x for k, x in vars(self).items()})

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
    types: Matrix | None = None  # its first row is added, or its last in a pair's second text
    scale: float = 1.0  # fused
    positions: Matrix | None = None  # fused: a table whose row for the position is added

    @property
    def width(self) -> int:
        return self.table.num_inputs

    @property
    def matrices(self) -> list[Matrix]:
        return [x for x in (self.table, self.positions, self.types) if x]

    @property
    def active_matrices(self) -> list[Matrix]:
        return []


class NgramHash(NamedTuple):
    """An n-gram's row is `offset + xor(token * multiplier, for each token) % size`."""

    multipliers: tuple[int, ...]  # the latest token's first
    offsets: tuple[int, ...]  # these two have one for each head, the shortest n-grams' first
    sizes: tuple[int, ...]


class EmbedNgrams(Op):
    """Looks up the last 2 to `length` tokens in a table that stays on disk, a row for each head."""

    module: str
    length: int
    num_heads: int
    head_size: int
    boundary_id: int  # stands in for the tokens before it, and for those before the text
    hash: NgramHash | None = None  # unless the module holds it

    @property
    def width(self) -> int:
        return self.num_heads * self.head_size


class Hidden(Op):
    """In a graph that drafts for a model: the hidden state that each token was picked from."""

    size: int

    @property
    def width(self) -> int:
        return self.size


class Input(Op):
    """In a vision tower: the row that the host makes for each patch."""

    size: int

    @property
    def width(self) -> int:
        return self.size


class Merge(Op):
    """In a vision tower: makes one row of each square of patches, by laying theirs side by side."""

    x: Op
    side: int

    @property
    def width(self) -> int:
        return self.x.width * self.side**2


class ImageRows(Op):
    """Puts one part of a tower's rows into those of images. Part 0 replaces, and the others add."""

    x: Op
    part: int
    filler_id: int  # what any `Embed` looks up for those tokens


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


class HeadLinear(Op):
    """Multiplies each head by a matrix of its own."""

    x: Op
    stack: tuple[Matrix, ...]  # of this rank's heads
    heads: range

    @property
    def width(self) -> int:
        return self.x.width // self.stack[0].num_inputs * self.stack[0].width

    @property
    def columns(self) -> range:
        size = self.stack[0].width
        return range(self.heads.start * size, self.heads.stop * size)

    @property
    def matrices(self) -> list[Matrix]:
        return list(self.stack)


class Head(Op):
    """Computes the logits. Back ends hand them to the sampler a few rows at a time."""

    x: Op
    matrix: Matrix
    cap: float | None = None  # if set, they are `cap * tanh(x @ matrix)`
    hidden: Op | None = None  # what `Hidden` is for the next token

    @property
    def activation(self) -> str:
        return "tanh" if self.cap else "identity"

    @property
    def width(self) -> int:
        return self.matrix.width

    @property
    def matrices(self) -> list[Matrix]:
        return [self.matrix]


class Pool(Op):
    """Makes one row of a sequence's rows. A model that has it gives vectors, and no tokens."""

    x: Op
    mode: Literal["first", "last", "mean", "max"]


class Output(Op):
    """Stands in for `Head` in such a model: back ends hand these rows over as they are."""

    x: Op


class Norm(Op):
    """Normalises each run of `gains.size` columns: a layer norm with a bias, else an RMS norm."""

    x: Op
    gains: Vector
    epsilon: float
    bias: Vector | None = None
    run: int | None = None  # a shorter run, if each has gains of its own
    residual: Op | None = None  # fused


class Take(Op):
    """Lays some columns of its sources side by side. `columns.py` makes these."""

    sources: tuple[Op, ...]
    pieces: tuple[tuple[int, range], ...]  # a source's number, and its columns

    @property
    def width(self) -> int:
        return sum(len(columns) for _, columns in self.pieces)

    @property
    def inputs(self) -> list[Op]:
        return list(self.sources)

    def rewired(self, new: Mapping[Op, Op]) -> Self:
        return type(self)(tuple(new[x] for x in self.sources), self.pieces)


class Sum(Op):
    """Cuts a row into runs of `size` columns, and adds them up."""

    x: Op
    size: int

    @property
    def width(self) -> int:
        return self.size


class Match(Op):
    """For each run of `size` columns, takes the signed root of `keys . queries / sqrt(size)`."""

    keys: Op
    queries: Op
    size: int

    @property
    def width(self) -> int:
        return self.keys.width // self.size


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


class Combine(Op):
    """Combines each row with a vector, which has one value for each column or one for all."""

    x: Op
    how: Literal["at_least", "at_most", "minus", "times"]
    vector: Vector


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
    values: Op | None
    memory: Paged


class RotateAndStore(Op):
    """Fuses all between a projection and `Attend`: the split, head norms, RoPE and `Store`.

    Its result is the queries. Without `memory`, `x` holds nothing else, and without `heads` it
    holds only keys.
    """

    x: Op
    heads: range  # this rank's query heads
    head_size: int
    gains: tuple[Vector, ...]  # of RMS norms, if any: on queries, then keys, then perhaps values
    epsilon: float
    rope: Rope | None
    memory: Paged | None


class Stored(Op):
    """In a graph that drafts for a model: the keys and values of one of that model's layers."""

    layer: int  # counted among those that store
    memory: Paged

    @property
    def width(self) -> int:
        return 1  # it has no rows


class Index(Op):
    """Chooses the pools of tokens that attention sees: by the heads' sum of `relu(query . key)`.

    Its result is the numbers of the best whole pools, ascending, and then that of the token's
    unfinished one. Ties go to the lowest position.
    """

    queries: Op
    cache: Store | RotateAndStore
    num_selected: int

    @property
    def memory(self) -> Paged:
        assert self.cache.memory
        return self.cache.memory

    @property
    def width(self) -> int:
        return self.num_selected + 1


class Attend(Op):
    """Computes attention over the keys and values that this or an earlier layer stored."""

    queries: Op
    cache: Store | RotateAndStore | Stored
    num_heads: int
    scale: float
    sinks: Vector | None = None  # one extra logit for each head, in the softmax's denominator
    selection: Index | None = None
    is_causal: bool = True  # or else a token sees the whole sequence
    sees_images: bool = False  # a token of an image sees all of that image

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
    bias: Vector | None = None
    dilation: int = 1  # the taps lie so many tokens apart

    @property
    def reach(self) -> int:
        """Returns how many tokens back the oldest tap is."""
        return (self.taps.num_taps - 1) * self.dilation


class ScanHeads(NamedTuple):
    num_keys: int
    num_values: int
    key_size: int
    value_size: int
    is_tiled: bool  # value head h uses key head `h % num_keys`, and not that of its run


class Scan(Op):
    """Runs the gated delta rule, or Mamba-2, over the tokens. Each value head's state is a matrix.

    `x` is queries, keys and values. `gates` is each head's b and then each head's a: a token writes
    with strength `sigmoid(b)`, after a decay of `exp(rate * softplus(a + bias))`.

    Mamba-2 has values, keys and queries, and no b. It writes with strength `softplus(a + bias)`
    whatever the matrix knows, and adds the values times `skips` to the result.
    """

    x: Op
    gates: Op
    shape: ScanHeads
    rates: Vector
    biases: Vector
    heads: range  # this rank's value heads
    skips: Vector | None = None  # only Mamba-2 has them

    @property
    def width(self) -> int:
        return self.shape.num_values * self.shape.value_size

    @property
    def columns(self) -> range:
        size = self.shape.value_size
        return range(self.heads.start * size, self.heads.stop * size)


class Experts(Op):
    """Routes each token to the MLPs with the best scores, and adds up what they give."""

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
    epsilon: float = 0.0  # is then added to the weights' sum, which may be zero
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
