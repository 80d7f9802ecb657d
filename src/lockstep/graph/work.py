"""The pass that counts the arithmetic of a forward pass, in multiply-adds."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from lockstep.graph.graph import Graph
from lockstep.graph.ops import Attend, Experts, Op


@dataclass(frozen=True)
class Work:
    per_token: int  # the matrices that every token passes
    per_key: int  # attention, for each key that a token sees in all of the body's layers
    windows: tuple[int | None, ...]  # of each layer
    per_reading: int  # the matrices after the body, for a token whose logits are wanted
    experts_share: float  # of all the weights that one token passes
    active_share: float  # of the experts, for one token

    @classmethod
    def of(cls, graph: Graph) -> Self:
        attends = [op for op in graph.all(Attend) if op in graph.body]
        per_token, experts = _count_weights(graph.body), graph.all(Experts)
        return cls(
            per_token=per_token,
            per_key=sum(2 * op.width for op in attends),
            windows=tuple(map(_count_seen, attends)),
            per_reading=_count_weights(graph.ops) - per_token,
            experts_share=_count_weights(experts) / _count_weights(graph.ops),
            active_share=max((op.num_active / len(op.ups) for op in experts), default=1),
        )

    def count_keys(self, positions: range) -> float:
        """Returns how many keys those positions see together, in the mean over the layers."""
        total = sum(
            num_layers * min(position + 1, window or position + 1)
            for window, num_layers in Counter(self.windows).items()
            for position in positions
        )
        return total / len(self.windows)


def _count_seen(op: Attend) -> int | None:
    index = op.selection
    return index.num_selected * index.memory.pool if index else op.memory.window


def _count_weights(ops: Iterable[Op]) -> int:
    return sum(matrix.num_weights for op in ops for matrix in op.active_matrices)
