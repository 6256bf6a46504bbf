import dataclasses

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
    assert (row["baseline"], row["verdict"], row["verdict_code"]) == ("vendor", "unclear", "no_shared_rounds")
    assert "shares no rounds" in row["reason"]


@pytest.mark.parametrize("first", ["vendor", "old"])
def test_a_baseline_that_failed_or_was_filtered_out_is_not_replaced(first):
    times = drifting()
    whole = table("one", **{first: times}, reference=times, new=times)
    broken = table("two", **{first: []}, reference=times, new=times).assign(case="d")
    results = pd.concat([whole, broken]).replace({"variant": {"reference": "other"}})
    for rows in (results, results.query("status == 'ok'")):
        comparison = pk.compare(rows)
        assert set(comparison["baseline"]) == {first}
        assert (
            comparison.query("case == 'd' and status == 'ok'")["verdict_code"].tolist() == ["no_baseline"] * 2
        )
    for rows in (
        results.query("variant == 'new'"),
        table(new=times, old=[]),
        table(vendor=[], reference=times),
    ):
        assert pk.compare(rows)["speedup"].isna().all()


def test_a_failed_variant_is_the_baseline_only_if_it_was_the_first_choice():
    times = drifting()
    for rows in (table(old=times, new=[]), table(new=[], reference=times)):
        assert pk.compare(rows)["baseline"].isna().all()
    assert set(pk.compare(table(old=[], new=times))["baseline"]) == {"old"}


def test_each_sweep_in_a_table_has_its_own_baseline():
    times = drifting()
    results = pd.concat([table("one", a=times, b=times), table("two", c=times, d=times)])
    assert pk.compare(results)["baseline"].tolist() == list("aacc")


def test_comparing_again_replaces_the_reason():
    results = pd.concat([table("one", a=drifting()), table("two", b=drifting())]).assign(reason="note")
    assert pk.compare(pk.compare(pk.compare(results, "a"), "a"), "b")["reason"].iloc[1] == "note"


def with_waits(baseline_us, mine_us, baseline_waits_us, mine_waits_us):
    results = table(vendor=baseline_us, mine=mine_us).assign(waits_us=[baseline_waits_us, mine_waits_us])
    return pk.compare(results).iloc[1]


@pytest.mark.parametrize(
    ("baseline_us", "wait_us", "verdict"),
    [(3000, 2950, "unclear"), (100, 50, "unclear"), (3000, 1500, "faster"), (100, 0.5, "same")],
)
def test_no_verdict_that_waiting_could_explain(baseline_us, wait_us, verdict):
    row = with_waits([baseline_us] * 20, [100] * 20, [wait_us] * 20, None)
    assert row["verdict"] == verdict
    assert (
        ("waiting for a core" in row["reason"])
        == (row["verdict_code"] == "waiting")
        == (verdict == "unclear")
    )


def test_the_interval_of_a_win_does_not_count_the_waiting():
    row = with_waits([3000] * 20, [100] * 20, [2000] * 20, None)
    assert row["verdict"] == "faster"
    assert row["speedup_lo"] <= 10


def test_undisturbed_rounds_decide_where_there_are_enough():
    row = with_waits([50] * 8 + [4050] * 22, [100] * 30, [0] * 8 + [4000] * 22, [0] * 30)
    assert (row["verdict"], row["speedup"], row["pairs"]) == ("slower", pytest.approx(0.5), 30)


@given(st.sampled_from([0.5, 1, 2]), st.floats(0, 1), st.floats(0, 1), st.integers(7, 40), st.integers(0, 99))
def test_waiting_never_turns_a_verdict_into_another(factor, baseline_share, mine_share, rounds, seed):
    rng = np.random.default_rng(seed)
    baseline, mine = (
        (rng.random(rounds) < share) * rng.uniform(0, 4000) for share in (baseline_share, mine_share)
    )
    row = with_waits(100 + baseline, 100 * factor + mine, baseline, mine)
    assert row["verdict"] in ("unclear", {0.5: "faster", 1: "same", 2: "slower"}[factor])


