import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import perfkit as pk
from benchmarks.fit_published import pairs
from perfkit import findings
from perfkit.ascend.model import costs
from perfkit.ascend.published import accuracy, fit_published, left_out, read_published

TIMINGS = Path(__file__).parents[2] / "data/published/timings.csv"
VERSION_1 = Path(__file__).parents[1] / "stored/calibration_v1.json"
A3, A5 = "Ascend910_9391", "Ascend950PR_9589"
TIMED_950 = "Ascend950DT_9582"
QSFA = pk.grid(pk.SparseAttention, batch=[1, 16, 40, 96], kv_len=9000, heads=[8, 64], quant="int8")


@pytest.fixture(scope="module")
def published():
    return read_published(TIMINGS)


def board(cases, variants="vendor", slower=1.0, soc=A5, timer="kernel", **constants):
    """A sweep as a made-up board would give it: the model under other constants, with 2% of noise."""
    shipped = pk.Calibration.published()
    own = {"950": shipped.constants["950"] | constants}
    kernels = [pk.plan(case, variant, A5).kernel for case in cases for variant in np.atleast_1d(variants)]
    evidence = {"950": dict.fromkeys(kernels, shipped.evidence["950"]["lightning_indexer"])}
    results = pk.predictions(cases, variants, soc, calibration=pk.Calibration("", timer, own, evidence))
    noise = np.random.default_rng(0).normal(1, 0.02, len(results))
    return results.assign(origin="measured", device="npu:0", time_us=results["time_us"] * slower * noise)


def test_the_shipped_calibration_is_the_fit_to_the_published_timings(published):
    refitted, shipped = fit_published(published), pk.Calibration.published()
    pd.testing.assert_frame_equal(refitted.table(), shipped.table(), rtol=0.02, check_like=True)
    for family, kernels in refitted.evidence.items():
        for kernel, own in kernels.items():
            saved = shipped.evidence[family][kernel]
            assert replace(own, factor=saved.factor, shape_factor=saved.shape_factor) == saved
            assert own.factor == pytest.approx(saved.factor, rel=0.02)
            assert own.shape_factor == pytest.approx(saved.shape_factor, rel=0.02)
        ranges = [pd.DataFrame(each.covariances[family]) for each in (refitted, shipped)]
        pd.testing.assert_frame_equal(*ranges, rtol=0.05, atol=1e-3)
    assert refitted.uncalibrated_factor == pytest.approx(shipped.uncalibrated_factor, rel=0.02)


def test_a_timing_of_an_assumed_plan_sets_only_its_own_kernels_error(published):
    rows = published[published["publisher"].isin(["tilelang", "tilert"])]
    slower = rows.assign(time_us=rows["time_us"].mask(rows["publisher"] == "tilert", 900))
    before, after = fit_published(rows), fit_published(slower)
    assert (before.constants, before.uncalibrated_factor) == (after.constants, after.uncalibrated_factor)
    assert pk.predict(pk.DenseAttention(q_len=8, kv_len=9344, heads=4), soc=A3, calibration=after).hi_us > 800


def test_published_rows_have_a_reason_code(published):
    codes = set(zip(published["status"], published["reason_code"], strict=True))
    assert codes == {("ok", ""), ("skipped", "not_tried")}


def test_left_out_publishers_meet_the_targets(published):
    table = accuracy(judged := left_out(published), [])
    (overall,) = table.to_dict("records")
    assert overall["rows"] == (published["status"] == "ok").sum()
    assert overall["median_error"] <= 0.15
    assert overall["p90_error"] <= 0.35
    assert 0.75 <= overall["covered"] <= 0.9
    assert overall["priors_median_error"] > overall["median_error"]
    assert overall["roofline_median_error"] > 3 * overall["median_error"]
    assert findings.model_error(table).startswith("For all timings of 10 publishers, the error is")
    batch_1 = judged[judged["case"].str.startswith("Indexer(kv_len") & (judged["timer"] == "kernel")]
    assert (batch_1["predicted_us"] / batch_1["time_us"])[batch_1["quant"].isna()].between(0.8, 1.2).all()
    assert 0.75 <= pairs(judged).loc[("all", ""), "covered"] <= 0.9


