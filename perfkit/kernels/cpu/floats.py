"""Bit-level float32 arithmetic for Numba kernels, written without branches so that it vectorises."""

import math
from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import intrinsic

_LOG2_E, _ROUNDER = np.float32(math.log2(math.e)), np.float32(1.5 * 2**23)
_LN2_HIGH = np.float32(math.log(2))
_LN2_LOW = np.float32(math.log(2) - float(_LN2_HIGH))
_EXP_SERIES = tuple(np.float32(1 / math.factorial(power)) for power in range(7, -1, -1))


@intrinsic
def fma(context: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute `a * b + c` with one rounding. A compiler flag would allow this, but not guarantee it."""
    signature = types.float32(types.float32, types.float32, types.float32)
    return signature, lambda context, builder, signature, operands: builder.fma(*operands)


@njit(inline="always")
def bits_of(value: float) -> Any:
    return np.float32(value).view(np.uint32)


@njit(inline="always")
def from_bits(bits: int) -> Any:
    return np.uint32(bits).view(np.float32)


@njit(inline="always")
def widen_bfloat16(bits: int) -> Any:
    return from_bits(np.uint32(bits) << 16)


@njit(inline="always")
def widen_float16(bits: int) -> Any:
    shifted = np.uint32((bits & 0x7FFF) << 13)
    # The product corrects the exponent's bias, and also normalises a subnormal number.
    finite = bits_of(from_bits(shifted) * np.float32(2.0**112))
    magnitude = np.uint32(shifted | 0x7F800000) if shifted >= 0x0F800000 else finite
    return from_bits(magnitude | np.uint32((bits & 0x8000) << 16))


@njit(inline="always")
def drop_bits(value: float, count: int) -> Any:
    """Round the significand to `count` fewer bits, ties to even."""
    bits = bits_of(value)
    return from_bits((bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) & ~((1 << count) - 1))


@njit(inline="always")
def round_to_bfloat16(value: float) -> Any:
    return value if np.isnan(value) else drop_bits(value, 16)


@njit(inline="always")
def round_to_float16(value: float) -> Any:
    magnitude = abs(value)
    # Float16's subnormals are spaced like the float32 numbers just above 0.5.
    subnormal = (magnitude + np.float32(0.5)) - np.float32(0.5)
    rounded = drop_bits(magnitude, 13) if magnitude >= np.float32(2.0**-14) else subnormal
    return np.copysign(np.float32(np.inf) if magnitude >= np.float32(65520) else rounded, value)


@njit(inline="always")
def exp_below_zero(value: Any) -> Any:
    """Return `exp(value)` for a float32 of at most 0, within two roundings. A subnormal result becomes 0."""
    # Adding this constant rounds to an integer, and leaves that integer in the low bits.
    shifted = fma(value, _LOG2_E, _ROUNDER)
    exponent = shifted - _ROUNDER
    rest = fma(exponent, -_LN2_LOW, fma(exponent, -_LN2_HIGH, value))
    series = np.float32(0)
    for coefficient in _EXP_SERIES:
        series = fma(series, rest, coefficient)
    return np.float32(0) if value < np.float32(-87) else series * from_bits((bits_of(shifted) + 127) << 23)
