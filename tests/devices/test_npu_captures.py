"""Sweeps, tunings and profiles through the NPU's profiler, on the stand-in board."""

import itertools
import os
import time
from functools import partial

import pytest
import torch

import perfkit as pk

CASE = pk.Polar((64, 8), (8,))
CASES = [pk.Polar((rows, 8), (8,)) for rows in range(1, 7)]
FEW = pk.Effort(max_rounds=8)


@pytest.fixture
def exact(board):
    board.set(noise=0, kernel_us={"polar": 30, "sum": 500, "mul": 4, "neg": 3})
    return board


def sweep(variants, cases=CASE, effort=FEW, **options):
    return pk.sweep(cases, variants, "npu", effort=effort, progress=False, **options).set_index("variant")


def summing(abs, angle):
    """Its own sum is the same kernel as the cache flush."""
    abs.sum()
    return torch.polar(abs * 1, angle)


def negating(abs, angle):
    """It begins and ends with the marker's operator."""
    return torch.polar(abs.neg(), angle).neg()


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_a_time_is_the_calls_own_kernels_and_the_profiler_stays_quiet(exact, cache):
    results = exact.run(sweep, ["vendor", summing, negating], cache=cache)
    assert results["time_us"].tolist() == pytest.approx([30, 534, 36])
    assert results["main_kernel_us"].tolist() == pytest.approx([30, 500, 30])
    assert results["kernels"].map(len).tolist() == [1, 3, 3]
    assert (set(results["attribution"]), exact.exports, exact.printed) == ({"shape"}, 1, "")


def test_copies_count_and_overlapping_kernels_count_once(exact):
    def copying(abs, angle):
        return torch.polar(abs.clone(), angle)

    exact.set(overlapping=["polar"])
    results = exact.run(sweep, ["vendor", copying])
    assert results["time_us"].tolist() == pytest.approx([30, 30.6], abs=0.05)
    assert "SDMA_SQE" in results["kernels"]["copying"]


@pytest.mark.parametrize(
    ("quirk", "method", "exports"),
    [
        ({"lost_launches": {0: 6}}, "shape", 1),
        ({"lost_launches": {0: 7, 1: 12}}, "shape", 3),
        ({"failing_exports": [0]}, "shape", 2),
        ({"copy_after_in_place": "kernel"}, "shape", 1),
        ({"copy_after_in_place": "task"}, "shape", 1),
        ({"has_shapes": False}, "name", 2),
        ({"dropped": ["neg"]}, "name", 2),
    ],
    ids=str,
)
def test_a_profilers_quirks_change_no_time(exact, quirk, method, exports):
    exact.set(**quirk)
    results = exact.run(sweep, ["vendor", summing])
    assert results["samples_us"].tolist() == [pytest.approx([30] * 8), pytest.approx([534] * 8)]
    assert (set(results["attribution"]), exact.exports) == ({method}, exports)


def test_a_call_that_looks_like_a_marker_is_timed_by_the_other_markers(exact):
    def mimic(abs, angle):
        torch.empty(7907, dtype=torch.int32, device=abs.device).neg_()
        return torch.polar(abs, angle)

    row = exact.run(sweep, mimic).iloc[0]
    assert (row["time_us"], row["attribution"]) == (pytest.approx(33), "name")


@pytest.mark.parametrize(
    ("quirk", "words"),
    [({"failing_exports": True}, "Failed to export"), ({"dropped": ["neg", "sinh"]}, "marker kernels")],
)
def test_a_capture_that_keeps_failing_gives_no_time(exact, quirk, words):
    exact.set(**quirk)
    row = exact.run(sweep, "vendor").iloc[0]
    assert (row["reason_code"], row["samples_us"], exact.exports) == ("capture_failed", [], 4)
    assert words in row["reason"]


def test_a_noisy_case_takes_two_exports_and_keeps_its_rounds_if_the_second_fails(board):
    effort = pk.Effort(precision=0)
    assert (len(board.run(sweep, "vendor", effort=effort)["samples_us"]["vendor"]), board.exports) == (200, 2)
    board.set(failing_exports=[3, 4, 5, 6])
    row = board.run(sweep, "vendor", effort=effort).iloc[0]
    assert (row["status"], len(row["samples_us"]), board.exports) == ("ok", 40, 7)


def test_a_slow_variant_costs_no_export(exact):
    exact.set(kernel_us={"mul": 3e6})
    results = exact.run(sweep, [summing, "vendor"], effort=pk.Effort())
    assert (results["samples_us"].map(len).tolist(), exact.exports) == ([7, 40], 1)


@pytest.mark.parametrize(
    ("fault", "code"), [("raise", "raised"), ("wrong", "wrong_result"), ("exit", "crashed")]
)
def test_a_call_that_fails_in_a_capture_costs_only_its_own_row(exact, fault, code):
    count = itertools.count()

    def flaky(abs, angle):
        if len(abs) == 3 and next(count) == 18:
            return (
                os._exit(3) if fault == "exit" else torch.polar(abs + 1, angle) if fault == "wrong" else 1 / 0
            )
        return torch.polar(abs, angle)

    results = exact.run(sweep, [flaky, "vendor"], CASES)
    assert results["reason_code"].tolist() == [""] * 4 + [code] + [""] * 7
    assert (results["time_us"].dropna().tolist(), exact.exports) == (pytest.approx([30] * 11), 1)


