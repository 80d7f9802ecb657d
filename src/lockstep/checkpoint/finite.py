"""Finds NaNs and infinities in stored weights, by their bits and at the speed of memory."""

import numpy as np

from lockstep.checkpoint.tensors import BLOCKS, Tensor

_SLICE_BYTES = 32 << 20
# The bits of infinity. Above them are the NaNs, and then the same again with a sign.
_INFINITY = {"f32": 0x7F800000, "f16": 0x7C00, "bf16": 0x7F80}
# Which of a block's 16-bit words are scales in f16. MXFP4 has none.
_SCALES = {
    **dict.fromkeys(["q8_0", "q4_0", "q5_0"], slice(0, 1)),
    **dict.fromkeys(["q4_1", "q5_1", "q4_k", "q5_k"], slice(0, 2)),
    "q6_k": slice(104, 105),
}


def is_finite(tensor: Tensor) -> bool:
    if tensor.dtype in _SCALES:
        _, block_bytes = BLOCKS[tensor.dtype.upper()]
        words = tensor.array.reshape(-1, block_bytes).view("<u2")[:, _SCALES[tensor.dtype]]
    elif tensor.dtype in _INFINITY:
        words = tensor.array.reshape(-1).view(f"<u{tensor.array.itemsize}")
    else:
        return True
    infinity = _INFINITY.get(tensor.dtype, _INFINITY["f16"])
    sign = 1 << (8 * words.itemsize - 1)
    step = _SLICE_BYTES // words.strides[0]
    for start in range(0, len(words), step):
        some = words[start : start + step]
        signed = some.view(np.dtype(f"<i{some.itemsize}"))
        is_damaged = signed.max() >= infinity or some.max() >= sign | infinity
        tensor.release()
        if is_damaged:
            return False
    return True
