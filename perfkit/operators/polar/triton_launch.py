"""Tiling and launching the two polar kernels."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from perfkit.chips import Family
from perfkit.core.rules import Arguments
from perfkit.core.sizes import ceil_div
from perfkit.core.tiling import knob
from perfkit.errors import Unavailable
from perfkit.kernels.triton.target import Step, target_of
from perfkit.kernels.triton.tiling import SimdOptions, TritonTiling, padded, powers_of_two
from perfkit.operators.polar.broadcast import axes_of, write_polar
from perfkit.operators.polar.contract import MAX_RANK, Shape, broadcast_shape

_KERNELS = f"{__package__}.triton_kernel"
INNER_AXES = 3
# On chip a tile's last axis is padded to 32 bytes.
NPU_ALIGNMENT = 8
# A tail counts as narrow if the rest of the row or tile is this many times as wide.
NARROW_TAIL = 8
# On a 950, twice this tile fits too, but so narrowly that another compiler could overflow it.
NPU_TILE = 2048
GPU_TILE = 1024
WARP = 32
GPU_MAX_THREADS = 1024


@dataclass(frozen=True)
class SimdTiling(SimdOptions):
    tile: int = knob(powers_of_two(NPU_ALIGNMENT, 2**19))
    reuse_trig: bool = knob((False, True), False)

    def resolved(self, arguments: Arguments) -> "SimdTiling":
        target = target_of(arguments["abs"])
        tile = self.tile or (NPU_TILE if target.is_npu else GPU_TILE)
        boxes = _boxes(arguments["abs"].shape, arguments["angle"].shape, tile, target.is_npu)
        shared = {"tile": tile, "cores": max(1, min(target.vector_cores, boxes.tiles))}
        return self.filled("polar", target, shared | {"multibuffer": True}, shared | {"warps": 4})


@dataclass(frozen=True)
class SimtTiling(TritonTiling):
    threads: int = knob(powers_of_two(WARP, 2048))
    merge_axes: bool = knob((False, True), False)

    def resolved(self, arguments: Arguments) -> "SimtTiling":
        target = target_of(arguments["abs"])
        if target.family == Family.A2_A3:
            reason = f"{target.name} has no SIMT unit; use an Ascend 950, or the variant 'simd'"
            raise Unavailable("polar", "variant", "simt", reason)
        threads = self.threads or (1024 if target.is_npu else 256)
        if threads > GPU_MAX_THREADS and not target.is_npu:
            reason = f"{target.name} runs at most {GPU_MAX_THREADS} threads in a program"
            raise Unavailable("polar", "threads", threads, reason)
        elements = math.prod(broadcast_shape(arguments["abs"].shape, arguments["angle"].shape))
        self.check_options("polar", target, {"num_warps": "threads"})
        return replace(self, cores=self.cores or max(1, min(target.vector_cores, elements)), threads=threads)


def simd(abs: Tensor, angle: Tensor, out: Tensor | None = None, *, tiling: SimdTiling) -> Tensor:
    target = target_of(abs)

    def launch(name: str, **arguments: Any) -> None:
        target.run(Step(f"{_KERNELS}.{name}", tiling.cores, tiling.launch_options(target), arguments))

    def kernel(lengths: Tensor, angles: Tensor, result: Tensor) -> None:
        boxes = _boxes(abs.shape, angle.shape, tiling.tile, target.is_npu)
        sines = None
        if tiling.reuse_trig:
            cosines, sines = torch.empty_like(angles), torch.empty_like(angles)
            # Triton's own sine and cosine, which large angles need, fit only half a tile.
            count, tile = angles.numel(), tiling.tile // 2
            launch("polar_trig", angles=angles, cosines=cosines, sines=sines, count=count, TILE=tile)
            angles = cosines
        launch(
            "polar_simd",
            lengths=lengths,
            angles=angles,
            sines=sines,
            pairs=torch.view_as_real(result),
            outer_strides=_stride_table(*boxes.outer_shapes, abs.device),
            tiles=boxes.tiles,
            **boxes.arguments,
        )

    return write_polar(kernel, abs, angle, out)


def simt(abs: Tensor, angle: Tensor, out: Tensor | None = None, *, tiling: SimtTiling) -> Tensor:
    target = target_of(abs)

    def kernel(lengths: Tensor, angles: Tensor, result: Tensor) -> None:
        strides = _strides_by_name(abs.shape, angle.shape, tiling.merge_axes)
        per_core, spare = divmod(result.numel(), tiling.cores)
        options: dict[str, Any] = {"num_warps": tiling.threads // WARP}
        if target.is_npu:
            options["compile_mode"] = "simt_only"
        options |= tiling.options or {}
        pairs = torch.view_as_real(result)
        arguments = {"lengths": lengths, "angles": angles, "pairs": pairs, **strides}
        split = {"per_core": per_core, "spare": spare, "THREADS": tiling.threads}
        target.run(Step(f"{_KERNELS}.polar_simt", tiling.cores, options, arguments | split))

    return write_polar(kernel, abs, angle, out)


class _Boxes(NamedTuple):
    tiles: int
    outer_shapes: tuple[Shape, Shape]
    arguments: dict[str, int]


@lru_cache(maxsize=256)
def _boxes(abs: Shape, angle: Shape, tile: int, is_npu: bool) -> _Boxes:
    """Split the output as upstream does. A tile has all inner axes that fit, and part of the axis before."""
    axes = axes_of(abs, angle, True)
    sizes = axes.sizes.tolist()
    split_axis = len(sizes) - 1
    alignment = NPU_ALIGNMENT if is_npu else 1
    head, tail = _row_pieces(sizes[-1], alignment)
    # A narrow tail fits beside a full tile. A wider one takes its room from the tile.
    extents = [*map(padded, sizes[:-1]), head if tail <= head // NARROW_TAIL else 2 * head]
    extents[-1] = max(extents[-1], alignment)
    capacity = tile
    while split_axis > max(0, len(sizes) - 1 - INNER_AXES) and extents[split_axis] < capacity:
        capacity //= extents[split_axis]
        split_axis -= 1
    step = min(capacity, padded(sizes[split_axis]))
    arguments = {"split_size": sizes[split_axis], "OUTER_RANK": split_axis, "STEP": step}
    arguments |= {"SIZE_1": 0, "SIZE_2": 0, "ROW": 0, "HEAD": 0, "TAIL": 0}
    bits, split_tail = [0], 0
    if split_axis < len(sizes) - 1:
        middle = sizes[split_axis + 1 : -1]
        arguments |= dict(zip(("SIZE_1", "SIZE_2"), middle, strict=False))
        arguments |= {"ROW": sizes[-1], "HEAD": head, "TAIL": tail}
        bits = [*range(len(middle) + 1), INNER_AXES]
    elif split_axis and sizes[-1] > step and 0 < (rest := sizes[-1] % step) <= step // NARROW_TAIL:
        # A few columns are left over in every row, and would take a whole tile each.
        arguments["TAIL"] = split_tail = min(step, max(padded(rest), alignment))
    outer_shapes = []
    for name, strides in (("ABS_AXES", axes.abs_strides), ("ANGLE_AXES", axes.angle_strides)):
        arguments[name] = sum(
            1 << bit for bit, stride in zip(bits, strides[split_axis:], strict=True) if stride
        )
        outer_shapes.append(tuple(np.where(strides, sizes, 1)[:split_axis].tolist()))
    count = math.prod(sizes[:split_axis]) * ceil_div(sizes[split_axis] - split_tail, step)
    return _Boxes(count, (outer_shapes[0], outer_shapes[1]), arguments)


def _row_pieces(row: int, alignment: int) -> tuple[int, int]:
    """Return two powers of two that cover a row, as 64 and 8 do for 65. The second is 0 if one will do."""
    head = padded(row) // 2
    tail = max(padded(row - head), alignment)
    return (head, tail) if tail < head else (padded(row), 0)


@lru_cache(maxsize=256)
def _strides_by_name(abs: Shape, angle: Shape, merge: bool) -> dict[str, int]:
    """Return the SIMT kernel's rank and strides. Those of unused axes are 0."""
    axes = axes_of(abs, angle, merge)
    arguments = {"RANK": len(axes.sizes)}
    for name, strides in zip(("out", "abs", "angle"), axes[1:], strict=True):
        arguments |= {
            f"{name}_{axis}": int(strides[axis]) if axis < len(strides) else 0 for axis in range(MAX_RANK)
        }
    return arguments


@lru_cache(maxsize=256)
def _stride_table(abs: Shape, angle: Shape, device: torch.device) -> Tensor:
    """Return the output's and the inputs' strides. They stay on the device, so no call waits for a copy."""
    return torch.from_numpy(np.stack(axes_of(abs, angle, False)[1:])).to(device)
