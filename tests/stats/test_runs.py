from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.core.results import with_reason_code
from perfkit.stats.runs import summary
from tests.brief import CASES, sweep


def run(times_us, seed=0, count=20, **columns):
    rng = np.random.default_rng(seed)
    rows = [
        {"case": f"c{number}", "variant": "v", "status": time_us if isinstance(time_us, str) else "ok"}
        | {"samples_us": [] if isinstance(time_us, str) else list(time_us * rng.lognormal(0, 0.01, count))}
        for number, time_us in enumerate(times_us)
    ]
    return pd.DataFrame(rows).assign(**columns)


def test_drift_is_no_regression_but_a_slower_or_broken_row_is():
    old = run([100, 100, 100, 100, 100, "failed", 100])
    table = pk.compare_runs(old, run([108, 130, 70, "wrong", "skipped", "failed"], seed=1, count=12))
    assert table["verdict"].tolist() == ["same", "slower", "faster", *["unclear"] * 4]
    assert table["regression"].tolist() == [False, True, False, True, False, False, False]
    assert table["speedup"][1] == pytest.approx(1 / 1.3, rel=0.01)
    assert table["new_status"][6] == "absent"
    assert "REGRESSION  v on c3: ok -> wrong" in summary(table)
    assert pk.compare_runs(old, run([108], seed=1), drift=0.01)["regression"][0]


@pytest.mark.parametrize(("timer", "verdict"), [("wall", "same"), ("kernel", "slower")])
def test_wall_times_are_allowed_more_drift(timer, verdict):
    assert pk.compare_runs(run([100], timer=timer), run([116], timer=timer))["verdict"][0] == verdict


def test_a_run_that_changed_pace_is_no_evidence_against_either_pace():
    uneven = run([100], timer="wall").assign(samples_us=[[60.0] * 130 + [100.0] * 70])
    for time_us, verdict in ((100, "unclear"), (60, "unclear"), (150, "slower")):
        assert pk.compare_runs(uneven, run([time_us], timer="wall"))["verdict"][0] == verdict


def test_differences_are_named():
    old = run([100], device="cpu", timer="wall", cache="cold", cann_version="8.3", torch_version="2.7")
    new = run([100], device="npu:0", timer="kernel", cache="warm", torch_version="2.7")
    table = pk.compare_runs(old, new)
    assert table["differences"][0].split("; ") == [
        "device: cpu -> npu:0",
        "timer: wall -> kernel",
        "cache: cold -> warm",
        "cann_version: 8.3 -> none",
    ]
    assert "The runs differ in timer: wall -> kernel" in summary(table)
    assert "\x1b" not in summary(pk.compare_runs(old, new.assign(device="\x1b[2J")))


def test_cold_is_compared_with_cold():
    cold, warm = run([100], cache="cold"), run([10], cache="warm")
    table = pk.compare_runs(pd.concat([cold, warm]), pd.concat([warm, cold]))
    assert table[["cache", "verdict"]].to_numpy().tolist() == [["cold", "same"], ["warm", "same"]]


@given(st.floats(50, 200), st.integers(1, 30))
def test_swapping_the_runs_mirrors_the_result(time_us, count):
    old, new = run([100]), run([time_us], 1, count)
    one, other = pk.compare_runs(old, new).iloc[0], pk.compare_runs(new, old).iloc[0]
    assert one["speedup_lo"] * other["speedup_hi"] == pytest.approx(1)
    assert one["verdict"] == {"faster": "slower", "slower": "faster"}.get(other["verdict"], other["verdict"])
    # One sample against twenty cannot pass a rank test.
    assert count == 1 or (one["verdict"] == "slower") == (one["speedup_hi"] < 1 / 1.02)


