"""What both polar kernels do on the host: turn broadcasting into strides, and provide the output."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from perfkit.kernels.cpu.cores import default_cores
from perfkit.specs.polar import Shape, broadcast_shape
from perfkit.specs.rules import Arguments


class Axes(NamedTuple):
    """The output's sizes, and element strides along them. An input's stride is 0 where it is broadcast."""

    sizes: np.ndarray
    out_strides: np.ndarray
    abs_strides: np.ndarray
    angle_strides: np.ndarray


@lru_cache(maxsize=256)
def axes_of(abs: Shape, angle: Shape, merge: bool) -> Axes:
    """With `merge`, axes of size 1 go, and neighbours that broadcast alike become one."""
    rank = max(len(abs), len(angle), 1)
    pairs = list(zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in (abs, angle)), strict=True))
    abs_sizes, angle_sizes = zip(*(_merged(pairs) if merge else pairs), strict=True)
    sizes = broadcast_shape(abs_sizes, angle_sizes)
    inputs = (_strides(own) * np.not_equal(own, 1) for own in (abs_sizes, angle_sizes))
    return Axes(np.array(sizes, np.int64), _strides(sizes), *inputs)


def cores_for(arguments: Arguments, elements_per_core: int) -> int:
    """As many cores as have enough work to repay waking them."""
    elements = math.prod(broadcast_shape(arguments["abs"].shape, arguments["angle"].shape))
    return max(1, min(default_cores(), elements // elements_per_core))


def run_flat(
    kernel: Callable[[np.ndarray, np.ndarray, np.ndarray], None],
    abs: Tensor,
    angle: Tensor,
    out: Tensor | None,
) -> Tensor:
    """Call `kernel` on flat float32 arrays. As with the vendor, a strided tensor costs a copy."""
    direct = out is not None and out.is_contiguous() and not out.is_conj() and not _overlaps(out, abs, angle)
    result = (
        out
        if out is not None and direct
        else abs.new_empty(broadcast_shape(abs.shape, angle.shape), dtype=torch.complex64)
    )
    if result.numel():
        kernel(_flat(abs), _flat(angle), _flat(result).view(np.float32))
    return result if out is None or direct else out.copy_(result)


def _flat(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().numpy(force=True).reshape(-1)


def _overlaps(out: Tensor, *inputs: Tensor) -> bool:
    """Inputs that are not contiguous are read from a copy, so only contiguous ones can be overwritten."""
    start = out.data_ptr()
    return any(start - tensor.nbytes < tensor.data_ptr() < start + out.nbytes for tensor in inputs)


def _merged(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for left, right in pairs:
        if (left, right) == (1, 1):
            continue
        if merged and (merged[-1][0] == 1, merged[-1][1] == 1) == (left == 1, right == 1):
            merged[-1] = merged[-1][0] * left, merged[-1][1] * right
        else:
            merged.append((left, right))
    return merged or [(1, 1)]


def _strides(sizes: Shape) -> np.ndarray:
    return np.array([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))], np.int64)
