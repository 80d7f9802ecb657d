"""What a family says about a model: its sizes, and where in the checkpoint each weight is."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lockstep.media.modalities import Layout
from lockstep.models.rope import Rope


class Part(NamedTuple):
    module: str
    num_outputs: int
    # If set, the stored outputs go head by head, each as query, key and value of this size.
    interleaved_head_size: int | None = None
    # If set, each run of so many outputs is stored with its two halves shuffled into each other:
    # the dimensions that RoPE pairs, or gates and their values.
    paired_size: int | None = None
    num_unpaired: int = 0  # of the last outputs, which are in order all the same
    # If set, the tensors hold all experts along a first axis: this one's index, and their number.
    expert: tuple[int, int] | None = None
    suffixes: tuple[str, str] = (".weight", ".bias")  # after the module, in its tensors' names
    kept: tuple[range, ...] = ()  # if any, the only outputs that this rank holds

    @property
    def num_kept(self) -> int:
        return sum(map(len, self.kept)) or self.num_outputs

    def output_order(self) -> NDArray[np.int32]:
        outputs = np.arange(self.num_outputs, dtype=np.int32)
        if self.interleaved_head_size is not None:
            return outputs.reshape(3, -1, self.interleaved_head_size).swapaxes(0, 1).ravel()
        if self.paired_size is not None:
            paired = outputs[: self.num_outputs - self.num_unpaired]
            paired[:] = paired.reshape(-1, 2, self.paired_size // 2).swapaxes(1, 2).ravel()
        return outputs


@dataclass(frozen=True)
class Matrix:
    """One or more stored matrices, whose outputs are laid side by side."""

    parts: tuple[Part, ...]
    num_inputs: int
    has_bias: bool = False
    transposed: bool = False  # stored as [inputs, outputs]
    gated: bool = False  # the first half of the outputs, once activated, multiplies the second
    by_heads: bool = False  # each rank's outputs go to its own attention, and are not gathered

    @property
    def num_outputs(self) -> int:
        return sum(part.num_outputs for part in self.parts)

    @property
    def num_kept(self) -> int:
        return sum(part.num_kept for part in self.parts)

    @property
    def width(self) -> int:
        """Of the whole result."""
        return self.num_outputs // (1 + self.gated)

    @property
    def columns(self) -> range:
        """Those of the result that this rank computes, unless they are heads."""
        start = min((kept.start for kept in self.parts[0].kept), default=0)
        return range(start, start + self.num_kept // (1 + self.gated))

    @property
    def num_weights(self) -> int:
        return self.num_outputs * self.num_inputs

    def output_order(self) -> NDArray[np.int32]:
        """Which of the kept outputs each stored row is, across the parts in order, or -1."""
        orders, start = [], 0
        for part in self.parts:
            places = np.full(part.num_outputs, -1, np.int32)
            for kept in part.kept or [range(part.num_outputs)]:
                places[kept.start : kept.stop] = np.arange(start, start + len(kept))
                start += len(kept)
            orders.append(places[part.output_order()])
        return np.concatenate(orders)


@dataclass(frozen=True)
class Norm:
    module: str
    epsilon: float
    centered: bool = False  # a layer norm, with a bias; otherwise an RMS norm
    adds_one: bool = False  # to the stored weights


@dataclass(frozen=True)
class Attention:
    scale: float
    rope: Rope | None = None
    window: int | None = None  # how many positions a token sees, its own included
    head_norms: tuple[Norm, Norm] | None = None  # for each query and each key, before RoPE
    sinks: str | None = None  # a tensor with a score for each head, which only takes weight away


@dataclass(frozen=True)
class Mlp:
    up: Matrix
    down: Matrix

    @property
    def matrices(self) -> list[Matrix]:
        return [self.up, self.down]

    active_matrices = matrices


@dataclass(frozen=True)
class Mixture:
    """Each token passes the experts that the router scores best."""

    router: Matrix
    experts: tuple[Mlp, ...]
    num_active: int
    renormalizes: bool = True  # the weights are a softmax over the active experts, and not over all

    @property
    def matrices(self) -> list[Matrix]:
        return [self.router, *(matrix for expert in self.experts for matrix in expert.matrices)]

    @property
    def active_matrices(self) -> list[Matrix]:
        """Those of a token that picks the first experts."""
        return self.matrices[: 1 + 2 * self.num_active]


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    attention_output: Matrix
    mlp_norm: Norm
    mlp: Mlp | Mixture
    # On what attention and the MLP give, before it joins the residual stream.
    output_norms: tuple[Norm, Norm] | tuple[None, None] = (None, None)

    def with_attention(self, **changes: Any) -> Self:
        return replace(self, attention=replace(self.attention, **changes))


@dataclass(frozen=True)
class ModelSpec:
    max_context: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    activation: str
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Matrix
    renames: tuple[tuple[str, str], ...]  # (old, new) prefixes of other spellings of the names
    embedding_scale: float = 1.0
    position_embedding: Matrix | None = None
    parallel_residual: bool = False
    kv_dtype: str = "f16"
    layout: Layout | None = None  # if the family's ids are not text
    kept_heads: tuple[range, range] | None = None  # this rank's query heads and KV heads

    @property
    def vocab_size(self) -> int:
        return self.embedding.num_outputs

    @property
    def own_heads(self) -> tuple[range, range]:
        return self.kept_heads or (range(self.num_heads), range(self.num_kv_heads))

    @property
    def ropes(self) -> list[Rope]:
        return [layer.attention.rope for layer in self.layers if layer.attention.rope]

    @property
    def short_context(self) -> int:
        """A longer sequence uses LongRoPE's long factors. It is 0 if length changes nothing."""
        switching = (x for x in self.ropes if x.long_frequencies != x.frequencies)
        return max((rope.short_context for rope in switching), default=0)

    def with_layers(self, change: Callable[[int, Layer], Layer]) -> Self:
        return replace(self, layers=tuple(change(*pair) for pair in enumerate(self.layers)))

    def within(self, context: int) -> Self:
        """Without LongRoPE's long factors, if no sequence is long enough for them."""
        return self.with_layers(
            lambda _, layer: (
                layer.with_attention(rope=rope.within(context))
                if (rope := layer.attention.rope)
                else layer
            )
        )


def single(module: str, num_outputs: int, num_inputs: int, has_bias: bool = False) -> Matrix:
    return Matrix((Part(module, num_outputs),), num_inputs, has_bias)
