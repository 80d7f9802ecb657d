"""The blocks that only Gemma 4 has: its attention, and its embedding for each layer."""

import math
from collections.abc import Mapping
from dataclasses import replace

from lockstep.base.checks import shown
from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.graph.columns import split
from lockstep.graph.ops import Attend, Embed, Linear, Op, Rotate, RotateAndStore, Store, Stored
from lockstep.graph.weights import Matrix, Part, single
from lockstep.models.blocks import Decoder, attend, linear
from lockstep.models.rope import read_rope_by_layer_type
from lockstep.models.settings import Heads, read_heads, read_windows

_DEFAULTS = {"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216}
_DEFAULTS |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_DEFAULTS |= {"num_hidden_layers": 30, "max_position_embeddings": 131072, "sliding_window": 512}
_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}
_BY_LAYER = "head_dim", "num_key_value_heads"  # all that `per_layer_config` may set


def with_gemma4_defaults(config: Config) -> Config:
    """The unified models have neither experts nor an embedding for each layer."""
    config.choice("use_bidirectional_attention", ["vision"], "vision")  # text is causal
    if config.text("model_type") == "gemma4_unified_text":
        config = config.with_defaults(max_position_embeddings=262144, sliding_window=1024)
        config = config.with_values(hidden_size_per_layer_input=0, enable_moe_block=False)
    if "rope_parameters" not in config:
        config = config.with_values(rope_parameters=_ROPES)
    return config.with_defaults(**_DEFAULTS, tie_word_embeddings=True)


def embed_by_layer(x: Op, model: Decoder, config: Config) -> list[Op]:
    """Returns each layer's own embedding of the tokens, if the model has those."""
    if not (size := config.count("hidden_size_per_layer_input", 256)):
        return []
    width, vocab_size = size * len(model.layers), config.size("vocab_size")
    config.require("vocab_size_per_layer_input", vocab_size)
    h = linear(x, "model.per_layer_model_projection", width) * (1 / math.sqrt(x.width))
    h = model.rms_norm(h, "model.per_layer_projection_norm", size)
    h = Embed(single("model.embed_tokens_per_layer", vocab_size, width)) * math.sqrt(size) + h
    h *= math.sqrt(0.5)
    return split(h, *[size] * len(model.layers))


class Attention:
    """Builds each layer's attention, in order. Layers without a window have larger heads.

    The last layers may store nothing, and read the keys and values of the last of their kind that
    did. An assistant's all do: `stored` has its target's layers, by whether they have a window.
    """

    def __init__(
        self, model: Decoder, config: Config, stored: Mapping[bool, Stored] | None = None
    ) -> None:
        self._model, self._config = model, config
        self._windows = [*read_windows(config, lambda index: (index + 1) % 6 > 0)[:-1], None]
        self._heads = _read_heads(config, self._windows)
        self._num_storing = max(0, len(model.layers) - config.count("num_kv_shared_layers", 0))
        self._last: dict[bool, Store | RotateAndStore | Stored] = dict(stored or {})
        self.kv_shapes = {bool(x): y[1:] for x, y in zip(self._windows, self._heads, strict=True)}
        if not stored and set(self._windows[: self._num_storing]) != set(self._windows):
            raise ModelError(
                f"num_kv_shared_layers in {config.filename} leaves one of layer_types "
                "with no layer that stores keys"
            )
        self.ignored = tuple(
            f"{layer}.self_attn.{name}"
            for layer in model.layers[self._num_storing :]
            for name in ("k_proj", "v_proj", "k_norm")
        )

    def is_shared(self, index: int) -> bool:
        return index >= self._num_storing

    def __call__(self, x: Op, index: int) -> Op:
        model, module = self._model, f"{self._model.layers[index]}.self_attn"
        heads, window = self._heads[index], self._windows[index]
        rope = read_rope_by_layer_type(self._config, heads.size, bool(window))
        has_bias = self._config.flag("attention_bias", False)

        def head_norm(x: Op, name: str) -> Op:
            return model.rms_norm(x, f"{module}.{name}_norm", heads.size)

        if self.is_shared(index):
            cache = self._last[bool(window)]
            if (memory := cache.memory) is None or heads[1:] != (
                memory.num_heads,
                memory.head_size,
            ):
                raise ModelError(f"per_layer_config gives layer {index} other heads than it reads")
            q = head_norm(linear(x, f"{module}.q_proj", heads.query_width, has_bias), "q")
            if isinstance(cache, Stored):  # its rows see the keys of the position before theirs
                rope = replace(rope, delay=-1)
            mixed = Attend(Rotate(q, rope, heads.size), cache, heads.num_queries, scale=1)
        else:
            v = "k" if not window and self._config.flag("attention_k_eq_v", False) else "v"
            widths = ("q", heads.query_width), ("k", heads.kv_width), (v, heads.kv_width)
            parts = tuple(Part(f"{module}.{name}_proj", width) for name, width in widths)
            mixed = attend(
                Linear(x, Matrix(parts, x.width, has_bias)),
                heads,
                rope,
                scale=1,
                window=window,
                head_norm=head_norm,
                value_norm=lambda values: model.plain_norm(values, heads.size),
            )
            self._last[bool(window)] = mixed.cache
        return linear(mixed, f"{module}.o_proj", model.width, has_bias)


def _read_heads(config: Config, windows: list[int | None]) -> list[Heads]:
    """Reads `per_layer_config`, or else the two keys that older configs have in its place."""
    wide = {"head_dim": config.size("global_head_dim", 512)}
    if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
        wide["num_key_value_heads"] = config.size("num_global_key_value_heads")
    usual = {str(index): wide for index, window in enumerate(windows) if not window}
    sections = config.with_defaults(per_layer_config=usual).section("per_layer_config")
    indices = {str(index): index for index in range(len(windows))}
    layers = [config] * len(windows)
    for key in sections.values:
        own = sections.section(key).values
        if (index := indices.get(key.lstrip("0") or "0")) is None or own.keys() - _BY_LAYER:
            raise ModelError(
                f"per_layer_config in {config.filename} may set only a layer's "
                f"{' and '.join(_BY_LAYER)}, and has {shown({key: own})}"
            )
        layers[index] = config.with_values(**own)
    keys = "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"
    return [read_heads(layer, *keys) for layer in layers]
