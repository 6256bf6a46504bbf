"""Live captures on the CPU, and reading calls from real tables."""

import functools
import json
import math
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.devices import find_device
from perfkit.devices.markers import CLOSING, LEAD_IN, OPENING, Markers
from perfkit.profiles.copies import read_copies
from perfkit.profiles.summary import busy_us, launches
from perfkit.profiles.traces import read_trace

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


def test_the_overlap_in_a_real_capture(shared):
    kernels = pk.read_profile(shared / "profiles/app-910b-l0-pypto").kernels
    assert kernels["duration_us"].sum() / busy_us(kernels.to_dict("records")) == pytest.approx(
        2.27, abs=0.005
    )


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20)), max_size=8))
def test_busy_time_is_the_microseconds_in_which_a_kernel_ran(intervals):
    kernels = [
        {"start_ns": 1780295077845342431 + 1000 * start, "duration_us": length} for start, length in intervals
    ]
    ticks = {tick for start, length in intervals for tick in range(start, start + length)}
    assert busy_us(kernels) == len(ticks)


def test_a_kernel_without_a_duration_gives_no_time():
    kernels = [{"start_ns": start, "duration_us": length} for start, length in enumerate([5, math.nan, 1])]
    assert math.isnan(busy_us(kernels))


def test_real_tables_of_tasks_have_no_copies_until_a_task_is_one(shared, tmp_path):
    paths = sorted(shared.glob("profiles/**/task_time_*.csv"))
    assert [len(read_copies(path)) for path in paths] == [0] * 5
    real = next(path for path in paths if "cann91" in str(path)).read_text()
    (tmp_path / "tasks.csv").write_text(real.replace("AI_VECTOR_CORE", "SDMA_SQE", 1))
    copies = read_copies(tmp_path / "tasks.csv")
    assert copies[["start_ns", "duration_us"]].to_dict("records") == [
        {"start_ns": 1780295077845035330, "duration_us": 2.7}
    ]
    (tmp_path / "tasks.csv").write_text(real.replace("kernel_type", "type"))
    with pytest.raises(pk.CaptureError, match="kernel_type"):
        read_copies(tmp_path / "tasks.csv")


@given(st.lists(st.integers(0, 3), max_size=4), st.integers(1, 2), st.data())
def test_real_rows_are_split_into_their_calls_or_refused(shared, lengths, marker_rows, data):
    real = real_kernels(shared)
    shapes, expected = [LEAD_IN], []
    for length in [0, *lengths]:
        shapes += [OPENING] * marker_rows
        expected.append(list(range(len(shapes), len(shapes) + length)))
        shapes += [None] * length + [CLOSING] * marker_rows + [None]
    kernels = real.iloc[: len(shapes)].assign(duration_us=range(len(shapes)))
    is_marker = [shape is not None for shape in shapes]
    kernels.loc[is_marker, "input_shapes"] = [str(shape) for shape in shapes if shape]
    kernels.loc[is_marker, "input_dtypes"] = "int32"
    markers = Markers(find_device("cpu"))
    markers.calls = len(lengths)
    calls = markers.split(kernels.sample(frac=1, random_state=0))
    assert [[kernel["duration_us"] for kernel in call] for call in calls] == expected[1:]
    if lengths:
        lost = data.draw(st.sampled_from([row for row, shape in enumerate(shapes) if shape and row]))
        with pytest.raises(pk.CaptureError, match="marker kernels"):
            markers.split(kernels.drop(index=lost))


@functools.cache
def real_kernels(shared):
    kernels = pk.read_profile(shared / "profiles/torch-910b-level1-cnn").kernels
    return launches(kernels).sort_values("start_ns", ignore_index=True)