def test_a_publisher_is_left_out_with_all_its_sources(published):
    rows = published[published["publisher"].isin(["tilelang", "vllm-ascend"])]
    changed = rows.assign(time_us=rows["time_us"].mask(rows["source"] == "tilelang-indexer", 900))
    for by, is_unchanged in (("publisher", True), ("source", False)):
        before, after = (
            left_out(each, by).query("source == 'tilelang-attention'") for each in (rows, changed)
        )
        assert before["predicted_us"].equals(after["predicted_us"]) == is_unchanged


@pytest.mark.parametrize("by", ["case", "source", "publisher"])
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
    more = pd.read_csv(shared / "measurements/more.csv")
    more = more[more["case"].str.match(r"(Indexer|SparseAttention)\(")]
    columns = ["case", "soc", "timer", "time_us", "code"]
    assert len(more[columns].merge(own[own["left_out"].isna()])) == len(more) == 65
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
    for name in ("event_us", "host_us_per_tensor", "gather_cycles", "step_cycles"):
        assert own[name] == pytest.approx(shipped[name])
    calibration.save(tmp_path / "board.json")
    assert pk.Calibration.load(tmp_path / "board.json") == calibration


def test_a_calibration_is_for_its_own_chip_and_has_no_term_for_other_sources():
    calibration = pk.calibrate(board(QSFA, slower=2))
    found = pk.predictions(QSFA[0], soc=[A5, "Ascend950DT_9582"], calibration=calibration)
    assert list(found["calibration"]) == [calibration.source, pk.Calibration.published().source]
    assert list(found["calibrated"]) == [True, False]
    assert found["time_hi_us"][0] / found["time_us"][0] < 1.1


@pytest.mark.parametrize(("slower", "calibrated"), [(1, True), (2, False)])
def test_one_timing_unseats_the_published_calibration_only_by_disagreeing(slower, calibrated):
    case = pk.Indexer(batch=8, kv_len=65536, heads=32)
    results = board([case], slower=slower, soc=TIMED_950)
    found = pk.predict(case, soc=TIMED_950, calibration=pk.calibrate(results))
    assert found.calibrated == calibrated
    assert found.time_us == pytest.approx(results["time_us"][0], rel=0.05)


def test_timing_both_polar_builds_narrows_their_ratio():
    cases = [pk.Polar((4**n,), (4**n,)) for n in range(5, 14)]
    builds = [pk.Variant("vendor", build="simt"), pk.Variant("vendor", build="simd", env={"OPP": "/own"})]
    results = board(cases, builds)
    before, after = (
        pk.compare(pk.predictions(cases[-2], builds, A5, calibration=own)).loc[1]
        for own in (None, pk.calibrate(results))
    )
    assert after["speedup_hi"] / after["speedup_lo"] < before["speedup_hi"] / before["speedup_lo"]
    assert after["speedup"] == pytest.approx(
        results["time_us"].iloc[-4] / results["time_us"].iloc[-3], rel=0.1
    )
    rebuilt = results.assign(variant=["upstream_simt", "upstream_simd"] * len(cases))
    assert pk.calibrate(rebuilt) == pk.calibrate(results)


