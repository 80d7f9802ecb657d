"""Finds NaNs and infinities in stored weights, by their bits and at the speed of memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.checkpoint.tensors import BLOCKS, Tensor

_SLICE_BYTES = 32 << 20
# The bits of infinity. Above them are the NaNs, and then the same again with a sign.
_INFINITY = {"f32": 0x7F800000, "f16": 0x7C00, "bf16": 0x7F80}
# MXFP4's scale is a bare exponent, with no sign and no infinity.
_NAN_EXPONENT = 0xFF
# Which of a block's 16-bit words are scales in f16.
_SCALES = {
    **dict.fromkeys(["q8_0", "q4_0", "q5_0", "iq4_nl", "iq4_xs"], slice(0, 1)),
    **dict.fromkeys(["iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs"], slice(0, 1)),
    **dict.fromkeys(["q4_1", "q5_1", "q4_k", "q5_k"], slice(0, 2)),
    "q6_k": slice(104, 105),
    "q3_k": slice(54, 55),
    "q2_k": slice(40, 42),
}


def is_finite(tensor: Tensor) -> bool:
    words = _float_bits(tensor)
    step = _SLICE_BYTES // words.strides[0]
    for start in range(0, len(words), step):
        is_damaged = _holds_no_number(words[start : start + step], tensor.dtype)
        tensor.release()
        if is_damaged:
            return False
    return True


def _float_bits(tensor: Tensor) -> NDArray[Any]:
    """Returns the bits of a tensor's weights, or of its blocks' scales if it is quantised."""
    if tensor.dtype in _INFINITY:
        return tensor.array.reshape(-1).view(f"<u{tensor.array.itemsize}")
    if tensor.scales is not None:
        return tensor.scales.reshape(-1)
    _, block_bytes = BLOCKS[tensor.dtype.upper()]
    blocks = tensor.array.reshape(-1, block_bytes)
    if tensor.dtype == "nvfp4":
        return blocks[:, :4]
    return blocks[:, 0] if tensor.dtype == "mxfp4" else blocks.view("<u2")[:, _SCALES[tensor.dtype]]


def _holds_no_number(words: NDArray[Any], dtype: str) -> bool:
    if dtype == "mxfp4":
        return bool(words.max() == _NAN_EXPONENT)
    if dtype == "nvfp4":  # its scales are FP8, and never negative
        return bool(words.max() >= 0x7F)
    infinity = _INFINITY.get(dtype, _INFINITY["f16"])
    sign = 1 << (8 * words.itemsize - 1)
    signed = words.view(np.dtype(f"<i{words.itemsize}"))
    return bool(signed.max() >= infinity or words.max() >= sign | infinity)
