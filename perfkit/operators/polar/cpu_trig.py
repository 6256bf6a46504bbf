"""The vector sine and cosine that both polar kernels use, so that only their schedules differ."""

import math
from typing import Any

import numpy as np
from numba import njit

from perfkit.kernels.cpu.floats import bits_of, fma, from_bits
from perfkit.kernels.cpu.jit import cached_njit

# Up to here the three-part reduction below is accurate. RoPE angles of a million-token context still fit.
FAST_ANGLE_LIMIT = np.float32(2**20)

_TWO_OVER_PI = np.float32(2 / math.pi)
# Adding this rounds to an integer, which is then in the low bits.
_ROUNDER = np.float32(1.5 * 2**23)
# Three positive parts, so that an angle of -0 keeps its sign.
_HALF_PI = tuple(np.float32(part) for part in (1.57079625, 7.54978942e-08, 5.39030253e-15))
# Least-squares fits of (sin(r) / r - 1) / r^2 and (cos(r) - 1) / r^2 in powers of r^2, for |r| up to 0.84.
_SINE = tuple(np.float32(term) for term in (-0.166666493, 0.00833180826, -0.000194695589))
_COSINE = tuple(np.float32(term) for term in (-0.5, 0.0416666009, -0.00138860918, 2.43303857e-05))


@njit(inline="always")
def _cos_sin(angle: Any) -> tuple[Any, Any]:
    # Write the angle as k * pi / 2 + r, where the integer k gives the quadrant.
    shifted = fma(angle, _TWO_OVER_PI, _ROUNDER)
    quadrant, minus_k = bits_of(shifted), -(shifted - _ROUNDER)
    r = fma(minus_k, _HALF_PI[2], fma(minus_k, _HALF_PI[1], fma(minus_k, _HALF_PI[0], angle)))
    r2, term_0 = r * r, np.float32(1)
    sine = r * fma(fma(fma(_SINE[2], r2, _SINE[1]), r2, _SINE[0]), r2, term_0)
    cosine = fma(fma(fma(fma(_COSINE[3], r2, _COSINE[2]), r2, _COSINE[1]), r2, _COSINE[0]), r2, term_0)
    is_odd = np.uint32(quadrant & 1) != 0
    return (
        from_bits(bits_of(sine if is_odd else cosine) ^ (((quadrant + 1) & 2) << 30)),
        from_bits(bits_of(cosine if is_odd else sine) ^ ((quadrant & 2) << 30)),
    )


@cached_njit()
def rotate(lengths: np.ndarray, angles: np.ndarray, pairs: np.ndarray) -> None:
    """Write `length * cos(angle)` and `length * sin(angle)` side by side into `pairs`."""
    all_fast = True
    for i in range(len(angles)):
        length, angle = lengths[i], angles[i]
        cosine, sine = _cos_sin(angle)
        pairs[2 * i], pairs[2 * i + 1] = length * cosine, length * sine
        all_fast &= abs(angle) <= FAST_ANGLE_LIMIT
    if all_fast:
        return
    # A second pass, since a library call in the loop above would keep it scalar.
    for i in range(len(angles)):
        if not abs(angles[i]) <= FAST_ANGLE_LIMIT:
            angle64 = np.float64(angles[i])
            pairs[2 * i], pairs[2 * i + 1] = lengths[i] * math.cos(angle64), lengths[i] * math.sin(angle64)
