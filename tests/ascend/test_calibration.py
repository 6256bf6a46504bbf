import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import perfkit as pk
from perfkit.ascend.published import accuracy, fit_published, left_out, read_published

TIMINGS = Path(__file__).parents[2] / "data/published/timings.csv"
A3, A5 = "Ascend910_9391", "Ascend950PR_9589"
QSFA = pk.grid(pk.SparseAttention, batch=[1, 16, 40, 96], kv_len=9000, heads=[8, 64], quant="int8")


@pytest.fixture(scope="module")
def published():
    return read_published(TIMINGS)


def board(cases, variants="vendor", slower=1.0, **constants):
    """A sweep as a made-up board would give it: the model under other constants, with 2% of noise."""
    shipped = pk.Calibration.published()
    own = {"950": shipped.constants["950"] | constants}
    kernels = [pk.plan(case, variant, A5).kernel for case in cases for variant in np.atleast_1d(variants)]
    evidence = {"950": dict.fromkeys(kernels, shipped.evidence["950"]["lightning_indexer"])}
    results = pk.predictions(cases, variants, A5, calibration=pk.Calibration("", "kernel", own, evidence))
    noise = np.random.default_rng(0).normal(1, 0.02, len(results))
    return results.assign(origin="measured", device="npu:0", time_us=results["time_us"] * slower * noise)


def test_the_shipped_calibration_is_the_fit_to_the_published_timings(published):
    refitted, shipped = fit_published(published), pk.Calibration.published()
    pd.testing.assert_frame_equal(refitted.table(), shipped.table(), rtol=0.02, check_like=True)
    for family, kernels in refitted.evidence.items():
        for kernel, own in kernels.items():
            assert replace(own, factor=1) == replace(shipped.evidence[family][kernel], factor=1)
            assert own.factor == pytest.approx(shipped.evidence[family][kernel].factor, rel=0.02)


def test_published_rows_have_a_reason_code(published):
    codes = set(zip(published["status"], published["reason_code"], strict=True))
    assert codes == {("ok", ""), ("skipped", "not_tried")}


def test_left_out_timings_meet_the_targets(published):
    table = accuracy(left_out(published)).query("rows >= 10")
    assert list(table.index) == [
        *[("lightning_indexer", "910C"), ("lightning_indexer", "950DT"), ("sparse_flash_attention", "910C")]
    ]
    assert (table["median_error"] <= 0.15).all()
    assert (table["p90_error"] <= 0.35).all()
    assert 0.7 <= table["covered_by_fit"].mean() <= 0.9
    assert (table["priors_median_error"] > table["median_error"]).all()
    assert (table["roofline_median_error"] > 3 * table["median_error"]).all()


def test_the_interval_holds_timings_from_another_source(published):
    table = accuracy(left_out(published, by="source")).query("sources > 1")
    assert table["covered_by_fit"].min() < 0.8 <= table["covered"].min()


@pytest.mark.parametrize("by", ["case", "source"])
def test_a_left_out_timing_has_no_say_in_its_own_prediction(published, by):
    rows = published[published["source"].isin(["tilelang-attention", "vllm-ascend-attention"])]
    changed = rows.assign(time_us=rows["time_us"].mask(rows["source"] == "tilelang-attention", 900))
    before, after = (left_out(each, by).set_index("source") for each in (rows, changed))
    columns = ["predicted_us", "predicted_lo_us", "predicted_hi_us"]
    assert before.loc["tilelang-attention", columns].equals(after.loc["tilelang-attention", columns])
    assert not before[columns].equals(after[columns])


def test_every_upstream_timing_is_listed_with_a_source(shared):
    own = pd.read_csv(TIMINGS)
    assert set(pd.read_csv(shared / "measurements/measured.csv")["duration_us"]) <= set(own["time_us"])
    assert all(f"`{source}`" in TIMINGS.with_name("README.md").read_text() for source in own["source"])


