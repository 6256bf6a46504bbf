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
    """Loads as a flat tensor of bytes."""

    def __init__(self, content: torch.Tensor, owner: Any) -> None:
        self._content, self._owner = content, owner

    def __reduce__(self) -> tuple[Any, ...]:
        return _saved(self._content)


Buffers = dict[tuple[str, int, int], Buffer]
"""One pickle's buffers, by their device, address and size."""


def require_plain_format(tensor: torch.Tensor) -> None:
    if (
        tensor.device.type == "npu"
        and sys.modules["torch_npu"].get_npu_format(tensor) not in _PLAIN_NPU_FORMATS
    ):
        raise TypeError("a tensor in one of the NPU's private formats cannot be copied")


def array_recipe(value: Any, buffers: Buffers) -> tuple[Any, ...] | None:
    if type(value) is torch.Tensor:
        return _for_tensor(value, buffers)
    is_plain_array = type(value) is np.ndarray and value.size and not value.dtype.hasobject
    return _for_array(value, buffers) if is_plain_array else None


def _for_tensor(tensor: torch.Tensor, buffers: Buffers) -> tuple[Any, ...]:
    require_plain_format(tensor)
    is_special = (
        tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or tensor.is_nested or vars(tensor)
    )
    if is_special or tensor.layout != torch.strided or tensor.is_meta or not tensor.numel():
        return _saved(tensor)
    storage = tensor.untyped_storage()
    if (key := (str(tensor.device), storage.data_ptr(), storage.nbytes())) not in buffers:
        buffers[key] = Buffer(torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage), tensor)
    view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return _tensor_in, (buffers[key], tensor.dtype, view, tensor.requires_grad)


def _for_array(array: np.ndarray, buffers: Buffers) -> tuple[Any, ...]:
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if isinstance(owner.base, torch.Tensor):
        start, size = owner.base.untyped_storage().data_ptr(), owner.base.untyped_storage().nbytes()
    else:
        reaches = [(length - 1) * step for length, step in zip(owner.shape, owner.strides, strict=True)]
        start = owner.ctypes.data + sum(reach for reach in reaches if reach < 0)
        size = sum(map(abs, reaches)) + owner.itemsize
    if (key := ("cpu", start, size)) not in buffers:
        content = torch.frombuffer((ctypes.c_char * size).from_address(start), dtype=torch.uint8)
        buffers[key] = Buffer(content, owner)
    view = array.ctypes.data - start, array.shape, array.strides
    return _array_in, (buffers[key], array.dtype, view, array.flags.writeable)


def _saved(tensor: torch.Tensor) -> tuple[Any, ...]:
    # Pickled directly, the newer dtypes such as float8 do not load.
    torch.save(tensor, stream := io.BytesIO())
    return _loaded, (stream.getvalue(),)


def _loaded(saved: bytes) -> torch.Tensor:
    return torch.load(io.BytesIO(saved), weights_only=False)


def _tensor_in(buffer: torch.Tensor, dtype: torch.dtype, view: Any, requires_grad: bool) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device=buffer.device).set_(buffer.untyped_storage(), *view)
    return tensor.requires_grad_(requires_grad)


def _array_in(buffer: torch.Tensor, dtype: np.dtype, view: Any, is_writeable: bool) -> np.ndarray:
    offset, shape, strides = view
    array: np.ndarray = np.ndarray(shape, dtype, buffer.numpy().data, offset, strides)
    array.flags.writeable = is_writeable
    return array