@pytest.mark.parametrize(
    ("timer", "end_to_end_us", "fitted_as"),
    [("graph", 500, "graph"), ("event", 500, "graph"), ("event", np.nan, "event")],
)
def test_a_sweeps_events_leave_out_the_launch_unless_it_is_from_the_first_release(
    timer, end_to_end_us, fitted_as
):
    cases = pk.grid(pk.Indexer, batch=[1, 8], kv_len=[1024, 4096, 65536])
    results = board(cases, timer=fitted_as).assign(timer=timer, end_to_end_us=end_to_end_us)
    calibration = pk.calibrate(results)
    assert calibration.timer == fitted_as
    assert list(pk.predictions(cases, soc=A5, calibration=calibration)["time_us"]) == pytest.approx(
        list(results["time_us"]), rel=0.06
    )
    kernel_us = pk.predict(cases[0], soc=A5, timer="kernel", calibration=calibration).time_us
    assert kernel_us == pytest.approx(pk.predict(cases[0], soc=A5).time_us, rel=0.06)


def test_rows_under_a_core_limit_calibrate():
    limits = [pk.Variant("vendor", cores=cores) for cores in (2, 8, 32)]
    calibration = pk.calibrate(board(QSFA[2:4], limits, slower=2))
    between = pk.Variant("vendor", cores=4)
    found = pk.predict(QSFA[2], between, A5, calibration=calibration)
    assert (calibration.source, found.calibrated) == (f"6 timings on {A5}", True)
    assert found.time_us == pytest.approx(board(QSFA[2:3], between, slower=2)["time_us"][0], rel=0.06)


def test_rows_that_the_model_cannot_fit_are_ignored():
    rows = pk.predictions([pk.Polar(4096, 4096), pk.Pipeline(kv_len=9)], soc=A3)
    rows = pd.concat([rows, rows[:1].assign(variant="vendor(cores=4)")]).assign(
        origin="measured", device="npu:0"
    )
    assert pk.calibrate(rows).source == f"1 timings on {A3}"
    with pytest.raises(pk.ContractError, match="Pipeline runs several kernels"):
        pk.calibrate(rows[1:2])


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
        ({"timer": "wall"}, {}, "'kernel', 'graph' or 'event'"),
        ({"case": "Indexer(kv_len=print())", "case_json": None}, {}, "literal values"),
        ({}, {"soc": A3}, f"expected {A5}"),
        ({}, {"kv_len": 5}, "holds its lengths"),
        ({}, {"variants": pk.Variant("vendor", key_tile=256)}, "no tiling fields"),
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
    # The key lengths are not published. These give the indexer's published time on the cube.
    lengths = {"q_len": {1024: (204, 205, 205, 205, 205), 16384: 4096}, "kv_len": {1024: 1950, 16384: 4400}}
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
        (lambda saved: saved.update(version=3), "version 3"),
        (lambda saved: saved.pop("format"), "no 'format'"),
        (lambda saved: saved["constants"]["950"].update(launch_us=-1), "launch_us is -1"),
        (lambda saved: saved["constants"]["950"].update(hbm_slowdown=0.5), "hbm_slowdown is 0.5"),
        (
            lambda saved: saved["evidence"]["950"]["lightning_indexer"]["sizes"].update(heads=[]),
            "lacks a list",
        ),
        (lambda saved: saved["constants"].pop("950"), "no '950'"),
        (lambda saved: saved["covariances"]["950"]["exposed"].update(exposed=-1), "range of its exposed"),
        (lambda saved: saved.update(shape_factor="1"), "shape_factor is '1'"),
        (lambda saved: saved.update(model_version=0), "model_version is 0"),
        (lambda saved: saved.update(uncalibrated_factor=0.5), "uncalibrated_factor is 0.5"),
        (lambda saved: saved["evidence"]["950"]["lightning_indexer"].update(factor="1"), "out of range"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, reason):
    pk.Calibration.published().save(path := tmp_path / "board.json")
    damage(saved := json.loads(path.read_text()))
    path.write_text(json.dumps(saved))
    with pytest.raises(pk.ContractError, match=reason):
        pk.Calibration.load(path)


