"""A design review's recommendation, whichever way its evidence points."""

import re
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import perfkit as pk
from perfkit import review

SOC = "Ascend950PR_9589"
STORE = Path(__file__).parents[1] / "stored/results_v1.jsonl"
VARIANTS = review.rivals("simt", "simd")
SMALL_ROW, LARGE_ROW = (pk.Polar((size, size), (size,), name="row") for size in (64, 4096))
SMALL_EQUAL, LARGE_EQUAL = (pk.Polar((size, size), (size, size), name="equal") for size in (64, 4096))
CASES = [SMALL_ROW, LARGE_ROW, SMALL_EQUAL, LARGE_EQUAL]


@pytest.fixture(scope="module")
def on_cpu():
    return pk.compare(pk.load(STORE))


def recommended(measured, cases=CASES, variants=VARIANTS):
    text = review.recommendation(measured, review.predicted(cases, variants, SOC), SOC)
    assert len(re.findall(r"\.(?:\s|$)", text)) <= 5
    assert not re.search(r"\bnan\b", text)
    return text


def gain_of(what_if, variants=VARIANTS):
    changed = review.predicted(CASES, variants, SOC, what_if)
    return review.gain_of_change(review.predicted(CASES, variants, SOC), changed)


def on_board(*verdicts):
    """Both builds on the chip, with these verdicts for SIMD in `CASES`."""
    table = pk.compare(review.predicted(CASES, VARIANTS, SOC)).assign(origin="measured", device="npu:0")
    is_simd = table["variant"] != table["baseline"]
    table.loc[is_simd, "verdict"] = verdicts
    table.loc[is_simd, "speedup"] = [{"faster": 2, "slower": 0.5}.get(verdict, 1) for verdict in verdicts]
    return table


@pytest.mark.parametrize("variants", [VARIANTS, VARIANTS[::-1]])
def test_a_mixed_prediction_names_each_builds_shapes_whichever_is_the_baseline(on_cpu, variants):
    text = recommended(on_cpu, variants=variants)
    assert text.startswith(
        f"Recommendation, as predicted for {SOC}, uncalibrated: use the simd build from 16M"
    )
    assert "simt build wins some cases at 4K elements, by up to" in text
    assert "partly assumed and leave some cases at 4K elements unclear" in text
    assert "Keep the simt build, which the chip ships, until the simd build passes the result check" in text
    assert "by its source it may fail" in text
    assert text.endswith('this: "row" at 16M elements, "equal" at 4K elements and "row" at 4K elements.')
    assert "decides" not in text

    predicted = review.predicted(CASES, variants, SOC)
    assert review.basis(on_cpu, predicted, SOC) is predicted
    lines = review.by_shape(predicted).splitlines()
    shapes = {line.partition(" (")[0]: line.rpartition("): ")[2] for line in lines}
    assert shapes["Use the simd build"] == "every case at 16M elements."
    assert shapes["Use the simt build"] == '"row" at 4K elements.'
    assert shapes["No verdict, and close"] == '"equal" at 4K elements.'
    assert "may fail the result check" in review.deciding_runs(predicted, SOC)
    assert "the simt build would win 0 cases (now 1)" in gain_of(
        {"simd": {"prefer_multi_core": True}}, variants
    )


def test_slow_vector_sines_reverse_it(on_cpu, monkeypatch):
    shipped = pk.Calibration.published()
    constants = shipped.constants | {"950": shipped.constants["950"] | {"trig_cycles": 8}}
    slow = replace(shipped, constants=constants)
    monkeypatch.setattr(pk.Calibration, "published", lambda: slow)
    text = recommended(on_cpu, [SMALL_ROW, LARGE_ROW])
    assert ": use the simt build, which wins from 4K to 16M elements by" in text
    assert "use the simd" not in text.lower()
    assert "would win" not in gain_of(None)


def test_the_break_even_of_a_clear_verdict_is_a_tie(monkeypatch):
    runs = review.deciding_runs(review.predicted([LARGE_ROW], VARIANTS, SOC), SOC)
    words = runs.rpartition("break even if ")[2].split()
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
        (["slower"] * 4, "use the simt build, which wins from 4K to 16M elements by 2.0×."),
        (
            ["faster", "unclear", "same", "faster"],
            "simd build, which wins from 4K to 16M elements by 2.0×, though some",
        ),
        (["same"] * 4, "use either"),
        (["faster", "slower"] * 2, "use the simt build from 16M elements, where it leads by 2.0×."),
        (["faster", "slower", "slower", "faster"], "choose between the simd build and the simt build by"),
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
    assert "overturn this: Polar(abs=(4096, 4096)" in recommended(on_cpu, cases)
    assert "1 of the 2 cases at 4K elements" in review.by_shape(review.predicted(cases, VARIANTS, SOC))
    for workload, is_map in ((CASES, True), (cases, False)):
        review.draw(review.predicted(workload, VARIANTS, SOC))
        assert bool(plt.gcf().axes[0].images) == is_map
        plt.close("all")


def test_a_bad_what_if_is_explained():
    assert "no tiling field" in gain_of({"simt": {"prefer_multi_core": True}})
    with pytest.raises(pk.ContractError, match="what_if"):
        gain_of({"prefer_multi_core": True})


def test_a_review_of_a_change_names_its_worst_and_best_row():
    changes, *_ = review.stored_runs(STORE, STORE)
    assert recommended(changes).startswith("No row was shown to regress.")
    changes.loc[0, ["speedup", "verdict", "regression"]] = 0.5, "slower", True
    changes.loc[1, ["speedup", "verdict"]] = 3, "faster"
    assert re.match(
        r"The change is a regression: .* 2.0× as slow. At best, .* 3.0× as fast", recommended(changes)
    )
