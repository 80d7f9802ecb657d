"""With quantised weights, the GPU gives the CPU's bits and its fingerprint."""

import operator
import re
from dataclasses import replace

import numpy as np
import pytest

from lockstep import LLM, OptionError, SamplingParams, _native
from lockstep.backends.cuda.kernels import exact_attention, levels, rows
from support import quantizers, tiny
from support.bits import bits
from support.gpu_models import load_on_gpu, on_gpu

PARAMS = SamplingParams(max_tokens=2, seed=1, top_p=0.9, logprobs=2, prompt_logprobs=0)


def check(model, length=21, params=PARAMS, **options):
    results = []
    for device in (on_gpu(max_batch_tokens=max(16, length // 2)), {"speculate": "off"}):
        with LLM(model, **options, **device) as llm:
            (x,) = llm.generate([tiny.token_ids(0, length)], params)
            results.append(
                [
                    llm.fingerprint,
                    x.token_ids,
                    *bits([x.prompt_scores.logprobs[1:], x.top_logprobs]),
                ]
            )
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("variant", "quantize", "kv_dtype"),
    [
        ("llama-tied-biased", "q8", "f16"),
        ("llama-tied-biased", "q4", "q8"),
        ("gpt2", "q8", "q8"),
        ("imagegpt", "q8", "f16"),
        ("neox", "q4", "f32"),
        ("qwen3-moe-sparser", "q4", "f16"),
        ("phi3-longrope", "q8", "f16"),
        ("granite-moe", "q8", "q8"),
        ("qwen3-next", "q8", "q8"),
        ("gemma4", "q4", "q8"),
        ("gemma4-moe", "q8", "f16"),
        ("lfm2-moe", "q8", "f16"),
        ("nemotron-moe", "q8", "f16"),
        ("glm4-moe-lite", "q4", "f16"),
        ("qwen4-exp", "q8", "f16"),
        ("ministral3", "q8", "q8"),
    ],
)
def test_each_family(small_model, variant, quantize, kv_dtype):
    check(small_model(variant, "bfloat16"), quantize=quantize, kv_dtype=kv_dtype)


@pytest.mark.parametrize("kv_dtype", ["f16", "q8"])
def test_sinks_and_experts_in_mxfp4(small_model, kv_dtype):
    check(small_model("gpt-oss", "mxfp4"), quantize="q8", kv_dtype=kv_dtype)


@pytest.mark.parametrize("name", ["mixed.gguf", "small-types.gguf"])
def test_every_type_of_gguf(tiny_model, name):
    check(tiny_model(name), length=3)


@pytest.mark.parametrize(
    ("kv_dtype", "length", "window"), [("f16", 255, None), ("q8", 1023, 70), ("f32", 270, 40)]
)
def test_splits_of_keys_are_merged_in_a_prompt_and_in_decoding(tmp_path, kv_dtype, length, window):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"hidden_size": 40, "head_dim": 136, "intermediate_size": 200}
    model = tiny.save(
        "mistral", tmp_path, sizes | {"sliding_window": window, "max_position_embeddings": 1100}
    )
    check(model, length, replace(PARAMS, max_tokens=3), quantize="q8", kv_dtype=kv_dtype)


@pytest.mark.parametrize("scheme", ["packed-asymmetric", "fp8-block"])
def test_quantised_safetensors(small_model, tmp_path, scheme):
    check(quantizers.save(small_model("llama", "bfloat16"), scheme, tmp_path)[0], 5, quantize="q8")


def test_extreme_weights(model_copy):
    def change(tensors):
        tensors["model.embed_tokens.weight"][:200] = 0
        tensors["model.embed_tokens.weight"][:100, ::64] = 1
        tensors["model.layers.0.self_attn.k_proj.weight"][:8] *= 1e6
        tensors["model.layers.1.self_attn.v_proj.weight"][:8] *= 1e-6
        tensors["model.layers.1.mlp.up_proj.weight"][:70] *= 1e-38
        tensors["model.layers.1.mlp.gate_proj.weight"][70:80] *= 200

    tiny.edit_weights(model_copy, change)
    for kv_dtype in ("f16", "q8"):
        check(model_copy, 9, quantize="q8", kv_dtype=kv_dtype)


def test_the_cpus_fingerprint_selects_the_gpus_settings(small_model):
    with (
        LLM(small_model("llama"), quantize="q8", kv_dtype="q8") as cpu,
        LLM(small_model("llama"), **on_gpu(expect_fingerprint=cpu.fingerprint)) as gpu,
    ):
        assert gpu.fingerprint == cpu.fingerprint


def test_a_card_that_breaks_the_promise_is_refused_as_it_loads(small_model, monkeypatch):
    def load(**options):
        load_on_gpu(small_model("llama"), max_batch_tokens=4, **options)

    monkeypatch.setattr("lockstep.loading.cuda_ranks.IS_INTERPRETED", False)
    load(quantize="q8")
    normalize = rows.normalize

    def by_batch(x, gains, bias, epsilon, residual, out, num_rows, *rest):
        normalize(x, gains, bias, epsilon * num_rows, residual, out, num_rows, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(rows, "normalize", by_batch)
        with pytest.raises(OptionError, match="depend on its batch; give --device cpu"):
            load()
    monkeypatch.setattr(exact_attention, "scale_of", lambda scale, _: scale * 1.001)
    with pytest.raises(OptionError, match="differ from the CPU's"):
        load(quantize="q8")


def test_the_assembly_that_decodes_four_bytes_gives_the_tables_values():
    """The interpreter runs no PTX, so this does, by the manual's definition of each instruction."""

    def permute(a, b, selectors):
        picks = [selectors >> 4 * i & 15 for i in range(4)]
        assert max(picks) < 8  # the fourth bit would spread a byte's sign
        return sum(((b << 32 | a) >> 8 * pick & 255) << 8 * i for i, pick in enumerate(picks))

    table = _native.Format.q4.table
    code = levels.look_up_code(levels.Encoding(128, table=tuple(table)).table_words)
    instructions = {
        "and": operator.and_,
        "or": operator.or_,
        "shr": operator.rshift,
        "prmt": permute,
    }
    for codes in np.arange(256, dtype=np.uint8).reshape(4, 64).T:
        registers = {"$2": int.from_bytes(codes.tobytes(), "little")}
        for name, operands in re.findall(r" (\w+)\.[bu]32 (.*?);", code):
            target, *sources = operands.split(", ")
            registers[target] = instructions[name](
                *(registers[x] if x in registers else int(x, 0) for x in sources)
            )
        actual = np.uint32([registers["$0"], registers["$1"]]).view(np.int8)
        assert actual.tolist() == [table[x] for x in (*codes & 15, *codes >> 4)]
