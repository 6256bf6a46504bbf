"""Triton's interpreter in place of a device, tiled as for a real chip."""

import importlib
import os
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

import perfkit as pk
from perfkit.chips import Family
from perfkit.core.registry import built_in_case_types, find_kernel
from perfkit.core.variant import as_variant
from perfkit.kernels.triton.target import Target, aiming_at

# Triton reads this as it defines or runs a kernel. Other tests' child processes must not inherit it.
interpreting = partial(mock.patch.dict, os.environ, TRITON_INTERPRET="1")
with interpreting():
    if not os.environ.get("CI"):
        pytest.importorskip("triton", "3.7", "needs stock Triton, which `make test` puts in .venv")
    tl, interpreter = map(importlib.import_module, ("triton.language", "triton.runtime.interpreter"))
    for module in ("polar", "indexer", "attention"):
        importlib.import_module(f"perfkit.operators.{module}.triton_kernel")


def widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def dot(builder, left, right, *rest, original=interpreter.InterpreterBuilder.create_dot):
    """The interpreter would multiply bfloat16's bits as integers."""
    return original(builder, widened(left), widened(right), *rest)


def cast(builder, source, to, original=interpreter.InterpreterBuilder.cast_impl):
    """The interpreter would truncate to bfloat16, where a device rounds."""
    if to.scalar == tl.bfloat16:
        rounded = torch.from_numpy(source.data.astype(np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
    return original(builder, widened(source), to)


def run(step):
    with ExitStack() as stack, interpreting(), np.errstate(all="ignore"):
        for name, fixed in (("create_dot", dot), ("cast_impl", cast)):
            stack.enter_context(mock.patch.object(interpreter.InterpreterBuilder, name, fixed))
        step.function()[(step.programs,)](**step.arguments)


A2 = Target("Ascend910B4", Family.A2_A3, 3, 6, run)
A5 = Target("Ascend950PR_9589", Family.ASCEND_950, 4, 8, run)
GPU = Target("H100", None, 5, 40, run, shared_bytes=232448, has_fp8=True)


@contextmanager
def poisoned_memory():
    """New tensors hold NaN or the largest integer, so that what a kernel leaves unwritten cannot pass."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def interpret(op, arguments, variant, target):
    """What `pk.ops` would return on that target."""
    ((case_type, operator),) = [
        (case_type, operator)
        for case_type in built_in_case_types()
        for operator in case_type.operators
        if operator.name == op
    ]
    variant, arguments = as_variant(variant, op), operator.check(arguments)
    kernel = find_kernel(case_type, variant.name, "npu" if target.is_npu else "cuda", op)
    with aiming_at(target), poisoned_memory():
        return kernel.launch(variant, op, arguments).function(**arguments)


def check(case: pk.Case, variant, target):
    inputs = case.inputs()
    return case.check(inputs, interpret(case.op, inputs, variant, target))
