"""Run with the real torch_npu wheel on the path: perfkit's calls must bind to its signatures and schemas."""

import inspect
import sys
from pathlib import Path
from unittest import mock

import torch
import torch_npu

import perfkit as pk
from perfkit.devices.npu import Npu
from perfkit.kernels import find_kernel
from perfkit.profiles.passes import GROUPS
from perfkit.specs.quant import HIFLOAT8_NAMES
from perfkit.specs.tensors import copied

assert torch_npu.hifloat8 in HIFLOAT8_NAMES

# Starting a capture needs a device. The configuration, the handler and the constructor are the real ones.
for group in (None, *GROUPS.values()):
    with (
        mock.patch("shutil.which"),
        mock.patch("torch_npu.profiler.profiler_interface._lazy_init"),
        mock.patch.object(Npu, "synchronise"),
        mock.patch.object(torch_npu.profiler.profile, "start", autospec=True) as start,
        mock.patch.object(torch_npu.profiler.profile, "stop"),
        Npu("npu", 0).recording(Path(sys.argv[1]), group),
    ):
        config = start.call_args.args[0].prof_if.experimental_config
        assert config._profiler_level == torch_npu.profiler.ProfilerLevel.Level1
        assert config._aic_metrics == getattr(torch_npu.profiler.AiCMetrics, group or "AiCoreNone")

for name in ("get_device_name", "get_device_properties", "mem_get_info", "synchronize", "device"):
    inspect.signature(getattr(torch.npu, name)).bind(0)

for case_type in (pk.Indexer, pk.SparseAttention):
    for case in pk.grid(
        case_type, q_len=(2, 1), kv_len=200, heads=8, quant=[None, "int8", "fp8", "hifloat8"]
    ):
        inputs = case.operator.check(case.inputs())
        result = find_kernel(case_type, "vendor", "npu", case.op).function(**copied(inputs, "meta"))
        found = [
            (tensor.shape, tensor.dtype) for tensor in (result if isinstance(result, tuple) else [result])
        ]
        assert found == [(output.shape, output.dtype) for output in case.checker(inputs).outputs], (
            case,
            found,
        )
print("bound")
