"""Steps, selections, headroom and patterns, on small tables and on real captures."""

import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import perfkit as pk
from perfkit.core.built_in import built_ins
from perfkit.profiles.columns import kernel_table
from perfkit.profiles.headroom import may_be_built_in
from perfkit.profiles.intervals import covered_ns

EPOCH_NS = 1_780_295_077_845_342_431
SOC = "Ascend910B3"
TIMES = ["total_us", "compute_us", "communication_us", "idle_us"]


def task(op, start_us, duration_us, **columns):
    core = "COMMUNICATION" if op.startswith("hcom") else "AI_VECTOR_CORE"
    usual = {"capture": "c", "device": "npu:0", "origin": "profile", "name": op, "type": op, "core": core}
    return usual | {"start_ns": EPOCH_NS + round(start_us * 1000), "duration_us": duration_us} | columns


def kernel(op, inputs, outputs, duration_us=1e4, dtypes=None, **columns):
    shapes = {"input_shapes": inputs, "output_shapes": outputs}
    shapes["input_dtypes"] = dtypes or ";".join(["bfloat16"] * len(inputs.split(";")))
    shapes["output_dtypes"] = ";".join(["bfloat16"] * len(outputs.split(";")))
    return task(op, 0, duration_us, **shapes | columns)


def profile(*rows):
    return pk.Profile(kernel_table(pd.DataFrame(rows)))


@pytest.fixture(scope="module")
def llm(shared):
    return pk.read_profile(shared / "profiles/torch-910b-cann83-llm")


def test_a_union_equals_the_count_of_covered_nanoseconds():
    rng = np.random.default_rng(0)
    for _ in range(300):
        size = rng.integers(0, 25)
        starts, groups = rng.integers(0, 60, size), rng.integers(0, 4, size)
        ends = starts + rng.integers(0, 20, size)
        covered = np.zeros((5, 80), bool)
        for group, start, end in zip(groups, starts, ends, strict=True):
            covered[group, start:end] = True
        for origin in (0, -100, EPOCH_NS):
            assert (covered_ns(starts + origin, ends + origin, groups, 5) == covered.sum(axis=1)).all()


@pytest.mark.parametrize("seed", range(5))
def test_steps_equal_a_count_of_microseconds_in_any_row_order(seed):
    rng = np.random.default_rng(seed)
    rows, busy = [], np.zeros((2, 300), bool)
    for step in rng.permutation(np.repeat(range(3), 8)):
        start, duration, kind = 100 * step + rng.integers(70), rng.integers(1, 30), rng.integers(2)
        busy[kind, start : start + duration] = True
        rows.append(
            task(["Add", "hcom_x"][kind], int(start), duration, step=step, core=[None, "COMMUNICATION"][kind])
        )
    used = busy.any(axis=0)
    edges = [100 * step + used[100 * step :].argmax() for step in range(3)] + [300 - used[::-1].argmax()]
    parts = np.array([np.ones(300, bool), busy[0], busy[1] & ~busy[0], ~used])
    expected = [parts[:, edges[step] : edges[step + 1]].sum(axis=1).tolist() for step in range(3)]
    whole = profile(*rows)
    assert whole.steps()[TIMES].to_numpy().tolist() == expected
    assert whole.select(step=1).steps()[TIMES].to_numpy().tolist() == [expected[1]]


def test_steps_agree_with_the_vendors_table_without_reading_it(shared, tmp_path):
    tables = sorted((shared / "profiles").rglob("step_trace_time.csv"))
    assert len(tables) >= 5
    for table in tables:
        alone = shutil.copyfile(table.with_name("kernel_details.csv"), tmp_path / "kernel_details.csv")
        steps, vendor = pk.read_profile(alone).steps(), pd.read_csv(table)
        assert steps["step"].tolist() == vendor["Step"].tolist()
        expected = vendor[["Stage", "Computing", "Communication(Not Overlapped)", "Free", "Overlapped"]]
        np.testing.assert_allclose(steps[[*TIMES, "overlapped_us"]], expected, rtol=0.005)


