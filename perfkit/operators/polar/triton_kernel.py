"""Polar in upstream's two structures, SIMD and SIMT."""

import triton
import triton.language as tl

from perfkit.kernels.triton.counts import COUNTS


@triton.jit(do_not_specialize=COUNTS)
def polar_simd(
    lengths: tl.tensor,
    angles: tl.tensor,
    sines: tl.tensor,
    pairs: tl.tensor,
    outer_strides: tl.tensor,
    tiles: tl.tensor,
    split_size: tl.tensor,
    OUTER_RANK: tl.constexpr,
    STEP: tl.constexpr,
    SIZE_1: tl.constexpr,
    SIZE_2: tl.constexpr,
    SIZE_3: tl.constexpr,
    ABS_AXES: tl.constexpr,
    ANGLE_AXES: tl.constexpr,
) -> None:
    """Compute polar tile by tile. If `sines` is given, `angles` holds the cosines.

    A tile is `STEP` positions of the split axis, and all of up to three inner axes (size 0 if absent).
    Bit 0 of `*_AXES` is set if that input varies along the split axis, and bits 1 to 3 for the inner axes.
    """
    # Doubled for the output, an int32 size would overflow from 2^30 elements.
    size = tl.cast(split_size, tl.int64)
    steps = tl.cdiv(size, STEP)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        outer, start = tile // steps, tile % steps * STEP
        abs_outer, angle_outer = _input_offsets(outer, outer_strides, OUTER_RANK)
        length = _load_box(lengths, abs_outer, start, size, STEP, SIZE_1, SIZE_2, SIZE_3, ABS_AXES)
        angle = _load_box(angles, angle_outer, start, size, STEP, SIZE_1, SIZE_2, SIZE_3, ANGLE_AXES)
        if sines is None:
            cosine, sine = tl.cos(angle), tl.sin(angle)
        else:
            cosine = angle
            sine = _load_box(sines, angle_outer, start, size, STEP, SIZE_1, SIZE_2, SIZE_3, ANGLE_AXES)
        values = tl.interleave(length * cosine, length * sine)
        # The output is the same box with its last axis doubled.
        if SIZE_1 == 0:
            pointers, inside = _box(outer, 2 * start, 2 * size, 2 * STEP, 0, 0, 0, pairs)
        elif SIZE_2 == 0:
            pointers, inside = _box(outer, start, size, STEP, 2 * SIZE_1, 0, 0, pairs)
        elif SIZE_3 == 0:
            pointers, inside = _box(outer, start, size, STEP, SIZE_1, 2 * SIZE_2, 0, pairs)
        else:
            pointers, inside = _box(outer, start, size, STEP, SIZE_1, SIZE_2, 2 * SIZE_3, pairs)
        tl.store(pointers, values, inside)


@triton.jit
def polar_trig(
    angles: tl.tensor, cosines: tl.tensor, sines: tl.tensor, count: tl.tensor, TILE: tl.constexpr
) -> None:
    for tile in range(tl.program_id(0), tl.cdiv(tl.cast(count, tl.int64), TILE), tl.num_programs(0)):
        start = tl.cast(tile, tl.int64) * TILE
        lane = tl.arange(0, TILE)
        inside = lane < tl.cast(tl.minimum(count - start, TILE), tl.int32)
        angle = tl.load(angles + start + lane, inside)
        tl.store(cosines + start + lane, tl.cos(angle), inside)
        tl.store(sines + start + lane, tl.sin(angle), inside)


