"""Polar in upstream's two structures, SIMD and SIMT.

Both take sine and cosine from one polynomial, so only their schedules differ. A program that met an angle
beyond its range does all its work again, with Triton's own functions. A test in each step would make the step
wait for a reduction.
"""

import triton
import triton.language as tl

from perfkit.kernels.triton.counts import COUNTS

# A stride of 1 must not become a constant, since upstream divides by it too.
_STRIDES = tuple(f"{tensor}_{axis}" for tensor in ("out", "abs", "angle") for axis in range(8))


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
    ROW: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    ABS_AXES: tl.constexpr,
    ANGLE_AXES: tl.constexpr,
) -> None:
    """Compute polar tile by tile. If `sines` is given, `angles` holds the cosines.

    A tile is `STEP` positions of the split axis, and all of the inner axes `SIZE_1`, `SIZE_2` and `ROW` (0 if
    absent). The first `HEAD` columns of `ROW` are one piece, and the last `TAIL` columns another. If the
    rows are split, the last tile of each has that tail. The two pieces may overlap.
    Bit 0 of `*_AXES` is set if that input varies along the split axis, and bits 1 to 3 for the inner axes.
    """
    # Doubled for the output, an int32 size would overflow from 2^30 elements.
    size = tl.cast(split_size, tl.int64)
    is_due = tl.full((), 1, tl.int1)
    for IS_EXACT in tl.static_range(2 if sines is None else 1):
        if is_due:
            is_due = _simd_pass(
                lengths, angles, sines, pairs, outer_strides, tiles, size,
                OUTER_RANK, STEP, SIZE_1, SIZE_2, ROW, HEAD, TAIL, ABS_AXES, ANGLE_AXES, IS_EXACT,
            )  # fmt: skip
            # The second pass must not write before the first has.
            tl.debug_barrier()