def test_tasks_without_a_step_or_a_time():
    assert profile(task("A", 0, 10), task("B", 30, 10)).steps()[TIMES].to_numpy().tolist() == [
        [40, 20, 0, 20]
    ]
    assert (
        profile(task("A", 0, 10), task("B", 30, 10), task("C", 2e6, 10)).steps()["paused_us"][0] == 2e6 - 40
    )
    mixed = profile(
        task("Before", 0, 5),
        task("A", 10, 10, step=1),
        task("hcom_x", 25, 5),
        task("Untimed", 26, np.nan, step=1),
        task("A", 40, 10, step=2),
        task("After", 60, 5),
        task("A", 900, 10, step=7),
    )
    assert mixed.steps()[TIMES].to_numpy().tolist() == [[30, 10, 5, 15], [10, 10, 0, 0], [10, 10, 0, 0]]
    assert mixed.select(step=1).kernels["name"].tolist() == ["A", "hcom_x", "Untimed"]
    assert set(mixed.headroom(SOC)["op"]) == {"A", "Untimed"}
    empty = pk.Profile()
    for table in (
        empty.steps(),
        empty.headroom(),
        empty.slow_launches(),
        empty.short_runs(),
        empty.summary("op"),
    ):
        assert table.empty


def ranks(compute_us, apart_us=0):
    rows = []
    for rank, busy_us in enumerate(compute_us):
        place = {"capture": f"rank_{rank + 8}_ascend_pt", "device": f"npu:{rank}", "step": 1}
        start_us = rank * apart_us
        rows += [
            task("A", start_us, busy_us, **place),
            task("hcom_x", start_us + busy_us, 1000 - busy_us, **place),
        ]
    return profile(*rows)


def test_the_rank_that_others_wait_for_is_named_only_if_it_stands_out():
    steps = ranks([300, 900, 310, 290]).steps()
    assert steps.loc[steps["waited_for"], ["device", "others_wait_us"]].to_numpy().tolist() == [
        ["npu:1", 600]
    ]
    for even in (
        ranks([300, 310, 290]),
        ranks([900]),
        ranks([900, 900, 300]),
        ranks([300, 900], apart_us=1e8),
    ):
        assert not even.steps()["waited_for"].any()


def test_selecting_a_rank():
    several = ranks([300, 900])
    for choice in ({"rank": 9}, {"device": "npu:1"}, {"capture": "rank_9_ascend_pt", "step": 1}):
        assert several.select(**choice).steps()["compute_us"].tolist() == [900]
    assert len(profile(task("A", 0, 1), task("A", 0, 1, device="npu:3")).select(rank=3).kernels) == 1
    with pytest.raises(pk.ContractError, match="expected 8 or 9"):
        several.select(rank=1)
    with pytest.raises(pk.ContractError, match="records no step"):
        profile(task("A", 0, 1)).select(step=1)


def test_a_summary_by_operator_names_its_total_and_is_the_same_for_a_database():
    rows = [task("A", 0, 10, input_shapes="1"), task("A", 10, 20, input_shapes="2"), task("B", 30, 10)]
    collective = task("hcom_x", 40, 100)
    from_csv = profile(*rows, collective).summary(by="op")
    assert from_csv[["op", "calls", "share", "share_of_us"]].fillna(-1).to_numpy().tolist() == [
        ["hcom_x", 1, -1, -1],
        ["A", 2, 0.75, 40],
        ["B", 1, 0.25, 40],
    ]
    from_database = pk.Profile(profile(*rows).kernels, profile(collective).kernels)
    pd.testing.assert_frame_equal(from_database.summary(by="op"), from_csv)
    with pytest.raises(pk.ContractError, match="'shape' or 'op'"):
        from_database.summary(by="name")


MASK = {"dtypes": "bfloat16;bfloat16;bfloat16;bool"}
STATISTICS = {"output_dtypes": "float32;bfloat16"}
PAGED = kernel(
    "IncreFlashAttention", "2,8,1,64;90,128,64;90,128,64;2,9", "2,8,1,64", dtypes="bfloat16;" * 3 + "int32"
)


