"""The passes, on graphs that no family builds yet, against a plain reading of the unfused graph."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from lockstep import LLM, ModelError, SamplingParams, _native
from lockstep.backends.cpu.lowering import cache_layers
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.config import Config
from lockstep.engine.memory.layout import CacheLayout
from lockstep.graph import ops
from lockstep.graph.graph import Graph
from lockstep.graph.memory import join_groups, layers_of
from lockstep.graph.passes import prepare
from lockstep.graph.weights import Vector, single
from lockstep.loading.model import load
from lockstep.models import blocks
from lockstep.models.family import Family, all_families, build_graph
from lockstep.models.settings import Heads
from support import tiny
from support.bits import bits
from support.oracle import ROUNDING

WIDTH = 40
ROPE = ops.Rope((1.0, 0.3, 0.05))


def unusual(_):
    """Two head shapes in one pool, a layer that reads another's pages, and unfused additions."""
    x = ops.Embed(single("embed", tiny.VOCAB_SIZE, WIDTH))
    for name, heads, window in [("a", Heads(4, 2, 12), 20), ("b", Heads(3, 1, 40), None)]:
        h = ops.Norm(x, Vector(f"{name}.norm", WIDTH), 1e-3)
        qkv = blocks.linear(h, f"{name}.qkv", heads.query_width + 2 * heads.kv_width)
        attended = blocks.attend(qkv, heads, ROPE, window=window)
        x = blocks.linear(attended, f"{name}.out", WIDTH) + x
    queries = ops.Norm(blocks.linear(x, "c.q", 80), Vector("c.q_norm", 40), 1e-3)
    attended = ops.Attend(ops.Rotate(queries, ROPE, 40), attended.cache, 2, 0.2)
    x += blocks.linear(attended, "c.out", WIDTH) * 0.5
    return Graph(ops.Head(x, single("head", tiny.VOCAB_SIZE, WIDTH)), tiny.CONTEXT)


def interpret(graph, weights, ids):
    """Returns the logits, in fp64."""
    values, positions = {}, torch.arange(len(ids))

    def weight(matrix):
        return weights[f"{matrix.parts[0].module}.weight"].double()

    def attend(op):
        keys, stored = (
            values[x].unflatten(1, (op.memory.num_heads, -1))
            for x in (op.cache.keys, op.cache.values)
        )
        queries = values[op.queries].unflatten(1, (op.memory.num_heads, -1, op.memory.head_size))
        distance = positions[:, None] - positions
        unseen = (distance < 0) | (distance >= (op.memory.window or len(ids)))
        scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * op.scale
        shares = scores.masked_fill(unseen, -torch.inf).softmax(-1)
        return torch.einsum("hgqk,khd->qhgd", shares, stored).flatten(1)

    for op in graph.ops:
        x = values.get(op.inputs[0]) if op.inputs else None
        match op:
            case ops.Embed():
                values[op] = weight(op.table)[ids]
            case ops.Linear() | ops.Head():
                values[op] = x @ weight(op.matrix).T
            case ops.Norm():
                x, gains = x.unflatten(1, (-1, op.gains.size)), weights[f"{op.gains.module}.weight"]
                values[op] = torch.rms_norm(x, gains.shape, gains.double(), op.epsilon).flatten(1)
            case ops.Take():
                values[op] = torch.cat([values[op.sources[i]][:, own] for i, own in op.pieces], 1)
            case ops.Add():
                values[op] = x + values[op.y]
            case ops.Scale():
                values[op] = x * op.factor
            case ops.Rotate():
                x, count = x.unflatten(1, (-1, op.head_size)), len(op.rope.frequencies)
                angles = positions[:, None, None] * torch.tensor(op.rope.frequencies)
                turned = torch.complex(x[..., :count], x[..., count : 2 * count])
                turned *= torch.polar(torch.ones_like(angles).double(), angles.double())
                values[op] = torch.cat([turned.real, turned.imag, x[..., 2 * count :]], -1).flatten(
                    1
                )
            case ops.Attend():
                values[op] = attend(op)
    return values[graph.head]


@pytest.fixture
def save(model_copy, monkeypatch):
    """Registers a family, and gives random weights for it."""

    def save(build):
        monkeypatch.setitem(all_families(), "made-up", Family("made-up", build))
        graph, random = build(None), np.random.RandomState(0)
        shapes = {x.parts[0].module: (x.num_outputs, x.num_inputs) for x in graph.matrices}
        shapes |= {op.gains.module: (op.gains.size,) for op in graph.all(ops.Norm)}
        weights = {
            f"{name}.weight": torch.from_numpy(random.uniform(-0.4, 0.4, shape)).float()
            for name, shape in shapes.items()
        }
        save_file(weights, model_copy / "model.safetensors")
        (model_copy / "config.json").write_text(json.dumps({"model_type": "made-up"}))
        return model_copy, graph, weights

    return save


