"""The stand-in board does what a real one does, and the library runs on it."""

import csv
import io
import re
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import pytest
import torch

import perfkit as pk
from tests.doubles.board import ROOT

FEW_ROUNDS = pk.Effort(max_rounds=10)
CASE = pk.Polar((256, 64), (64,))
WHEEL = ROOT / ".venv/npu-wheel"


def captured(work, simplifies=False):
    """Profile with torch_npu alone. Returns the text of each file, by its name without digits."""
    from torch_npu import profiler

    with tempfile.TemporaryDirectory() as folder:
        config = profiler._ExperimentalConfig(profiler.ProfilerLevel.Level1, data_simplification=simplifies)
        with profiler.profile(
            on_trace_ready=profiler.tensorboard_trace_handler(folder), experimental_config=config
        ):
            work()
        return {re.sub(r"_\d.*", "", path.stem): path.read_text() for path in Path(folder).rglob("*.*")}


def table(text):
    return pd.read_csv(io.StringIO(text), keep_default_na=False)


def ten_kernels():
    import torch_npu

    for number in range(10):
        torch_npu.run_for(5, f"kernel{number}")


def test_the_tests_own_process_has_no_npu(board):
    assert board.run(lambda: repr(torch.arange(3, device="npu") * 2)) == "tensor([0, 2, 4], device='npu:0')"
    assert not hasattr(torch, "npu")
    assert "torch_npu" not in sys.modules
    with pytest.raises(RuntimeError, match="same device"):
        board.run(lambda: torch.ones(2, device="npu") + torch.ones(2))


def test_tables_have_real_headers_and_cells(board, shared):
    board.set(lost_launches={0: 0})
    files = board.run(captured, lambda: torch.empty(4, dtype=torch.int32, device="npu").neg_())
    real = shared / "profiles/torch-910b3-cann91-mlp"
    real_header = next(real.rglob("kernel_details.csv")).read_text().splitlines()[0]
    # Only a capture with a schedule has steps.
    assert files["kernel_details"].splitlines()[0] == real_header.removeprefix("Step Id,")
    assert files["task_time"].splitlines()[0] == next(real.rglob("task_time_*")).read_text().splitlines()[0]
    (row,) = csv.DictReader(io.StringIO(files["kernel_details"]))
    assert (row["Input Shapes"], row["Input Data Types"]) == ('"4"', "INT32")
    assert re.fullmatch(r"\d{16}\.\d{3}\t", row["Start Time(us)"])
    assert "Incorrect schedule" in board.printed
    assert board.printed.count("[INFO]") == 3


def test_captures_lose_first_launches_and_are_out_of_order(board):
    board.set(lost_launches={0: 7})
    first, *others = board.run(lambda: [captured(ten_kernels)["kernel_details"] for _ in range(9)])
    assert sorted(table(first)["Name"]) == ["kernel7", "kernel8", "kernel9"]
    assert {len(table(text)) for text in others} == {8, 9, 10}
    assert not table(others[0])["Start Time(us)"].is_monotonic_increasing
    assert table(others[0])["Duration(us)"].nunique() > 3
    assert board.exports == 9


def test_small_copies_and_host_copies_are_only_tasks(board):
    def copies():
        for size in (400_000, 400_001):
            torch.empty(size, dtype=torch.uint8).to("npu").clone()

    board.set(lost_launches={0: 0, 1: 0})
    files = board.run(captured, copies)
    assert table(files["kernel_details"])["Type"].tolist() == ["TensorMove"]
    kinds = table(files["task_time"])["kernel_type"].value_counts()
    assert (kinds["SDMA_SQE"], kinds["PCIE_DMA_SQE"]) == (1, 2)
    assert "task_time" not in board.run(captured, copies, simplifies=True)


def test_overlapping_dropped_and_shapeless_rows(board):
    def work():
        inputs = CASE.inputs("npu")
        for variant in ("vendor", "simd", "simd", "reference"):
            pk.ops.polar(**inputs, variant=variant)

    board.set(overlapping=["polar"], dropped=["sin"], kernel_us={"polar": 100}, noise=0, lost_launches={0: 0})
    rows = table(board.run(captured, work)["kernel_details"])
    polar, triton = rows[rows["Type"] == "Polar"], rows[rows["Type"] == "polar_simd"]
    assert sorted(polar["Stream ID"]) == [42, 43, 46]
    assert polar["Duration(us)"].sum() > 200
    assert set(triton["Input Data Types"]) == {"N/A", "1769422848;65535;INT32"}
    assert {"Cos", "Sin"} & set(rows["Type"]) == {"Cos"}


