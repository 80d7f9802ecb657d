"""The blocks that only Qwen4 has: its residual streams, its indexer and its n-gram embedding."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.graph.columns import join, split
from lockstep.graph.graph import Graph
from lockstep.graph.ops import (
    Activate,
    Convolve,
    EmbedNgrams,
    Gate,
    Hidden,
    Index,
    Linear,
    Match,
    NgramHash,
    Norm,
    Op,
    Paged,
    Rope,
    Rotate,
    Store,
    Sum,
)
from lockstep.graph.weights import Matrix, Vector, runs_of
from lockstep.models.blocks import Decoder, linear, router
from lockstep.models.delta_net import GGUF_LAYOUT
from lockstep.models.mtp import QWEN_MTP, mtp_module, renames_of
from lockstep.models.settings import divide

GGUF_HASH = "n-gram hash from GGUF"  # a key of the config that is made from such a file
_POOLS = 1, 2, 4, 8, 16  # those that divide a page
_MAX_STREAMS = _MAX_NGRAM = 16


class Streams:
    """The residual streams, side by side. A block reads a gated mean of them, and adds to each."""

    def __init__(self, model: Decoder, config: Config) -> None:
        self._model, self._config = model, config
        self._count = config.size("hc_count", 4, limit=_MAX_STREAMS)
        self.all = self._to_each(model.embed())

    def read(self, module: str) -> Op:
        # All that reads the norm divides by the number of streams, so its gains do.
        x = self._normed = self._norm(self.all, f"{module}.hc_norm", 1 / self._count)
        self._module = module
        h = linear(x, f"{module}.input_mix_weight_down", self._config.size("hc_lowrank", 320))
        gates = linear(Activate(h, "silu"), f"{module}.input_mix_weight_up", x.width)
        return Sum(Gate(x, gates, "sigmoid"), self._model.width)

    def write(self, h: Op) -> None:
        """Adds the result of the block that read last."""
        gates = router(self._normed, f"{self._module}.block_inject_weight", self._count)
        self.all += Gate(self._to_each(h * 2), gates, "sigmoid")

    def add_ngrams(self, module: str) -> None:
        """Adds the n-grams' value to each stream, as far as their key matches that stream."""
        config, width = self._config, self._model.width
        ngrams = _embed_ngrams(f"{module}.ple_embedding", config.with_defaults(ple_embed_dim=width))
        keys = linear(ngrams, f"{module}.key_proj", self.all.width)
        queries = self._norm(self.all, f"{module}.norm_query")
        gates = Match(self._norm(keys, f"{module}.norm_key"), queries, width)
        h = Gate(self._to_each(linear(ngrams, f"{module}.value_proj", width)), gates, "sigmoid")
        taps = Vector(f"{module}.conv1d", h.width, num_taps=config.size("ple_conv_kernel_size", 4))
        normed = self._norm(h, f"{module}.norm_conv")
        self.all += h + Convolve(normed, taps, "silu", dilation=ngrams.length)

    def mtp_layer(self, block: Callable[[Self, str], None]) -> Graph:
        """Starts each stream from the token and from that stream of the model's."""
        model, width, layer = self._model, self._model.width, mtp_module(self._model)
        tokens = model.rms_norm(model.embed(), f"{layer}.enorm")
        hidden = split(self._norm(Hidden(self.all.width), f"{layer}.hnorm"), *[width] * self._count)
        if GGUF_LAYOUT in self._config:  # which has both projections in one tensor
            self.all = join(*(linear(join(tokens, h), f"{layer}.eh_proj", width) for h in hidden))
        else:
            tokens = linear(tokens, f"{layer}.e_proj", width)
            self.all = join(*(tokens + linear(h, f"{layer}.h_proj", width) for h in hidden))
        block(self, layer)
        x = self.read(f"{layer}.hyper_connection_mixer")
        return model.predict(x, renames_of(model, QWEN_MTP), hidden=self.all)

    def _to_each(self, x: Op) -> Op:
        return join(*[x] * self._count)

    def _norm(self, x: Op, module: str, factor: float = 1) -> Op:
        gains = Vector(module, x.width, form="1 + w", factor=factor)
        return Norm(x, gains, self._model.epsilon, run=self._model.width)


def _embed_ngrams(module: str, config: Config) -> EmbedNgrams:
    length = config.size("ngram_size", 3, limit=_MAX_NGRAM)
    num_heads = (length - 1) * config.size("heads_per_ngram", 8)
    if not num_heads or (width := config.size("ple_embed_dim")) % num_heads:
        raise ModelError(
            f"ple_embed_dim in {config.filename} is not a multiple of the {num_heads} heads "
            "that ngram_size and heads_per_ngram give"
        )
    if not (end_ids := config.token_ids("eos_token_id")):
        raise ModelError(f"{config.filename} lacks eos_token_id, at which n-grams end")
    given = config.values.get(GGUF_HASH)
    hash = given if isinstance(given, NgramHash) else None
    return EmbedNgrams(module, length, num_heads, width // num_heads, end_ids[0], hash)


def indexer(x: Op, module: str, model: Decoder, config: Config, rope: Rope) -> Index:
    """A pool's key is the mean of its tokens' keys, at the position of the first."""
    config.require("indexer_kv_heads", 1)
    size, pool = config.size("indexer_head_dim"), config.size("indexer_compress_ratio")
    if pool not in _POOLS:
        raise ModelError(f"indexer_compress_ratio in {config.filename} must be 1, 2, 4, 8 or 16")
    if 2 * len(rope.frequencies) > size:
        raise ModelError(f"indexer_head_dim in {config.filename} is less than RoPE turns")
    widths = config.size("indexer_n_heads") * size, size
    both = Linear(x, Matrix(tuple(runs_of(f"{module}.index_qk_proj", widths, 1)), x.width))
    q, k = split(both, *widths)
    k = Convolve(k, Vector("", size, form="1", num_taps=pool, factor=1 / pool), "identity")
    q = Rotate(model.rms_norm(q, f"{module}.q_layernorm", size), rope, size)
    k = Rotate(model.rms_norm(k, f"{module}.k_layernorm"), replace(rope, delay=pool - 1), size)
    cache = Store(k, None, Paged(1, size, has_values=False, pool=pool))
    return Index(q, cache, divide(config, "indexer_budget", "indexer_compress_ratio"))
