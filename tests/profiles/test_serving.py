"""Diagnoses of the kinds of rows that captures of serving have."""

import pandas as pd
import pytest

import perfkit as pk
from perfkit.profiles.columns import kernel_table


def task(kind, core, start_us, duration_us, **others):
    times = {"start_ns": round(start_us * 1000), "duration_us": duration_us}
    return {"name": kind, "type": kind, "core": core, **times, **others}


def profile(*rows):
    usual = {"capture": "c", "device": "npu:0", "origin": "profile"}
    return pk.Profile(kernel_table(pd.DataFrame([usual | row for row in rows])))


@pytest.mark.parametrize(
    ("kind", "core", "role"),
    [
        ("MoeDistributeDispatchV2", "MIX_AIV", "communication"),
        ("CamMoeCombineNormal", "AI_VECTOR_CORE", "communication"),
        ("allreduceAicpuKernel", "AI_CPU", "communication"),
        ("SparseFlashMlaMetadata", "AI_CPU", "scheduling"),
        ("MoeInitRoutingV3", "MIX_AIV", "compute"),
        ("BroadcastTo", "AI_VECTOR_CORE", "compute"),
        ("ScatterElements", "AI_CPU", "compute"),
    ],
)
def test_roles(kind, core, role):
    assert profile(task(kind, core, 0, 50)).kernels["role"].tolist() == [role]


@pytest.mark.parametrize(
    "twin",
    [
        task("hcom_allReduce_", "COMMUNICATION", 0, 100, name="AivKernel"),
        task("AivKernel", "AI_VECTOR_CORE", 20, 75),
        task("my_reduce", "MIX_AIV", 0.5, 99),
        task("hcom_allReduce_", "COMMUNICATION", 0, 100),
    ],
)
def test_a_collective_and_its_task_count_once(twin):
    collective = task("hcom_allReduce_", "COMMUNICATION", 0, 100)
    captured = profile(twin, collective, task("MatMul", "AI_CORE", 0, 100))
    assert captured.summary()[["op", "total_us"]].to_numpy().tolist() == [
        ["hcom_allReduce_", 100],
        ["MatMul", 100],
    ]
    assert (len(captured.kernels), len(captured.collectives)) == (3, 1)
    assert not profile(twin | {"device": "npu:1"}, collective).kernels["is_repeat"].any()


def test_an_ai_cpu_task_schedules_if_it_usually_lasts_as_long_as_a_kernel():
    rows = [task("feeder", "AI_CPU", 0, 102), task("worker", "MIX_AIC", 1, 100)]
    assert profile(*rows).kernels["role"].tolist() == ["scheduling", "compute"]
    assert set(profile(*rows, task("feeder", "AI_CPU", 500, 102)).kernels["role"]) == {"compute"}


def test_a_super_kernel_is_named_after_its_contents():
    name = "sk_2_none_start_static_kernel_RmsNorm_cc33_1_d0_end_static_kernel_MatMulV3_dd44_1_d0"
    summary = profile(task("SuperKernel", "MIX_AIC", 0, 9, name=name)).summary()
    assert summary["op"].tolist() == ["SuperKernel(RmsNorm to MatMulV3)"]


def test_a_scheduler_costs_only_the_time_in_which_nothing_computes():
    found = profile(task("feeder", "AI_CPU", 0, 105), task("worker", "MIX_AIC", 2, 100)).diagnose()
    assert found[["limit", "total_us"]].to_numpy().tolist() == [["unknown", 100], ["scheduling", 5]]


def test_the_launch_that_waited_for_a_late_rank_is_named():
    times_us = [(0, 50), (50, 50), (100, 9900)]
    (found,) = (
        profile(*(task("MoeDistributeCombine", "MIX_AIV", *us) for us in times_us)).diagnose().itertuples()
    )
    assert "9,900 µs, 99.0%" in found.evidence
    assert "late rank" in found.advice


# 60 MB are read, and as many written.
TENSORS = {
    f"{side}_{k}": v
    for side in ("input", "output")
    for k, v in (("shapes", "15000000"), ("dtypes", "float32"))
}
SOME_COPYING = {"aiv_mte2_ratio": 0.4, "aiv_mte3_ratio": 0.3}
SHORT = {"duration_us": 4, "aiv_time_us": 3, "block_dim": 2}
MIX = {"core": "MIX_AIC"}


