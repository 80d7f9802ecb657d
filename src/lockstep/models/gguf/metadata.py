"""Reads a GGUF file's metadata into the keys that a `config.json` would have."""

from functools import cached_property
from typing import Any

from lockstep.checkpoint.gguf import Gguf
from lockstep.graph.ops import Rope
from lockstep.models.gguf.rope import read_gguf_rope
from lockstep.models.gguf.settings import Settings
from lockstep.models.rope import GGUF_ROPE
from lockstep.models.settings import MAX_LAYERS, Heads, divide, read_experts, read_heads

SIGMOID = 2  # among the gating functions


class Metadata(Settings):
    def __init__(self, gguf: Gguf, architecture: str) -> None:
        super().__init__(gguf.metadata, architecture)
        self._gguf = gguf
        self.width = self.size("embedding_length")
        num_blocks = self.size("block_count", limit=MAX_LAYERS)
        self.num_layers = max(1, num_blocks - self.count("nextn_predict_layers", 0))
        self.mtp_layers = range(self.num_layers, num_blocks)
        self.max_context = self.size("context_length")
        # Some converters write both.
        self.skip("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon")

    @cached_property
    def heads(self) -> Heads:
        keys = "attention.head_count", "attention.head_count_kv", "attention.key_length"
        heads = read_heads(self, "embedding_length", *keys)
        self.require("attention.value_length", heads.size)
        return heads

    def sizes_by_layer(self, key: str) -> list[int]:
        """Reads a size that may differ by layer. From then on the key reads as the largest."""
        if not isinstance(self.values.get(key), list):
            return [self.size(key)] * self.num_layers
        self._list(key, self.mtp_layers.stop)
        self.values[key] = max(sizes := self.array(key, int)[: self.num_layers])
        return sizes

    def flags_by_layer(self, key: str) -> list[bool]:
        self._list(key, self.num_layers)
        return self.array(key, bool)

    def has_tensor(self, module: str, suffix: str = ".weight") -> bool:
        return module + suffix in self._gguf.tensors

    def sizes(self) -> dict[str, Any]:
        """Returns what every architecture has."""
        num_tokens = len(self._gguf.metadata.array("tokenizer.ggml.tokens", str))
        return {
            "hidden_size": self.width,
            "num_hidden_layers": self.num_layers,
            "max_position_embeddings": self.max_context,
            "num_attention_heads": self.heads.num_queries,
            "num_key_value_heads": self.heads.num_kv,
            "head_dim": self.heads.size,
            "vocab_size": self.size("vocab_size", num_tokens),
            "tie_word_embeddings": not self.has_tensor("output"),
        }

    def config(self, *, has_experts: bool = False, yarn_truncates: bool = True) -> dict[str, Any]:
        """Returns all that `Decoder` reads."""
        config = self.sizes() | {
            "rms_norm_eps": self.positive("attention.layer_norm_rms_epsilon"),
            GGUF_ROPE: self.rope(yarn_truncates),
        }
        if not has_experts:
            return config | {"intermediate_size": self.size("feed_forward_length")}
        count, num_active = read_experts(self, "expert_count", "expert_used_count", self.num_layers)
        self.skip("feed_forward_length")
        key = "expert_feed_forward_length"
        width = self.size(key if key in self else "feed_forward_length")
        return config | {
            "num_local_experts": count,
            "num_experts_per_tok": num_active,
            "intermediate_size": width,
            "moe_intermediate_size": width,
        }

    def sigmoid_routing(self) -> dict[str, Any]:
        """Returns all that `sigmoid_experts` reads."""
        self.require("expert_gating_func", SIGMOID)
        count, num_active = read_experts(self, "expert_count", "expert_used_count", self.num_layers)
        return {
            "n_routed_experts": count,
            "num_experts_per_tok": num_active,
            "moe_intermediate_size": self.size("expert_feed_forward_length"),
            "norm_topk_prob": self.flag("expert_weights_norm", False),
            "routed_scaling_factor": self.positive("expert_weights_scale", 1),
        }

    def require_whole_heads(self) -> None:
        """Refuses grouped KV heads, and heads of any other size than their share of the width."""
        self.require("attention.head_count_kv", self.heads.num_queries)
        self.require(
            "attention.key_length", divide(self, "embedding_length", "attention.head_count")
        )

    def rope(self, yarn_truncates: bool = True) -> Rope:
        tensors, size = self._gguf.tensors, self.heads.size
        return read_gguf_rope(self, tensors, size, self.max_context, yarn_truncates)

    def windows(self, period: int) -> dict[str, Any]:
        """Of each `period` layers, the last has no sliding window. With 0, all have it."""
        if not self.values.get("attention.sliding_window"):
            return {"sliding_window": None}
        if isinstance(self.values.get(key := "attention.sliding_window_pattern"), list):
            flags = self.flags_by_layer(key)
        else:
            period = self.count(key, period)
            flags = [not period or (index + 1) % period > 0 for index in range(self.num_layers)]
        kinds = ["sliding_attention" if flag else "full_attention" for flag in flags]
        return {"sliding_window": self.size("attention.sliding_window"), "layer_types": kinds}
