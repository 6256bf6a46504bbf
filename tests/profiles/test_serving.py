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