@pytest.mark.parametrize(
    ("kind", "row", "limit", "words", "wrong_advice"),
    [
        ("TensorMove", {"aiv_mte2_ratio": 0.4, "aiv_mte3_ratio": 0.55}, "memory out", "0.95", "fuse"),
        ("Abs", TENSORS | SOME_COPYING, "memory in", "1,200 GB/s", "larger transfers"),
        ("Abs", TENSORS, "memory in", "1,200 GB/s", "Capture"),
        ("Abs", TENSORS | {"aiv_mte2_ratio": 0.1}, "latency", "no pipe", "more work"),
        ("ScatterUpdate", TENSORS | SOME_COPYING, "latency", "no pipe", "bytes"),
        ("Op", {"aiv_time_us": 7000, "aiv_vec_ratio": 0.01}, "unknown", "impossible", "Level1"),
        ("Op", {"aiv_vec_ratio": 37.0}, "unknown", "impossible", "Level1"),
        ("Op", SHORT | {"aiv_mte2_ratio": 0.85}, "core imbalance", "2 block(s)", "bytes"),
        ("Op", SHORT | {"aiv_mte2_ratio": 0.1}, "latency", "2 block(s)", "split"),
        ("Op", {"block_dim": 480, "aiv_time_us": 9, "aiv_vec_ratio": 0.9}, "vector", "waves", "Split"),
        ("Op", {"block_dim": 4096, "aiv_time_us": 60, "aiv_vec_ratio": 0.3}, "latency", "waves", "Split"),
        ("FlashAttentionScore", MIX | {"aic_fixpipe_ratio": 0.8}, "memory out", "fixpipe", "fuse"),
        ("QuantMatmul", MIX | {"aic_mac_ratio": 0.9, "input_dtypes": "int8"}, "cube", "mac", "8-bit"),
        ("MatmulAllReduce", MIX | {"aic_mac_ratio": 0.2}, "communication", "both", "double-buffer"),
    ],
)
def test_limits_and_advice(kind, row, limit, words, wrong_advice):
    (found,) = profile(task(kind, "AI_VECTOR_CORE", 0, 100) | row).diagnose().itertuples()
    assert found.limit == limit
    assert words in found.evidence
    assert wrong_advice not in found.advice


def test_believable_launches_decide_when_others_are_impossible():
    bad = task("Op", "AI_CORE", 0, 20, aic_time_us=7000, aic_mte2_ratio=0.002)
    good = task("Op", "AI_CORE", 20, 20, aic_time_us=19, aic_mte2_ratio=0.8)
    (found,) = profile(bad, bad, good).diagnose().itertuples()
    assert (found.limit, found.calls) == ("memory in", 3)
    assert "2 launch(es) are impossible" in found.evidence


@pytest.mark.parametrize(("slowest_us", "limit"), [(9, "vector"), (98, "core imbalance")])
def test_uneven_blocks_in_waves_are_unbalanced_only_if_one_fills_the_kernel(tmp_path, slowest_us, limit):
    (tmp_path / "OpBasicInfo.csv").write_text(
        "Op Name,Op Type,Task Duration(us),Block Dim\nk,vector,100,400\n"
    )
    times_us = [slowest_us, *[2, 3, 8] * 133]
    rows = "".join(f"{block},vector0,{us},0.9\n" for block, us in enumerate(times_us))
    (tmp_path / "PipeUtilization.csv").write_text(f"block_id,sub_block_id,aiv_time(us),aiv_vec_ratio\n{rows}")
    assert pk.read_profile(tmp_path).diagnose()["limit"].tolist() == [limit]


def test_gaps_in_a_graph_are_not_told_to_use_one():
    found = profile(*(task("Op", "AI_CORE", start_us, 5, model_id=3) for start_us in (0, 99))).diagnose()
    assert "already run in a graph" in found["advice"][0]


INDEXER = {
    "input_shapes": "4,64,128;64,16,1,128;4,64;4,64;64,16,1;4;4;4,20",
    "input_dtypes": "int8;int8;float16;float16;float16;int32;int32;int32",
    "output_shapes": "4,1,512",
}
V4_INDEXER = INDEXER | {
    "input_shapes": INDEXER["input_shapes"] + ";1024",
    "input_dtypes": INDEXER["input_dtypes"] + ";int32",
}


@pytest.mark.parametrize("kind", ["VllmAscendQuantLightningIndexer", "LightningIndexerQuant"])
def test_a_renamed_operator_gives_its_case(kind):
    (case,) = profile(task(kind, "MIX_AIC", 0, 9, **INDEXER)).cases(kv_len=300)
    assert (case.name, case.quant, case.batch) == ("QuantLightningIndexer", "int8", 4)


@pytest.mark.parametrize(
    ("kind", "row", "words"),
    [
        ("QuantLightningIndexer", V4_INDEXER, "DeepSeek-V4"),
        ("VllmQuantLightningIndexer", V4_INDEXER, "DeepSeek-V4"),
        ("QuantLightningIndexerV2", INDEXER, "pass ratio="),
        ("QuantSparseLightningIndexer", INDEXER, "named like QuantLightningIndexer"),
        ("SuperKernel", INDEXER, "without super kernels"),
    ],
)
def test_a_launch_that_gives_no_case_gives_a_warning(kind, row, words):
    with pytest.warns(UserWarning, match=words):
        assert profile(task(kind, "MIX_AIC", 0, 9, **row)).cases(kv_len=300) == []
