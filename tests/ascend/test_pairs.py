import dataclasses
import io

import pandas as pd
import pytest

import perfkit as pk
from perfkit import findings

A3 = "Ascend910_9391"
DECODE = pk.Indexer(batch=24, kv_len=65536, heads=32)
ATTENTION = pk.SparseAttention(batch=24, kv_len=65536, heads=16)
FEWER = pk.Variant("vendor", cores=18)
COLUMNS = ["speedup", "speedup_lo", "speedup_hi", "verdict"]


def predict(case, variant="vendor", **options):
    return pk.predict(case, variant, A3, **options)


def width(table):
    return (table["speedup_hi"] / table["speedup_lo"]).item()


def test_the_models_own_error_cancels_only_as_far_as_the_sides_are_alike():
    # With no range for any constant, only the model's own error is left.
    published = pk.Calibration.published()
    known = {name: {name: 0} for name in published.constants["A2/A3"]}
    exact = dataclasses.replace(published, covariances={"A2/A3": known})
    cases = [dataclasses.replace(DECODE, kv_len=kv_len) for kv_len in (65536, 65000, 16384)]
    baseline = predict(DECODE, calibration=exact)
    same, near, far, other_kernel = (
        width(pk.compare_predictions(predict(case, calibration=exact), baseline))
        for case in (*cases, ATTENTION)
    )
    assert same == 1 < near < 1.01
    assert 1.15 < far < 1.35 < other_kernel


def test_what_two_predictions_share_cancels():
    shorter, baseline = predict(dataclasses.replace(DECODE, kv_len=57344)), predict(DECODE)
    assert shorter.hi_us > baseline.time_us
    table = pk.compare_predictions([shorter, baseline], baseline)
    assert list(table["verdict"]) == ["faster", "same"]
    assert 1.1 < table["speedup_lo"][0] < table["speedup"][0] < 65536 / 57344
    assert table["speedup"][0] < table["speedup_hi"][0] < 1.02 * table["speedup"][0]
    assert list(table["deciding_constant"]) == ["", ""]
    assert "partly assumed" in table["reason"][0]


def test_a_close_call_names_the_constant_at_whose_break_even_both_sides_are_equal():
    cases = dataclasses.replace(DECODE, kv_len=20480), ATTENTION
    table = pk.compare_predictions(*map(predict, cases))
    (row,) = table.to_dict("records")
    published, name = pk.Calibration.published(), row["deciding_constant"]
    assert (row["verdict"], row["baseline"]) == ("unclear", "vendor sparse_flash_attention")
    assert row["constant_value"] == published.constants["A2/A3"][name]
    assert row["speedup"] != pytest.approx(1, abs=0.01)
    constants = {"A2/A3": published.constants["A2/A3"] | {name: row["break_even"]}}
    changed = dataclasses.replace(published, constants=constants)
    first, second = (predict(case, calibration=changed).time_us for case in cases)
    assert first == pytest.approx(second, rel=1e-3)
    assert f"Measure {name} first" in row["reason"]
    assert f"depend most on {name} (1)" in findings.verdicts(table, "vendor")


def test_a_call_that_no_constant_can_turn_has_no_break_even():
    pair = predict(dataclasses.replace(DECODE, kv_len=57344)), predict(DECODE)
    effect = pk.compare_predictions(*pair)["speedup"][0] - 1
    (row,) = pk.compare_predictions(*pair, min_effect=effect).to_dict("records")
    assert (row["verdict"], bool(row["deciding_constant"]), pd.isna(row["break_even"])) == (
        "unclear",
        True,
        True,
    )


def test_a_pipeline_shares_its_draws_with_its_stage():
    short = pk.Pipeline(batch=24, kv_len=2048, heads=16, index_heads=32)
    whole, stage = predict(short), predict(short.attention)
    assert whole.lo_us < stage.hi_us
    assert pk.compare_predictions(whole, stage)["verdict"].item() == "slower"


def test_two_families_share_no_draws():
    same_family, other_family = (
        pk.compare_predictions(pk.predict(DECODE, soc=soc), pk.predict(DECODE, soc="Ascend910_9392")).pipe(
            width
        )
        for soc in ("Ascend910_9381", "Ascend950DT_9582")
    )
    assert same_family < 1.05 < 1.3 < other_family


def test_tables_rules_findings_and_reports_judge_in_pairs(tmp_path):
    results = pk.predictions(DECODE, ["vendor", FEWER], A3)
    assert results["time_lo_us"][1] < results["time_hi_us"][0]
    comparison = pk.compare(results)
    paired = pk.compare_predictions(predict(DECODE, FEWER), predict(DECODE))
    assert list(comparison.loc[1, COLUMNS]) == list(paired.loc[0, COLUMNS])
    assert comparison["verdict"][1] == "slower"
    assert "partly assumed" in findings.verdicts(comparison, FEWER)
    pk.report(results, path := tmp_path / "report.md")
    assert all(words in path.read_text() for words in ("predicted to be the fastest", "partly assumed"))
    other = pk.predictions(dataclasses.replace(DECODE, batch=48), [FEWER, "vendor"], A3)
    crossing = pd.concat(
        [results, other.assign(variant=["vendor", FEWER.label], definition=results["definition"])]
    )
    assert len(pk.dispatch_rule(crossing, on="batch").leaves) == 2
    assert len(pk.dispatch_rule(crossing.drop(columns="draws_us"), on="batch").leaves) == 1


def test_a_table_that_lost_its_draws_gets_the_widest_interval():
    results = pk.predictions(DECODE, ["vendor", FEWER], A3)
    results["draws_us"] = pd.read_csv(io.StringIO(results.to_csv()))["draws_us"]
    assert pk.compare(results)["verdict"][1] == "unclear"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (lambda one: ([one] * 3, [one] * 2), "one for each of the 3"),
        (lambda one: (DECODE, one), "pk.predict returns"),
        (lambda one: (one, pk.predictions(DECODE)), "pk.compare takes a table"),
        (lambda one: (one, predict(DECODE, timer="event")), "the same timer"),
        (lambda one: (one, predict(pk.Polar(0, 1))), "launches a kernel"),
        (lambda one: (one, one, -1), "min_effect"),
    ],
)
def test_bad_arguments(arguments, reason):
    with pytest.raises(pk.ContractError, match=reason):
        pk.compare_predictions(*arguments(predict(DECODE)))
