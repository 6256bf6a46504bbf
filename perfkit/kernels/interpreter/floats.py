"""Corrections for bfloat16 and fp8.

NumPy has neither, so Triton's interpreter holds their bits as integers. It then computes with those integers,
and truncates where a device rounds. Here each operation is done in float32, and its result is rounded.

A function that takes `original` replaces a method of the interpreter, and `original` is that method.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

Method = Callable[..., Any]

_HELD_AS_BITS = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
_FLOATS = _HELD_AS_BITS | {"fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}


def _is_held_as_bits(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name in _HELD_AS_BITS


def _widened(value: Any) -> Any:
    """Return a bfloat16 or fp8 handle as float32, and any other value as it is."""
    if not _is_held_as_bits(value):
        return value
    bits = torch.from_numpy(np.array(value.data))
    return TensorHandle(bits.view(_HELD_AS_BITS[value.dtype.scalar.name]).float().numpy(), tl.float32)


def _rounded(values: np.ndarray, dtype: Any, towards_zero: bool = False) -> Any:
    """Return a handle with the values in a floating-point dtype."""
    exact, torch_dtype = torch.from_numpy(np.array(values, np.float64)), _FLOATS[dtype.name]
    if torch_dtype.itemsize == 1:
        # Triton's casts to fp8 saturate.
        exact = exact.clamp(torch.finfo(torch_dtype).min, torch.finfo(torch_dtype).max)
    nearest = exact.to(torch_dtype)
    bits = nearest.view(getattr(torch, f"uint{dtype.primitive_bitwidth}")).numpy()
    if towards_zero:
        bits -= (nearest.double().abs() > exact.abs()).numpy()
    return TensorHandle(bits if dtype.name in _HELD_AS_BITS else nearest.numpy(), dtype)


def compute(original: Method, builder: Any, *operands: Any) -> Any:
    """Do an elementwise operation, whose operands all have one dtype."""
    result = original(builder, *map(_widened, operands))
    if result.data.dtype == bool:
        # The interpreter labels a comparison with the dtype of its operands.
        return TensorHandle(result.data, tl.int1)
    return _rounded(result.data, operands[0].dtype.scalar) if _is_held_as_bits(operands[0]) else result


def fused_multiply_add(original: Method, builder: Any, *operands: Any) -> Any:
    """The interpreter would round the product too, in every dtype."""
    left, right, added = (_widened(operand).data.astype(np.float64) for operand in operands)
    return _rounded(left * right + added, operands[2].dtype.scalar)


def dot(original: Method, builder: Any, *operands: Any) -> Any:
    return original(builder, *map(_widened, operands))


def cast(original: Method, builder: Any, source: Any, to: Any) -> Any:
    if to.scalar.name in _HELD_AS_BITS:
        return _rounded(_widened(source).data, to.scalar)
    return original(builder, _widened(source), to)


def cast_with_rounding(original: Method, builder: Any, source: Any, to: Any, rounding: Any) -> Any:
    if not {source.dtype.scalar.name, to.scalar.name} <= _FLOATS.keys():
        raise NotImplementedError(f"the interpreter cannot cast {source.dtype.scalar} to {to.scalar}")
    return _rounded(_widened(source).data, to.scalar, towards_zero=getattr(rounding, "name", "") == "RTZ")


def bfloat16_constant(original: None, builder: Any, value: float) -> Any:
    return _rounded(np.array([value]), tl.bfloat16)


def reduce_or_scan(original: Method, operation: Any, tensor: Any, *arguments: Any, **keywords: Any) -> Any:
    """Do a sum, product, minimum or maximum. NumPy would add float16 rows one by one, and lose too much."""
    dtype = tensor.dtype
    if dtype.name not in (*_HELD_AS_BITS, "fp16"):
        return original(operation, tensor, *arguments, **keywords)
    wide = operation.to_tensor(_widened(tensor.handle).data, tl.float32)
    results = original(operation, wide, *arguments, **keywords)

    def narrowed(result: Any) -> Any:
        if result.dtype != tl.float32:
            return result
        result_type = tl.block_type(dtype, result.type.shape) if result.type.is_block() else dtype
        return tl.tensor(_rounded(result.handle.data, dtype), result_type)

    return type(results)(map(narrowed, results)) if isinstance(results, tuple | list) else narrowed(results)


def atomic(original: Method, builder: Any, operation: Any, pointers: Any, values: Any, *rest: Any) -> Any:
    if not _is_held_as_bits(values):
        return original(builder, operation, pointers, values, *rest)
    if operation.name != "FADD":
        raise NotImplementedError(f"the interpreter has no atomic {operation.name} for {values.dtype}")
    before = np.zeros_like(values.data)
    # One at a time, because an address may come twice.
    for index in zip(*np.nonzero(rest[0].data), strict=True):
        pointer = TensorHandle(np.array([pointers.data[index]]), pointers.dtype)
        old = builder.create_load(pointer, None, None, False)
        new = builder.create_fadd(old, TensorHandle(np.array([values.data[index]]), values.dtype))
        builder.create_store(pointer, new, None, None)
        before[index] = old.data[0]
    return TensorHandle(before, values.dtype)


def refuse_nan_padding(original: Method, builder: Any, block: Any, *arguments: Any, **keywords: Any) -> Any:
    """Load through a block pointer or a tensor descriptor. The interpreter would pad with 0 for NaN."""
    options = getattr(block, "padding", None), *arguments
    has_nan = any(getattr(option, "name", "") == "PAD_NAN" for option in options)
    if has_nan and (dtype := block.base.get_element_ty()).name in _HELD_AS_BITS:
        raise NotImplementedError(f"the interpreter cannot pad {dtype} with NaN")
    return original(builder, block, *arguments, **keywords)