@triton.jit
def _simd_pass(
    lengths: tl.tensor, angles: tl.tensor, sines: tl.tensor, pairs: tl.tensor,
    outer_strides: tl.tensor, tiles: tl.tensor, size: tl.tensor,
    OUTER_RANK: tl.constexpr, STEP: tl.constexpr, SIZE_1: tl.constexpr, SIZE_2: tl.constexpr,
    ROW: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr,
    ABS_AXES: tl.constexpr, ANGLE_AXES: tl.constexpr, IS_EXACT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Compute this program's tiles. Return whether an angle was beyond the polynomial's range."""
    # Triton's own functions need more buffers. They get half a tile at a time, so as not to limit its size.
    PART: tl.constexpr = (STEP + 1) // 2 if IS_EXACT else STEP
    steps = tl.cdiv(size - (0 if ROW else TAIL), STEP)
    in_head = _zeros(pairs, PART, SIZE_1, SIZE_2, ROW, HEAD)
    in_tail = _zeros(pairs, PART if ROW else TAIL + (TAIL == 0), SIZE_1, SIZE_2, ROW, TAIL + (TAIL == 0))
    own_tiles = tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0))
    for part in range(own_tiles * (STEP // PART)):
        tile = tl.program_id(0) + part // (STEP // PART) * tl.num_programs(0)
        outer, start = tile // steps, tile % steps * STEP
        if PART < STEP:
            start = tl.minimum(start + part % 2 * PART, size - 1)
        abs_outer, angle_outer = _outer_offsets(outer, outer_strides, OUTER_RANK)
        in_head = _piece(
            lengths, angles, sines, pairs, abs_outer, angle_outer, outer, start, size, in_head,
            PART, SIZE_1, SIZE_2, ROW, 0, HEAD, ABS_AXES, ANGLE_AXES, IS_EXACT,
        )  # fmt: skip
        if ROW * TAIL > 0:
            in_tail = _piece(
                lengths, angles, sines, pairs, abs_outer, angle_outer, outer, start, size, in_tail,
                PART, SIZE_1, SIZE_2, ROW, ROW - TAIL, TAIL, ABS_AXES, ANGLE_AXES, IS_EXACT,
            )  # fmt: skip
        if (ROW == 0) * TAIL > 0:  # noqa: SIM102  Only this test is made at compile time.
            if tile % steps == steps - 1:
                in_tail = _piece(
                    lengths, angles, sines, pairs, abs_outer, angle_outer, outer, size - TAIL, size, in_tail,
                    TAIL, 0, 0, 0, 0, 0, ABS_AXES, ANGLE_AXES, IS_EXACT,
                )  # fmt: skip
    is_large = _is_beyond_polynomial(in_head)
    if TAIL > 0:
        is_large |= _is_beyond_polynomial(in_tail)
    return is_large


@triton.jit
def polar_trig(
    angles: tl.tensor, cosines: tl.tensor, sines: tl.tensor, count: tl.tensor, TILE: tl.constexpr
) -> None:
    is_due = tl.full((), 1, tl.int1)
    for IS_EXACT in tl.static_range(2):
        if is_due:
            largest = tl.zeros((TILE,), tl.float32)
            for tile in range(tl.program_id(0), tl.cdiv(tl.cast(count, tl.int64), TILE), tl.num_programs(0)):
                start = tl.cast(tile, tl.int64) * TILE
                lane = tl.arange(0, TILE)
                inside = lane < tl.cast(tl.minimum(count - start, TILE), tl.int32)
                cosine, sine, largest = _cos_sin(tl.load(angles + start + lane, inside, 0), largest, IS_EXACT)
                tl.store(cosines + start + lane, cosine, inside)
                tl.store(sines + start + lane, sine, inside)
            is_due = _is_beyond_polynomial(largest)
            tl.debug_barrier()


@triton.jit(do_not_specialize=(*COUNTS, *_STRIDES))
def polar_simt(
    lengths: tl.tensor, angles: tl.tensor, pairs: tl.tensor, per_core: tl.tensor, spare: tl.tensor,
    out_0: tl.tensor, abs_0: tl.tensor, angle_0: tl.tensor,
    out_1: tl.tensor, abs_1: tl.tensor, angle_1: tl.tensor,
    out_2: tl.tensor, abs_2: tl.tensor, angle_2: tl.tensor,
    out_3: tl.tensor, abs_3: tl.tensor, angle_3: tl.tensor,
    out_4: tl.tensor, abs_4: tl.tensor, angle_4: tl.tensor,
    out_5: tl.tensor, abs_5: tl.tensor, angle_5: tl.tensor,
    out_6: tl.tensor, abs_6: tl.tensor, angle_6: tl.tensor,
    out_7: tl.tensor, abs_7: tl.tensor, angle_7: tl.tensor,
    RANK: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """Thread t takes elements t, t + THREADS and so on. The first `spare` cores take one more element.

    The strides come by value, as upstream's do. triton-ascend 3.2.0 takes no tuple as an argument.
    """
    core = tl.program_id(0).to(tl.int64)
    first = core * per_core + tl.minimum(core, spare)
    last = first + per_core + tl.where(core < spare, 1, 0)
    is_due = tl.full((), 1, tl.int1)
    for IS_EXACT in tl.static_range(2):
        if is_due:
            largest = tl.zeros((THREADS,), tl.float32)
            for start in range(first, last, THREADS):
                element = start + tl.arange(0, THREADS).to(tl.int64)
                active = element < last
                index, abs_offset, angle_offset = element, element * 0, element * 0
                for axis in tl.static_range(RANK):
                    out_stride = (out_0, out_1, out_2, out_3, out_4, out_5, out_6, out_7)[axis]
                    abs_stride = (abs_0, abs_1, abs_2, abs_3, abs_4, abs_5, abs_6, abs_7)[axis]
                    angle_stride = (angle_0, angle_1, angle_2, angle_3, angle_4, angle_5, angle_6, angle_7)[
                        axis
                    ]
                    coordinate = index // out_stride
                    index -= coordinate * out_stride
                    abs_offset += coordinate * abs_stride
                    angle_offset += coordinate * angle_stride
                length, angle = (
                    tl.load(lengths + abs_offset, active),
                    tl.load(angles + angle_offset, active, 0),
                )
                cosine, sine, largest = _cos_sin(angle, largest, IS_EXACT)
                tl.store(pairs + 2 * element, length * cosine, active)
                tl.store(pairs + 2 * element + 1, length * sine, active)
            is_due = _is_beyond_polynomial(largest)
            tl.debug_barrier()


@triton.jit
def _cos_sin(angle: tl.tensor, largest: tl.tensor, IS_EXACT: tl.constexpr) -> "tuple":
    """Return the cosine, the sine, and the largest size of an angle so far at each position."""
    if IS_EXACT:
        cosine, sine = tl.cos(angle), tl.sin(angle)
    else:
        largest = tl.maximum(largest, tl.abs(angle), propagate_nan=tl.PropagateNan.ALL)
        if angle.numel < largest.numel:
            # This broadcasts the angle. After `broadcast_to`, Triton would move the polynomial before it.
            angle = tl.minimum(angle, largest, propagate_nan=tl.PropagateNan.ALL)
        # Write the angle as k * pi / 2 + r. The first three parts of pi / 2 have 8 bits each, so their
        # products with a k of 16 bits are exact without a fused multiply-add.
        k = tl.floor(angle * 0.6366197723675814 + 0.5)
        r = (
            angle
            - k * 1.5703125
            - k * 0.0004825592041015625
            - k * 1.2665987014770508e-06
            - k * 9.92093629470503e-10
        )
        # These are the terms of cpu_trig.py.
        r2 = r * r
        sin_r = r * (((-0.000194695589 * r2 + 0.00833180826) * r2 - 0.166666493) * r2 + 1)
        cos_r = (((2.43303857e-05 * r2 - 0.00138860918) * r2 + 0.0416666009) * r2 - 0.5) * r2 + 1
        # Turn by k quarters with arithmetic, since an A2 compares and selects short rows one at a time.
        quadrant = k - tl.floor(k * 0.25) * 4
        cos_k, minus_sin_k = tl.abs(quadrant - 2) - 1, tl.abs(quadrant - 1) - 1
        cosine, sine = cos_k * cos_r + minus_sin_k * sin_r, cos_k * sin_r - minus_sin_k * cos_r
    return cosine, sine, largest


@triton.jit
def _is_beyond_polynomial(largest: tl.tensor) -> tl.tensor:
    """NaN counts too, since it may have replaced a large angle in `largest`."""
    return tl.max(tl.where(largest <= 65536, 0.0, 1.0)) > 0


@triton.jit
def _outer_offsets(index: tl.tensor, strides: tl.tensor, RANK: tl.constexpr) -> "tuple":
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
def _piece(
    lengths: tl.tensor, angles: tl.tensor, sines: tl.tensor, pairs: tl.tensor,
    abs_outer: tl.tensor, angle_outer: tl.tensor, outer: tl.tensor, start: tl.tensor, size: tl.tensor,
    largest: tl.tensor,
    STEP: tl.constexpr, SIZE_1: tl.constexpr, SIZE_2: tl.constexpr,
    ROW: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr,
    ABS_AXES: tl.constexpr, ANGLE_AXES: tl.constexpr, IS_EXACT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Compute `WIDTH` columns of a tile, from column `FIRST`. Return the new `largest`."""
    length = _load(lengths, abs_outer, start, size, STEP, SIZE_1, SIZE_2, ROW, FIRST, WIDTH, ABS_AXES, None)
    # Padding must not look like a large angle.
    angle = _load(angles, angle_outer, start, size, STEP, SIZE_1, SIZE_2, ROW, FIRST, WIDTH, ANGLE_AXES, 0)
    if sines is None:
        cosine, sine, largest = _cos_sin(angle, largest, IS_EXACT)
    else:
        cosine = angle
        sine = _load(
            sines, angle_outer, start, size, STEP, SIZE_1, SIZE_2, ROW, FIRST, WIDTH, ANGLE_AXES, None
        )
    # The output is the same box with its last axis doubled.
    if ROW == 0:
        pointers, inside = _box(pairs, outer, 2 * start, 2 * size, 2 * STEP, 0, 0, 0, 0, 0)
    else:
        pointers, inside = _box(
            pairs, outer, start, size, STEP, SIZE_1, SIZE_2, 2 * ROW, 2 * FIRST, 2 * WIDTH
        )
    tl.store(pointers, tl.interleave(length * cosine, length * sine), inside)
    return largest


@triton.jit
def _zeros(
    base: tl.tensor, STEP: tl.constexpr, SIZE_1: tl.constexpr, SIZE_2: tl.constexpr,
    ROW: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return zeros in the shape of a piece."""
    _, inside = _box(base, 0, 0, 1, STEP, SIZE_1, SIZE_2, ROW, 0, WIDTH)
    return tl.zeros(inside.shape, tl.float32)


@triton.jit
def _load(
    source: tl.tensor, outer: tl.tensor, start: tl.tensor, size: tl.tensor,
    STEP: tl.constexpr, SIZE_1: tl.constexpr, SIZE_2: tl.constexpr,
    ROW: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr, AXES: tl.constexpr, OTHER: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load an input's part of a piece. A broadcast axis is loaded with size 1, and expanded on chip."""
    OWN_1: tl.constexpr = SIZE_1 if AXES & 2 else (SIZE_1 > 0) * 1
    OWN_2: tl.constexpr = SIZE_2 if AXES & 4 else (SIZE_2 > 0) * 1
    OWN_ROW: tl.constexpr = ROW if AXES & 8 else (ROW > 0) * 1
    OWN_FIRST: tl.constexpr = FIRST if AXES & 8 else 0
    OWN_WIDTH: tl.constexpr = WIDTH if AXES & 8 else 1
    if AXES & 1:
        pointers, inside = _box(source, outer, start, size, STEP, OWN_1, OWN_2, OWN_ROW, OWN_FIRST, OWN_WIDTH)
    else:
        pointers, inside = _box(source, outer, 0, 1, 1, OWN_1, OWN_2, OWN_ROW, OWN_FIRST, OWN_WIDTH)
    return tl.load(pointers, inside, OTHER)


@triton.jit
def _box(
    base: tl.tensor, outer: tl.tensor, start: tl.tensor, size: tl.tensor,
    STEP: tl.constexpr, SIZE_1: tl.constexpr, SIZE_2: tl.constexpr,
    ROW: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr,
) -> "tuple":  # fmt: skip
    """Return pointers to a piece of a contiguous tensor, and a mask of those that are inside the tensor."""
    offsets = tl.arange(0, STEP)
    inside = offsets < tl.cast(tl.minimum(size - start, STEP), tl.int32)
    first = outer * size + start
    if SIZE_1 > 0:
        first, offsets, inside = _add_axis(first, offsets, inside, SIZE_1, 0, SIZE_1)
    if SIZE_2 > 0:
        first, offsets, inside = _add_axis(first, offsets, inside, SIZE_2, 0, SIZE_2)
    if ROW > 0:
        first, offsets, inside = _add_axis(first, offsets, inside, ROW, FIRST, WIDTH)
    return base + first + offsets, inside


@triton.jit
def _add_axis(
    first: tl.tensor, offsets: tl.tensor, inside: tl.tensor,
    SIZE: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr,
) -> "tuple":  # fmt: skip
    # Find the next power of two by setting all bits below the top bit: triton-ascend cannot call bit_length.
    TOP_3: tl.constexpr = (WIDTH - 1) | (WIDTH - 1) >> 1 | (WIDTH - 1) >> 2
    TOP_9: tl.constexpr = TOP_3 | TOP_3 >> 3 | TOP_3 >> 6
    lane = tl.arange(0, (TOP_9 | TOP_9 >> 9 | TOP_9 >> 18) + 1)
    inside = tl.expand_dims(inside, -1) & (lane < SIZE - FIRST)
    return first * SIZE + FIRST, tl.expand_dims(offsets, -1) * SIZE + lane, inside
