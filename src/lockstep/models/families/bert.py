"""BERT, RoBERTa and XLM-R: every token sees the whole text, and each norm follows its block."""

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Activate, Embed, Linear, Op, Output, Pool
from lockstep.graph.weights import Matrix, Part, Runs, single
from lockstep.models.blocks import attend, layer_norm, linear, router
from lockstep.models.family import Family
from lockstep.models.settings import MAX_LAYERS, Heads, divide, read_activation

_OLDER_NAMES = ("Norm.weight", "Norm.gamma"), ("Norm.bias", "Norm.beta")


def bert(config: Config) -> Graph:
    config.require("is_decoder", False)
    config.require("position_embedding_type", "absolute")
    name = "bert" if config.text("model_type") == "bert" else "roberta"
    width, epsilon = config.size("hidden_size"), config.positive("layer_norm_eps", 1e-12)
    count = config.size("num_attention_heads")
    heads = Heads(count, count, divide(config, "hidden_size", "num_attention_heads"))
    activation = read_activation(config, "hidden_act", "gelu")

    def table(kind: str, key: str, default: int, start: int = 0, size: int = 0) -> Matrix:
        num_rows = config.size(key, default)
        if (size := min(size or num_rows, num_rows - start)) < 1:
            raise ModelError(f"{key} in {config.filename} leaves no room for a text")
        rows = Runs(start, size, num_rows, num_rows)
        return Matrix((Part(f"{name}.embeddings.{kind}_embeddings", size, runs=rows),), width)

    # RoBERTa's positions start after its id for padding, and a pair's texts have one type.
    start, num_types = (0, 2) if name == "bert" else (config.count("pad_token_id", 1) + 1, 1)
    positions = table("position", "max_position_embeddings", 512, start)
    types = table("token_type", "type_vocab_size", 2, size=num_types)
    words = single(f"{name}.embeddings.word_embeddings", config.size("vocab_size"), width)
    x = Embed(words, types=types) + Embed(positions, by_position=True)
    x = layer_norm(x, f"{name}.embeddings.LayerNorm", epsilon)

    def add_and_norm(x: Op, h: Op, module: str) -> Op:
        x += linear(h, f"{module}.dense", width, has_bias=True)
        return layer_norm(x, f"{module}.LayerNorm", epsilon)

    for index in range(config.size("num_hidden_layers", limit=MAX_LAYERS)):
        layer = f"{name}.encoder.layer.{index}"
        qkv = tuple(Part(f"{layer}.attention.self.{y}", width) for y in ("query", "key", "value"))
        h: Op = attend(Linear(x, Matrix(qkv, width, has_bias=True)), heads, None, is_causal=False)
        x = add_and_norm(x, h, f"{layer}.attention.output")
        h = linear(x, f"{layer}.intermediate.dense", config.size("intermediate_size"), True)
        x = add_and_norm(x, Activate(h, activation), f"{layer}.output")
    if any(y.endswith("SequenceClassification") for y in config.array("architectures", str, [])):
        x = _score(x, config, name)
    return Graph(
        Output(x), positions.num_outputs, ((f"{name}.", ""), *_OLDER_NAMES), kv_dtype="f32"
    )


def _score(x: Op, config: Config, name: str) -> Op:
    if (count := config.size("num_labels", len(config.section("id2label").values) or 2)) != 1:
        raise ModelError(f"this classifier has {count} labels, and a reranker has one")
    dense, last = "classifier.dense", "classifier.out_proj"
    if name == "bert":
        dense, last = "bert.pooler.dense", "classifier"
    x = Activate(router(Pool(x, "first"), dense, x.width, has_bias=True), "tanh")
    return router(x, last, 1, has_bias=True)


FAMILIES = [Family(model_type, bert) for model_type in ("bert", "roberta", "xlm-roberta")]
