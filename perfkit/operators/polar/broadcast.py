"""What every polar kernel does on the host: turn broadcasting into strides, and provide the output."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from perfkit.operators.polar.contract import Shape, broadcast_shape


class Axes(NamedTuple):
    """The output's sizes, and element strides along them. An input's stride is 0 where it is broadcast."""

    sizes: np.ndarray
    out_strides: np.ndarray
    abs_strides: np.ndarray
    angle_strides: np.ndarray


@lru_cache(maxsize=256)
def axes_of(abs: Shape, angle: Shape, merge: bool) -> Axes:
    abs_sizes, angle_sizes = (merged_shapes if merge else aligned_shapes)(abs or (1,), angle)
    sizes = broadcast_shape(abs_sizes, angle_sizes)
    input_strides = (_strides(shape) * np.not_equal(shape, 1) for shape in (abs_sizes, angle_sizes))
    return Axes(np.array(sizes, np.int64), _strides(sizes), *input_strides)


def aligned_shapes(abs: Shape, angle: Shape) -> tuple[Shape, Shape]:
    """Return both shapes with the same rank, by adding leading axes of size 1."""
    return (1,) * (len(angle) - len(abs)) + tuple(abs), (1,) * (len(abs) - len(angle)) + tuple(angle)


def merged_shapes(abs: Shape, angle: Shape) -> tuple[Shape, Shape]:
    """Return both shapes without their common axes of size 1, and merge neighbours that broadcast alike."""
    axes = [sizes for sizes in zip(*aligned_shapes(abs, angle), strict=True) if sizes != (1, 1)] or [(1, 1)]
    runs = [list(run) for _, run in groupby(axes, lambda sizes: (sizes[0] == 1, sizes[1] == 1))]
    abs, angle = (tuple(math.prod(sizes[side] for sizes in run) for run in runs) for side in (0, 1))
    return abs, angle


def write_polar(
    kernel: Callable[..., None], abs: Tensor, angle: Tensor, out: Tensor | None, *more: Any
) -> Tensor:
    """Call `kernel(abs, angle, out, *more)` on contiguous tensors. As with the vendor, others cost a copy."""
    if abs.is_neg() or not abs.is_contiguous():
        abs = abs.resolve_neg().contiguous()
    if angle.is_neg() or not angle.is_contiguous():
        angle = angle.resolve_neg().contiguous()
    if out is not None and out.is_contiguous() and not out.is_conj() and not _overlaps(out, abs, angle):
        result = out
    else:
        result = abs.new_empty(size=broadcast_shape(abs.shape, angle.shape), dtype=torch.complex64)
    if result.numel():
        kernel(abs, angle, result, *more)
    return result if out is None or result is out else out.copy_(result)


def _overlaps(out: Tensor, abs: Tensor, angle: Tensor) -> bool:
    start, size = out.data_ptr(), out.nbytes
    return -abs.nbytes < abs.data_ptr() - start < size or -angle.nbytes < angle.data_ptr() - start < size


def _strides(sizes: Shape) -> np.ndarray:
    return np.array([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))], np.int64)