def test_a_file_that_lacks_a_constant_gets_its_prior(tmp_path):
    pk.Calibration.published().save(path := tmp_path / "board.json")
    saved = json.loads(path.read_text())
    del saved["constants"]["950"]["exposed"], saved["covariances"]["950"]["exposed"]
    path.write_text(json.dumps(saved))
    assert pk.Calibration.load(path).constants["950"]["exposed"] == 0.25
    case = pk.Indexer(batch=8, kv_len=65536)
    assert pk.predict(case, calibration=path).time_us > pk.predict(case).time_us


def test_a_version_1_file_opens_whole(tmp_path):
    """The first release wrote the file, for a made-up board that was 1.5× slower than its own model."""
    saved, calibration = json.loads(VERSION_1.read_text()), pk.Calibration.load(VERSION_1)
    assert (saved["version"], calibration.source, calibration.timer) == (1, saved["source"], saved["timer"])
    assert saved["constants"]["A2/A3"].items() <= calibration.constants["A2/A3"].items()
    for kernel, fields in saved["evidence"]["A2/A3"].items():
        assert fields.items() <= vars(calibration.evidence["A2/A3"][kernel]).items()
    calibration.save(again := tmp_path / "again.json")
    assert pk.Calibration.load(again) == calibration
    # What the first release predicted from the file.
    for case, time_us in (
        (pk.Indexer(batch=8, kv_len=32768, heads=32), 129.7),
        (pk.Indexer(batch=32, kv_len=65536, heads=32), 772.4),
        (pk.SparseAttention(kv_len=8192, heads=16), 111.4),
        (pk.SparseAttention(batch=48, kv_len=8192, heads=16), 373.3),
    ):
        found = pk.predict(case, soc="Ascend910B3", calibration=calibration)
        assert (found.source, found.calibrated) == (saved["source"], True)
        assert found.lo_us < time_us < found.hi_us
        assert found.time_us == pytest.approx(time_us, rel=0.002)
        assert pk.predict(case, soc="Ascend910B3", calibration=again).time_us == found.time_us


@pytest.mark.parametrize(
    ("case", "build", "soc", "timer", "time_us", "error"),
    [
        (pk.Indexer(q_len=4, kv_len=8192, topk=512), None, "Ascend910B3", "kernel", 48.95, 0.002),
        (pk.Indexer(kv_len=1024), None, "Ascend910_9362", "event", 56.1, 0.002),
        (pk.Polar((16, 16), (16, 16)), "simt", A5, "kernel", 2.97, 0.01),
        (pk.Polar((1024, 1024), (1024, 1024)), "simt", A5, "kernel", 38.3, 0.04),
        (pk.Polar((16, 16), (16, 16)), "simd", A5, "kernel", 3.7, 0.01),
        (pk.Polar((1024, 1024), (1024, 1024)), "simd", A5, "kernel", 27.8, 0.01),
    ],
)
def test_version_1_constants_keep_their_times(case, build, soc, timer, time_us, error, tmp_path):
    """The times are the first release's, for the stored file with its chip, kernel and timer replaced."""
    saved, variant = json.loads(VERSION_1.read_text()), pk.Variant("vendor", build=build)
    plan = pk.plan(case, variant, soc)
    evidence = saved["evidence"]["A2/A3"]["lightning_indexer"] | {"chips": [soc], "sizes": {}}
    saved["constants"] = {plan.chip.family: saved["constants"]["A2/A3"]}
    saved |= {"timer": timer, "evidence": {plan.chip.family: {plan.kernel: evidence}}}
    (path := tmp_path / "board.json").write_text(json.dumps(saved))
    assert pk.predict(case, variant, soc, calibration=path).time_us == pytest.approx(time_us, rel=error)


def test_a_version_1_constant_below_a_later_limit_is_raised_to_it(monkeypatch):
    limited = {"trig_cycles": costs.Prior(2, 2, least=1)}
    pk.Calibration.published()
    monkeypatch.setitem(costs.FAMILY_PRIORS, "A2/A3", limited)
    assert pk.Calibration.load(VERSION_1).constants["A2/A3"]["trig_cycles"] == 1
