"""A design review's recommendation, whichever way its evidence points."""

from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import perfkit as pk
from perfkit import review

SOC = "Ascend950PR_9589"
VARIANTS = review.rivals("simt", "simd")
SMALL_ROW, LARGE_ROW = (pk.Polar((size, size), (size,), name="row") for size in (64, 4096))
SMALL_EQUAL, LARGE_EQUAL = (pk.Polar((size, size), (size, size), name="equal") for size in (64, 4096))
CASES = [SMALL_ROW, LARGE_ROW, SMALL_EQUAL, LARGE_EQUAL]


@pytest.fixture(scope="module")
def on_cpu():
    return pk.compare(pk.load(Path(__file__).parents[1] / "stored/results_v1.jsonl"))


def recommended(measured, cases=CASES, variants=VARIANTS, what_if=None):
    changed = review.predicted(cases, variants, SOC, what_if)
    return review.recommendation(measured, review.predicted(cases, variants, SOC), SOC, changed)


def on_board(*verdicts):
    """Both builds on the chip, with these verdicts for SIMD in `CASES`."""
    table = pk.compare(review.predicted(CASES, VARIANTS, SOC)).assign(origin="measured", device="npu:0")
    is_simd = table["variant"] != table["baseline"]
    table.loc[is_simd, "verdict"] = verdicts
    table.loc[is_simd, "speedup"] = [{"faster": 2, "slower": 0.5}.get(verdict, 1) for verdict in verdicts]
    return table


@pytest.mark.parametrize("variants", [VARIANTS, VARIANTS[::-1]])
def test_a_mixed_prediction_names_each_builds_shapes_whichever_is_the_baseline(on_cpu, variants):
    text = recommended(on_cpu, variants=variants, what_if={"simd": {"prefer_multi_core": True}})
    first, *lines = text.splitlines()
    assert first.startswith(f"Recommendation, as predicted for {SOC}, uncalibrated: choose between")
    assert first.endswith("From 16M elements, every case is won by the simd build or leans to it.")
    shapes = {line.partition(", in ")[0]: line.rpartition("): ")[2] for line in lines}
    assert shapes["Use the simd build"] == "every case at 16M elements."
    assert shapes["Use the simt build"] == '"row" at 4K elements.'
    assert shapes["No verdict, and close"] == '"equal" at 4K elements.'
    assert "the simt build would win 0 cases (now 1)" in text
    assert "3 of 4 cases have a verdict" in text
    assert "partly assumed" in text
    assert "may fail the result check" in text
    assert "Until then, use the simt build" in text
    assert "decides" not in text


def test_slow_vector_sines_reverse_it(on_cpu, monkeypatch):
    shipped = pk.Calibration.published()
    constants = shipped.constants | {"950": shipped.constants["950"] | {"trig_cycles": 8}}
    slow = replace(shipped, constants=constants)
    monkeypatch.setattr(pk.Calibration, "published", lambda: slow)
    text = recommended(on_cpu, [SMALL_ROW, LARGE_ROW])
    assert text.splitlines()[0].endswith(": use the simt build.")
    assert "Use the simd" not in text
    assert "would win" not in text


def test_the_break_even_of_a_clear_verdict_is_a_tie(on_cpu, monkeypatch):
    words = recommended(on_cpu, [LARGE_ROW]).rpartition("break even if ")[2].split()
    shipped = pk.Calibration.published()
    constants = {"950": shipped.constants["950"] | {words[0]: float(words[2].rstrip(","))}}
    tied = replace(shipped, constants=constants)
    monkeypatch.setattr(pk.Calibration, "published", lambda: tied)
    simt_us, simd_us = review.predicted([LARGE_ROW], VARIANTS, SOC)["time_us"]
    assert simd_us == pytest.approx(simt_us, rel=0.01)


def test_without_a_verdict_nothing_is_recommended(on_cpu):
    assert "there is none yet" in recommended(on_cpu, [SMALL_EQUAL])
    assert recommended(on_cpu, variants=review.rivals("vendor", "simd")).startswith("No recommendation")
    assert recommended(on_cpu, [pk.Polar((0,), (1,))]).startswith("No recommendation")


@pytest.mark.parametrize(
    ("verdicts", "choice"),
    [
        (["slower"] * 4, "use the simt build."),
        (["faster", "unclear", "same", "faster"], "use the simd build, though 1 of 4 cases have no verdict."),
        (["same"] * 4, "use either"),
        (["faster", "slower"] * 2, "by shape. From 16M elements, every case is won by the simt build"),
    ],
)
def test_verdicts_from_the_chip_replace_the_prediction(verdicts, choice):
    text = recommended(on_board(*verdicts))
    assert text.startswith("Recommendation, as measured")
    assert choice in text.splitlines()[0]
    assert "evidence decides" in text
    assert "predicted" not in text


def test_unclear_timings_from_the_chip_decide_nothing():
    text = recommended(on_board(*["unclear"] * 4))
    assert text.startswith("Recommendation, as predicted")
    assert "every verdict is unclear" in text
    assert "decides" not in text


def test_a_build_that_fails_the_check_on_the_chip_is_not_recommended():
    measured = on_board(*["faster"] * 4)
    measured.loc[1, "status"] = "wrong"
    assert recommended(measured).startswith("Recommendation: do not use the simd build")


def test_the_deciding_cases_are_the_largest_of_each_verdict():
    predicted = review.predicted(CASES, VARIANTS, SOC)
    assert set(review.deciding_cases(predicted)) == {LARGE_ROW, SMALL_ROW, SMALL_EQUAL}
    assert review.deciding_cases(pk.predictions(CASES)) == []


def test_cases_without_names_are_counted_and_need_no_map(on_cpu):
    cases = [replace(case, name="") for case in CASES]
    assert "1 of the 2 cases at 4K elements" in recommended(on_cpu, cases)
    for workload, is_map in ((CASES, True), (cases, False)):
        review.draw(review.predicted(workload, VARIANTS, SOC))
        assert bool(plt.gcf().axes[0].images) == is_map
        plt.close("all")


def test_a_bad_what_if_is_explained(on_cpu):
    assert "no tiling field" in recommended(on_cpu, what_if={"simt": {"prefer_multi_core": True}})
    with pytest.raises(pk.ContractError, match="what_if"):
        recommended(on_cpu, what_if={"prefer_multi_core": True})