def test_cases_share_captures_but_not_runs_and_each_is_stored(exact, tmp_path):
    def twice():
        return [sweep(["vendor", "simd"], CASES, counters="pipe", store=tmp_path / "s.jsonl") for _ in "12"]

    first, second = exact.run(twice)
    assert (first["run"].nunique(), exact.exports) == (6, 2)
    assert first["aiv_vec_ratio"].notna().all()
    assert second["samples_us"].tolist() == first["samples_us"].tolist()


def test_a_case_that_fits_only_alone_is_measured_alone(exact):
    def needs_room(abs, angle):
        from perfkit.workers.checking import LoadedCase

        loaded = sum(type(item) is LoadedCase for item in __import__("gc").get_objects())
        if len(abs) == 3 and loaded > 1:
            raise RuntimeError("NPU out of memory. Tried to allocate 2.00 GiB")
        return torch.polar(abs, angle)

    results = exact.run(sweep, needs_room, CASES[:3], pk.Effort(max_rounds=1))
    assert (results["status"].tolist(), exact.exports) == (["ok"] * 3, 2)


def test_drift_between_two_workers_captures_is_no_speedup(board):
    def builds(factor):
        paths = {"old": board.package("old"), "new": board.package("new", factor)}
        return [
            pk.Variant("vendor", label=label, env={"ASCEND_CUSTOM_OPP_PATH": path})
            for label, path in paths.items()
        ]

    board.set(drift=0.1, noise=0.1)
    compared = pk.compare(board.run(sweep, builds(1), CASES, pk.Effort()).reset_index())
    assert set(compared["verdict"][compared["variant"] == "new"]) == {"unclear"}
    assert (set(compared["pairs"]), board.exports) == ({7}, 14)
    compared = pk.compare(board.run(sweep, builds(0.5), effort=pk.Effort()).reset_index())
    assert compared["verdict"].tolist() == ["same", "faster"]


def test_two_workers_keep_their_rounds_if_a_later_capture_fails(exact):
    variants = ["vendor", pk.Variant("vendor", label="other", env={"SECOND": "1"})]
    exact.set(failing_exports=list(range(22, 30)))
    results = exact.run(sweep, variants, effort=pk.Effort(min_rounds=12))
    assert (results["status"].tolist(), results["samples_us"].map(len).tolist()) == (["ok"] * 2, [11, 11])


def test_cases_with_long_calls_do_not_share_a_capture(exact):
    exact.set(kernel_us={"polar": 0.3e6})
    assert (set(exact.run(sweep, "vendor", CASES)["status"]), exact.exports) == ({"ok"}, 3)


def tiled(abs, angle, rows=8, columns=8, host_ms=0):
    import torch_npu

    time.sleep(host_ms / 1e3)
    torch_npu.run_for((10 + (rows - 3) ** 2 + (columns - 2) ** 2) / (1 + host_ms))
    return torch.polar(abs, angle)


def test_a_race_has_many_tilings_and_one_export(exact):
    space = {"rows": range(1, 9), "columns": [2, 5, 8]}
    tuning = exact.run(lambda: pk.tune(CASE, tiled, "npu", space=space, budget_s=600, progress=False))
    assert (tuning.best.tiling, tuning.speedup) == ({"rows": 3, "columns": 2}, pytest.approx(101 / 40))
    assert tuning.trials[tuning.trials["stage"] == "race"].groupby("run").size().max() > 9
    assert exact.exports == tuning.trials["run"].nunique()


def test_a_tiling_that_moves_its_work_to_the_host_does_not_win(exact):
    # The default is slower end to end than they are, and only a few of them fit in a final.
    space = {"rows": [3, 900], "host_ms": [0, *range(1, 13)]}
    slow = partial(tiled, rows=900)
    tuning = exact.run(lambda: pk.tune(CASE, slow, "npu", space=space, budget_s=600, progress=False))
    assert tuning.best.tiling == {"rows": 3, "host_ms": 0}
    assert tuning.trials[tuning.trials["stage"] == "final"]["run"].nunique() == 1


@pytest.mark.parametrize(
    "quirk", [{"lost_launches": {0: 0}}, {"lost_launches": {0: 4}}, {"has_shapes": False}]
)
def test_a_profile_has_all_of_its_block_and_none_of_the_lead_in(exact, quirk):
    def profiled():
        inputs = CASE.inputs("npu")
        with pk.profile("npu") as live:
            torch.polar(**inputs).neg().clone()
        return live.kernels, live.diagnose()

    exact.set(**quirk)
    kernels, findings = exact.run(profiled)
    assert kernels["duration_us"].tolist() == pytest.approx([30, 3, 0.6], abs=0.05)
    assert (set(kernels["device"]), exact.printed) == ({"npu:0"}, "")
    assert len(findings)


def test_a_block_takes_one_group_and_a_function_several(exact):
    def profiled():
        inputs, both = CASE.inputs("npu"), pk.profile("npu", ["pipe", "arithmetic"])
        with pytest.raises(pk.ContractError, match=r"\.run\(function\)"), both:
            pass
        return both.run(lambda: torch.polar(**inputs)).kernels

    (kernel,) = exact.run(profiled).dropna(axis=1).to_dict("records")
    assert {"aiv_vec_ratio", "aiv_vec_fp32_ratio"} <= kernel.keys()
