"""The one forward pass, over ops that a back end supplies. A value is a row for each token."""

from typing import Protocol, TypeVar

from lockstep.models.spec import Matrix, ModelSpec, Norm

Value = TypeVar("Value")


class Ops(Protocol[Value]):
    def embed(self, tokens: Matrix, positions: Matrix | None) -> Value: ...

    def normalize(self, x: Value, norm: Norm) -> Value: ...

    def linear(
        self, x: Value, matrix: Matrix, activation: str = "identity", residual: Value | None = None
    ) -> Value: ...

    def attend(self, qkv: Value, layer: int, scale: float) -> Value:
        """RoPE, the write to the KV cache, and causal attention."""

    def select(self, x: Value) -> Value:
        """Only the rows whose logits are wanted."""

    def head(self, x: Value, matrix: Matrix) -> None: ...


def forward(spec: ModelSpec, ops: Ops[Value]) -> None:
    x = ops.embed(spec.embedding, spec.position_embedding)
    for index, layer in enumerate(spec.layers):
        qkv = ops.linear(ops.normalize(x, layer.attention_norm), layer.qkv)
        attended = ops.attend(qkv, index, layer.attention_scale)
        if index == len(spec.layers) - 1:
            # With their keys and values stored, the other rows have nothing more to give.
            x, attended = ops.select(x), ops.select(attended)
        mixed = ops.linear(attended, layer.attention_output, residual=x)
        mlp_input = ops.normalize(x if spec.parallel_residual else mixed, layer.mlp_norm)
        x = ops.linear(ops.linear(mlp_input, layer.up, spec.activation), layer.down, residual=mixed)
    ops.head(ops.normalize(x, spec.final_norm), spec.head)
