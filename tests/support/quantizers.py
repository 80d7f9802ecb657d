"""Quantises a checkpoint of `tiny` as each of the usual programs would lay it out.

The levels are random and the scales plausible, since only their meaning is under test. Each writer
returns a module's tensors, and the weights that they stand for.
"""

import zlib
from functools import partial

import numpy as np
import torch

from support import tiny

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def words(levels, bits, axis, order=range(8)):
    """Packs along an axis. Place i of a word gets level `order[i]` of those that it holds."""
    levels, count = np.moveaxis(levels, axis, 0).astype(np.uint32), 32 // bits
    levels = np.pad(levels, [(0, -len(levels) % count), (0, 0)])
    packed = sum(levels[order[i] :: count] << bits * i for i in range(count))
    return np.moveaxis(packed.view(np.int32), 0, axis)


def scales_for(random, shape, block, largest):
    """They have six bits, so that fp16 holds them and their products with a zero point."""
    counts = [-(-size // own) for size, own in zip(shape, block, strict=True)]
    scales = (random.randint(32, 64, counts) / 256 / largest).astype(np.float32)
    return scales, scales.repeat(block[0], 0).repeat(block[1], 1)[: shape[0], : shape[1]]


def integers(random, shape, bits, size, is_symmetric, is_shuffled):
    size = size or shape[1]
    levels = random.randint(0, 2**bits, shape)
    scales, _ = scales_for(random, shape, (1, size), 2 ** (bits - 1))
    zeros = 2 ** (bits - 1) + (not is_symmetric) * random.randint(-2, 3, scales.shape)
    groups = np.arange(shape[1], dtype=np.int32) // size
    groups = random.permutation(groups) if is_shuffled else groups
    return levels, scales, zeros, groups, (levels - zeros[:, groups]) * scales[:, groups]


def gptq(random, shape, bits, size, is_symmetric=True, is_shuffled=False, version=1):
    levels, scales, zeros, groups, weights = integers(
        random, shape, bits, size, is_symmetric, is_shuffled
    )
    tensors = {
        "qweight": words(levels.T, bits, 0),
        "qzeros": words(zeros.T - (version == 1), bits, 1),
        "scales": scales.T.astype(np.float16),
        "g_idx": groups,
        "bias": np.zeros(shape[0], np.float16),
    }
    return tensors, weights


def awq(random, shape, size):
    levels, scales, zeros, _, weights = integers(random, shape, 4, size, False, False)
    pack = partial(words, bits=4, axis=1, order=[0, 2, 4, 6, 1, 3, 5, 7])
    tensors = {"qweight": pack(levels.T), "qzeros": pack(zeros.T)}
    return tensors | {"scales": scales.T.astype(np.float16)}, weights


def packed(random, shape, bits, size, is_symmetric=True, is_shuffled=False):
    levels, scales, zeros, groups, weights = integers(
        random, shape, bits, size, is_symmetric, is_shuffled
    )
    tensors = {"weight_packed": words(levels, bits, 1), "weight_shape": np.array(shape)}
    tensors["weight_scale"] = torch.from_numpy(scales).bfloat16()
    if not is_symmetric:
        tensors["weight_zero_point"] = words(zeros, bits, 0)
    return tensors | ({"weight_g_idx": groups} if is_shuffled else {}), weights


def int8(random, shape):
    levels, scales, _, _, weights = integers(random, shape, 8, None, True, False)
    tensors = {"weight": (levels - 128).astype(np.int8), "weight_scale": scales}
    return tensors | {"input_scale": np.float32([0.1])}, weights


def fp8(random, shape, block, name="weight_scale"):
    block = [own or size for own, size in zip(block, shape, strict=True)]
    levels = torch.from_numpy(random.randint(-4000, 4000, shape) / 9).to(torch.float8_e4m3fn)
    scales, spread = scales_for(random, shape, block, 448)
    scales = scales.item() if scales.size == 1 else scales
    return {"weight": levels, name: scales}, levels.float().numpy() * spread


def nvfp4(random, shape, is_modelopt):
    codes = random.randint(0, 16, shape, np.uint8)
    bits = random.choice([0, 1, 7, 8, *range(100, 127)], (shape[0], -(-shape[1] // 16)))
    scales = torch.from_numpy(bits.astype(np.uint8)).view(torch.float8_e4m3fn)
    pairs, factor = codes[:, ::2] | codes[:, 1::2] << 4, np.float32(1 / 6000)
    weights = FP4[codes] * (scales.float().numpy() * factor).repeat(16, 1)[:, : shape[1]]
    if is_modelopt:
        return {"weight": pairs, "weight_scale": scales, "weight_scale_2": factor}, weights
    tensors = {"weight_packed": pairs, "weight_scale": scales}
    return tensors | {"weight_global_scale": np.float32([6000])}, weights


def _compressed(format, **weights):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def _gptq(bits, size, **options):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": size or -1}
    if options.get("version") == 2:
        settings["checkpoint_format"] = "gptq_v2"
    return partial(gptq, bits=bits, size=size, **options), settings


def _packed(bits, size, **options):
    settings = _compressed("pack-quantized", num_bits=bits, group_size=size)
    return partial(packed, bits=bits, size=size, **options), settings


_FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [96, 96]}
# Each has its writer, its `quantization_config`, and the type in which the CPU multiplies it.
SCHEMES = {
    "gptq": (*_gptq(4, 128), "q4_0"),
    "gptq-v2-asymmetric": (*_gptq(4, 32, is_symmetric=False, version=2), "q4_1"),
    "gptq-8": (*_gptq(8, None), "q8_0"),
    "gptq-shuffled": (*_gptq(4, 64, is_symmetric=False, is_shuffled=True), "q8"),
    "awq": (partial(awq, size=64), {"quant_method": "awq", "version": "GEMM"}, "q4_1"),
    "packed": (*_packed(4, 96), "q4_0"),
    "packed-asymmetric": (*_packed(4, 32, is_symmetric=False), "q4_1"),
    "packed-8": (*_packed(8, 128), "q8_0"),
    "packed-8-asymmetric": (*_packed(8, None, is_symmetric=False), "q8"),
    "packed-short-groups": (*_packed(4, 16, is_shuffled=True), "q8"),
    "int8": (int8, _compressed("int-quantized", num_bits=8), "q8_0"),
    "fp8-tensor": (partial(fp8, block=(0, 0)), {"quant_method": "modelopt"}, "q8"),
    "fp8-channel": (partial(fp8, block=(1, 0)), _compressed("float-quantized"), "q8"),
    "fp8-block": (partial(fp8, block=(96, 96), name="weight_scale_inv"), _FP8_BLOCKS, "q8"),
    "nvfp4": (partial(nvfp4, is_modelopt=False), _compressed("nvfp4-pack-quantized"), "nvfp4"),
    "nvfp4-modelopt": (partial(nvfp4, is_modelopt=True), None, "nvfp4"),
}


def save(source, scheme, folder):
    """Returns the quantised copy of a model, and a copy with the weights that it stands for."""
    write, settings, _ = SCHEMES[scheme]
    quantized, plain = (tiny.copy(source, folder / name) for name in (scheme, "plain"))
    floats = {}

    def quantize(tensors):
        for name in [x for x in tensors if x.endswith(("_proj.weight", "_mqa.weight"))]:
            random = np.random.RandomState(zlib.crc32(name.encode()))
            own, floats[name] = write(random, tuple(tensors.pop(name).shape))
            for suffix, x in own.items():
                x = x if torch.is_tensor(x) else torch.tensor(x)
                tensors.setdefault(name.removesuffix("weight") + suffix, x.contiguous())

    tiny.edit_weights(quantized, quantize)
    tiny.edit_json(quantized / "config.json", quantization_config=settings)
    floats = {name: torch.tensor(x).float().contiguous() for name, x in floats.items()}
    tiny.edit_weights(plain, lambda tensors: tensors.update(floats))
    return quantized, plain
