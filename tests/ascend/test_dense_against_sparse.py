"""The dense kernel's assumed plan, and the answer to when sparse attention pays."""

import csv

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit import Variant, findings
from perfkit.profiles.columns import kernel_table

A3, A5 = "Ascend910_9391", "Ascend950DT_9582"
ONE_CORE_A_TILE = Variant("vendor", split_keys=False)


@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 5000)), min_size=1, max_size=5),
    st.sampled_from([1, 16, 128]),
    st.sampled_from([A3, A5]),
    st.booleans(),
)
def test_the_cores_do_all_the_work_once(requests, heads, soc, split_keys):
    q_len, kv_len = zip(*requests, strict=True)
    case = pk.DenseAttention(q_len=q_len, kv_len=kv_len, heads=heads, causal=False)
    prediction = pk.predict(case, Variant("vendor", split_keys=split_keys), soc)
    cores = prediction.plan.cores
    assert cores["scores"].sum() == heads * case.visible_pairs
    assert cores["units"].max() - cores["units"].min() <= 1
    assert not cores["partial_rows"][cores["units"] == 0].any()
    assert split_keys or not prediction.plan.workspace_bytes
    assert 0 < prediction.lo_us <= prediction.time_us <= prediction.hi_us


def test_only_a_tile_that_is_cut_leaves_partial_results():
    # Three requests of two steps each, on two cores: only the second request is cut.
    plan = pk.plan(pk.DenseAttention(batch=3, kv_len=1024, heads=8), Variant("vendor", cores=2), A3)
    assert plan.cores["partial_rows"][:3].tolist() == [8, 8, 0]


@pytest.mark.parametrize("soc", [A3, A5])
def test_the_prediction_says_what_is_assumed(soc):
    prediction = pk.predict(pk.DenseAttention(batch=1, q_len=1, kv_len=32768, heads=128), soc=soc)
    assert not prediction.calibrated
    assert "This tiling is assumed" in repr(prediction)
    assert "prefill" not in repr(prediction)
    assert "prefill" in repr(pk.plan(pk.DenseAttention(q_len=17, kv_len=99), soc=soc))


def test_the_one_published_timing_is_nearer_to_split_keys(shared):
    with (shared / "measurements/more.csv").open() as file:
        (row,) = (row for row in csv.DictReader(file) if row["case"].startswith("FusedInferAttentionScore"))
    case, time_us = pk.DenseAttention(q_len=8, kv_len=9344, heads=4), float(row["time_us"])
    split_us, unsplit_us = (
        pk.predict(case, variant, row["soc"]).time_us for variant in ("vendor", ONE_CORE_A_TILE)
    )
    assert 1 < time_us / split_us < 2 < unsplit_us / time_us


@pytest.mark.parametrize("soc", [A3, A5])
def test_a_pair_has_the_error_that_the_one_published_timing_shows(soc):
    dense, sparse = (
        pk.predict(kind(q_len=8, kv_len=9344, heads=4), soc=soc) for kind in (pk.DenseAttention, pk.Pipeline)
    )
    row = pk.compare_predictions(sparse, dense).iloc[0]
    assert dense.hi_us / dense.time_us > 57 / 34
    assert row["speedup_hi"] / row["speedup_lo"] > 0.95 * (57 / 34) ** 2


def test_a_profiles_fused_attention_is_not_fitted_since_it_may_not_be_mla():
    launch = {"type": "FusedInferAttentionScore", "input_shapes": "1,8,128", "input_dtypes": "float16"}
    launch |= {"duration_us": 9.0, "origin": "profile", "core": "AI_CORE"}
    with pytest.raises(pk.ContractError, match="expected launches with their shapes"):
        pk.calibrate(pk.Profile(kernel_table(pd.DataFrame([launch]))), A3)