def test_a_spreadsheets_copy_reads_the_same_and_a_bad_cell_names_its_line(published, tmp_path):
    rows, path = list(csv.reader(TIMINGS.read_text().splitlines())), tmp_path / "timings.csv"
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Timings"], map(str.upper, rows[0]), [], *rows[1:]])
    pd.testing.assert_frame_equal(read_published(path), published)
    path.write_text(TIMINGS.read_text().replace("16.2", '"16,2"', 1))
    with pytest.raises(pk.ContractError, match=r"line 2: .*16,2"):
        read_published(path)
    path.write_text(",".join(rows[0]))
    with pytest.raises(pk.ContractError, match="at least one row"):
        read_published(path)


@pytest.mark.parametrize(
    "truth", [{"slower": 2.5}, {"slower": 0.7}, {"launch_us": 40, "gather_cycles": 40, "hbm_slowdown": 1.6}]
)
def test_a_sweep_recalibrates_the_cases_between_its_own(truth):
    calibration = pk.calibrate(board(QSFA, **truth))
    unseen = pk.grid(pk.SparseAttention, batch=[4, 33, 70], kv_len=20000, heads=32, quant="int8")
    found = pk.predictions(unseen, soc=A5, calibration=calibration)
    assert list(found["time_us"]) == pytest.approx(list(board(unseen, **truth)["time_us"]), rel=0.1)
    assert (set(found["calibrated"]), set(found["timer"])) == ({True}, {"kernel"})
    other = pk.Indexer(kv_len=65536)
    assert pk.predict(other, calibration=calibration).time_us == pk.predict(other, timer="kernel").time_us


@pytest.mark.parametrize("slower", [0.3, 3])
def test_a_fit_respects_the_peaks_and_leaves_unexercised_constants(slower, tmp_path):
    calibration = pk.calibrate(board(pk.grid(pk.Indexer, batch=[1, 2, 4], kv_len=2048), slower=slower))
    own, shipped = calibration.constants["950"], pk.Calibration.published().constants["950"]
    assert min(own["hbm_slowdown"], own["cube_slowdown"]) >= 1
    assert own["launch_us"] / shipped["launch_us"] == pytest.approx(slower, rel=0.3)
    for name in ("event_us", "gather_cycles", "merge_slowdown", "trig_cycles"):
        assert own[name] == pytest.approx(shipped[name])
    calibration.save(tmp_path / "board.json")
    assert pk.Calibration.load(tmp_path / "board.json") == calibration


def test_a_calibration_is_for_its_own_chip_and_has_no_term_for_other_sources():
    calibration = pk.calibrate(board(QSFA, slower=2))
    found = pk.predictions(QSFA[0], soc=[A5, "Ascend950DT_9582"], calibration=calibration)
    assert list(found["calibration"]) == [calibration.source, pk.Calibration.published().source]
    assert list(found["calibrated"]) == [True, False]
    (evidence,) = calibration.evidence["950"].values()
    assert found["time_hi_us"][0] / found["time_us"][0] == pytest.approx(evidence.factor)


@pytest.mark.parametrize(("slower", "calibrated"), [(1, True), (2, False)])
def test_one_timing_unseats_the_published_calibration_only_by_disagreeing(slower, calibrated):
    case = pk.Indexer(batch=8, kv_len=65536, heads=32)
    results = board([case], slower=slower)
    found = pk.predict(case, soc=A5, calibration=pk.calibrate(results))
    assert found.calibrated == calibrated
    assert found.time_us == pytest.approx(results["time_us"][0], rel=0.05)


def test_timing_both_polar_builds_settles_their_verdict():
    cases = [pk.Polar((4**n,), (4**n,)) for n in range(5, 14)]
    builds = [pk.Variant("vendor", build="simt"), pk.Variant("vendor", build="simd", env={"OPP": "/own"})]
    calibration = pk.calibrate(board(cases, builds, thread_cycles=0.9))
    verdicts = [
        pk.compare(pk.predictions(cases[-2], builds, A5, calibration=own))["verdict"][1]
        for own in (None, calibration)
    ]
    assert verdicts == ["unclear", "faster"]


