"""Polar in upstream's SIMT structure: an even split over cores, where each thread computes its offsets."""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np
from numba import int64, prange
from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.core.tiling import knob
from perfkit.kernels.cpu.addresses import array_at, data_address
from perfkit.kernels.cpu.cores import CORE_COUNTS
from perfkit.kernels.cpu.jit import cached_njit
from perfkit.operators.polar.broadcast import axes_of, write_polar
from perfkit.operators.polar.contract import Shape
from perfkit.operators.polar.cpu_host import cores_for, run_on_cores
from perfkit.operators.polar.cpu_trig import STREAMED_ELEMENTS, rotate
from perfkit.operators.polar.cpu_vectors import finish_stores


@dataclass(frozen=True)
class SimtTiling:
    cores: int = knob(CORE_COUNTS)
    threads: int = knob(range(1, 2049), 1024)
    merge_axes: bool = knob((False, True), False)
    ignores_contents: ClassVar = True

    def resolved(self, arguments: Arguments) -> "SimtTiling":
        return SimtTiling(self.cores or cores_for(arguments, 4096), self.threads, self.merge_axes)


def simt(abs: Tensor, angle: Tensor, out: Tensor | None = None, *, tiling: SimtTiling) -> Tensor:
    return write_polar(_launch, abs, angle, out, tiling)


def _launch(abs: Tensor, angle: Tensor, out: Tensor, tiling: SimtTiling) -> None:
    run_on_cores(
        "polar_simt",
        tiling.cores,
        _run_threads,
        _run_cores,
        data_address(abs, "polar"),
        data_address(angle, "polar"),
        data_address(out, "polar"),
        _strides(abs.shape, angle.shape, tiling.merge_axes),
        out.numel(),
        tiling.cores,
        tiling.threads,
    )


@lru_cache(maxsize=256)
def _strides(abs: Shape, angle: Shape, merge: bool) -> np.ndarray:
    return np.array(axes_of(abs, angle, merge)[1:], np.uint64)


@cached_njit(parallel=True)
def _run_cores(
    abs: int, angle: int, out: int, strides: np.ndarray, elements: int, cores: int, threads: int
) -> None:
    for core in prange(cores):
        _run_threads(int64(core), abs, angle, out, strides, elements, cores, threads)


@cached_njit(error_model="numpy")
def _run_threads(
    core: int, abs: int, angle: int, out: int, strides: np.ndarray, elements: int, cores: int, threads: int
) -> None:
    """Run one core's threads, all in the same step. Thread t takes elements t, t + threads and so on."""
    # No input is longer than this, and the strides keep each read inside the real length.
    lengths, angles, pairs = (
        array_at(abs, elements, np.float32),
        array_at(angle, elements, np.float32),
        array_at(out, 2 * elements, np.float32),
    )
    per_core, extra = divmod(elements, cores)
    first = core * per_core + min(core, extra)
    last = first + per_core + (core < extra)
    out_strides, abs_strides, angle_strides = strides[0], strides[1], strides[2]
    step_lengths, step_angles = np.empty(threads, np.float32), np.empty(threads, np.float32)
    for start in range(first, last, threads):
        active = min(threads, last - start)
        for thread in range(active):
            remainder, abs_offset, angle_offset = np.uint64(start + thread), np.uint64(0), np.uint64(0)
            for axis in range(len(out_strides)):
                coordinate = remainder // out_strides[axis]
                remainder -= coordinate * out_strides[axis]
                abs_offset += coordinate * abs_strides[axis]
                angle_offset += coordinate * angle_strides[axis]
            step_lengths[thread], step_angles[thread] = lengths[abs_offset], angles[angle_offset]
        step_pairs = pairs[2 * start : 2 * (start + active)]
        rotate(step_lengths[:active], step_angles[:active], step_pairs, elements >= STREAMED_ELEMENTS)
    finish_stores()