@pytest.mark.parametrize(
    ("row", "flops", "moved_bytes"),
    [
        (kernel("MatMulV2", "8,32;32,16", "8,16"), 2 * 8 * 32 * 16, 2 * (256 + 512 + 128)),
        (kernel("MatMulV2", "8,32;32,16", "8,16", output_dtypes=None), 8192, 1792),
        (kernel("MatMulV3", "32,8;16,32", "8,16"), 2 * 8 * 32 * 16, 2 * (256 + 512 + 128)),
        (kernel("BatchMatMulV2", "8,32;4,32,16", "4,8,16"), 8 * 8 * 32 * 16, 2 * (256 + 2048 + 512)),
        (
            kernel("MatMul", "4,2,16,16;3,4,16,16", "32,48", input_formats="FRACTAL_NZ;FRACTAL_NZ"),
            2 * 32 * 64 * 48,
            13312,
        ),
        (kernel("GroupedMatmul", "2,32;8,32,16", "2,16"), 2 * 2 * 32 * 16, 2 * (64 + 2 * 512 + 32)),
        (
            kernel("FlashAttentionScore", "16,2,32;64,2,8;64,2,8", "2,4,16,8;16,2,32", **STATISTICS),
            4 * 1024 * 64,
            12288,
        ),
        (
            kernel("PromptFlashAttention", "1,4,200,8;1,2,200,8;1,2,200,8;2048,2048", "1,4,200,8", **MASK),
            4 * 6400 * 100.5,
            38400 + 2**22,
        ),
        (kernel("Cast", "1000", "1000", dtypes="float32"), 0, 6000),
        (task("TensorMove", 0, 1e4, input_shapes="1000", input_dtypes="float16"), 0, 4000),
        (kernel("GatherV2", "100000,64;4;1", "4,64"), 0, 1024),
        (kernel("Mine", "1000", "1000", aiv_mte2_ratio=0.9), 0, 4000),
    ],
)
def test_work_from_shapes(row, flops, moved_bytes):
    (found,) = profile(row).headroom(SOC).itertuples()
    assert (found.flops, found.bytes) == (flops, moved_bytes)
    roof_us = max(flops / pk.chip(SOC).cube_tflops / 1e6, moved_bytes / 1759e3)
    assert found.roof_share == pytest.approx(roof_us / 1e4)
    assert (found.gain_us, found.step_share) == pytest.approx((1e4 - roof_us, 1 - roof_us / 1e4))


@pytest.mark.parametrize(
    ("row", "why"),
    [
        (task("MatMulV2", 0, 10), "no type or shapes"),
        (kernel("MatMulV2", "8,32;31,16", "8,16"), "expected form"),
        (kernel("MatMulV2", "-1,32;32,16", "-1,16"), "expected form"),
        (kernel("MatMulV2", "8192,8192;8192,8192", "8192,8192", 100), "faster than the roof"),
        (kernel("MatMulV2", "8,32;32,16", "8,16", dtypes="int4;int4"), "peak for its dtype"),
        (kernel("Add", "8;8", "8", dtypes=";"), "no dtypes"),
        (kernel("Add", "8;8", "8", device="cpu"), "not run on an NPU"),
        (kernel("Cast", "8", "8", core="AI_CPU"), "AI CPU"),
        (kernel("Sort", "1000", "1000", aiv_vec_ratio=0.95, aiv_mte2_ratio=0.8), "no formula"),
        (kernel("ScatterUpdate", "100000,64;4", "100000,64", aiv_mte2_ratio=0.9), "indices"),
        (PAGED, "kv_len="),
    ],
)
def test_what_is_unknown_has_no_gain_and_a_reason(row, why):
    (found,) = profile(row).headroom(SOC).itertuples()
    assert np.isnan([found.gain_us, found.roof_share, found.step_share]).all()
    assert why in found.why_unknown


def test_paged_attention_reads_only_the_given_length():
    (found,) = profile(PAGED).headroom(SOC, kv_len=1000).itertuples()
    assert (found.flops, found.bytes) == pytest.approx((4 * 1024 * 1000, 4 * 2 * 1000 * 64 + 4096 + 72))


def test_the_headroom_of_a_training_step(llm):
    table = llm.headroom().set_index("op")
    # It copies at under 800 GB/s, so the faster of the chips with these cores would overstate the gains.
    assert set(table["chip"]) == {"Ascend910B4, clock_mhz=1650.0"}
    assert "up to 1,759" in table["chip_evidence"].iloc[0]
    assert table.index[0] == "FlashAttentionScoreGrad"
    assert table.loc["FlashAttentionScoreGrad", "flops"] == 28 * 10 * 16 * 128 * 4096 * 4097 / 2
    assert 0.05 < table["step_share"].head(3).sum() < 0.1
    assert table.loc["MatMulV2", "roof_share"] == pytest.approx(
        56 * 2 * 4096**2 * 1024 / 270.336e6 / 10022.08
    )
    assert table["known_us"].sum() > 0.95 * table["total_us"].sum()
    assert table["gain_us"].dropna().between(0, table["known_us"][table["gain_us"].notna()]).all()
    title = pk.plot.roofline(llm, ax=Figure().subplots()).get_title("left")
    assert "Ascend910B4" in title
    bars = pk.plot.step_time(llm, ax=Figure().subplots()).patches
    assert [round(bar.get_width()) for bar in bars] == [231, 420, 159]


