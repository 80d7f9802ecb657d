"""The CPU's arithmetic on single values, as csrc/kernels/elementary.h and base/precise.h define it.

It uses only operations whose rounding IEEE 754 fixes. A function that takes `exact` uses the card's
own approximations without it.
"""

import triton
import triton.language as tl

LANES = tl.constexpr(16)  # partial sums along a row
GROUP = tl.constexpr(64)  # values that rotate together
ROUNDING_SHIFT = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
_MOST_UNROLLED = tl.constexpr(32)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def smaller(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor, exact: tl.constexpr = True) -> tl.tensor:
    if exact:
        return tl.div_rn(tl.cast(a, tl.float32), tl.cast(b, tl.float32))
    else:  # noqa: RET505, since Triton compiles what follows a return
        return a / b


@triton.jit
def _power_of_two(shifted: tl.tensor) -> tl.tensor:
    return (shifted.to(tl.int32, bitcast=True) + 127 << 23).to(tl.float32, bitcast=True)


@triton.jit
def exponential(x: tl.tensor, exact: tl.constexpr = True) -> tl.tensor:
    """If exact, it is zero below -64 and constant above 88."""
    if exact:
        clamped = larger(smaller(x, 88.0), -64.0)
        shifted = tl.fma(clamped, 1.442695, ROUNDING_SHIFT)
        n = shifted - ROUNDING_SHIFT
        r = tl.fma(n, -1.4286068e-6, tl.fma(n, -0.69314575, clamped))
        y = tl.fma(tl.fma(tl.fma(r, 0.0013814558, 0.008368736), r, 0.04166839), r, 0.16666521)
        y = tl.fma(tl.fma(tl.fma(y, r, 0.49999994), r, 1.0), r, 1.0)
        return tl.where(x < -64.0, 0.0, y * _power_of_two(shifted))
    else:  # noqa: RET505
        return tl.exp(x)


@triton.jit
def rough_power_of_two(x: tl.tensor) -> tl.tensor:
    clamped = larger(x, -80.0)
    shifted = clamped + ROUNDING_SHIFT
    r = clamped - (shifted - ROUNDING_SHIFT)
    y = tl.fma(tl.fma(tl.fma(r, 0.05500893, 0.24221097), r, 0.69328293), r, 1.0)
    return y * _power_of_two(shifted)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    t = exponential(-tl.abs(x))
    s = divide(t, 2.0 + t)
    series = tl.full(s.shape, 2 / 15, tl.float32)
    for n in tl.static_range(13, 0, -2):
        series = tl.fma(series, s * s, 2 / n)
    return tl.fma(s, series, larger(x, 0.0))


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    t = divide(1.0, tl.fma(tl.abs(x), 0.28125, 1.0))
    y = tl.fma(tl.fma(tl.fma(t, 0.019740673, -0.06704158), t, 0.03509373), t, 0.057596993)
    y = tl.fma(tl.fma(tl.fma(y, t, 0.02836151), t, 0.102532625), t, 0.09868734)
    y = tl.fma(tl.fma(y, t, 0.11286514), t, 0.11216359)
    tail = exponential(x * x * -0.5) * (t * y)
    return tl.where(x < 0.0, tail, 1.0 - tail)


@triton.jit
def activate(x: tl.tensor, name: tl.constexpr, exact: tl.constexpr = True) -> tl.tensor:
    if name == "relu":
        x = larger(x, 0.0)
    elif name == "relu_squared":
        x = larger(x, 0.0)
        x *= x
    elif name == "silu":
        x = divide(x, 1.0 + exponential(-x, exact), exact)
    elif name == "sigmoid":
        x = divide(1.0, 1.0 + exponential(-x, exact), exact)
    elif name == "tanh":
        x = 1.0 - divide(2.0, 1.0 + exponential(x + x, exact), exact)
    elif name == "gelu":
        x *= _normal_cdf(x) if exact else 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif name == "gelu_tanh":  # (1 + tanh u) / 2 is the logistic function of 2u
        x = divide(x, 1.0 + exponential(x * tl.fma(x * x, -0.07135482, -1.5957692), exact), exact)
    elif name == "quick_gelu" or name == "capped_silu":
        if name == "capped_silu":
            x = smaller(x, 7.0)
        x = divide(x, 1.0 + exponential(x * -1.702, exact), exact)
    elif name == "capped_plus_one":
        x = larger(smaller(x, 7.0), -7.0) + 1.0
    else:
        tl.static_assert(name == "identity")
    return x


@triton.jit
def halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the left and the right half of each row."""
    left, right = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
    return left, right


@triton.jit
def fold(lanes: tl.tensor) -> tl.tensor:
    """Adds up each row's 16 partial sums in halves. A sum of two has only one order."""
    for stage in tl.static_range(4):
        lanes = tl.sum(tl.reshape(lanes, (lanes.shape[0], 2, 8 >> stage)), 1)
    return lanes


