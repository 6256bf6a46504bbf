"""What each of an accelerator's timers counts, and what it refuses. They run on the stand-in board."""

import os
import pickle
import time

import pytest
import torch
from matplotlib.text import Text

import perfkit as pk

TIMERS = ["kernel", "event", "graph"]
FEW = pk.Effort(max_rounds=10)


def sweep(variants, timer, elements=64, **options):
    @pk.operator(reference=lambda x: x * 2)
    def Twice(elements):
        return {"x": torch.randn(elements)}

    return pk.sweep(Twice(elements), variants, "npu", timer=timer, effort=FEW, progress=False, **options)


def one_kernel(x):
    return x * 2


def three_kernels(x):
    return x * 4 * 0.25 * 2


def on_the_host(x):
    time.sleep(0.001)
    return (x.cpu() * 2).to(x.device)


def sleeping(x):
    time.sleep(0.001)
    return x * 2


@pytest.mark.parametrize("cache", ["cold", "warm"])
@pytest.mark.parametrize("timer", TIMERS)
def test_no_timer_counts_the_launch(board, timer, cache):
    board.set(noise=0, launch_us=50, kernel_us={"mul": 5})
    results = board.run(sweep, [one_kernel, three_kernels], timer, cache=cache)
    assert results["time_us"].tolist() == pytest.approx([5, 15], abs=0.3)
    assert (results["end_to_end_us"] > 50).all()


def test_an_update_in_place_is_reset_without_waiting_for_the_device(board):
    def swept():
        @pk.operator(reference=lambda x: x.mul_(2))
        def Double(elements):
            return {"x": torch.randn(elements)}

        timers = ("event", "graph")
        return [pk.sweep(Double(64), "reference", "npu", "warm", timer=timer, effort=FEW) for timer in timers]

    board.set(noise=0, launch_us=50, kernel_us={"mul": 5})
    assert [rows["time_us"][0] for rows in board.run(swept)] == pytest.approx([5, 5], abs=0.3)


@pytest.mark.parametrize(
    ("timer", "variant"), [("kernel", on_the_host), ("kernel", sleeping), ("event", sleeping)]
)
def test_time_on_the_host_does_not_win_unnoticed(board, timer, variant):
    board.set(noise=0, kernel_us={"mul": 100})
    results = board.run(sweep, [three_kernels, variant], timer)
    assert results["time_us"][1] < results["time_us"][0] / 2
    assert results["end_to_end_us"][1] > 1000
    assert "on the host" in results["reason"][1]
    for baseline, row in (("three_kernels", 1), (variant, 0)):
        judged = pk.compare(results, baseline).iloc[row]
        assert (judged["verdict"], judged["verdict_code"]) == ("unclear", "host_time")
    old, new = (results.iloc[[row]].assign(variant="mine", run=str(row)) for row in (0, 1))
    assert pk.compare_runs(old, new)["verdict_code"].tolist() == ["host_time"]


def test_a_host_fallback_is_named_wherever_it_would_look_fastest(board, tmp_path):
    def slowest(x):
        import torch_npu

        torch_npu.run_for(5000)
        return x * 2

    board.set(noise=0, kernel_us={"mul": 100})
    results = board.run(sweep, [slowest, three_kernels, one_kernel, on_the_host, sleeping], "kernel")
    note = "Faster only on the device, and slower end to end: on_the_host, sleeping."
    assert note in pk.findings.status(results)
    axes = pk.plot.bars(results, "variant")
    assert any(
        "on_the_host, sleeping" in " ".join(text.get_text().split()) for text in axes.figure.findobj(Text)
    )
    pk.report(results, tmp_path / "report.md")
    page = (tmp_path / "report.md").read_text().replace("\\", "")
    assert "one_kernel is the fastest" in page
    assert note in page
    assert pk.compare(results, "one_kernel")["verdict_code"][4] == "host_time"