def interleaved(cases, variants=("tiled",)):
    """Each case's time is its bytes, so every speed-up is known."""
    return pd.DataFrame(
        {
            "case": repr(case),
            "op": case.op,
            "variant": variant,
            **case.columns(),
            "status": "ok",
            "run": "one",
        }
        | {"samples_us": [case.bytes * factor] * 9}
        for case in cases
        for factor, variant in enumerate(variants, 1)
    )


INDEXERS = pk.grid(pk.Indexer, kv_len=[4096, 8192], quant=["int8", None, "fp8"])


@pytest.mark.parametrize(
    "options",
    [{"by": "quant"}, {"by": "op", "baseline": "lightning_indexer"}, {"by": "quant", "at": "kv_len"}],
)
@given(st.permutations(range(12)))
def test_by_pairs_each_case_with_its_twin_in_any_order(options, order):
    results = interleaved(INDEXERS, ["tiled", "other"]).iloc[order]
    comparison = pk.compare(results, **options).sort_index()
    expected = [dataclasses.replace(case, quant=None).bytes / case.bytes for case in INDEXERS]
    assert comparison["speedup"].tolist() == pytest.approx(np.repeat(expected, 2))
    assert comparison[list(results)].equals(results.sort_index())


def test_by_ignores_derived_columns_and_names_but_no_other_field():
    shapes = [((8, 4), (4,)), ((8, 4), (2, 8, 4)), ((2, 8, 4), (4,)), ((2, 8, 4), (2, 8, 4))]
    cases = [pk.Polar(*shape, name=str(shape)) for shape in shapes]
    comparison = pk.compare(interleaved(cases), (4,), by="angle")
    expected = [1, cases[0].bytes / cases[1].bytes, 1, cases[2].bytes / cases[3].bytes]
    assert comparison["speedup"].tolist() == pytest.approx(expected)
    unmatched = pk.compare(interleaved([INDEXERS[1], INDEXERS[3]]), by="quant")
    assert unmatched["verdict_code"].tolist() == ["", "no_baseline"]


def test_by_several_columns_compares_different_operators():
    cases = [kind(kv_len=size) for size in (4096, 8192) for kind in (pk.SparseAttention, pk.Pipeline)]
    results = interleaved(cases, ["tiled", "dense"])
    comparison = pk.compare(results, ("sparse_flash_attention", "dense"), by=["op", "variant"])
    speedups = comparison.query("contender == 'pipeline (tiled)'")["speedup"]
    assert speedups.tolist() == pytest.approx([2 * cases[n].bytes / cases[n + 1].bytes for n in (0, 2)])
    assert "contender" not in pk.compare(comparison)


def test_a_failed_baseline_is_not_blamed_on_the_rounds():
    failed = table("one", vendor=[], mine=drifting())
    results = pd.concat([failed, table("two", vendor=drifting(), mine=drifting())])
    assert pk.compare(results)["verdict_code"].tolist() == ["", "no_baseline", "", ""]


def test_cases_that_were_not_interleaved_say_so():
    results = interleaved(INDEXERS[:2]).assign(run=["one", "two"])
    assert "interleave=" in pk.compare(results, by="quant")["reason"][0]


@pytest.mark.parametrize(
    ("options", "argument"),
    [
        ({"by": "absent"}, "by"),
        ({"by": []}, "by"),
        ({"by": 3}, "by"),
        ({"by": "quant", "baseline": "int4"}, "baseline"),
        ({"by": ["op", "quant"], "baseline": "int8"}, "baseline"),
        ({"by": "quant", "at": "quant"}, "at"),
        ({"by": "quant", "at": "batch"}, "results"),
    ],
)
def test_bad_arguments_are_named(options, argument):
    with pytest.raises(pk.ContractError) as caught:
        pk.compare(interleaved(INDEXERS), **options)
    assert caught.value.argument == argument


def test_waits_must_match_the_samples():
    with pytest.raises(pk.ContractError, match="each of the 9 times"):
        with_waits([1] * 9, [1] * 9, [0] * 8, None)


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
