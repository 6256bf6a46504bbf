"""The vector sine and cosine that both polar kernels use, so that only their schedules differ.

The loop is written in LLVM's vectors: Numba can neither overlap its steps nor bypass the cache.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, types
from numba.core import cgutils
from numba.extending import intrinsic

from perfkit.kernels.cpu.emit import INT32, INT64, emit_call, emit_prefetch
from perfkit.kernels.cpu.jit import cached_njit
from perfkit.operators.polar.cpu_vectors import vector_pointer

# Up to here the three-part reduction below is accurate. RoPE angles of a million-token context still fit.
FAST_ANGLE_LIMIT = np.float32(2**20)
# A normal store first reads its cache line. An output that the cache cannot hold is written without that.
STREAMED_ELEMENTS = 2**22

# One AVX-512 vector. LLVM splits it on other processors.
_LANES = 16
_LINE_BYTES = 64
_PREFETCH_ELEMENTS = 256

_TWO_OVER_PI = np.float32(2 / math.pi)
# Adding this rounds to an integer, which is then in the low bits.
_ROUNDER = np.float32(1.5 * 2**23)
# Three positive parts, so that an angle of -0 keeps its sign.
_HALF_PI = tuple(np.float32(part) for part in (1.57079625, 7.54978942e-08, 5.39030253e-15))
# Least-squares fits of (sin(r) / r - 1) / r^2 and (cos(r) - 1) / r^2 in powers of r^2, for |r| up to 0.84.
_SINE = tuple(np.float32(term) for term in (-0.166666493, 0.00833180826, -0.000194695589))
_COSINE = tuple(np.float32(term) for term in (-0.5, 0.0416666009, -0.00138860918, 2.43303857e-05))


class _Steps:
    """Emits the three steps that turn `lanes` elements into pairs."""

    def __init__(self, context: Any, builder: Any, arrays: list[Any], lanes: int) -> None:
        self._builder, self._lanes = builder, lanes
        self._lengths, self._angles, self._pairs = (
            partial(vector_pointer, context, builder, array_type, array) for array_type, array in arrays
        )
        self._floats, self._integers = ir.VectorType(ir.FloatType(), lanes), ir.VectorType(INT32, lanes)
        self._largest = cgutils.alloca_once_value(builder, self._integers(0))

    def reduce(self, index: Any) -> tuple[Any, Any]:
        """Write each angle as k * pi / 2 + r. Return r, and an integer whose two lowest bits are k's."""
        builder = self._builder
        for array in (self._lengths, self._angles):
            emit_prefetch(builder, array(builder.add(index, INT64(_PREFETCH_ELEMENTS)), 1))
        r = builder.load(self._angles(index, self._lanes), align=4)
        # As integers, NaN and infinity are larger than any other magnitude.
        magnitude = builder.and_(builder.bitcast(r, self._integers), self._integers(2**31 - 1))
        largest = builder.load(self._largest)
        builder.store(
            builder.select(builder.icmp_signed(">", magnitude, largest), magnitude, largest), self._largest
        )
        shifted = self._fma(r, _TWO_OVER_PI, _ROUNDER)
        k = builder.fsub(shifted, self._floats(float(_ROUNDER)))
        for part in _HALF_PI:
            r = self._fma(k, -part, r)
        return r, builder.bitcast(shifted, self._integers)

    def cos_sin(self, r: Any, quadrant: Any) -> tuple[Any, Any, Any]:
        r2 = self._builder.fmul(r, r)
        sine = self._builder.fmul(r, self._polynomial((1, *_SINE), r2))
        return self._polynomial((1, *_COSINE), r2), sine, quadrant

    def write(self, index: Any, streams: bool, cosine: Any, sine: Any, quadrant: Any) -> None:
        """Scale by the length, and turn by the quadrant: bit 1 negates, and bit 0 gives (-sine, cosine)."""
        builder, integers, lanes = self._builder, self._integers, self._lanes
        bit_0 = builder.shl(quadrant, integers(31))
        bit_1 = builder.and_(builder.shl(quadrant, integers(30)), integers(-(2**31)))
        is_odd = builder.icmp_signed("<", bit_0, integers(0))
        length = builder.xor(
            builder.bitcast(builder.load(self._lengths(index, lanes), align=4), integers), bit_1
        )
        real, imaginary = (
            builder.fmul(builder.bitcast(factor, self._floats), builder.select(is_odd, if_odd, if_even))
            for factor, if_odd, if_even in (
                (builder.xor(length, bit_0), sine, cosine),
                (length, cosine, sine),
            )
        )
        order = [lane + half for lane in range(lanes) for half in (0, lanes)]
        pairs = builder.shuffle_vector(real, imaginary, ir.VectorType(INT32, 2 * lanes)(order))
        store = builder.store(
            pairs, self._pairs(builder.add(index, index), 2 * lanes), _LINE_BYTES if streams else 4
        )
        if streams:
            store.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))

    def has_large_angle(self) -> Any:
        limit, mask = self._integers(int(FAST_ANGLE_LIMIT.view(np.int32))), ir.IntType(self._lanes)
        is_large = self._builder.icmp_signed(">", self._builder.load(self._largest), limit)
        return self._builder.icmp_unsigned("!=", self._builder.bitcast(is_large, mask), mask(0))

    def _fma(self, *operands: Any) -> Any:
        vectors = [value if isinstance(value, ir.Value) else self._floats(float(value)) for value in operands]
        return emit_call(self._builder, f"llvm.fma.v{self._lanes}f32", self._floats, *vectors)

    def _polynomial(self, terms: tuple[Any, ...], x: Any) -> Any:
        return self._fma(self._polynomial(terms[1:], x), x, terms[0]) if len(terms) > 1 else terms[0]


