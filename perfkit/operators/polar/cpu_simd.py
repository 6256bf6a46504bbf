"""Polar in upstream's SIMD-broadcast structure: merged axes, staged tiles, vector trigonometry."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np
import torch
from numba import int64, njit, prange
from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.core.tiling import knob
from perfkit.kernels.cpu.addresses import array_at, data_address
from perfkit.kernels.cpu.cores import CORE_COUNTS
from perfkit.kernels.cpu.jit import cached_njit
from perfkit.operators.polar.broadcast import axes_of, write_polar
from perfkit.operators.polar.case import Polar
from perfkit.operators.polar.contract import MAX_RANK, Shape, broadcast_shape
from perfkit.operators.polar.cpu_host import cores_for, run_on_cores
from perfkit.operators.polar.cpu_trig import STREAMED_ELEMENTS, rotate
from perfkit.operators.polar.cpu_vectors import (
    WIDTH,
    borrowed,
    copy_vector,
    fill_vector,
    finish_stores,
    keep_alive,
)

_ONE = torch.from_numpy(np.ones(1, np.float32))


@dataclass(frozen=True)
class SimdTiling:
    cores: int = knob(CORE_COUNTS)
    tile: int = knob(range(1, 2**24 + 1), 8192)
    reuse_trig: bool = knob((False, True), False)
    ignores_contents: ClassVar = True

    def resolved(self, arguments: Arguments) -> "SimdTiling":
        return SimdTiling(self.cores or cores_for(arguments, 32768), self.tile, self.reuse_trig)


def simd(abs: Tensor, angle: Tensor, out: Tensor | None = None, *, tiling: SimdTiling) -> Tensor:
    return write_polar(_launch_twice if tiling.reuse_trig else _launch, abs, angle, out, tiling)


def _launch(abs: Tensor, angle: Tensor, out: Tensor, tiling: SimdTiling, trig_is_done: bool = False) -> None:
    run_on_cores(
        "polar_simd",
        tiling.cores,
        _run_core,
        _run_tiles,
        data_address(abs, "polar"),
        data_address(angle, "polar"),
        data_address(out, "polar"),
        _input_axes(abs.shape, angle.shape),
        tiling.cores,
        tiling.tile,
        trig_is_done,
    )


def _launch_twice(abs: Tensor, angle: Tensor, out: Tensor, tiling: SimdTiling) -> None:
    # A first pass with a length of 1 gives each angle's cosine and sine.
    units = torch.from_numpy(np.empty(angle.shape, np.complex64))
    _launch(_ONE, angle, units, tiling)
    _launch(abs, units, out, tiling, trig_is_done=True)


@lru_cache(maxsize=256)
def _input_axes(abs: Shape, angle: Shape) -> np.ndarray:
    """Return the sizes and strides of each input, innermost axis first, padded with axes of size 1.

    Each input's axes are merged separately, so they take turns: one is broadcast, and the next is not.
    """
    table = np.ones((2, 2, MAX_RANK), np.int64)
    for (sizes, strides), shape in zip(table, (abs, angle), strict=True):
        axes = axes_of(shape, broadcast_shape(abs, angle), True)
        rank = len(axes.sizes)
        sizes[:rank], strides[:rank] = axes.sizes[::-1], axes.abs_strides[::-1]
    return table


def scratch_bytes(case: Polar, tiling: SimdTiling) -> int:
    return 8 * math.prod(case.angle) if tiling.reuse_trig else 0


@cached_njit(parallel=True)
def _run_tiles(
    abs: int, angle: int, out: int, axes: np.ndarray, cores: int, tile: int, trig_is_done: bool
) -> None:
    for core in prange(cores):
        _run_core(int64(core), abs, angle, out, axes, cores, tile, trig_is_done)


@cached_njit(error_model="numpy")
def _run_core(
    core: int, abs: int, angle: int, out: int, axes: np.ndarray, cores: int, tile: int, trig_is_done: bool
) -> None:
    """Compute one core's tiles. With `trig_is_done`, `angle` holds (cosine, sine) pairs of 8 bytes."""
    abs_axes, angle_axes = borrowed(axes[0]), borrowed(axes[1])
    elements = abs_axes[0].prod()
    # No input is longer than this, and the strides keep each read inside the real length.
    lengths, angles, pairs = (
        array_at(abs, elements, np.float32),
        array_at(angle, 2 * elements, np.float32),
        array_at(out, 2 * elements, np.float32),
    )
    tiles = -(-elements // tile)
    first, last = tiles * core // cores * tile, min(elements, tiles * (core + 1) // cores * tile)
    capacity = min(tile, elements) + 2 * WIDTH
    scratch = np.empty(capacity, np.float32), np.empty(2 * capacity, np.float32), np.empty(MAX_RANK, np.int64)
    length_buffer, angle_buffer, index = borrowed(scratch[0]), borrowed(scratch[1]), borrowed(scratch[2])
    for start in range(first, last, tile):
        count = min(tile, last - start)
        tile_lengths = _stage(lengths, abs_axes, start, count, length_buffer, index)
        tile_pairs = pairs[2 * start : 2 * (start + count)]
        if trig_is_done:
            units = _stage(
                angles.view(np.uint64), angle_axes, start, count, angle_buffer.view(np.uint64), index
            )
            _scale(tile_lengths, units.view(np.float32), tile_pairs)
        else:
            tile_angles = _stage(angles, angle_axes, start, count, angle_buffer, index)
            rotate(tile_lengths, tile_angles, tile_pairs, elements >= STREAMED_ELEMENTS)
    finish_stores()
    keep_alive(scratch)


@cached_njit()
def _scale(lengths: np.ndarray, units: np.ndarray, pairs: np.ndarray) -> None:
    for i in range(len(lengths)):
        length, cosine, sine = lengths[i], units[2 * i], units[2 * i + 1]
        pairs[2 * i], pairs[2 * i + 1] = length * cosine, length * sine


@cached_njit(error_model="numpy")
def _stage(
    source: np.ndarray, axes: np.ndarray, start: int, count: int, buffer: np.ndarray, index: np.ndarray
) -> np.ndarray:
    """Return an input's broadcast values for `count` outputs. `buffer` needs `2 * WIDTH` spare elements."""
    sizes, strides = axes[0], axes[1]
    offset, remainder = 0, start
    for axis in range(MAX_RANK):
        remainder, index[axis] = divmod(remainder, sizes[axis]) if remainder else (0, 0)
        offset += index[axis] * strides[axis]
    width, step, column = sizes[0], strides[0], index[0]
    if step and column + count <= width:
        return source[offset : offset + count]
    offset, filled = offset - column * step, 0
    while filled < count:
        rows, length = 1, min(width - column, count - filled)
        if step:
            _copy_row(buffer, filled, source, offset + column, length)
        else:
            if length == width:
                rows = _fitting(sizes[1] - index[1], width, count - filled)
            _fill_rows(buffer, filled, source, offset, rows, length)
        filled, column, block = filled + rows * length, 0, width
        for axis in range(1, MAX_RANK):
            steps = rows if axis == 1 else 1
            if strides[axis] == 0 and filled >= block:
                # Each step along a broadcast axis repeats the block that was just written.
                copies = _fitting(sizes[axis] - 1 - index[axis], block, count - filled)
                _repeat_block(buffer, filled - block, block, copies)
                filled, steps = filled + copies * block, steps + copies
            index[axis] += steps
            offset += steps * strides[axis]
            if index[axis] < sizes[axis]:
                break
            index[axis], block = 0, block * sizes[axis]
            offset -= sizes[axis] * strides[axis]
    return buffer[:count]


@njit(forceinline=True, error_model="numpy")
def _fitting(wanted: int, size: int, room: int) -> int:
    """Return `min(wanted, room // size)`, mostly without the slow division."""
    return wanted if wanted * size <= room else room // size


@njit(forceinline=True)
def _copy_row(buffer: np.ndarray, first: int, source: np.ndarray, origin: int, length: int) -> None:
    column = 0
    while column + WIDTH <= length:
        copy_vector(buffer, first + column, source, origin + column)
        column += WIDTH
    # A whole vector could run over the end of the source.
    while column < length:
        buffer[first + column] = source[origin + column]
        column += 1


# The next two write whole vectors, which may run over the end of a row. The next row overwrites the excess.
@njit(forceinline=True)
def _fill_rows(
    buffer: np.ndarray, first: int, source: np.ndarray, origin: int, rows: int, length: int
) -> None:
    if length <= WIDTH:
        for row in range(rows):
            fill_vector(buffer, first + row * length, source[np.uint64(origin + row)])
        return
    for row in range(rows):
        value = source[np.uint64(origin + row)]
        for index in range(first + row * length, first + (row + 1) * length, 2 * WIDTH):
            fill_vector(buffer, index, value)
            fill_vector(buffer, index + WIDTH, value)


@njit(forceinline=True)
def _repeat_block(buffer: np.ndarray, first: int, length: int, copies: int) -> None:
    if length <= WIDTH:
        for copy in range(1, copies + 1):
            copy_vector(buffer, first + copy * length, buffer, first)
        return
    for copy in range(1, copies + 1):
        for index in range(first, first + length, 2 * WIDTH):
            copy_vector(buffer, index + copy * length, buffer, index)
            copy_vector(buffer, index + copy * length + WIDTH, buffer, index + WIDTH)