@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.parametrize("fault", ["none", "starts early", "ends late"])
def test_events_refuse_work_that_is_out_of_the_streams_order(board, fault, is_in_place):
    def swept():
        from unittest import mock

        from perfkit.devices import find_device

        # The stand-in computes each launch at once, so another stream's timing is played here.
        device, tensors, seen_early, late = find_device("npu"), [], [], []
        keep_busy, synchronise = device.keep_busy, device.synchronise

        def kernel(x):
            tensors[:] = [x]
            result = (seen_early.pop() if seen_early and fault == "starts early" else x) * 2
            out = x if is_in_place else torch.zeros_like(x)
            late.append(lambda: out.copy_(result))
            if fault != "ends late":
                late.pop()()
            return out

        def when_busy():
            seen_early[:] = [x.clone() for x in tensors]
            keep_busy()

        def when_waiting():
            while late:
                late.pop()()
            synchronise()

        @pk.operator(reference=lambda x: x.mul_(2) if is_in_place else x * 2)
        def Twice(elements):
            return {"x": torch.randn(elements)}

        with mock.patch.multiple(device, keep_busy=when_busy, synchronise=when_waiting):
            return pk.sweep(Twice(64), kernel, "npu", timer="event", effort=FEW, isolate=False).iloc[0]

    row = board.run(swept)
    assert row["status"] == ("ok" if fault == "none" else "skipped")
    assert ("another stream" in row["reason"]) == (fault != "none")


def test_a_failed_graph_capture_spoils_no_other_variant(board, tmp_path):
    def spoiling(x):
        (tmp_path / "pid").write_text(str(os.getpid()))
        return x.cpu().to(x.device) * 2

    def innocent(x):
        return x * (3 if (tmp_path / "pid").read_text() == str(os.getpid()) else 2)

    results = board.run(sweep, [one_kernel, spoiling, innocent], "graph")
    assert results["status"].tolist() == ["ok", "skipped", "ok"]


def test_a_graph_leaves_the_host_out_and_refuses_a_call_that_needs_it(board):
    board.set(noise=0, kernel_us={"mul": 100})
    compared = pk.compare(board.run(sweep, [three_kernels, on_the_host, sleeping], "graph"))
    assert compared["reason_code"].tolist() == ["", "unavailable", ""]
    assert "cannot be captured in a graph" in compared["reason"][1]
    assert compared["verdict"][2] == "faster"


def test_a_replay_is_checked(board):
    def idle_in_a_graph(x):
        return torch.empty_like(x) if torch.npu.is_current_stream_capturing() else x * 2

    assert board.run(sweep, idle_in_a_graph, "graph")["status"].tolist() == ["wrong"]


@pytest.mark.parametrize("timer", TIMERS)
def test_the_copy_floor_uses_its_rows_timer_whatever_has_changed_since(board, timer):
    def floors():
        results = sweep([one_kernel, three_kernels], timer)
        return pk.copy_floor(pk.compare(results)[::-1], FEW)

    board.set(noise=0, drift=0.5, kernel_us={"mul": 10, "neg": 5})
    results = board.run(floors)
    assert results["floor_ratio"].tolist() == pytest.approx([6, 2], rel=0.03)
    assert board.exports == (2 if timer == "kernel" else 0)


def test_the_copy_floor_of_rows_from_a_file():
    def mine(abs, angle):
        return torch.polar(abs, angle)

    variants = [pk.Variant("simd", tile=64, label="small"), mine]
    results = pk.sweep(pk.Polar(64, 64), variants, "cpu", "warm", effort=FEW, isolate=False)
    saved = pickle.loads(pickle.dumps(results))
    assert pk.copy_floor(saved[:1], FEW)["floor_us"][0] > 0
    assert pk.last_results()["variant"].tolist() == ["small", "mine"]
    floor = pk.copy_floor(results[:1], pk.Effort(budget_s=0)).iloc[0]
    assert "could not be timed beside a copy" in floor["reason"]
    with pytest.raises(pk.ContractError, match="Pass the table"):
        pk.copy_floor(saved, FEW)
