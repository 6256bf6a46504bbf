import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk


def table(run="one", **samples_us):
    rows = [(name, "ok" if len(own) else "failed", list(own)) for name, own in samples_us.items()]
    return pd.DataFrame(rows, columns=["variant", "status", "samples_us"]).assign(case="c", run=run)


def drifting(count=30):
    return np.random.default_rng(0).uniform(50, 500, count)


@pytest.mark.parametrize(
    ("factor", "verdict"), [(0.95, "faster"), (0.99, "same"), (1, "same"), (1.015, "same"), (1.03, "slower")]
)
def test_pairing_sees_through_drift(factor, verdict):
    row = pk.compare(table(reference=drifting(), mine=drifting() * factor)).iloc[1]
    assert (row["verdict"], row["speedup"]) == (verdict, pytest.approx(1 / factor))


@pytest.mark.parametrize(("pairs", "verdict"), [(6, "unclear"), (7, "faster")])
def test_under_seven_pairs_is_unclear(pairs, verdict):
    row = pk.compare(table(reference=drifting(pairs), mine=drifting() / 10)).iloc[1]
    assert (row["pairs"], row["verdict"]) == (pairs, verdict)


def test_noise_alone_is_rarely_a_verdict():
    rng = np.random.default_rng(0)
    trials = pd.concat(
        table(run, vendor=rng.lognormal(0, 0.1, 20), twin=rng.lognormal(0, 0.1, 20)) for run in range(300)
    )
    assert pk.compare(trials).query("variant == 'twin'")["verdict"].isin(["faster", "slower"]).mean() < 0.02


@given(st.lists(st.tuples(st.floats(1, 1e4), st.floats(1, 1e4)), min_size=1, max_size=30))
def test_swapping_the_baseline_mirrors_the_result(pairs):
    first, second = zip(*pairs, strict=True)
    results = table(a=first, b=second)
    one, other = pk.compare(results, "a").iloc[1], pk.compare(results, "b").iloc[0]
    assert one["speedup_lo"] <= one["speedup"] <= one["speedup_hi"]
    assert (one["speedup"] * other["speedup"], one["speedup_lo"] * other["speedup_hi"]) == pytest.approx(
        (1, 1)
    )
    assert one["verdict"] == {"faster": "slower", "slower": "faster"}.get(other["verdict"], other["verdict"])


def test_the_default_baseline():
    times = drifting()
    assert set(pk.compare(table(a=times, reference=times, vendor=times))["baseline"]) == {"vendor"}
    assert pk.compare(table(a=times, reference=times, vendor=[]))["baseline"][0] == "reference"
    assert set(pk.compare(table(a=times, b=times))["baseline"]) == {"a"}


def test_rows_without_a_partner_in_their_rounds_have_no_speedup():
    results = pd.concat([table("one", a=drifting(), broken=[]), table("two", b=drifting() / 2)])
    comparison = pk.compare(results, "a")
    assert comparison["speedup"].isna().tolist() == [False, True, True]
    assert comparison["verdict"].tolist() == ["same", "unclear", "unclear"]


def test_min_effect_and_an_unknown_baseline():
    results = table(a=drifting(), b=drifting() / 1.05)
    assert pk.compare(results, pk.Variant("a"), min_effect=0.1)["verdict"][1] == "same"
    with pytest.raises(pk.ContractError, match="'a' or 'b'"):
        pk.compare(results, "c")


def test_a_variant_swept_alone_is_not_its_own_baseline():
    row = pk.compare(pd.concat([table("one", vendor=drifting()), table("two", simd=drifting())])).iloc[1]
    assert (row["baseline"], row["verdict"]) == ("vendor", "unclear")


def test_predictions_are_judged_by_whether_their_intervals_overlap():
    times_us = {"vendor": (100, 80, 120), "overlapping": (70, 55, 85), "apart": (50, 40, 60)}
    rows = pd.DataFrame(times_us.values(), columns=["time_us", "time_lo_us", "time_hi_us"]).assign(
        case="one", variant=list(times_us), status="ok", origin="predicted", samples_us=[[]] * 3
    )
    comparison = pk.compare(rows)
    assert comparison["verdict"].tolist() == ["same", "unclear", "faster"]
    assert comparison.iloc[2][["speedup", "speedup_lo", "speedup_hi"]].tolist() == [2, 80 / 60, 3]


def many(factors, rng, noise, rounds):
    return pd.concat(
        table(run, vendor=rng.lognormal(0, noise, rounds), mine=factor * rng.lognormal(0, noise, rounds))
        for run, factor in enumerate(factors)
    )


def test_a_large_table_controls_its_false_discoveries():
    rng = np.random.default_rng(0)
    tables = [pk.compare(many([1] * 100, rng, 0.2, 30), min_effect=0) for _ in range(10)]
    assert sum(((own["speedup_lo"] > 1) | (own["speedup_hi"] < 1)).any() for own in tables) >= 9
    assert sum(own["verdict"].isin(["faster", "slower"]).any() for own in tables) <= 1


def test_a_lone_win_in_ten_rounds_survives_a_large_table_and_an_outlier():
    results = many([0.5] + [1] * 299, np.random.default_rng(0), 0.01, 10)
    results["samples_us"].iloc[1][3] = 50.0
    verdicts = pk.compare(results)["verdict"]
    assert (verdicts.iloc[1], (verdicts == "faster").sum()) == ("faster", 1)


def test_a_time_with_no_samples_gets_no_verdict():
    comparison = pk.compare(table(vendor=[], other=[]).assign(status="ok"))
    assert comparison["verdict"].tolist() == ["unclear"] * 2
    assert comparison["speedup"].isna().all()