def test_own_labels_and_a_table_saved_as_csv(tmp_path):
    mine = pk.Variant("vendor", label="nightly")
    board(QSFA, mine).to_csv(tmp_path / "sweep.csv")
    results = pd.read_csv(tmp_path / "sweep.csv")
    # A CSV file may lose a time's last bit.
    expected = pk.calibrate(board(QSFA)).table()
    pd.testing.assert_frame_equal(pk.calibrate(results, variants=mine).table(), expected, rtol=1e-5)
    with pytest.raises(pk.ContractError, match="variants="):
        pk.calibrate(results)


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        ({"device": "cpu"}, {}, "measured on an NPU"),
        ({"origin": "predicted"}, {}, "measured on an NPU"),
        ({"status": "wrong"}, {}, "timed rows"),
        ({"variant": "tiled"}, {}, "timed rows"),
        ({"variant": "vendor(env=<0badf00d>)"}, {}, "expected a build"),
        ({"time_us": np.nan}, {}, "above 0"),
        ({"timer": "wall"}, {}, "'kernel' or 'event'"),
        ({"case": "Indexer(kv_len=print())", "case_json": None}, {}, "literal values"),
        ({}, {"soc": A3}, f"expected {A5}"),
        ({}, {"kv_len": 5}, "holds its lengths"),
        ({}, {"variants": pk.Variant("vendor", cores=2)}, "no tiling fields"),
    ],
)
def test_what_cannot_calibrate(change, options, reason):
    with pytest.raises(pk.ContractError, match=reason):
        pk.calibrate(board(QSFA[:2]).assign(**change), **options)


def test_a_rows_case_comes_from_its_data_and_from_its_text_only_in_an_old_table():
    results = board(QSFA)
    expected = pk.calibrate(results)
    assert pk.calibrate(results.assign(case=[f"row {row}" for row in results.index])) == expected
    assert pk.calibrate(results.drop(columns="case_json")) == expected


def test_a_real_profile_calibrates_once_its_lengths_are_given(shared):
    profile = pk.read_profile(shared / "profiles/dsa-910c-rows")
    with pytest.raises(pk.ContractError, match="real lengths"):
        pk.calibrate(profile, A3)
    lengths = {"q_len": {1024: (204, 205, 205, 205, 205), 16384: 4096}, "kv_len": {1024: 2300, 16384: 6000}}
    found = pk.predictions(profile.cases(**lengths), soc=A3, calibration=pk.calibrate(profile, A3, **lengths))
    assert list(found["time_us"]) == pytest.approx(list(profile.kernels["duration_us"]), rel=0.2)


def test_a_synthetic_profile_is_refused(tmp_path):
    with pytest.raises(pk.ContractError, match="synthetic"):
        pk.calibrate(pk.read_profile(pk.write_example(tmp_path / "example")), A3, kv_len=100)


def test_saving_and_loading(tmp_path, monkeypatch):
    calibration, path = pk.calibrate(board(QSFA, slower=2)), tmp_path / "board.json"
    calibration.save(path)
    assert pk.Calibration.load(path) == calibration
    assert (
        pk.predict(QSFA[0], calibration=path).time_us == pk.predict(QSFA[0], calibration=calibration).time_us
    )

    def fill_the_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fill_the_disk)
    with pytest.raises(pk.ContractError, match="No space"):
        pk.Calibration.published().save(path)
    assert (pk.Calibration.load(path), list(tmp_path.iterdir())) == (calibration, [path])


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda saved: saved.update(version=2), "version 2"),
        (lambda saved: saved.pop("format"), "no 'format'"),
        (lambda saved: saved["constants"]["950"].update(launch_us=-1), "launch_us is -1"),
        (lambda saved: saved["constants"]["950"].update(hbm_slowdown=0.5), "hbm_slowdown is 0.5"),
        (
            lambda saved: saved["evidence"]["950"]["lightning_indexer"]["sizes"].update(heads=[]),
            "lacks a list",
        ),
        (lambda saved: saved["constants"]["950"].pop("exposed"), "no 'exposed'"),
        (lambda saved: saved["evidence"]["950"]["lightning_indexer"].update(factor="1"), "out of range"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, reason):
    pk.Calibration.published().save(path := tmp_path / "board.json")
    damage(saved := json.loads(path.read_text()))
    path.write_text(json.dumps(saved))
    with pytest.raises(pk.ContractError, match=reason):
        pk.Calibration.load(path)
