"""The forms of attention that vllm-ascend's builds have and CANN's lack."""

import math
from dataclasses import replace

import pytest
import torch

import perfkit as pk

A3 = "Ascend910_9391"
SMALL = pk.SparseAttention(q_len=(3, 1), kv_len=(70, 20), heads=4, topk=32, page_size=16)
NO_ROPE = replace(SMALL, rope=False)


def with_statistics(case):
    return pk.Case.from_inputs(case.op, **case.inputs(), return_softmax_lse=True)


def mean_of_keys_2_and_6(form):
    """Zero queries weigh the keys equally, so the output is 4 and the log-sum-exp is log(2)."""
    latent = torch.arange(16.0).view(1, 16, 1, 1).expand(1, 16, 1, 512).contiguous().bfloat16()
    rope = torch.zeros(1, 16, 1, 64).bfloat16()
    case = pk.SparseAttention(
        kv_len=16,
        heads=4,
        topk=4,
        page_size=16,
        rope=form != "no rope",
        quant="int8" if form == "int8" else None,
    )
    inputs = case.inputs()
    key = pk.pack_kv(latent, rope) if case.quant else latent
    inputs |= {name: torch.zeros_like(inputs[name]) for name in inputs if name.startswith("query")}
    indices = torch.tensor([[[2, 6, -1, -1]]], dtype=torch.int32)
    return getattr(pk.ops, case.op), inputs | {"key": key, "value": key, "sparse_indices": indices}


@pytest.mark.parametrize("variant", ["reference", "dense", "tiled"])
@pytest.mark.parametrize("form", ["no rope", "paged", "int8"])
def test_the_output_and_the_statistics(form, variant):
    operator, inputs = mean_of_keys_2_and_6(form)
    out, largest, total = operator(**inputs, return_softmax_lse=True, variant=variant, soc=A3)
    assert (out == 4).all()
    assert largest.shape == total.shape == (1, 1, 4)
    torch.testing.assert_close(largest + total.log(), torch.full((1, 1, 4), math.log(2)))


def test_quantised_attention_takes_a_false_flag_as_no_flag():
    operator, inputs = mean_of_keys_2_and_6("int8")
    case = pk.Case.from_inputs(operator, **inputs, return_softmax_lse=False)
    assert case == pk.Case.from_inputs(operator, **inputs)
    assert (operator(**inputs, return_softmax_lse=False) == 4).all()


@pytest.mark.parametrize("variant", ["reference", "dense", "tiled"])
def test_no_rope_is_a_rope_of_zeros(variant):
    inputs = NO_ROPE.inputs()
    assert inputs.keys() == NO_ROPE.outline().keys() == SMALL.inputs().keys() - {"query_rope", "key_rope"}
    for values in (inputs, NO_ROPE.hard_inputs(inputs)):
        zeros = {f"{name}_rope": torch.zeros_like(values[name][..., :64]) for name in ("query", "key")}
        SMALL.check(values | zeros, pk.ops.sparse_flash_attention(**values, variant=variant))


def test_no_rope_has_less_work():
    assert pk.Case.from_inputs(NO_ROPE.op, **NO_ROPE.inputs()).rope is False
    assert NO_ROPE.flops == 4 * 2048 * (3 * 32 + 20)
    assert SMALL.bytes - NO_ROPE.bytes == 2 * 64 * (4 * 4 + 70 + 20)
    full, bare = (
        pk.predict(pk.SparseAttention(batch=8, kv_len=8192, rope=rope), soc=A3) for rope in (True, False)
    )
    assert 0.85 < bare.time_us / full.time_us < 1
    assert bare.plan.workspace_bytes < full.plan.workspace_bytes
    assert "no timing of sparse_flash_attention (no rope)" in bare.caveat
    with pytest.raises(pk.ContractError, match="invalid rope"):
        replace(NO_ROPE, quant="int8")


@pytest.mark.parametrize("quant", [None, "int8"])
def test_statistics_are_predicted_with_a_note(quant):
    case = replace(SMALL, quant=quant)
    prediction = pk.predict(with_statistics(case), soc=A3)
    assert prediction.time_us > 0
    assert "vllm-ascend" in prediction.plan.notes[-1]
    assert "vllm-ascend" not in " ".join(pk.plan(case, soc=A3).notes)
    assert bool(pk.plan(with_statistics(case), soc="Ascend950PR_9589").notes) == bool(quant)


def test_a_short_context_gets_a_note():
    (note,) = pk.plan(pk.Indexer(kv_len=130, topk=512), soc=A3).notes
    assert "no more keys than top-k" in note
    assert note in pk.plan(pk.Indexer(kv_len=2048, topk=512, ratio=4), soc=A3).notes


def another_build(**arguments):
    """Computes on the host, and launches one kernel of the stand-in."""
    import torch_npu

    on_host = {name: value.cpu() if torch.is_tensor(value) else value for name, value in arguments.items()}
    is_quantised = "key_quant_mode" in arguments
    operator = pk.ops.kv_quant_sparse_flash_attention if is_quantised else pk.ops.sparse_flash_attention
    torch_npu.run_for(30)
    return tuple(tensor.to("npu") for tensor in operator(**on_host, variant="reference"))


def test_on_an_npu_only_the_vendor_refuses(board):
    board.set(chip=A3)
    cases = [NO_ROPE, with_statistics(SMALL), with_statistics(replace(SMALL, quant="int8"))]
    rows = board.run(lambda: pk.check(cases, ["vendor", another_build], "npu"))
    assert rows["status"].tolist() == ["skipped", "ok"] * 3, rows["reason"].tolist()
    for reason, form in zip(rows["reason"][::2], ["rope", "paged keys", "8-bit cache"], strict=True):
        assert form in reason
        assert "vllm-ascend's build" in reason


def test_the_vendor_gives_paged_statistics_on_a_950(board):
    case = with_statistics(SMALL)
    assert board.run(lambda: pk.check(case, "vendor", "npu"))["status"].tolist() == ["ok"]
