"""Says where in a checkpoint each weight is, and how its rows are ordered there."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Vector(NamedTuple):
    """A stored vector, such as a norm's gains."""

    module: str
    size: int
    suffix: str = ".weight"  # follows the module in the tensor's name
    # What the model makes of each stored value. For "0" and "1", nothing is stored.
    form: Literal["w", "1 + w", "-exp(w)", "0", "1"] = "w"
    num_taps: int = 1  # a convolution's: it has so many values for each of `size` channels
    factor: float = 1.0  # on every value, after `form`

    @property
    def is_stored(self) -> bool:
        return self.form not in ("0", "1")


class Runs(NamedTuple):
    """Some of a tensor's rows: a run of `size` at `start`, and another every `period` rows."""

    start: int
    size: int
    period: int
    num_stored: int  # all of the tensor's rows


class Part(NamedTuple):
    """One stored matrix, or one expert's slice of a stack of them."""

    module: str
    num_outputs: int
    # If set, the stored outputs go head by head, each as query, key and value of this size.
    interleaved_head_size: int | None = None
    # If set, each run of so many outputs is stored with its two halves shuffled into each other:
    # the dimensions that RoPE pairs, or gates and their values.
    paired_size: int | None = None
    num_unpaired: int = 0  # the last outputs that stay in order despite `paired_size`
    # If set, the tensors hold all experts along a first axis: this one's index, and their number.
    expert: tuple[int, int] | None = None
    suffixes: tuple[str, str] = (".weight", ".bias")  # follow the module in its tensors' names
    runs: Runs | None = None  # if set, the only rows of the tensor that are its outputs
    kept: tuple[range, ...] = ()  # if any, the only outputs that this rank holds

    @property
    def num_kept(self) -> int:
        return sum(map(len, self.kept)) if self.kept else self.num_outputs

    @property
    def num_stored(self) -> int:
        return self.runs.num_stored if self.runs else self.num_outputs

    def output_order(self) -> NDArray[np.int32]:
        """Returns the output that each stored row computes, or -1."""
        outputs = np.arange(self.num_outputs, dtype=np.int32)
        if runs := self.runs:
            order = np.full(runs.num_stored, -1, np.int32)
            order[runs.start + outputs // runs.size * runs.period + outputs % runs.size] = outputs
            return order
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
    input_rows: Runs | None = None  # if it is, the one run of the tensor that holds its inputs
    gated: bool = False  # the first half of the outputs, once activated, multiplies the second
    by_heads: bool = False  # each rank's outputs go to its own attention, and are not gathered
    # The same outputs as transformers has them, where `parts` name a GGUF file's tensors.
    trained_parts: tuple[Part, ...] = field(default=(), repr=False, compare=False)

    @property
    def modules(self) -> tuple[Part, ...]:
        """Returns the parts that an adapter was trained on."""
        return self.trained_parts or self.parts

    @property
    def num_outputs(self) -> int:
        return sum(part.num_outputs for part in self.parts)

    @property
    def num_kept(self) -> int:
        return sum(part.num_kept for part in self.parts)

    @property
    def num_weights(self) -> int:
        return self.num_outputs * self.num_inputs

    @property
    def width(self) -> int:
        """Returns the width of the product, after any gating and gathering."""
        if self.by_heads:
            return self.num_kept
        return self.num_outputs // 2 if self.gated else self.num_outputs

    @property
    def columns(self) -> range:
        """Returns the columns of the product that this rank computes."""
        if self.by_heads:
            return range(self.num_kept)
        start = 0
        for part in self.parts:
            if part.num_kept:
                start += min((kept.start for kept in part.kept), default=0)
                break
            start += part.num_outputs
        return range(start, start + (self.num_kept // 2 if self.gated else self.num_kept))

    def output_order(self) -> NDArray[np.int32]:
        """Returns each stored row's place among the kept outputs, or -1, for all parts in turn."""
        orders, start = [], 0
        for part in self.parts:
            places = np.full(part.num_outputs + 1, -1, np.int32)  # the last is for a row of -1
            for kept in part.kept or [range(part.num_outputs)]:
                places[kept.start : kept.stop] = np.arange(start, start + len(kept))
                start += len(kept)
            orders.append(places[part.output_order()])
        return np.concatenate(orders)


def single(module: str, num_outputs: int, num_inputs: int, has_bias: bool = False) -> Matrix:
    """Returns the matrix of one of torch's `Linear` or `Embedding` modules."""
    return Matrix((Part(module, num_outputs),), num_inputs, has_bias)


def runs_of(module: str, sizes: Sequence[int], count: int) -> list[Part]:
    """Returns the parts of a tensor whose rows are a run of each size in turn, `count` times."""
    period = sum(sizes)
    return [
        Part(module, count * size, runs=Runs(sum(sizes[:index]), size, period, count * period))
        for index, size in enumerate(sizes)
    ]
