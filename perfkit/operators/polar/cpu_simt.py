"""Polar in upstream's SIMT structure: an even split over cores, where each thread computes its offsets."""

from dataclasses import dataclass

import numpy as np
from numba import int64, prange
from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.core.tiling import knob
from perfkit.kernels.cpu.cores import CORE_COUNTS, traced, using_cores
from perfkit.kernels.cpu.jit import cached_njit
from perfkit.operators.polar.broadcast import axes_of
from perfkit.operators.polar.cpu_host import cores_for, run_flat
from perfkit.operators.polar.cpu_trig import rotate


@dataclass(frozen=True)
class SimtTiling:
    cores: int = knob(CORE_COUNTS)
    threads: int = knob(range(1, 2049), 1024)
    merge_axes: bool = knob((False, True), False)

    def resolved(self, arguments: Arguments) -> "SimtTiling":
        return SimtTiling(self.cores or cores_for(arguments, 2048), self.threads, self.merge_axes)


def simt(abs: Tensor, angle: Tensor, out: Tensor | None = None, *, tiling: SimtTiling) -> Tensor:
    def kernel(lengths: np.ndarray, angles: np.ndarray, pairs: np.ndarray) -> None:
        _, *strides = axes_of(abs.shape, angle.shape, tiling.merge_axes)
        with using_cores(tiling.cores), traced("polar_simt"):
            _run_cores(lengths, angles, pairs, np.array(strides, np.uint64), tiling.cores, tiling.threads)

    return run_flat(kernel, abs, angle, out)


@cached_njit(parallel=True)
def _run_cores(
    lengths: np.ndarray, angles: np.ndarray, pairs: np.ndarray, strides: np.ndarray, cores: int, threads: int
) -> None:
    per_core, extra = divmod(len(pairs) // 2, cores)
    for loop_index in prange(cores):
        core = int64(loop_index)
        first = core * per_core + min(core, extra)
        _run_threads(lengths, angles, pairs, strides, first, first + per_core + (core < extra), threads)


@cached_njit(error_model="numpy")
def _run_threads(
    lengths: np.ndarray,
    angles: np.ndarray,
    pairs: np.ndarray,
    strides: np.ndarray,
    first: int,
    last: int,
    threads: int,
) -> None:
    """Run one core's threads, all in the same step. Thread t takes elements t, t + threads and so on."""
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
        rotate(step_lengths[:active], step_angles[:active], pairs[2 * start : 2 * (start + active)])
