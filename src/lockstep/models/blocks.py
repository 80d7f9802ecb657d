"""The blocks that families are built from. A `module` is a weight's name in transformers."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from lockstep.checkpoint.config import Config
from lockstep.graph.columns import split
from lockstep.graph.graph import Graph
from lockstep.graph.ops import (
    Activate,
    Attend,
    Embed,
    Experts,
    Gate,
    Head,
    Index,
    Linear,
    Norm,
    Op,
    Paged,
    Rope,
    Rotate,
    Store,
)
from lockstep.graph.weights import Matrix, Part, Vector, runs_of, single
from lockstep.models.rope import read_rope
from lockstep.models.settings import MAX_LAYERS, Heads, read_activation, read_heads


class MlpWeights(NamedTuple):
    up: Matrix  # any gates, and then the values
    down: Matrix

    @property
    def is_gated(self) -> bool:
        return self.up.num_outputs > self.down.num_inputs


def linear(x: Op, module: str, num_outputs: int, has_bias: bool = False) -> Op:
    return Linear(x, single(module, num_outputs, x.width, has_bias))


def router(x: Op, module: str, num_outputs: int, has_bias: bool = False) -> Op:
    return Linear(x, single(module, num_outputs, x.width, has_bias), is_small=True)


def layer_norm(x: Op, module: str, epsilon: float) -> Op:
    return Norm(x, Vector(module, x.width), epsilon, Vector(module, x.width, ".bias"))


def attend(
    qkv: Op,
    heads: Heads,
    rope: Rope | None,
    *,
    scale: float | None = None,
    window: int | None = None,
    head_norm: Callable[[Op, str], Op] | None = None,
    value_norm: Callable[[Op], Op] | None = None,
    sinks: Vector | None = None,
    selection: Index | None = None,
    is_causal: bool = True,
) -> Attend:
    """Attends with the queries, keys and values that lie side by side in `qkv`.

    `head_norm` is called on the queries with "q", and on the keys with "k".
    """
    q, k, v = split(qkv, heads.query_width, heads.kv_width, heads.kv_width)
    if value_norm:
        v = value_norm(v)
    if head_norm:
        q, k = head_norm(q, "q"), head_norm(k, "k")
    if rope:
        q, k = Rotate(q, rope, heads.size), Rotate(k, rope, heads.size)
    cache = Store(k, v, Paged(heads.num_kv, heads.size, window))
    scale = scale or 1 / math.sqrt(heads.size)
    return Attend(q, cache, heads.num_queries, scale, sinks, selection, is_causal)


class Decoder:
    """The blocks of a decoder that has transformers' usual config keys and module names."""

    def __init__(
        self, config: Config, activation: str | None = None, *, norms_add_one: bool = False
    ) -> None:
        self._config, self._norms_add_one = config, norms_add_one
        self.width = config.size("hidden_size")
        self.heads = read_heads(
            config, "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"
        )
        self.max_context = config.size("max_position_embeddings", 2048)
        num_layers = config.size("num_hidden_layers", limit=MAX_LAYERS)
        self.layers = [f"model.layers.{index}" for index in range(num_layers)]
        self.activation = activation or read_activation(config, "hidden_act", "silu")
        self.epsilon = config.positive("rms_norm_eps", 1e-6)
        self._attention_bias = config.flag("attention_bias", False)
        self._mlp_bias = config.flag("mlp_bias", False)
        self._embedding = single("model.embed_tokens", config.size("vocab_size"), self.width)

    @cached_property
    def rope(self) -> Rope:
        """Returns the one RoPE of a family that turns whole heads."""
        return read_rope(self._config, self.heads.size, self.max_context)

    def embed(self) -> Op:
        return Embed(self._embedding)

    def rms_norm(self, x: Op, module: str, size: int | None = None) -> Op:
        gains = Vector(module, size or x.width, form="1 + w" if self._norms_add_one else "w")
        return Norm(x, gains, self.epsilon)

    def plain_norm(self, x: Op, size: int) -> Op:
        """Applies an RMS norm that has no weights."""
        return Norm(x, Vector("", size, form="1"), self.epsilon)

    def attention(
        self,
        x: Op,
        module: str,
        rope: Rope | None,
        *,
        scale: float | None = None,
        window: int | None = None,
        has_qk_norm: bool = False,
        qk_norm: Callable[[Op, str], Op] | None = None,
        has_qkv_bias: bool = False,
        has_sinks: bool = False,
        has_gate: bool = False,
        gates: Op | None = None,
        selection: Index | None = None,
        is_fused: bool = False,
    ) -> Op:
        """`is_fused` says that the three projections are stored as one.

        `qk_norm` is for a norm of another kind than `has_qk_norm`'s on each head. It gets the
        queries or the keys, and the norm's module. The sigmoids of `gates` scale the output, and
        with `has_gate` they follow each head's query in its projection.
        """
        heads = self.heads
        widths = {"q": heads.query_width, "k": heads.kv_width, "v": heads.kv_width}
        if is_fused:
            widths = {"qkv": sum(widths.values())}
        parts = tuple(Part(f"{module}.{name}_proj", width) for name, width in widths.items())
        if has_gate:
            query, gate = runs_of(f"{module}.q_proj", [heads.size] * 2, heads.num_queries)
            parts = query, *parts[1:]
        has_bias = has_qkv_bias or self._attention_bias
        qkv = Linear(x, Matrix(parts, x.width, has_bias))

        def head_norm(x: Op, name: str) -> Op:
            name = f"{module}.{name}_norm"
            return qk_norm(x, name) if qk_norm else self.rms_norm(x, name, heads.size)

        norm = head_norm if has_qk_norm or qk_norm else None
        sinks = Vector(f"{module}.sinks", heads.num_queries, suffix="") if has_sinks else None
        mixed: Op = attend(
            qkv,
            heads,
            rope,
            scale=scale,
            window=window,
            head_norm=norm,
            sinks=sinks,
            selection=selection,
        )
        if has_gate:
            gates = Linear(x, Matrix((gate,), x.width, has_bias))
        if gates:
            mixed = Gate(mixed, gates, "sigmoid")
        return linear(mixed, f"{module}.o_proj", self.width, self._attention_bias)

    def mlp(
        self, x: Op, module: str, *, inner_width: int | None = None, is_fused: bool = False
    ) -> Op:
        """Applies a gated MLP. `is_fused` says that its gates and values are stored as one."""
        inner_width = inner_width or self._config.size("intermediate_size")
        up, down = self.mlp_weights(module, inner_width, self._mlp_bias)
        if is_fused:
            up = replace(up, parts=(Part(f"{module}.gate_up_proj", up.num_outputs),))
        return self.apply_mlp(x, MlpWeights(up, down))

    def apply_mlp(self, x: Op, mlp: MlpWeights) -> Op:
        return Linear(Activate(Linear(x, mlp.up), self.activation, mlp.is_gated), mlp.down)

    def experts(
        self,
        x: Op,
        scores: Op,
        mlps: list[MlpWeights],
        num_active: int,
        renormalizes: bool = True,
        gains: Vector | None = None,
        biases: Vector | None = None,
        epsilon: float = 0.0,
    ) -> Op:
        ups = tuple(replace(mlp.up, gated=mlp.is_gated) for mlp in mlps)
        downs = tuple(mlp.down for mlp in mlps)
        return Experts(
            x, scores, num_active, renormalizes, ups, self.activation, downs, gains, biases, epsilon
        )

    def mlp_weights(self, module: str, inner_width: int, has_bias: bool = False) -> MlpWeights:
        up = Part(f"{module}.gate_proj", inner_width), Part(f"{module}.up_proj", inner_width)
        down = single(f"{module}.down_proj", self.width, inner_width, has_bias)
        return MlpWeights(Matrix(up, self.width, has_bias), down)

    def predict(
        self,
        x: Op,
        renames: tuple[tuple[str, str], ...] = (),
        cap: float | None = None,
        hidden: Op | None = None,
        mtp: Graph | None = None,
    ) -> Graph:
        """Ends the model with its output head. `cap` is a soft limit on the size of a logit.

        A drafter reads `hidden`, or else `x`.
        """
        renames += (("model.", ""),)
        head = single("lm_head", self._embedding.num_outputs, self.width)
        if self._config.flag("tie_word_embeddings", False):  # saved under either of the two names
            head, renames = self._embedding, (*renames, ("model.embed_tokens.", "lm_head."))
        logits = Head(x * (1 / (cap or 1)), head, cap, hidden or x)
        return Graph(logits, self.max_context, renames, mtp=mtp)


def stacked_experts(up: str, down: str, count: int, width: int, inner: int) -> list[MlpWeights]:
    """Returns the experts that two modules hold along their first axis."""

    def matrix(module: str, index: int, num_outputs: int, num_inputs: int) -> Matrix:
        return Matrix((Part(module, num_outputs, expert=(index, count)),), num_inputs)

    return [
        MlpWeights(matrix(up, index, 2 * inner, width), matrix(down, index, width, inner))
        for index in range(count)
    ]