def test_layers_may_differ_in_shape_and_read_each_others_pages(save):
    folder, graph, weights = save(unusual)
    prompts = [tiny.token_ids(seed, 300) for seed in range(3)]
    with LLM(folder, activations="f32", kv_dtype="f32") as llm:
        scores = llm.score(prompts)
    for ids, ours in zip(prompts, scores, strict=True):
        expected = interpret(graph, weights, ids).log_softmax(-1)[range(299), ids[1:]]
        assert ours.logprobs[1:] == pytest.approx(expected.tolist(), abs=ROUNDING)
    # So few pages that each serves both shapes in turn.
    with LLM(
        folder, activations="f32", kv_dtype="f32", kv_cache_size="160KiB", max_batch_tokens=7
    ) as llm:
        assert llm.max_context < 400
        assert bits(llm.score(prompts)) == bits(scores)


def test_an_op_with_no_kernel_is_refused_by_name(save):
    def build(_):
        graph = unusual(None)
        return graph.ending_in(ops.Head(ops.Activate(graph.head.x, "relu"), graph.head.matrix))

    with pytest.raises(ModelError, match="device cpu has no kernel for this model's Activate"):
        LLM(save(build)[0])


def gemma3(num_layers, context=131072, **changes):
    values = {"model_type": "gemma3_text", "num_hidden_layers": num_layers, "sliding_window": 1024}
    values["num_attention_heads"] = 16
    return prepare(build_graph(Config("", values | changes)), context)


@pytest.mark.parametrize(
    ("num_layers", "num_kv_heads"), [(18, 1), (26, 1), (34, 4), (48, 8), (62, 16)]
)
def test_gemmas_cache_is_under_a_third_at_32768_tokens_and_little_more_at_16(
    num_layers, num_kv_heads
):
    def num_bytes(context, num_tokens):
        graph = gemma3(num_layers, context, num_key_value_heads=num_kv_heads)
        num_pages = CacheLayout(16, 0, graph.windows, step_tokens=512).count_pages(num_tokens)
        return num_pages * _native.page_bytes(cache_layers(graph), _native.Format.f16)

    whole = num_bytes(16, 16)  # a page of every layer
    assert num_bytes(32768, 32768) < 2048 * whole / 3
    assert num_bytes(32768, 16) < 1.15 * whole


def test_a_window_that_no_sequence_outgrows_gets_no_group():
    assert gemma3(34, context=1024).windows == (None,)
    assert gemma3(34, context=1025).windows == (None, *[1024] * 6)


@pytest.mark.parametrize(
    ("windows", "expected"),
    [
        ((None,), {(0, None): 1, (0, 1024): 5}),
        ((None, 2048, 2048), {(0, None): 1, (1, 1024): 3, (2, 1024): 2}),
        ((None, 128), {(0, None): 1, (0, 1024): 5}),
        ((512,), {(0, 512): 6}),
    ],
)
def test_a_draft_models_layers_join_groups_that_keep_what_they_see(windows, expected):
    layers = layers_of(join_groups(gemma3(6), windows)).values()
    assert Counter((layer.group, layer.window) for layer in layers) == expected


@pytest.mark.parametrize(
    ("target", "draft"), [("gemma3", "llama"), ("llama", "gemma3"), ("phi3", "gpt-oss")]
)
def test_models_with_other_windows_draft_for_each_other(tiny_model, target, draft):
    params = SamplingParams(max_tokens=150, seed=1, temperature=5, logit_bias={5: 100, 6: 100})
    answers = []
    for speculate in (None, tiny_model(draft)):
        with LLM(tiny_model(target), speculate=speculate, max_batch_tokens=16) as llm:
            answers += llm.generate(tiny.token_ids(0, 200), params)
    assert answers[0].logprobs == answers[1].logprobs


def test_a_cache_of_a_window_serves_the_whole_context(tiny_model):
    folder, ids = tiny_model("phi3"), tiny.token_ids(0, tiny.CONTEXT)
    size = 5 * load(folder, EngineOptions())[1].page_bytes  # a window of 47, and a step of 16
    with LLM(folder) as roomy, LLM(folder, kv_cache_size=size, max_batch_tokens=16) as tight:
        assert tight.max_context == tiny.CONTEXT
        assert bits(tight.score(ids)) == bits(roomy.score(ids))
