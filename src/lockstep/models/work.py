"""How much arithmetic the forward pass needs, in multiply-adds."""

from dataclasses import dataclass
from typing import Self

from lockstep.models.spec import ModelSpec


@dataclass(frozen=True)
class Work:
    per_token: int  # the matrices that every token passes
    per_key: int  # attention, for each key that a token sees
    per_reading: int  # the last layer's rest and the head, for a token whose logits are wanted

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        after_attention = [
            layer.attention_output.num_weights + layer.up.num_weights + layer.down.num_weights
            for layer in spec.layers
        ]
        return cls(
            per_token=sum(layer.qkv.num_weights for layer in spec.layers)
            + sum(after_attention[:-1]),
            per_key=2 * len(spec.layers) * spec.num_heads * spec.head_size,
            per_reading=after_attention[-1] + spec.head.num_weights,
        )
