"""Rows of GGUF's quantised types, from random bytes, since its package cannot write them all."""

import zlib

import gguf
import numpy as np

from support import tiny_gguf

# Where a block's 16-bit floats lie, and about what each is multiplied by.
SCALES = {
    "q8_0": {0: 128},
    "q4_0": {0: 8},
    "q4_1": {0: 16, 2: -2},
    "q5_0": {0: 16},
    "q5_1": {0: 32, 2: -2},
    "q4_k": {0: 16 * 32, 2: 64},
    "q5_k": {0: 32 * 32, 2: 64},
    "q6_k": {208: 32 * 128},
    "mxfp4": {},
    "nvfp4": {},
    "iq4_nl": {0: 128},
    "iq4_xs": {0: 128 * 32},
    "q3_k": {108: 4 * 32},
    "q2_k": {80: 4 * 8, 82: 16},
    "iq3_s": {0: 16 * 16},
    "iq3_xxs": {0: 64 * 4},
    "iq2_s": {0: 32 * 2},
    "iq2_xs": {0: 32 * 2},
    "iq2_xxs": {0: 32 * 2},
}
GGUF_TYPES = {name: gguf.GGMLQuantizationType[name.upper()] for name in SCALES}


def random_blocks(name, num_rows, depth, seed, fill=None):
    """Weights of about 0.1. With `fill`, every byte but the scales has that value."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[GGUF_TYPES[name]]
    random = np.random.RandomState(seed)
    shape = (num_rows, depth // block_size)
    blocks = random.randint(0, 256, (*shape, block_bytes), np.uint8)
    if fill is not None:
        blocks[:] = fill
    if name == "mxfp4":
        blocks[..., 0] = random.randint(120, 124, shape)
    if name == "nvfp4":
        blocks[..., :4] = random.randint(0, 24, (*shape, 4))
    signs = random.choice([-1, 1], shape)
    for offset, factor in SCALES[name].items():
        scales = (signs * random.randint(100, 200, shape) / (1024 * factor)).astype("<f2")
        blocks[..., offset : offset + 2] = scales[..., None].view(np.uint8)
    return blocks.reshape(num_rows, -1)


# The larger types, with fused matrices of one type, of two, and of floats beside blocks.
_MIXED = {
    "token_embd": "q4_k",
    "blk.0.attn_q": "q4_k",
    "blk.0.attn_k": "q4_k",
    "blk.0.attn_v": "q6_k",
    "blk.0.attn_output": "q4_0",
    "blk.0.ffn_gate": "q5_0",
    "blk.0.ffn_up": "q5_0",
    "blk.0.ffn_down": "q5_k",
    "blk.1.attn_q": "q8_0",
    "blk.1.attn_v": "q4_1",
    "blk.1.attn_output": "q5_1",
    "blk.1.ffn_gate": "q4_k",
    "blk.1.ffn_up": "q8_0",
    "blk.1.ffn_down": "q6_k",
    "output": "q6_k",
}
_SMALL = {
    "token_embd": "iq3_s",
    "blk.0.attn_q": "iq2_xxs",
    "blk.0.attn_k": "iq2_xxs",
    "blk.0.attn_v": "iq4_xs",
    "blk.0.attn_output": "iq4_nl",
    "blk.0.ffn_gate": "iq2_xs",
    "blk.0.ffn_up": "iq2_xs",
    "blk.0.ffn_down": "q3_k",
    "blk.1.attn_q": "q2_k",
    "blk.1.attn_k": "iq3_xxs",
    "blk.1.attn_v": "iq4_nl",
    "blk.1.attn_output": "iq3_s",
    "blk.1.ffn_gate": "iq2_s",
    "blk.1.ffn_up": "iq3_xxs",
    "blk.1.ffn_down": "q2_k",
    "output": "iq4_xs",
}
MIXES = {"mixed.gguf": _MIXED, "small-types.gguf": _SMALL}


def save_mixed(folder, path, expanded=False):
    """The file's name picks the mix. With `expanded`, the gguf package dequantises it to F32."""

    def encode(name, floats):
        kind = MIXES[path.name].get(name.removesuffix(".weight"))
        if kind is None:
            return None
        rows = random_blocks(kind, *floats.shape, seed=zlib.crc32(name.encode()))
        if expanded:
            return gguf.GGMLQuantizationType.F32, gguf.dequantize(rows, GGUF_TYPES[kind])
        return GGUF_TYPES[kind], rows

    return tiny_gguf.save(folder, path, encode)
