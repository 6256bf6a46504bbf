"""Run with the real torch_npu wheel on the path: perfkit's calls must bind to its signatures and schemas."""

import inspect
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch_npu

import perfkit as pk
from perfkit.checkup.doctor import examine
from perfkit.core.registry import find_kernel
from perfkit.core.tensors import copied
from perfkit.devices.npu import Npu
from perfkit.errors import Unavailable
from perfkit.operators.batch.quant import HIFLOAT8_NAMES
from perfkit.profiles.passes import GROUPS
from perfkit.snapshot.torch_settings import TorchSettings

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


def call(case, **more):
    inputs = case.check_inputs(case.inputs() | more)
    result = find_kernel(type(case), "vendor", "npu", case.op).at_default_tiling(**copied(inputs, "meta"))
    found = [(tensor.shape, tensor.dtype) for tensor in (result if isinstance(result, tuple) else [result])]
    assert found == [(output.shape, output.dtype) for output in case.checker(inputs).outputs], (case, found)


call(pk.Polar((3, 1), (5,)))
call(pk.Polar((3, 1), (5,), preallocate=True))
sizes = {"q_len": (2, 1), "kv_len": 200, "heads": 8}
for case in pk.grid(pk.Pipeline, **sizes, quant=[None, "int8"]):
    call(case)
for query, key in [("BSND", "BSND"), ("BSND", "PA_BSND"), ("TND", "TND"), ("TND", "PA_BSND")]:
    laid_out = sizes | {"layout_query": query, "layout_kv": key}
    for case_type in (pk.Indexer, pk.SparseAttention):
        for case in pk.grid(case_type, **laid_out, quant=[None, "int8", "fp8", "hifloat8"]):
            call(case)
    call(pk.SparseAttention(**laid_out), sinks=torch.zeros(8))
    if key != "PA_BSND":
        call(pk.Indexer(**laid_out), return_value=True)
        call(pk.SparseAttention(**laid_out), return_softmax_lse=True)

for case in pk.grid(pk.DenseAttention, q_len=[1, (2, 1)], kv_len=200, heads=8, dtype=["bfloat16", "float16"]):
    call(case)
# `call` would also pass if an argument at its default had another name, or another default, in the wheel.
schema = torch.ops.npu.npu_fused_infer_attention_score_v2.default._schema
defaults = {argument.name: argument.default_value for argument in schema.arguments}
assert case.operator.defaults.items() <= defaults.items()

# This release has sinks for plain attention only.
with pytest.raises(Unavailable, match=r"torch_npu 2.13.0.* has no argument sinks"):
    call(pk.SparseAttention(**sizes, quant="int8"), sinks=torch.zeros(8))

states = {check.subject: check.state for check in examine()}
assert {state for subject, state in states.items() if "npu_" in subject or subject == "torch_npu"} == {"ok"}
assert states["npu"] == "missing"
assert Npu("npu", 0).software()["torch_npu_version"].startswith("2.13.0")
properties = dir(torch_npu._C._NPUDeviceProperties)
assert {"name", "cube_core_num", "vector_core_num", "L2_cache_size"} <= set(properties), properties

# A variant gets the caller's options, and the worker gets its own back. Setting them needs no device.
torch_settings, npu = TorchSettings(), torch_npu.npu
before = torch_settings.read()
npu.set_compile_mode(jit_compile=True)
npu.set_option({"ACL_PRECISION_MODE": "must_keep_origin_dtype"})
npu.config.allow_internal_format, npu.matmul.allow_hf32, npu.conv.allow_hf32 = True, True, False
npu.set_task_queue_enable(2)
torch.set_autocast_enabled("npu", True)
callers = torch_settings.read()
assert len(torch_settings.differences(callers, before)) == 7
for wanted, is_set in ((before, False), (callers, True)):
    torch_settings.update(wanted, torch_settings.read())
    assert (npu.matmul.allow_hf32, npu.get_task_queue_enable() == 2) == (is_set, is_set)
    assert torch_settings.read() == wanted
inspect.signature(npu.set_stream_limit).bind("stream", 1, 2)
inspect.signature(npu.get_stream_limit).bind("stream")


class Stream:
    """The real class needs a device."""

    stream_id, device_index, device_type = 5, 0, 20


def limits_around_a_call(case, own_limits):
    """Run the wheel's three functions on a table in place of the runtime. Type 0 is cube, and 1 is vector."""
    limits, seen = dict(own_limits), []
    runtime = {
        "_npu_set_stream_res_limit": lambda type, value, **_: limits.update({type: value}),
        "_npu_get_stream_res_limit": lambda type, **_: limits.get(type, (24, 48)[type]),
        "_npu_reset_stream_res_limit": lambda **_: limits.clear(),
    }
    chip = SimpleNamespace(name="Ascend910B1", cube_core_num=24, vector_core_num=48)
    with (
        mock.patch.multiple(torch_npu._C, **runtime),
        mock.patch.multiple(npu, Stream=Stream, _lazy_init=mock.DEFAULT, device=mock.DEFAULT),
        mock.patch.object(npu, "current_stream", autospec=True, return_value=Stream()),
        mock.patch.object(npu, "get_device_properties", autospec=True, return_value=chip),
    ):
        limit = find_kernel(type(case), "vendor", "npu", case.op).tiling(cores=10)
        limit.around(
            lambda: seen.extend([dict(limits), torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT")]),
            case.op,
            case.outline(),
        )()
    return [*seen, limits]


for wanted in (before, callers):
    torch_settings.update(wanted, torch_settings.read())
    for own in ({}, {0: 4, 1: 8}):
        assert limits_around_a_call(pk.Indexer(kv_len=9), own) == [{0: 10, 1: 20}, b"disable", own]
    assert limits_around_a_call(pk.Polar(8, 8), {}) == [{1: 10}, b"disable", {}]
    assert torch_settings.read() == wanted
print("bound")