@triton.jit
def row_sum(
    starts: tl.tensor, is_row: tl.tensor, width: tl.constexpr, mean: tl.tensor = None,
    factors: tl.tensor = None,
) -> tl.tensor:  # fmt: skip
    """Sums the rows that begin at `starts`, a column of pointers, as the CPU's RowSum does.

    With `mean`, it sums the squares of their distances from that. With `factors`, the starts of
    other rows, it sums the rounded products with those.
    """
    lanes = tl.arange(0, LANES)[None, :]
    sums = tl.zeros((starts.shape[0], LANES), tl.float32)
    for first in tl.range(0, width, LANES, loop_unroll_factor=_MOST_UNROLLED):
        inside = is_row if width % LANES.value == 0 else is_row & (first + lanes < width)
        x = tl.load(starts + first + lanes, inside, 0.0)
        if mean is not None:
            x = tl.where(inside, x - mean, 0.0)
            sums = tl.fma(x, x, sums)
        elif factors is not None:
            sums += x * tl.load(factors + first + lanes, inside, 0.0)
        else:
            sums += x
    return fold(sums)


@triton.jit
def inverse_rms(
    starts: tl.tensor, is_row: tl.tensor, width: tl.constexpr, epsilon: tl.constexpr,
    mean: tl.tensor = 0.0,
) -> tl.tensor:  # fmt: skip
    return divide(1.0, tl.sqrt_rn(divide(row_sum(starts, is_row, width, mean), width) + epsilon))


@triton.jit
def chain(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Goes on with each output's chain of fused multiply-adds, on the plain cores."""
    return tl.dot(a.to(tl.float32), b.to(tl.float32), sums, input_precision="ieee")


@triton.jit
def add_down(x: tl.tensor) -> tl.tensor:
    """Sums each column from top to bottom, as a chain with factors of one. It takes 16 of those."""
    ones = tl.full((LANES, x.shape[0]), 1.0, tl.float32)
    copies = chain(ones, x, tl.zeros((LANES, x.shape[1]), tl.float32))
    return tl.sum(tl.where(tl.arange(0, LANES)[:, None] == 0, copies, 0.0), 0)


@triton.jit
def hadamard(x: tl.tensor) -> tl.tensor:
    """Applies the unscaled transform to each 64 values of each row.

    A stage pairs neighbours, and puts their sums before their differences. Six restore the order.
    """
    count: tl.constexpr = x.numel // GROUP
    groups = tl.reshape(x, (count, GROUP))
    for _ in tl.static_range(6):
        low, high = tl.split(tl.reshape(groups, (count, GROUP // 2, 2)))
        groups = tl.reshape(tl.permute(tl.join(low + high, low - high), (0, 2, 1)), (count, GROUP))
    return tl.reshape(groups, x.shape)


@triton.jit
def largest_magnitude(x: tl.tensor) -> tl.tensor:
    """Returns each row's, which is infinite or NaN if any value is."""
    bits = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.max(bits, 1, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def nearest_levels(x: tl.tensor, inverse_scale: tl.tensor) -> tl.tensor:
    levels = (x * inverse_scale + ROUNDING_SHIFT) - ROUNDING_SHIFT
    return tl.maximum(tl.where(levels < 127.0, levels, 127.0), -127.0).to(tl.int8)


@triton.jit
def quantize(
    x: tl.tensor, is_rotated: tl.constexpr = False, is_binary: tl.constexpr = False
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each row's 8-bit levels, and its scale: a power of two if `is_binary`."""
    largest = largest_magnitude(x)
    if is_binary:
        bits = larger(divide(largest, 127.0), 2.0**-100).to(tl.int32, bitcast=True)
        scale = (bits + 0x7FFFFF & 0x7F800000).to(tl.float32, bitcast=True)
        scale = tl.where(largest < 2.0**100, scale, float("nan"))
        inverse = divide(1.0, scale)
    else:
        inverse = tl.where(largest > 2.0**-100, divide(127.0, largest), 0.0)
        # Rotating both sides makes each product 64 times too large.
        scale = divide(largest, 127.0 * GROUP if is_rotated else 127.0)
    return nearest_levels(x, inverse), scale


@triton.jit
def logarithm(x: tl.tensor) -> tl.tensor:
    """Takes a positive, normal double."""
    bits = x.to(tl.int64, bitcast=True)
    mantissa = (bits & 0xFFFFFFFFFFFFF | 1023 << 52).to(tl.float64, bitcast=True)
    is_high = mantissa > tl.full((), 1.4142135623730951, tl.float64)
    mantissa = tl.where(is_high, mantissa * 0.5, mantissa)
    exponent = ((bits >> 52) - 1023 + is_high).to(tl.float64)
    s = (mantissa - 1) / (mantissa + 1)
    series = tl.zeros_like(s)
    for n in tl.static_range(21, 0, -2):
        series = series * (s * s) + 1 / n
    return exponent * 0.6931471805599453 + 2 * s * series


@triton.jit
def sine_and_cosine(angle: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Takes a double that is not negative."""
    quadrant = (angle * 0.6366197723675814 + 0.5).to(tl.int64)
    turns = quadrant.to(tl.float64)
    r = (angle - turns * 1.5707963109016418) - turns * 1.5893254773528196e-08
    sine, cosine = tl.full(r.shape, 1, tl.float64), tl.full(r.shape, 1, tl.float64)
    for n in tl.static_range(16, 0, -2):
        sine = 1 - sine * (r * r * (1 / (n * (n + 1))))
        cosine = 1 - cosine * (r * r * (1 / (n * (n - 1))))
    sine *= r
    is_odd = quadrant & 1 != 0
    sine, cosine = tl.where(is_odd, cosine, sine), tl.where(is_odd, -sine, cosine)
    return tl.where(quadrant & 2 != 0, -sine, sine), tl.where(quadrant & 2 != 0, -cosine, cosine)
