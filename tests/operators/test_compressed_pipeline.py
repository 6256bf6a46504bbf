"""The pipeline of DeepSeek-V4's operators, and the one with no rope part."""

from dataclasses import replace

import pytest
import torch

import perfkit as pk
from perfkit.core.case_data import case_data_of

CASE = pk.Pipeline(q_len=(3, 2), kv_len=(1026, 3), heads=4, topk=16, ratio=4, quant="int8")
NO_ROPE = pk.Pipeline(q_len=2, kv_len=300, heads=4, topk=16, rope=False)


def select(indexer):
    return pk.ops.quant_lightning_indexer(**indexer, variant="reference")


def attend(attention, indices):
    return pk.ops.sparse_flash_mla(**attention, cmp_sparse_indices=indices, variant="reference")[0]


def test_the_stages_are_v4s_and_only_the_indexer_has_8_bits():
    case = pk.Pipeline(kv_len=8192, heads=8, topk=512, ratio=4, quant="int8")
    assert case.indexer == pk.Indexer(kv_len=8192, topk=512, ratio=4, quant="int8")
    assert case.attention == pk.CompressedAttention(kv_len=8192, heads=8)
    assert case.flops == 64 * 256 * 2048 + 8 * 2048 * (128 + 512)
    assert case.bytes == (64 * 132 + 2048 + 2048 * 130) + (8 * 2048 + 2048 + 640 * 1024)


def test_a_stored_pipeline_is_the_same_case():
    case = pk.Pipeline(kv_len=4096, quant="int8")
    assert repr(case) == "Pipeline(kv_len=4096, quant='int8')"
    stored = '{"type": "Pipeline", "fields": {"kv_len": 4096, "quant": "int8", "index_heads": 64}}'
    assert case_data_of({"case_json": stored}, "load").build("load") == case


def test_the_cpu_variants_pass():
    cases = [CASE, replace(CASE, quant=None, causal=False, layout_query="BSND", layout_kv="BSND"), NO_ROPE]
    rows = pk.check(cases, ["reference", "tiled"], "cpu", isolate=False, progress=False)
    assert rows["reason"].tolist() == [""] * 6


def test_mistakes_in_joining_the_stages_are_found():
    def right(indexer, attention):
        indices = select(indexer)
        return indices, attend(attention, indices)

    def counts_tokens(indexer, attention):
        indices = select(indexer)
        return indices, attend(attention, torch.where(indices < 0, -1, indices // 4))

    def ignores_the_indices(indexer, attention):
        return select(indexer), attend(attention, None)

    def ignores_the_residual(indexer, attention):
        return right(indexer | {"cmp_residual_k": 0 * indexer["cmp_residual_k"]}, attention)

    variants = [right, counts_tokens, ignores_the_indices, ignores_the_residual]
    rows = pk.check(CASE, variants, "cpu", isolate=False, progress=False)
    assert rows["status"].tolist() == ["ok", "wrong", "wrong", "wrong"]


@pytest.mark.parametrize("case", [CASE, NO_ROPE])
def test_a_case_from_your_tensors(case):
    given = pk.Case.from_inputs("pipeline", **case.inputs())
    assert given.fields() == case.fields()
    assert pk.check(given, "tiled", "cpu", isolate=False, progress=False)["reason"].tolist() == [""]


def test_a_stage_may_leave_out_arguments_that_have_defaults():
    inputs = CASE.inputs()
    del inputs["attention"]["softmax_scale"], inputs["attention"]["cmp_mask_mode"]
    given = pk.Case.from_inputs("pipeline", **inputs)
    assert given.inputs()["attention"]["softmax_scale"] == 1
    assert pk.check(given, "tiled", "cpu", isolate=False, progress=False)["reason"].tolist() == [""]


def test_what_is_refused():
    inputs = CASE.inputs()
    inputs["attention"]["cmp_ratio"] = 2
    with pytest.raises(pk.ContractError, match="got 4 for the indexer and 2 for attention"):
        pk.Case.from_inputs("pipeline", **inputs)
    with pytest.raises(pk.ContractError, match="invalid rope"):
        replace(NO_ROPE, quant="int8")
    with pytest.raises(pk.ContractError, match="no ratio"):
        pk.quantisation_loss(CASE, device="cpu")


@pytest.mark.parametrize("soc", ["Ascend910_9391", "Ascend950DT_9582"])
@pytest.mark.parametrize("fields", [{"ratio": 4, "quant": "int8"}, {"rope": False}])
def test_the_plan_and_the_prediction_are_those_of_the_stages(soc, fields):
    case = pk.Pipeline(batch=4, kv_len=32768, heads=16, topk=512, **fields)
    prediction = pk.predict(case, soc=soc)
    stages_us = [pk.predict(stage, soc=soc).time_us for stage in (case.indexer, case.attention)]
    assert prediction.time_us == pytest.approx(sum(stages_us))
    assert prediction.plan.cores["flops"].sum() == case.flops


def test_the_vendors_metadata_calls_are_not_timed(board):
    times_us = {"quant_lightning_indexer_v2": 40, "sparse_flash_mla": 100}
    board.set(noise=0, kernel_us=times_us | {f"{name}_metadata": 261 for name in times_us})
    variants = ["vendor", pk.Variant("vendor", cores=8)]
    how = {"effort": pk.Effort(max_rounds=1), "isolate": False, "progress": False}
    rows = board.run(lambda: pk.sweep([CASE, replace(CASE, quant=None)], variants, "npu", "warm", **how))
    assert rows["status"].tolist() == ["ok", "ok", "skipped", "skipped"]
    assert rows["time_us"][:2].tolist() == pytest.approx([140, 280], abs=1)
    assert "use int8 or fp8" in rows["reason"][2]