def test_a_failed_export_leaves_a_log_and_no_table(board):
    board.set(failing_exports=[0])
    failed, passed = board.run(lambda: [captured(ten_kernels) for _ in range(2)])
    assert "kernel_details" not in failed
    assert "[ERROR]" in failed["profiler"]
    assert "kernel_details" in passed


def test_the_export_runs_the_python3_on_the_path(board, tmp_path):
    def with_a_broken_python():
        import os
        from unittest import mock

        with mock.patch.dict(os.environ, PATH=f"{tmp_path}:{os.environ['PATH']}"):
            return captured(ten_kernels)

    (tmp_path / "python3").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "python3").chmod(0o755)
    assert "kernel_details" not in board.run(with_a_broken_python)


def test_a_device_takes_one_capture_at_a_time(board):
    def nested():
        inner = {}
        outer = captured(lambda: inner.update(captured(ten_kernels)))
        return "kernel_details" in inner, "tasks" in outer

    assert board.run(nested) == (False, True)


def test_events_include_launch_gaps_unless_the_device_is_busy(board):
    def timed_us(busy_us, host_s=0.0):
        import torch_npu

        start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
        torch_npu.run_for(busy_us)
        start.record()
        time.sleep(host_s)
        torch_npu.run_for(5)
        end.record()
        was_queued = not start.query()
        torch.npu.synchronize()
        return round(start.elapsed_time(end) * 1e3), was_queued

    board.set(noise=0, launch_us=20)
    assert board.run(timed_us, 1) == (60, False)
    assert board.run(timed_us, 1000) == (5, True)
    assert board.run(timed_us, 1000, host_s=0.005)[0] > 4000


def test_the_hosts_clock_has_the_devices_time_and_not_the_stand_ins(board):
    def elapsed_us(clock, per_us):
        start = getattr(time, clock)()
        torch.empty(2**20, device="npu").sin_()
        torch.npu.synchronize()
        return (getattr(time, clock)() - start) / per_us

    board.set(noise=0, launch_us=20, kernel_us={"sin": 3e6})
    assert board.run(elapsed_us, "perf_counter", 1e-6) == pytest.approx(3e6 + 20, abs=1)
    assert board.run(elapsed_us, "perf_counter_ns", 1e3) == pytest.approx(3e6 + 20, abs=1)


def test_a_graph_runs_only_when_replayed_and_reads_new_values(board):
    def replayed():
        inputs, graph = CASE.inputs("npu"), torch.npu.NPUGraph()
        count = torch.zeros(1, device="npu")
        pk.ops.polar(**inputs, variant="simd")
        with torch.npu.graph(graph):
            results = [pk.ops.polar(**inputs, variant=name) for name in ("vendor", "simd", "reference")]
            count += 1
        assert count.item() == 0
        assert not any(result.cpu().any() for result in results)
        inputs["abs"].mul_(2)
        graph.replay()
        assert count.item() == 1
        for result in results:
            torch.testing.assert_close(result.cpu(), 2 * torch.polar(**CASE.inputs()))
        with pytest.raises(RuntimeError, match="capturing"), torch.npu.graph(torch.npu.NPUGraph()):
            count.item()

    board.run(replayed)


@pytest.mark.skipif(not WHEEL.is_dir(), reason="`make test` fetches the wheel")
def test_the_operators_have_the_wheels_schemas(board):
    def schemas():
        from torch_npu.kernels import SCHEMAS

        return SCHEMAS

    declared = "".join(path.read_text() for path in WHEEL.rglob("*.yaml"))
    assert [name for name, schema in board.run(schemas).items() if name + schema not in declared] == []


def test_a_sweep_finds_the_scripted_times(board):
    board.set(kernel_us={"polar": 30}, noise=0)
    rows = board.run(lambda: pk.sweep(CASE, ["vendor", "simd", "simt"], "npu", effort=FEW_ROUNDS))
    assert set(rows["status"]) == {"ok"}
    assert rows["time_us"][0] == pytest.approx(30)
    assert rows["main_kernel"].tolist()[1:] == ["polar_simd", "polar_simt"]


def test_two_builds_run_in_two_workers(board):
    board.set(kernel_us={"polar": 100})
    builds = [
        pk.Variant(
            "vendor", build=name, label=name, env={"ASCEND_CUSTOM_OPP_PATH": board.package(name, factor)}
        )
        for name, factor in (("simt", 1.0), ("simd", 0.5))
    ]
    rows = board.run(lambda: pk.sweep(CASE, builds, "npu", effort=FEW_ROUNDS))
    assert rows["time_us"].tolist() == pytest.approx([100, 50], rel=0.05)
