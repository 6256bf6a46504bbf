"""Triton's interpreter in place of a device, tiled as for a real chip."""

import importlib
import os
from functools import partial
from unittest import mock

import pytest

import perfkit as pk
from perfkit.chips import Family
from perfkit.core.registry import built_in_case_types, find_kernel
from perfkit.core.variant import as_variant
from perfkit.kernels.triton.target import Target, aiming_at
from perfkit.workers.interpreter import launch_step

# Triton reads this as it defines or runs a kernel. Other tests' child processes must not inherit it.
interpreting = partial(mock.patch.dict, os.environ, TRITON_INTERPRET="1")
with interpreting():
    if not os.environ.get("CI"):
        pytest.importorskip("triton", "3.7", "needs stock Triton, which `make test` puts in .venv")
    tl, interpreter = map(importlib.import_module, ("triton.language", "triton.runtime.interpreter"))
    Launches = importlib.import_module("perfkit.kernels.interpreter.launching").Launches
    for module in ("polar", "indexer", "attention"):
        importlib.import_module(f"perfkit.operators.{module}.triton_kernel")


def run(step):
    with interpreting(), Launches().interpreted():
        launch_step(step)


A2 = Target("Ascend910B4", Family.A2_A3, 3, 6, run)
A5 = Target("Ascend950PR_9589", Family.ASCEND_950, 4, 8, run)
GPU = Target("H100", None, 5, 40, run, shared_bytes=232448, has_fp8=True)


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
    with aiming_at(target), Launches().interpreted():
        return kernel.launch(variant, op, arguments).function(**arguments)


def check(case: pk.Case, variant, target):
    inputs = case.inputs()
    return case.check(inputs, interpret(case.op, inputs, variant, target))
