"""Live captures: for real on the CPU, and through a stand-in profiler for the NPU's path."""

import dataclasses
import itertools
import json
import sys
import time
import types

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.devices import capture, cpu, npu
from perfkit.profiles.summary import busy_us
from perfkit.profiles.traces import read_trace
from perfkit.workers import worker
from tests.doubles import torch_npu_profiler

CASE = pk.Polar((64, 8), (8,))


def sweep(variants, isolate=False, **options):
    return pk.sweep(CASE, variants, "cpu", isolate=isolate, progress=False, **options).set_index("variant")


def test_a_cpu_capture_lists_outermost_operators_and_numba_kernels(tmp_path):
    matrix, inputs = torch.ones(8, 16), CASE.inputs()
    with pk.profile("cpu", keep=tmp_path) as live, torch.profiler.record_function("a range of the user's"):
        torch.nn.functional.linear(matrix, matrix)
        pk.ops.polar(**inputs)
    first = live.kernels.iloc[0]
    assert first[["name", "input_shapes", "input_dtypes", "device"]].tolist() == [
        "aten::linear",
        "8,16;8,16",
        "float32;float32",
        "cpu",
    ]
    assert abs(first["start_ns"] - time.time_ns()) < 3600e9
    assert "perfkit::polar_simd" in set(live.summary()["op"])
    assert not {"aten::mm", "a range of the user's"} & set(live.kernels["name"])
    assert "cpu has no pipe counters" in set(live.diagnose()["evidence"])
    assert list(tmp_path.glob("*/trace.json"))


def test_a_block_that_raises_or_does_nothing():
    with pytest.raises(ZeroDivisionError), pk.profile("cpu") as failed:
        _ = 1 / 0
    with pytest.raises(pk.CaptureError, match="no result"):
        _ = failed.kernels
    with pk.profile("cpu") as idle:
        pass
    assert idle.diagnose()["limit"].tolist() == ["no kernel ran"]


def test_captures_do_not_nest():
    with pk.profile("cpu"):
        with pytest.raises(pk.CaptureError, match="nested"), pk.profile("cpu"):
            pass
        row = sweep("vendor", counters="pipe", effort=pk.Effort(max_rounds=1)).iloc[0]
    assert "nested" in row["reason"]


def test_counters_on_the_cpu_name_each_calls_kernels_without_the_flush():
    results = sweep(
        ["vendor", "reference", "simd"], True, counters=["pipe", "memory"], effort=pk.Effort(max_rounds=2)
    )
    assert results["kernels"]["vendor"] == ("aten::polar",)
    assert results["kernels"]["reference"] == (
        "aten::cos",
        "aten::mul",
        "aten::sin",
        "aten::mul",
        "aten::complex",
    )
    assert "perfkit::polar_simd" in results["kernels"]["simd"]
    assert set(results["timer"]) == {"wall"}


def test_a_cuda_trace_gives_kernels_the_shapes_of_their_operator(tmp_path):
    shapes = {"Input Dims": [[4, 2], []], "Input type": ["c10::BFloat16", "Scalar"]}
    events = [
        {"cat": "cpu_op", "name": "aten::add", "ts": 1, "dur": 9, "args": {"External id": 7, **shapes}},
        {
            "cat": "kernel",
            "name": "add_kernel",
            "ts": 5.125,
            "dur": 2.5,
            "args": {"External id": 7, "device": 1, "stream": 3},
        },
        {"cat": "kernel", "name": "triton_kernel", "ts": 9, "dur": 1, "args": {"device": 1, "stream": 3}},
    ]
    trace = {
        "baseTimeNanoseconds": 10**18,
        "traceEvents": [event | {"ph": "X", "tid": 1} for event in events],
    }
    (tmp_path / "trace.json").write_text(json.dumps(trace))
    kernels = read_trace(tmp_path / "trace.json", "cuda:1")
    found = kernels.iloc[0][["type", "start_ns", "duration_us", "input_shapes", "input_dtypes"]].tolist()
    assert found == ["aten::add", 10**18 + 5125, 2.5, "4,2", "bfloat16"]
    assert kernels["type"].isna().tolist() == [False, True]


class HostNpu(cpu.Cpu):
    """The NPU's timers and profiler hook, on host tensors."""

    timers, has_counters = npu.Npu.timers, npu.Npu.has_counters
    recording, read_recording = npu.Npu.recording, npu.Npu.read_recording
    cache_bytes = 1024