def test_a_decode_step_is_the_predictions_of_one_ranks_cases():
    decode = pk.decode_attention(A3, tensor_parallel=16, batch=4, kv_len=50_000, q_len=2, model="GLM-5")
    sizes = {"batch": 4, "q_len": 2, "kv_len": 50_000, "heads": 4}
    cases = [pk.DenseAttention(**sizes), *pk.grid(pk.Pipeline, **sizes, index_heads=32, quant=[None, "int8"])]
    dense_us, sparse_us, int8_us = times_us = [pk.predict(case, soc=A3).time_us for case in cases]
    assert decode["step_us"].tolist() == pytest.approx([78 * time_us for time_us in times_us])
    assert decode["speedup"].tolist() == pytest.approx([1, dense_us / sparse_us, sparse_us / int8_us])
    assert decode["cache_bytes"].tolist() == [78 * 200_000 * size for size in (1152, 1152 + 256, 656 + 130)]
    said = findings.decode_step(decode)
    assert f"all 78 layers takes {78 * dense_us / 1e3:.3g} ms" in said
    assert f"Against sparse, 8-bit sparse has a speed-up of {sparse_us / int8_us:.2f}×" in said
    assert "22 GB for sparse, 12.3 GB for 8-bit sparse" in said
    assert "fills the chip's memory at context 190,000 for dense" in said
    assert said.endswith(f"predicted for {A3}, uncalibrated.")
    assert "fills" not in findings.decode_step(pk.decode_attention("Ascend910B2C", kv_len=9))


def test_the_crossover_is_where_the_two_predictions_meet():
    decode = pk.decode_attention(A5, batch=32, model="DeepSeek-V3.2")
    assert decode["kv_len"].agg(["min", "max"]).tolist() == [2048, 163840]
    said = findings.crossover(decode, "sparse", "kv_len")
    context = int(said.partition("from context ")[2].split()[0].replace(",", ""))
    at_crossover = pk.decode_attention(A5, batch=32, model="DeepSeek-V3.2", kv_len=context)
    assert at_crossover["speedup"][1] == pytest.approx(1, abs=0.05)
    assert at_crossover["quant"][2] == "fp8"
    assert "The crossover's range is" in said
    assert "partly assumed" in said


@pytest.mark.parametrize(
    ("speedups", "answer", "span"),
    [
        ([0.5, 0.75, 1.25], "is faster than old from context 3,000 on", "2,600 to 3,400"),
        ([1.5, 2, 3], "is faster than old at every context from 1,000 to 4,000", None),
        ([1.05, 1.55, 3], "at every context", "1,000 or less to 1,100"),
        ([0.2, 0.3, 0.4], "is not faster than old at any context from 1,000 to 4,000", None),
        ([0.2, 0.45, 0.95], "is not faster than old at any", "3,800 to beyond 4,000"),
        ([0.5, 2, 0.5], "at some values of context, but not at the largest", None),
        ([2, 0.5, 1.5], "from context 3,000 on", "2,800 to 3,200"),
    ],
)
def test_the_crossover_reads_rightly_whoever_wins(speedups, answer, span):
    rows = pd.DataFrame({"kv_len": [1000, 2000, 4000], "speedup": speedups})
    rows = rows.assign(speedup_lo=rows["speedup"] - 0.1, speedup_hi=rows["speedup"] + 0.1, verdict="unclear")
    rows = rows.assign(variant="new", baseline="old", origin="predicted", chip=A3, device="model")
    said = findings.crossover(rows[::-1], "new", "kv_len")
    assert answer in said
    assert f"The crossover's range is {span}." in said if span else "crossover" not in said


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("tensor_parallel", 3),
        ("tensor_parallel", 128),
        ("model", "GLM-4"),
        ("batch", []),
        ("kv_len", 0),
        ("q_len", 0),
    ],
)
def test_a_bad_step_is_refused(argument, value):
    with pytest.raises(pk.ContractError) as raised:
        pk.decode_attention(A3, **{"kv_len": 4096, argument: value})
    assert (raised.value.op, raised.value.argument) == ("decode_attention", argument)