@pytest.mark.parametrize(
    ("folder", "chips"),
    [
        ("torch-910b3-cann91-mlp", ["Ascend910B3"]),
        ("torch-910b-level1-cnn", ["Ascend910B2"]),
        ("torch-910a-level1-cnn", []),
    ],
)
def test_the_chip_is_inferred_only_where_the_counters_allow(shared, folder, chips):
    table = pk.read_profile(shared / "profiles" / folder).headroom()
    assert table["chip"].dropna().unique().tolist() == chips
    assert table["gain_us"].notna().any() == bool(chips)


def test_built_in_operators_are_counted_by_their_cases(shared):
    rows = pk.read_profile(shared / "profiles/dsa-910c-rows")
    table = rows.headroom(by="shape", kv_len={16384: 4096, 1024: 205})
    with pytest.warns(UserWarning, match="assume"):
        assert sorted(table["flops"]) == sorted(
            case.flops for case in rows.cases(kv_len={16384: 4096, 1024: 205})
        )
    assert table["roof_share"].between(0, 1).all()
    assumed = rows.headroom().set_index("op")
    assert assumed["assumed"].str.contains("kv_len").all()
    assert "faster than the roof" in assumed.loc["LightningIndexer", "why_unknown"]
    readable = [built_in.case_type for built_in in built_ins() if built_in.read_launch]
    for operator in (operator for case in readable for operator in case.operators):
        assert all(map(may_be_built_in, [operator.kernel_type, *operator.other_kernel_types]))