@pytest.fixture
def profiler(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", types.SimpleNamespace(profiler=torch_npu_profiler))
    monkeypatch.setattr(npu.shutil, "which", lambda name: name)
    monkeypatch.setattr(torch_npu_profiler, "exports", [])
    monkeypatch.setattr(torch_npu_profiler, "lost", set())
    monkeypatch.setattr(torch_npu_profiler, "lost_at_start", [])
    for module in (capture, worker):
        monkeypatch.setattr(module, "find_device", lambda *_: HostNpu())
    return torch_npu_profiler


def summing(abs, angle):
    """Its own sum is the same kernel as the cache flush."""
    abs.sum()
    return torch.polar(abs.double().float(), angle)


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_kernel_time_is_each_calls_own_kernels_from_one_export(profiler, cache):
    out = torch.empty(CASE.shape, dtype=torch.complex64)
    on_host = out.numpy()

    def on_the_host(abs, angle):
        abs, angle = np.float64(abs.tolist()), np.float64(angle.tolist())
        on_host[:] = abs * np.exp(1j * angle)
        return out

    variants = [
        "vendor",
        pk.register(pk.Polar, "summing", summing),
        pk.register(pk.Polar, "idle", on_the_host),
    ]
    results = sweep(variants, cache=cache)
    assert results["time_us"].fillna(-1).tolist() == [30, 500 + 4 + 4 + 30, -1]
    assert results["kernels"]["summing"] == ("aclnn_sum", "aclnn__to_copy", "aclnn__to_copy", "aclnn_polar")
    assert results["main_kernel_us"].tolist()[:2] == [30, 500]
    assert (results["status"]["idle"], set(results["timer"])) == ("skipped", {"kernel"})
    assert "launched no kernel" in results["reason"]["idle"]
    assert (len(results["samples_us"]["vendor"]), profiler.exports) == (20, [None])


def test_counter_groups_are_extra_passes_merged_into_the_row(profiler):
    row = sweep("vendor", counters=["pipe", "memory"]).iloc[0]
    assert row[["main_kernel", "aiv_vec_ratio", "aiv_ub_read_bw_gib_per_s"]].tolist() == [
        "aclnn_polar",
        0.3,
        0.3,
    ]
    assert profiler.exports == [None, "PipeUtilization", "Memory"]


@pytest.mark.parametrize("survives", [10, 11])
def test_a_call_that_raises_in_a_capture_costs_only_its_own_row(profiler, survives):
    count = itertools.count()
    pk.register(
        pk.Polar, "flaky", lambda **inputs: torch.polar(**inputs) if next(count) < survives else 1 / 0
    )
    results = sweep(["flaky", "vendor"], cache="warm")
    assert (results["status"].tolist(), results["time_us"]["vendor"]) == (["failed", "ok"], 30)


@pytest.mark.parametrize(("lost", "words"), [("all", "left no kernel table"), ("neg_", "marker kernels")])
def test_a_bad_capture_gives_no_time(profiler, lost, words):
    profiler.lost.add(lost)
    row = sweep("vendor").iloc[0]
    assert (row["status"], row["samples_us"]) == ("failed", [])
    assert words in row["reason"]
    assert ("[ERROR] Export failed" in row["reason"], len(profiler.exports)) == (lost == "all", 3)


@pytest.mark.parametrize(("lost_rows", "exports"), [([4, 4], 2), ([0, 30, 30], 4)])
def test_lost_launches_cost_no_round(profiler, lost_rows, exports):
    profiler.lost_at_start += lost_rows
    row = sweep("vendor", effort=pk.Effort(min_rounds=40)).iloc[0]
    assert (row["samples_us"], len(profiler.exports)) == ([30] * 40, exports)


def test_kernels_on_several_streams_count_once(profiler, monkeypatch):
    # The stand-in starts a kernel every 1000 µs, so this one runs beside the three after it.
    monkeypatch.setitem(profiler.DURATIONS_US, "sum", 3010)
    assert sweep(summing)["time_us"].tolist() == [3000 + 30]


def test_the_overlap_in_a_real_capture(shared):
    kernels = pk.read_profile(shared / "profiles/app-910b-l0-pypto").kernels
    assert kernels["duration_us"].sum() / busy_us(kernels) == pytest.approx(2.27, abs=0.005)


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20)), max_size=8))
def test_busy_time_is_the_microseconds_in_which_a_kernel_ran(intervals):
    rows = [(1780295077845342431 + 1000 * start, float(length)) for start, length in intervals]
    ticks = {tick for start, length in intervals for tick in range(start, start + length)}
    assert busy_us(pd.DataFrame(rows, columns=["start_ns", "duration_us"])) == len(ticks)


def test_captures_grow_once_a_slow_variant_has_left(profiler, monkeypatch):
    def slow(abs, angle):
        return torch.polar(abs, angle)

    real_mark, real_check = worker.Worker.mark, worker.Worker.check
    # The first variant takes 3 s a call, by the warm-up and by the budget.
    monkeypatch.setattr(
        worker.Worker, "mark", lambda self, job: real_mark(self, job)._replace(spent_s=3 * (job.variant == 1))
    )
    monkeypatch.setattr(
        worker.Worker,
        "check",
        lambda self, job, warm: dataclasses.replace(
            real_check(self, job, warm), call_us=3e6 * (job.variant == 1)
        ),
    )
    results = sweep([slow, "vendor"], effort=pk.Effort(min_rounds=47))
    assert (results["samples_us"].map(len).tolist(), len(profiler.exports)) == ([7, 47], 7 + 2)


def test_a_tuning_races_by_kernel_time_with_one_export_for_each_race(profiler):
    def summing_again(abs, angle, tiling):
        for _ in range(tiling.sums):
            abs.sum()
        return torch.polar(abs, angle)

    tiling = dataclasses.make_dataclass("Sums", [("sums", int, pk.knob(range(4), 2))])
    variant = pk.register(pk.Polar, "mine", summing_again, tiling)
    tuning = pk.tune(CASE, variant, "cpu", budget_s=600, isolate=False, progress=False)
    assert (tuning.best.tiling, tuning.speedup) == ({"sums": 0}, pytest.approx(1030 / 30))
    assert len(profiler.exports) == tuning.trials["run"].nunique() == 4


def test_a_block_takes_one_group_and_a_function_several(profiler):
    inputs = CASE.inputs()
    with pk.profile() as live:
        torch.polar(**inputs)
    assert live.kernels[["type", "duration_us", "aiv_vec_ratio"]].to_numpy().tolist() == [["polar", 30, 0.3]]
    both = pk.profile(counters=["pipe", "memory"])
    with pytest.raises(pk.ContractError, match=r"\.run\(function\)"), both:
        pass
    assert both.run(lambda: torch.polar(**inputs)).kernels["aiv_ub_read_bw_gib_per_s"].tolist() == [0.3]
