"""Copying, refilling and checksumming whole argument sets."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from perfkit.specs.rules import Arguments

# How many values to draw for `repeated`. A prime, so that no row or tile size repeats with it.
POOL_SIZE = 65521


def span(tensor: Tensor) -> Tensor:
    """The stretch of memory that a tensor covers, gaps included, as a flat view."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((reach + 1 if tensor.numel() else 0,), (1,))


def same_view(first: Tensor, second: Tensor) -> bool:
    return _view_of(first) == _view_of(second)


def copied(arguments: Arguments, device: str | torch.device) -> dict[str, Any]:
    """A copy on `device` that keeps strides, and keeps one tensor passed twice as one."""
    copies: dict[object, Tensor] = {}

    def copy(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: copy(item) for name, item in value.items()}
        if not isinstance(value, Tensor):
            return value
        view = _view_of(value)
        if view not in copies:
            copies[view] = span(value).to(device, copy=True).as_strided(value.shape, value.stride())
        return copies[view]

    return dict(copy(arguments))


def replaced(arguments: Arguments, values: Arguments) -> dict[str, Any]:
    """Return `arguments` with new values for some tensors. Shapes, dtypes and strides stay as they are.

    A tensor that is passed twice stays one tensor, and takes the last values given for it.
    """
    new_tensors: dict[object, Tensor] = {}
    result = dict(arguments)
    for name, value in values.items():
        if isinstance(value, Mapping):
            result[name] = replaced(arguments[name], value)
        elif isinstance(value, Tensor):
            new_tensors[_view_of(arguments[name])] = _laid_out_like(arguments[name], value)
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            result[name] = new_tensors.get(_view_of(value), value)
    return result


def _laid_out_like(model: Tensor, values: Tensor) -> Tensor:
    if model.is_contiguous() and values.is_contiguous():
        return span(values.to(model.dtype)).as_strided(model.shape, model.stride())
    tensor = torch.zeros_like(span(model)).as_strided(model.shape, model.stride())
    # An expanded axis has memory for its first entry only.
    stored = tuple(slice(None) if stride else slice(1) for stride in model.stride())
    tensor[stored] = values[stored].to(model.dtype)
    return tensor


def repeated(pool: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a tensor of `shape` that repeats the values of `pool`. This is far faster than drawing them."""
    count = math.prod(shape)
    whole, rest = divmod(count, pool.numel())
    return torch.cat([pool.flatten()] * whole + [pool.flatten()[:rest]]).view(tuple(shape))


def checksum(value: Any) -> int:
    """A CRC of a tensor's bytes and layout, or of every value in an argument set."""
    if isinstance(value, Mapping):
        return checksum(sorted((name, checksum(item)) for name, item in value.items()))
    if not isinstance(value, Tensor):
        return zlib.crc32(repr(value).encode())
    data = span(value).resolve_conj().resolve_neg().cpu().view(torch.uint8).numpy().data
    return zlib.crc32(data, checksum((value.dtype, value.shape, value.stride())))


def held_bytes(value: Any) -> int:
    """The memory that `copied` takes."""
    if isinstance(value, Mapping):
        return sum(map(held_bytes, {id(item): item for item in value.values()}.values()))
    return span(value).nbytes if isinstance(value, Tensor) else 0


def _view_of(tensor: Tensor) -> object:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
