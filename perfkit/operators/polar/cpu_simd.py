"""Polar in upstream's SIMD-broadcast structure: merged axes, staged tiles, vector trigonometry."""

import math
from dataclasses import dataclass

import numpy as np
from numba import int64, prange
from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.core.tiling import knob
from perfkit.kernels.cpu.cores import CORE_COUNTS, traced, using_cores
from perfkit.kernels.cpu.jit import cached_njit
from perfkit.operators.polar.broadcast import axes_of
from perfkit.operators.polar.case import Polar
from perfkit.operators.polar.cpu_host import cores_for, run_flat
from perfkit.operators.polar.cpu_trig import rotate


@dataclass(frozen=True)
class SimdTiling:
    cores: int = knob(CORE_COUNTS)
    tile: int = knob(range(1, 2**24 + 1), 8192)
    reuse_trig: bool = knob((False, True), False)

    def resolved(self, arguments: Arguments) -> "SimdTiling":
        return SimdTiling(self.cores or cores_for(arguments, 16384), self.tile, self.reuse_trig)


def simd(abs: Tensor, angle: Tensor, out: Tensor | None = None, *, tiling: SimdTiling) -> Tensor:
    def kernel(lengths: np.ndarray, angles: np.ndarray, pairs: np.ndarray) -> None:
        with using_cores(tiling.cores), traced("polar_simd"):
            if tiling.reuse_trig:
                # A first pass with a length of 1 gives each angle's cosine and sine.
                units = np.empty(2 * len(angles), np.float32)
                one_axis = axes_of((1,), angles.shape, True)
                _run_tiles(np.ones(1, np.float32), angles, units, *one_axis, tiling.cores, tiling.tile, False)
                angles = units
            axes = axes_of(abs.shape, angle.shape, True)
            _run_tiles(lengths, angles, pairs, *axes, tiling.cores, tiling.tile, tiling.reuse_trig)

    return run_flat(kernel, abs, angle, out)


def scratch_bytes(case: Polar, tiling: SimdTiling) -> int:
    return 8 * math.prod(case.angle) if tiling.reuse_trig else 0


@cached_njit(parallel=True)
def _run_tiles(
    lengths: np.ndarray,
    angles: np.ndarray,
    pairs: np.ndarray,
    sizes: np.ndarray,
    out_strides: np.ndarray,
    abs_strides: np.ndarray,
    angle_strides: np.ndarray,
    cores: int,
    tile: int,
    trig_is_done: bool,
) -> None:
    """Compute polar tile by tile. With `trig_is_done`, `angles` holds (cosine, sine) pairs of 8 bytes."""
    elements = sizes[0] * out_strides[0]
    tiles = -(-elements // tile)
    for loop_index in prange(cores):
        core = int64(loop_index)
        first, last = tiles * core // cores * tile, min(elements, tiles * (core + 1) // cores * tile)
        capacity, index = min(tile, elements), np.empty_like(sizes)
        length_buffer, angle_buffer = np.empty(capacity, np.float32), np.empty(2 * capacity, np.float32)
        for start in range(first, last, tile):
            count = min(tile, last - start)
            tile_lengths = _stage(lengths, sizes, abs_strides, start, length_buffer[:count], index)
            tile_pairs = pairs[2 * start : 2 * (start + count)]
            if trig_is_done:
                _scale(
                    tile_lengths,
                    _stage_units(angles, sizes, angle_strides, start, angle_buffer[: 2 * count], index),
                    tile_pairs,
                )
            else:
                rotate(
                    tile_lengths,
                    _stage(angles, sizes, angle_strides, start, angle_buffer[:count], index),
                    tile_pairs,
                )


@cached_njit()
def _scale(lengths: np.ndarray, units: np.ndarray, pairs: np.ndarray) -> None:
    for i in range(len(lengths)):
        length, cosine, sine = lengths[i], units[2 * i], units[2 * i + 1]
        pairs[2 * i], pairs[2 * i + 1] = length * cosine, length * sine


@cached_njit()
def _stage_units(
    units: np.ndarray,
    sizes: np.ndarray,
    strides: np.ndarray,
    start: int,
    buffer: np.ndarray,
    index: np.ndarray,
) -> np.ndarray:
    return _stage(units.view(np.uint64), sizes, strides, start, buffer.view(np.uint64), index).view(
        np.float32
    )


@cached_njit()
def _stage(
    source: np.ndarray,
    sizes: np.ndarray,
    strides: np.ndarray,
    start: int,
    buffer: np.ndarray,
    index: np.ndarray,
) -> np.ndarray:
    """Return an input's broadcast values for the outputs from `start`, as many as fit in `buffer`."""
    last_axis, offset, remainder = len(sizes) - 1, 0, start
    for axis in range(last_axis, -1, -1):
        remainder, index[axis] = divmod(remainder, sizes[axis])
        offset += index[axis] * strides[axis]
    width, step, column = sizes[last_axis], strides[last_axis], index[last_axis]
    if step and column + len(buffer) <= width:
        return source[offset : offset + len(buffer)]
    offset, filled = offset - column * step, 0
    while True:
        count = min(width - column, len(buffer) - filled)
        # With signed indices, Numba's test for a negative index would keep these loops scalar.
        destination, origin = np.uint64(filled), np.uint64(offset + column * step)
        if step:
            for i in range(np.uint64(count)):
                buffer[destination + i] = source[origin + i]
        else:
            value = source[origin]
            for i in range(np.uint64(count)):
                buffer[destination + i] = value
        filled, column = filled + count, 0
        if filled == len(buffer):
            return buffer
        for axis in range(last_axis - 1, -1, -1):
            index[axis] += 1
            offset += strides[axis]
            if index[axis] < sizes[axis]:
                break
            index[axis] = 0
            offset -= sizes[axis] * strides[axis]
