import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.stats.runs import summary
from tests.brief import CASES, sweep


def run(times_us, seed=0, count=20, **columns):
    rng = np.random.default_rng(seed)
    rows = [
        {"case": f"c{number}", "variant": "v", "status": own if isinstance(own, str) else "ok"}
        | {"samples_us": [] if isinstance(own, str) else list(own * rng.lognormal(0, 0.01, count))}
        for number, own in enumerate(times_us)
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
    too_slow = run(["skipped"], reason="one call took 6 s, over the time budget of 5 s")
    assert pk.compare_runs(run([100]), too_slow)["regression"].tolist() == [True]