def test_stores_are_compared_and_need_a_row_in_common(tmp_path):
    for name, cases in {"old": CASES[:2], "other": CASES[2]}.items():
        sweep(cases, "vendor", store=tmp_path / name, isolate=False)
    table = pk.compare_runs(tmp_path / "old", str(tmp_path / "old"))
    assert table[["speedup", "regression", "differences"]].to_numpy().tolist() == [[1, False, ""]] * 2
    with pytest.raises(pk.ContractError, match="no row in common"):
        pk.compare_runs(tmp_path / "old", tmp_path / "other")


def test_a_collapse_is_a_regression_however_few_its_samples_or_large_the_table():
    assert pk.compare_runs(run([100]), run([90_000], count=5))["regression"].tolist() == [True]
    assert pk.compare_runs(run([100]), run([150], count=1))["regression"].tolist() == [False]
    for time_us, count in ((150, 6), (200, 1)):
        assert pk.compare_runs(run([100], timer="wall"), run([time_us], count=count))["regression"].item()
    large = pk.compare_runs(run([100] * 300, count=10), run([1000] + [100] * 299, seed=1, count=10))
    assert large["regression"].tolist() == [True] + [False] * 299
    assert pk.compare_runs(run([100], count=1), run([900], count=1))["verdict_code"][0] == "few_samples"


@pytest.mark.parametrize(("code", "is_regression"), [("too_slow", True), ("unavailable", False)])
def test_the_code_and_not_the_sentence_says_that_a_row_is_too_slow(code, is_regression):
    skipped = run(["skipped"], reason="over the time budget" if code != "too_slow" else "", reason_code=code)
    assert pk.compare_runs(run([100]), skipped)["regression"].item() == is_regression


@pytest.mark.parametrize(
    ("status", "reason", "code"),
    [
        ("ok", "timed, but its counters were lost: it timed out: no answer in 1 s", ""),
        ("skipped", "one call took 6 s, over the time budget of 5 s", "too_slow"),
        ("skipped", "the tuning's time budget ran out before its turn", "not_tried"),
        ("skipped", "needs about 9.0 GB of memory, and cpu has 1.0 GB free", "too_large"),
        ("skipped", "upstream's builds run only on an NPU", "unavailable"),
        ("failed", "RuntimeError: over the time budget", "raised"),
        ("failed", "RuntimeError: 507011; it faulted the device", "device_fault"),
        ("failed", "its worker crashed with SIGSEGV", "crashed"),
        ("failed", "it timed out: no answer in 60 s, so its worker was stopped", "timed_out"),
        ("wrong", "scaled error 1", "wrong_result"),
        ("rejected", "invalid tile", "invalid"),
    ],
)
def test_version_1_sentences_become_codes(status, reason, code):
    assert with_reason_code({"status": status, "reason": reason})["reason_code"] == code


@pytest.mark.parametrize(
    ("time_us", "wait_us", "verdict"), [(3000, 2900, "unclear"), (100, 60, "unclear"), (3000, 900, "slower")]
)
def test_no_verdict_that_waiting_could_explain(time_us, wait_us, verdict):
    table = pk.compare_runs(run([100]), run([time_us], waits_us=[[wait_us] * 20]))
    assert (table["verdict"][0], table["regression"][0]) == (verdict, verdict == "slower")
    assert ("waiting for a core" in table["reason"][0]) == (verdict == "unclear")


def test_rows_of_one_run_get_no_verdict():
    table = pk.compare_runs(run([100, 100], run=["a", "b"]), run([100, 100], run=["a", "c"]))
    assert table["verdict"].tolist() == ["unclear", "same"]
    assert table["verdict_code"].tolist() == ["same_run", ""]


def test_a_table_matches_a_masked_store_and_the_last_row_counts():
    path = str(Path.home() / "build")
    stored = pd.concat([run([900]), run([100])]).assign(variant="~/build", tiling=[{"so": "~/build"}] * 2)
    table = pk.compare_runs(stored, run([100], variant=path, tiling=[{"so": path}]))
    assert table[["verdict", "differences"]].to_numpy().tolist() == [["same", ""]]
