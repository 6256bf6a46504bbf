"""Copying tensors and NumPy arrays with their strides, so that views of one buffer still share it."""

import ctypes
import io
import sys
from typing import Any

import numpy as np
import torch

# torch_npu's numbers for NCHW, ND and NCDHW. Saving a tensor of any other format changes its layout.
_PLAIN_NPU_FORMATS = (0, 2, 30)


class Buffer:
    """Unpickles as a flat tensor of bytes. `owner` is kept so that the memory is not freed."""

    def __init__(self, content: torch.Tensor, owner: Any) -> None:
        self._content, self._owner = content, owner

    def __reduce__(self) -> tuple[Any, ...]:
        return _save_recipe(self._content)


Buffers = dict[tuple[str, int, int], Buffer]
"""One pickle's buffers, by their device, address and size."""


def require_plain_format(tensor: torch.Tensor) -> None:
    if (
        tensor.device.type == "npu"
        and sys.modules["torch_npu"].get_npu_format(tensor) not in _PLAIN_NPU_FORMATS
    ):
        raise TypeError("a tensor in one of the NPU's private formats cannot be copied")


def array_recipe(value: Any, buffers: Buffers) -> tuple[Any, ...] | None:
    """Return how to pickle a tensor or an array, or None for any other value."""
    if type(value) is torch.Tensor:
        return _tensor_recipe(value, buffers)
    is_plain_array = type(value) is np.ndarray and value.size and not value.dtype.hasobject
    return _array_recipe(value, buffers) if is_plain_array else None


def _tensor_recipe(tensor: torch.Tensor, buffers: Buffers) -> tuple[Any, ...]:
    require_plain_format(tensor)
    is_special = (
        tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or tensor.is_nested or vars(tensor)
    )
    if is_special or tensor.layout != torch.strided or tensor.is_meta or not tensor.numel():
        return _save_recipe(tensor)
    storage = tensor.untyped_storage()
    if (key := (str(tensor.device), storage.data_ptr(), storage.nbytes())) not in buffers:
        buffers[key] = Buffer(torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage), tensor)
    view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return _tensor_view, (buffers[key], tensor.dtype, view, tensor.requires_grad)


def _array_recipe(array: np.ndarray, buffers: Buffers) -> tuple[Any, ...]:
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if isinstance(owner.base, torch.Tensor):
        storage = owner.base.untyped_storage()
        start, size_bytes = storage.data_ptr(), storage.nbytes()
    else:
        extents = [(length - 1) * stride for length, stride in zip(owner.shape, owner.strides, strict=True)]
        start = owner.ctypes.data + sum(extent for extent in extents if extent < 0)
        size_bytes = sum(map(abs, extents)) + owner.itemsize
    if (key := ("cpu", start, size_bytes)) not in buffers:
        content = torch.frombuffer((ctypes.c_char * size_bytes).from_address(start), dtype=torch.uint8)
        buffers[key] = Buffer(content, owner)
    view = array.ctypes.data - start, array.shape, array.strides
    return _array_view, (buffers[key], array.dtype, view, array.flags.writeable)


def _save_recipe(tensor: torch.Tensor) -> tuple[Any, ...]:
    # torch.save is needed, because a pickled tensor of a newer dtype such as float8 does not load.
    torch.save(tensor, stream := io.BytesIO())
    return _load_tensor, (stream.getvalue(),)


def _load_tensor(saved: bytes) -> torch.Tensor:
    return torch.load(io.BytesIO(saved), weights_only=False)


def _tensor_view(buffer: torch.Tensor, dtype: torch.dtype, view: Any, requires_grad: bool) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device=buffer.device).set_(buffer.untyped_storage(), *view)
    return tensor.requires_grad_(requires_grad)


def _array_view(buffer: torch.Tensor, dtype: np.dtype, view: Any, is_writeable: bool) -> np.ndarray:
    offset, shape, strides = view
    array: np.ndarray = np.ndarray(shape, dtype, buffer.numpy().data, offset, strides)
    array.flags.writeable = is_writeable
    return array
