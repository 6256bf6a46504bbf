"""Copying, refilling and checksumming whole argument sets."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from perfkit.core.rules import Arguments

Path = tuple[Any, ...]
"""The keys and positions that lead to a value in nested dicts, lists and tuples."""

# How many values to draw for `repeated`. A prime, so that no row or tile size repeats with it.
POOL_SIZE = 65521


def span(tensor: Tensor) -> Tensor:
    """Return the memory that a tensor covers, gaps included, as a flat view."""
    last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((last_offset + 1 if tensor.numel() else 0,), (1,))


def same_view(first: Tensor, second: Tensor) -> bool:
    return _view_of(first) == _view_of(second)


def walk(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield a value, and everything in its dicts, lists and tuples, each with its path."""
    yield path, value
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from walk(item, (*path, key))


def tensors_in(value: Any) -> dict[Path, Tensor]:
    return {path: item for path, item in walk(value) if isinstance(item, Tensor)}


def path_name(path: Path) -> str:
    return ".".join(map(str, path))


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return `value` with `function` applied to each tensor in it."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    if isinstance(value, tuple) and tensors_in(value):
        # A named tuple is made with `_make`.
        return getattr(value, "_make", tuple)(map_tensors(function, item) for item in value)
    return value


def copied(arguments: Arguments, device: str | torch.device) -> dict[str, Any]:
    """Return a copy on `device`. Strides stay as they are, and a tensor passed twice stays one tensor."""
    copies: dict[object, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        view = _view_of(tensor)
        if view not in copies:
            copies[view] = span(tensor).to(device, copy=True).as_strided(tensor.shape, tensor.stride())
        return copies[view]

    return map_tensors(copy, arguments)


def replaced(arguments: Arguments, values: Arguments) -> dict[str, Any]:
    """Return `arguments` with new values for some tensors. Shapes, dtypes and strides stay as they are.

    A tensor that is passed twice stays one tensor, and takes the last values given for it.
    """
    old = tensors_in(arguments)
    new = {
        _view_of(old[path]): _laid_out_like(old[path], tensor) for path, tensor in tensors_in(values).items()
    }
    return map_tensors(lambda tensor: new.get(_view_of(tensor), tensor), arguments)


def _laid_out_like(template: Tensor, values: Tensor) -> Tensor:
    if template.is_contiguous() and values.is_contiguous():
        return span(values.to(template.dtype)).as_strided(template.shape, template.stride())
    tensor = torch.zeros_like(span(template)).as_strided(template.shape, template.stride())
    # An expanded axis has memory for its first entry only.
    stored = tuple(slice(None) if stride else slice(1) for stride in template.stride())
    tensor[stored] = values[stored].to(template.dtype)
    return tensor


def repeated(pool: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a tensor of `shape` that repeats the values of `pool`. This is far faster than drawing them."""
    count = math.prod(shape)
    whole, rest = divmod(count, pool.numel())
    return torch.cat([pool.flatten()] * whole + [pool.flatten()[:rest]]).view(tuple(shape))


def checksum(value: Any) -> int:
    """Return a CRC of a tensor's bytes and layout, or of every value in an argument set."""
    if isinstance(value, Mapping):
        return checksum(sorted((name, checksum(item)) for name, item in value.items()))
    if not isinstance(value, Tensor):
        return zlib.crc32(repr(value).encode())
    data = span(value).resolve_conj().resolve_neg().cpu().view(torch.uint8).numpy().data
    return zlib.crc32(data, checksum((value.dtype, value.shape, value.stride())))


def stored_bytes(value: Any) -> int:
    """Return the memory that `copied` takes."""
    return sum({_view_of(tensor): span(tensor).nbytes for tensor in tensors_in(value).values()}.values())


def moved_bytes(value: Any) -> int:
    """Return the bytes of the tensors' elements. An expanded axis or a repeated tensor counts once."""
    total = 0
    for tensor in {_view_of(tensor): tensor for tensor in tensors_in(value).values()}.values():
        total += min(tensor.nbytes, span(tensor).nbytes)
    return total


def _view_of(tensor: Tensor) -> object:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