@triton.jit(do_not_specialize=COUNTS)
def polar_simt(
    lengths: tl.tensor,
    angles: tl.tensor,
    pairs: tl.tensor,
    strides: tl.tensor,
    per_core: tl.tensor,
    spare: tl.tensor,
    RANK: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Thread t takes elements t, t + THREADS and so on. The first `spare` cores take one more element."""
    core = tl.program_id(0).to(tl.int64)
    first = core * per_core + tl.minimum(core, spare)
    last = first + per_core + tl.where(core < spare, 1, 0)
    for start in range(first, last, THREADS):
        element = start + tl.arange(0, THREADS).to(tl.int64)
        active = element < last
        abs_offset, angle_offset = _input_offsets(element, strides, RANK)
        length, angle = tl.load(lengths + abs_offset, active), tl.load(angles + angle_offset, active)
        tl.store(pairs + 2 * element, length * tl.cos(angle), active)
        tl.store(pairs + 2 * element + 1, length * tl.sin(angle), active)


@triton.jit
def _input_offsets(index: tl.tensor, strides: tl.tensor, RANK: tl.constexpr) -> "tuple":
    """Split a flat index into coordinates. `strides` has a row each for the output, abs and angle."""
    abs_offset, angle_offset = index * 0, index * 0
    for axis in tl.static_range(RANK):
        out_stride = tl.load(strides + axis)
        coordinate = index // out_stride
        index -= coordinate * out_stride
        abs_offset += coordinate * tl.load(strides + RANK + axis)
        angle_offset += coordinate * tl.load(strides + 2 * RANK + axis)
    return abs_offset, angle_offset


@triton.jit
def _load_box(
    source: tl.tensor,
    outer: tl.tensor,
    start: tl.tensor,
    split_size: tl.tensor,
    STEP: tl.constexpr,
    SIZE_1: tl.constexpr,
    SIZE_2: tl.constexpr,
    SIZE_3: tl.constexpr,
    AXES: tl.constexpr,
) -> tl.tensor:
    """Load an input's part of a tile. A broadcast axis is loaded with size 1, and expanded on chip."""
    INPUT_1: tl.constexpr = SIZE_1 if AXES & 2 else (SIZE_1 > 0) * 1
    INPUT_2: tl.constexpr = SIZE_2 if AXES & 4 else (SIZE_2 > 0) * 1
    INPUT_3: tl.constexpr = SIZE_3 if AXES & 8 else (SIZE_3 > 0) * 1
    if AXES & 1:
        pointers, inside = _box(outer, start, split_size, STEP, INPUT_1, INPUT_2, INPUT_3, source)
    else:
        pointers, inside = _box(outer, 0, 1, 1, INPUT_1, INPUT_2, INPUT_3, source)
    return tl.load(pointers, inside)


@triton.jit
def _box(
    outer: tl.tensor,
    start: tl.tensor,
    split_size: tl.tensor,
    STEP: tl.constexpr,
    SIZE_1: tl.constexpr,
    SIZE_2: tl.constexpr,
    SIZE_3: tl.constexpr,
    base: tl.tensor,
) -> "tuple":
    """Return pointers to a tile of a contiguous tensor, and a mask of those that are inside the tensor."""
    offsets = tl.arange(0, STEP)
    inside = offsets < tl.cast(tl.minimum(split_size - start, STEP), tl.int32)
    first = outer * split_size + start
    if SIZE_1 > 0:
        first, offsets, inside = _add_axis(first, offsets, inside, SIZE_1)
    if SIZE_2 > 0:
        first, offsets, inside = _add_axis(first, offsets, inside, SIZE_2)
    if SIZE_3 > 0:
        first, offsets, inside = _add_axis(first, offsets, inside, SIZE_3)
    return base + first + offsets, inside


@triton.jit
def _add_axis(first: tl.tensor, offsets: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr) -> "tuple":
    # Find the next power of two by setting all bits below the top bit: triton-ascend cannot call bit_length.
    TOP_3: tl.constexpr = (SIZE - 1) | (SIZE - 1) >> 1 | (SIZE - 1) >> 2
    TOP_9: tl.constexpr = TOP_3 | TOP_3 >> 3 | TOP_3 >> 6
    lane = tl.arange(0, (TOP_9 | TOP_9 >> 9 | TOP_9 >> 18) + 1)
    return first * SIZE, tl.expand_dims(offsets, -1) * SIZE + lane, tl.expand_dims(inside, -1) & (lane < SIZE)
