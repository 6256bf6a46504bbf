"""Copies and checksums of whole argument sets."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from perfkit.specs.rules import Arguments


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
