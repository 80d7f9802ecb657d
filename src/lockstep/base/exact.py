"""Computes logarithms and powers that are the same on every platform.

`math` calls the C library, whose last bit varies. `decimal` rounds `ln` and `exp` correctly.
"""

import struct
from decimal import ROUND_HALF_EVEN, Context, Decimal

_CONTEXT = Context(prec=30, rounding=ROUND_HALF_EVEN, Emin=-9999, Emax=9999, traps=[])


def log(x: float) -> float:
    return float(_CONTEXT.ln(Decimal.from_float(x)))


def exp(x: float) -> float:
    return float(_CONTEXT.exp(Decimal.from_float(x)))


def power(base: float, exponent: float) -> float:
    """Returns `base ** exponent` for a positive base."""
    log_base = _CONTEXT.ln(Decimal.from_float(base))
    return float(_CONTEXT.exp(_CONTEXT.multiply(Decimal.from_float(exponent), log_base)))


def to_float32(x: float) -> float:
    return float(struct.unpack("f", struct.pack("f", x))[0])
