"""FP8, NVFP4, AWQ, GPTQ and compressed-tensors, against the floats that their tensors stand for."""

import json

import numpy as np
import pytest
import torch

from lockstep import LLM, ModelError, _native
from lockstep.backends import stored
from lockstep.backends.cpu.team import Team
from lockstep.backends.cpu.weights import PackedWeights
from lockstep.base.disk_cache import DiskCache
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.config import Config
from lockstep.checkpoint.files import open_model
from lockstep.checkpoint.scheme import read_scheme
from lockstep.graph.ops import Linear
from lockstep.loading.sources import read_source
from support import quantizers, tiny
from support.bits import bits
from support.quantizers import SCHEMES
from support.scoring import scores

WIDENED = [name for name, (*_, format) in SCHEMES.items() if format == "q8"]


def packed_weights(folder):
    """Returns the formats and the weights of the layers' products, as the kernels have them."""
    files, options = open_model(folder, None, DiskCache()), EngineOptions()
    source, runtime = (
        read_source(files, options, lambda *_: None, None),
        _native.Runtime("scalar", 1),
    )
    weights = PackedWeights(source.graph, source.tensors, options)
    weights.pack(runtime, DiskCache(), Team(), lambda _: None)
    matrices = [op.matrix for op in source.graph.all(Linear)]
    columns = [weights[x].read_column(runtime, i) for x in matrices for i in range(x.num_outputs)]
    return weights.main_format.name, np.concatenate(columns)


@pytest.mark.parametrize("scheme", sorted(SCHEMES.keys() - WIDENED))
def test_levels_reach_the_integer_kernels_unchanged(tiny_model, tmp_path, monkeypatch, scheme):
    monkeypatch.setattr(stored, "_SLICE", 256 * 75)  # so that slices cut through words
    quantized, plain = quantizers.save(tiny_model("llama-blocks"), scheme, tmp_path)
    (format, ours), (_, expected) = packed_weights(quantized), packed_weights(plain)
    assert format == SCHEMES[scheme][2]
    # NVFP4's two scales are multiplied in another order.
    np.testing.assert_allclose(ours, expected, rtol=2**-22 if format == "nvfp4" else 0)
    # Each of eight products rounds its inputs to 8 bits.
    assert np.abs(np.subtract(scores(quantized), scores(plain))).mean() < 8 * 2**-7


@pytest.mark.parametrize(
    ("variant", "scheme"),
    [
        *(("llama-blocks", scheme) for scheme in WIDENED),
        ("glm4-moe-lite", "fp8-block"),
        ("qwen3.5-moe", "packed-asymmetric"),  # no row is whole blocks
    ],
)
def test_the_rest_give_the_bits_of_their_floats_in_q8(tiny_model, tmp_path, variant, scheme):
    quantized, plain = quantizers.save(tiny_model(variant), scheme, tmp_path)
    assert bits(scores(quantized, quantize="q8")) == bits(scores(plain, quantize="q8"))
    assert packed_weights(quantized)[0] == "q8"


@pytest.mark.parametrize("scheme", ["awq", "nvfp4", "fp8-block"])
def test_ranks_and_instruction_sets_change_no_bit(tiny_model, tmp_path, scheme):
    quantized, _ = quantizers.save(tiny_model("llama-blocks"), scheme, tmp_path)
    assert bits(scores(quantized, tp=2)) == bits(scores(quantized, isa="scalar"))


def test_experts_in_fp8_may_be_stacked(tiny_model, tmp_path):
    folder, _ = quantizers.save(tiny_model("qwen3-moe"), "fp8-channel", tmp_path)
    apart = scores(folder)

    def stack(tensors):
        for module in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
            for name, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
                for end in ("", "_scale"):
                    rows = [[f"{module}.{i}.{x}_proj.weight{end}" for x in parts] for i in range(7)]
                    whole = torch.stack([torch.cat([*map(tensors.pop, own)]) for own in rows])
                    tensors[f"{module}.{name}_proj{end}"] = whole

    tiny.edit_weights(folder, stack)
    assert bits(scores(folder)) == bits(apart)


@pytest.mark.parametrize(
    ("scheme", "settings", "message"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "quant_method.*bitsandbytes"),
        ("gptq", {"bits": 3}, "bits in config.json"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format"),
        ("gptq", {"quant_method": "fp8"}, "needs a quantization_config for GPTQ or AWQ"),
        ("awq", {"version": "gemv"}, "version in config.json must be gemm"),
        ("awq", {"quant_method": "gptq"}, r"qweight has shape \(256, 32\)"),
        ("packed", {"format": "marlin-24"}, "format in config.json"),
        ("packed", {"transform_config": {"config_groups": {"u": {}}}}, "config_groups"),
        ("fp8-block", {"weight_block_size": [7, 7]}, "does not cut a matrix"),
    ],
)
def test_other_methods_are_refused_by_name(tiny_model, tmp_path, scheme, settings, message):
    folder, _ = quantizers.save(tiny_model("llama-blocks"), scheme, tmp_path)
    given = json.loads((folder / "config.json").read_text())["quantization_config"]
    tiny.edit_json(folder / "config.json", quantization_config=given | settings)
    with pytest.raises(ModelError, match=message):
        LLM(folder)


@pytest.mark.parametrize(
    ("scheme", "suffix", "value", "message"),
    [
        ("gptq", "scales", torch.inf, "damaged.*qweight"),
        ("gptq", "g_idx", 99, "g_idx names a group with no scale"),
        ("gptq", "bias", 1, "have .*up_proj.bias"),
        ("int8", "weight_scale", 1e9, "damaged.*up_proj"),
        ("fp8-tensor", "weight", torch.nan, "damaged.*up_proj"),
        ("nvfp4", "weight_scale", -1, "weight_scale is negative"),
        ("nvfp4", "weight_global_scale", 0, "global_scale is 0"),
        ("packed", "weight_shape", 3, "weight_shape has shape"),
        ("fp8-tensor", "weight_scale", None, "lack .*up_proj.weight_scale"),
    ],
)
def test_damage_is_refused_by_name(tiny_model, tmp_path, scheme, suffix, value, message):
    def damage(tensors):
        tensor = tensors.pop(name := f"model.layers.1.mlp.up_proj.{suffix}")
        if value is not None:
            tensor.view(-1)[0] = value
            tensors[name] = tensor

    folder, _ = quantizers.save(tiny_model("llama-blocks"), scheme, tmp_path)
    tiny.edit_weights(folder, damage)
    with pytest.raises(ModelError, match=message):
        LLM(folder)


@pytest.mark.parametrize("word", [0x88888888 - 2**32, 0])
def test_symmetric_gptq_needs_no_true_zero_points(tiny_model, tmp_path, word):
    folder, _ = quantizers.save(tiny_model("llama-blocks"), "gptq", tmp_path)
    expected = scores(folder)
    tiny.edit_weights(folder, lambda x: [x[name].fill_(word) for name in x if "qzeros" in name])
    assert bits(scores(folder)) == bits(expected)


def test_modelopt_may_name_only_its_algorithm(tiny_model, tmp_path):
    folder, _ = quantizers.save(tiny_model("llama-blocks"), "nvfp4-modelopt", tmp_path)
    expected = scores(folder)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_algo": "NVFP4"})
    assert scores(folder) == expected


def test_the_settings_may_be_among_the_text_models():
    text = {"quantization_config": {"quant_method": "awq"}}
    assert read_scheme(Config("config.json", {"text_config": text})).method == "awq"
