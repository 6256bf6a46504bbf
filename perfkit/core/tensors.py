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


def bytes_of(tensor: Tensor) -> Tensor:
    """Return the memory that a tensor covers, as a flat view of bytes."""
    return span(tensor).view(torch.uint8)


def write_count(tensor: Tensor) -> int:
    """Return how often torch has written to a tensor. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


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
    """Return a copy on `device`. Strides stay as they are, and tensors that share memory still share it."""
    copies: dict[object, Tensor] = {}
    for group in _memory_groups(arguments):
        for tensor, memory in zip(group, _copied_spans(group, device), strict=True):
            copy = memory.as_strided(tensor.shape, tensor.stride())
            copies[_view_of(tensor)] = copy.requires_grad_(tensor.requires_grad)
    return map_tensors(lambda tensor: copies[_view_of(tensor)], arguments)


def replaced(arguments: Arguments, values: Arguments) -> dict[str, Any]:
    """Return `arguments` with new values for some tensors. Shapes, dtypes and strides stay as they are.

    Memory that several tensors share stays shared, and takes the last values given for it.
    """
    old, given = tensors_in(arguments), tensors_in(values)
    shared = [tensor for group in _memory_groups(arguments) if len(group) > 1 for tensor in group]
    new = dict(zip(map(_view_of, shared), copied({"all": shared}, "cpu")["all"], strict=True))
    shared_views = set(new)
    for path, tensor in given.items():
        view = _view_of(old[path])
        if view in shared_views:
            _write(new[view].detach(), tensor)
        else:
            new[view] = _laid_out_like(old[path], tensor).requires_grad_(old[path].requires_grad)
    return map_tensors(lambda tensor: new.get(_view_of(tensor), tensor), arguments)


def shares_memory(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors are views of one allocation."""
    return first.numel() > 0 and second.numel() > 0 and _storage_of(first) == _storage_of(second)


def _memory_groups(value: Any) -> list[list[Tensor]]:
    """Return the distinct tensors in groups. Those of a group overlap or touch, like the parts of a qkv."""
    distinct = {_view_of(tensor): tensor for tensor in tensors_in(value).values()}
    groups: list[list[Tensor]] = []
    end = 0
    for tensor in sorted(distinct.values(), key=lambda tensor: (_storage_of(tensor), tensor.data_ptr())):
        is_joined = groups and 0 < tensor.data_ptr() <= end and shares_memory(groups[-1][0], tensor)
        if not is_joined:
            groups.append([])
            end = 0
        groups[-1].append(tensor)
        end = max(end, tensor.data_ptr() + span(tensor).nbytes)
    return groups


def _copied_spans(group: Sequence[Tensor], device: str | torch.device) -> list[Tensor]:
    if len(group) == 1:
        return [span(group[0]).to(device, copy=True)]
    starts = [int(tensor.storage_offset()) * tensor.itemsize for tensor in group]
    ends = [start + span(tensor).nbytes for start, tensor in zip(starts, group, strict=True)]
    # Every dtype's elements must stay aligned.
    first = min(starts) // 16 * 16
    storage = torch.empty(0, dtype=torch.uint8, device=group[0].device).set_(group[0].untyped_storage())
    memory = storage[first : max(ends)].to(device, copy=True)
    return [
        memory[start - first : end - first].view(tensor.dtype)
        for tensor, start, end in zip(group, starts, ends, strict=True)
    ]


def _laid_out_like(template: Tensor, values: Tensor) -> Tensor:
    if template.is_contiguous() and values.is_contiguous():
        return span(values.to(template.dtype)).as_strided(template.shape, template.stride())
    tensor = torch.zeros_like(span(template)).as_strided(template.shape, template.stride())
    _write(tensor, values)
    return tensor


def _write(tensor: Tensor, values: Tensor) -> None:
    # An expanded axis has memory for its first entry only.
    stored = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    tensor[stored] = values.detach()[stored].to(tensor.dtype)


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
    return sum(map(_covered_bytes, _memory_groups(value)))


def moved_bytes(value: Any) -> int:
    """Return the bytes of the tensors' elements. Memory that is shared or expanded counts once."""
    return sum(
        min(sum(tensor.nbytes for tensor in group), _covered_bytes(group)) for group in _memory_groups(value)
    )


def _covered_bytes(group: Sequence[Tensor]) -> int:
    return max(tensor.data_ptr() + span(tensor).nbytes for tensor in group) - group[0].data_ptr()


def _storage_of(tensor: Tensor) -> tuple[str, int]:
    return str(tensor.device), tensor.untyped_storage().data_ptr()


def _view_of(tensor: Tensor) -> object:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
