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
                units, line = np.empty(2 * len(angles), np.float32), axes_of((1,), angles.shape, True)
                _run_tiles(np.ones(1, np.float32), angles, units, *line, tiling.cores, tiling.tile, False)
                angles = units
            axes = axes_of(abs.shape, angle.shape, True)
            _run_tiles(lengths, angles, pairs, *axes, tiling.cores, tiling.tile, tiling.reuse_trig)

    return run_flat(kernel, abs, angle, out)


def scratch_bytes(case: Polar, tiling: SimdTiling) -> int:
    return 8 * math.prod(case.angle) * tiling.reuse_trig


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
    """With `trig_is_done`, `angles` holds a cosine and a sine for each angle, staged as one 8-byte item."""
    elements = sizes[0] * out_strides[0]
    tiles = -(-elements // tile)
    for lane in prange(cores):
        core = int64(lane)
        first, last = tiles * core // cores * tile, min(elements, tiles * (core + 1) // cores * tile)
        room, index = min(tile, elements), np.empty_like(sizes)
        length_buffer, angle_buffer = np.empty(room, np.float32), np.empty(2 * room, np.float32)
        for start in range(first, last, tile):
            count = min(tile, last - start)
            staged = _stage(lengths, sizes, abs_strides, start, length_buffer[:count], index)
            written = pairs[2 * start : 2 * (start + count)]
            if trig_is_done:
                _scale(
                    staged,
                    _stage_units(angles, sizes, angle_strides, start, angle_buffer[: 2 * count], index),
                    written,
                )
            else:
                rotate(
                    staged, _stage(angles, sizes, angle_strides, start, angle_buffer[:count], index), written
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
    """An input's values, broadcast, for the outputs from `start` that fit in `buffer`."""
    last, offset, rest = len(sizes) - 1, 0, start
    for axis in range(last, -1, -1):
        rest, index[axis] = divmod(rest, sizes[axis])
        offset += index[axis] * strides[axis]
    width, step, column = sizes[last], strides[last], index[last]
    if step and column + len(buffer) <= width:
        return source[offset : offset + len(buffer)]
    offset, filled = offset - column * step, 0
    while True:
        count = min(width - column, len(buffer) - filled)
        # Unsigned indices spare the test for a negative one, which would keep these loops scalar.
        to, origin = np.uint64(filled), np.uint64(offset + column * step)
        if step:
            for i in range(np.uint64(count)):
                buffer[to + i] = source[origin + i]
        else:
            value = source[origin]
            for i in range(np.uint64(count)):
                buffer[to + i] = value
        filled, column = filled + count, 0
        if filled == len(buffer):
            return buffer
        for axis in range(last - 1, -1, -1):
            index[axis] += 1
            offset += strides[axis]
            if index[axis] < sizes[axis]:
                break
            index[axis] = 0
            offset -= sizes[axis] * strides[axis]