def _loop(lanes: int, streams: bool) -> Any:
    """Return a function that rotates a range of at least `lanes` elements, and tells if an angle is large."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        *arrays, first, last = operands
        steps = _Steps(context, builder, list(zip(signature.args, arrays, strict=False)), lanes)
        last_start = builder.sub(last, INT64(lanes))

        def at(index: Any, vectors_ahead: int) -> Any:
            """The last vector moves back until it fits, so it may compute some elements again."""
            index = builder.add(index, INT64(vectors_ahead * lanes))
            return builder.select(builder.icmp_signed("<", index, last_start), index, last_start)

        # Each step waits long for the one before. So a turn of the loop does each for a different vector.
        ahead = (*steps.cos_sin(*steps.reduce(first)), *steps.reduce(at(first, 1)))
        slots = [cgutils.alloca_once_value(builder, value) for value in ahead]
        with cgutils.for_range_slice(builder, first, last, INT64(lanes)) as (index, _):
            *finished, r, quadrant = map(builder.load, slots)
            steps.write(at(index, 0), streams, *finished)
            for value, slot in zip(
                (*steps.cos_sin(r, quadrant), *steps.reduce(at(index, 2))), slots, strict=True
            ):
                builder.store(value, slot)
        return steps.has_large_angle()

    @intrinsic
    def loop(context: Any, lengths: Any, angles: Any, pairs: Any, first: Any, last: Any) -> Any:
        return types.boolean(lengths, angles, pairs, types.int64, types.int64), emit

    return loop


_rotate_scalars, _rotate_vectors, _stream_vectors = _loop(1, False), _loop(_LANES, False), _loop(_LANES, True)


@cached_njit()
def rotate(lengths: np.ndarray, angles: np.ndarray, pairs: np.ndarray, streams: bool) -> None:
    """Write `length * cos(angle)` and `length * sin(angle)` side by side into `pairs`.

    With `streams`, the stores bypass the cache. Call `finish_stores` before another core reads them.
    """
    count, address = len(angles), int64(pairs.ctypes.data)
    first = last = 0
    has_large = False
    if streams and count >= 2 * _LANES and address % 8 == 0:
        # Only whole cache lines can be streamed.
        first = -address % _LINE_BYTES // 8
        last = count - (count - first) % _LANES
        has_large = _stream_vectors(lengths, angles, pairs, first, last)
    elif count >= _LANES:
        last = count
        has_large = _rotate_vectors(lengths, angles, pairs, first, last)
    for start, stop in ((np.int64(0), first), (last, count)):
        if start < stop:
            has_large |= _rotate_scalars(lengths, angles, pairs, start, stop)
    if not has_large:
        return
    for i in range(count):
        if not abs(angles[i]) <= FAST_ANGLE_LIMIT:
            angle64 = np.float64(angles[i])
            pairs[2 * i], pairs[2 * i + 1] = lengths[i] * math.cos(angle64), lengths[i] * math.sin(angle64)