def test_explaining_a_capture_of_other_operators_loads_no_torch(shared):
    code = "import sys, perfkit as pk; p = pk.read_profile(sys.argv[1]); p.headroom(); p.short_runs()"
    command = [sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"]
    subprocess.run([*command, shared / "profiles/torch-910b-cann83-llm"], check=True)


def test_slow_launches_are_exceptions_among_their_like():
    def slow_us(*durations_us, shapes="8"):
        rows = [task("A", 1000 * n, us, input_shapes=shapes) for n, us in enumerate(durations_us)]
        return profile(*rows, task("A", 9000, 900, input_shapes="9")).slow_launches()["excess_us"].tolist()

    assert slow_us(50, 50, 400, 50, 60) == [350]
    assert slow_us(50, 50, 400, 50, 60, shapes=None) == []
    assert slow_us(50, 400) == slow_us(2, 2, 2, 9) == slow_us(50, 50, 50, 400, 400) == []


def test_short_runs_are_repeated_and_on_one_stream():
    def runs(ops, streams=1):
        rows = [task(op, 100 * n, 50 if op == "Long" else 4, stream=n % streams) for n, op in enumerate(ops)]
        return profile(*rows).short_runs()[["ops", "repeats", "gain_us", "gaps_us"]].to_numpy().tolist()

    expected = [["Cast → Mul → Add", 3, 24, 576]]
    for separator in (["Long"], ["MatMulV2"], ["hcom_x"], []):
        assert runs(["Cast", "Mul", "Add", *separator] * 3) == expected
    assert runs(["Cast", "Mul", "Long"] * 2) == runs(["Cast", "Mul", "Long"] * 3, streams=3) == []


def test_an_input_with_the_masks_shape_is_no_mask():
    tensors = ";".join(["1,2048,2048"] * 4)
    row = kernel("FlashAttentionScoreGrad", f"{tensors};1,16,2048,8", "1", dtypes="bfloat16;" * 4 + "float32")
    assert profile(row).headroom(SOC)["flops"].tolist() == [10 * 2048**3]


def test_tables_that_were_joined_by_hand():
    kernels = ranks([300, 900]).kernels
    joined = pk.Profile(pd.concat([kernels, kernels.assign(capture="other")]))
    assert len(joined.select(step=1).steps()) == len(joined.headroom()) == 4
    assert joined.slow_launches().empty


def test_the_finding_gives_the_breakdown_and_three_things_to_do(llm):
    breakdown, first, second, third, roofs = pk.findings.worth_doing(llm).splitlines()
    assert re.findall(r"(\d+) ms", breakdown) == ["810", "231", "420", "159"]
    assert re.search(r"communication.*hcom_batchSendRecv_.*420 ms", first)
    assert "159 ms" in second
    assert re.search(r"FlashAttentionScoreGrad.*causal.*6% of the total", third)
    assert "880 GB/s is assumed" in roofs


def test_the_finding_names_a_late_rank_and_claims_no_unknown_gain():
    breakdown, *actions = pk.findings.worth_doing(ranks([300, 900, 310])).splitlines()
    assert "rank_9_ascend_pt on npu:1, which other ranks wait for" in breakdown
    assert actions[0] == "First, look at A, which takes 900 µs (90% of the total); its gain is unknown."
    assert "reaches its collectives last, to save at most 595 µs" in actions[1]
    paused = pk.findings.worth_doing(profile(task("A", 0, 10), task("A", 5e6, 10)))
    assert paused.startswith("The capture takes 20 µs, not counting pauses")


def test_a_scheduler_is_neither_a_costly_kernel_nor_a_thing_to_fix():
    scheduled = profile(task("PlanMetadata", 0, 50, core="AI_CPU"), task("A", 50, 100))
    assert "scheduling in PlanMetadata takes 50 µs" in pk.findings.profile_answer(scheduled)
    assert "PlanMetadata" not in pk.findings.worth_doing(scheduled)


def test_another_operator_with_a_built_in_name_has_no_gain(shared):
    (found,) = pk.read_profile(shared / "faults/profiles/v4-indexer-as-v32").headroom(SOC).itertuples()
    assert np.isnan(found.gain_us)
    assert found.why_unknown.startswith("a profile does not record the ratio of DeepSeek-V4's QuantLightning")


def test_a_databases_tasks_are_in_the_step_that_launched_them(shared, tmp_path):
    path = shutil.copyfile(next(shared.glob("profiles/torch-910a-db/**/*.db")), tmp_path / "msprof_1.db")
    assert pk.read_profile(path).steps()["step"].tolist() == [50]
    with closing(sqlite3.connect(path)) as db, db:
        launches = (
            "SELECT api.startNs FROM COMPUTE_TASK_INFO JOIN TASK USING (globalTaskId) "
            "JOIN CANN_API api USING (connectionId) ORDER BY 1"
        )
        (split_ns,) = db.execute(launches).fetchall()[40]
        db.execute("INSERT INTO STEP_TIME SELECT 51, ?, endNs FROM STEP_TIME", [split_ns])
        db.execute("UPDATE STEP_TIME SET endNs = ? WHERE id = 50", [split_ns])
        # The host has now ended both steps before the device starts the first.
        for table in ("STEP_TIME", "CANN_API"):
            db.execute(f"UPDATE {table} SET startNs = startNs - 1000000000, endNs = endNs - 1000000000")
    split = pk.read_profile(path)
    assert split.kernels["step"].tolist() == [50] * 40 + [51] * 305
    assert split.steps()["total_us"].sum() == pytest.approx(37911.749)
    assert len(split.select(step=51).collectives) == 4


def test_an_empty_device_cell_makes_no_second_device(tmp_path):
    path = tmp_path / "kernel_details.csv"
    path.write_text("Device_id,Name,Start Time(us),Duration(us)\n3,Add,100,10\n,Add,110,10\n")
    assert pk.read_profile(path).steps()[["device", "compute_us"]].to_numpy().tolist() == [["npu:3", 20]]


def test_paged_prefill_is_causal_and_its_keys_must_fit_the_block_table():
    shapes = "4096,32,128;1000,128,1024;1000,128,1024;2048,2048;1,32"
    dtypes = "bfloat16;bfloat16;bfloat16;int8;int32"
    prefill = profile(kernel("FusedInferAttentionScore", shapes, "4096,32,128", dtypes=dtypes))
    assert prefill.headroom(SOC, kv_len=np.int64(4096))["flops"].item() == 4 * 32 * 128 * 4096 * 4097 / 2
    (too_long,) = prefill.headroom(SOC, kv_len=4097).itertuples()
    assert np.isnan(too_long.gain_us)
    assert "block table" in too_long.why_unknown


def test_a_gather_reads_no_more_than_its_inputs_hold():
    gather = kernel("GatherV2", "10,64;1000", "1000,64", dtypes="bfloat16;int32")
    assert profile(gather).headroom(SOC)["bytes"].item() == 10 * 64 * 2 + 1000 * 4 + 1000 * 64 * 2


def test_assumed_bytes_do_not_choose_a_faster_chip(llm):
    kernels = llm.kernels.copy()
    kernels.loc[kernels["type"].isin(["SwiGluGrad"]), ["type", "input_shapes"]] = ["Mine", "65536,4096"]
    table = pk.Profile(kernels).headroom().set_index("op")
    assert set(table["chip"]) == {"Ascend910B4, clock_mhz=1650.0"}
    assert "faster than the roof" in table.loc["Mine", "why_unknown"]


def test_kernels_on_several_streams_save_no_more_than_the_compute_time():
    rows = [kernel(op, "8,8", "8,8", 100, stream=stream) for stream, op in enumerate(["Abs", "Exp", "Cos"])]
    finding = pk.findings.worth_doing(profile(*rows, task("hcom_allReduce_", 100, 900)), SOC)
    assert "together save at most 100 µs (10% of the total)" in finding
