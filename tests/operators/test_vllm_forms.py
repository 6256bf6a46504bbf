"""The forms of attention that vllm-ascend's builds have and CANN's lack."""

import math
import re
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

import perfkit as pk
from perfkit.core import registry
from perfkit.errors import Unavailable
from perfkit.operators.attention.vendor import vendor
from tests.doubles.board import ROOT
from tests.profiles.test_serving import profile, task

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


VLLM_ASCEND_UTILS = """
import torch
import torch_npu
from torch_npu.kernels import SCHEMAS, _vendor

libraries = []


def enable_custom_op():
    if not libraries:
        name = "npu_sparse_flash_attention"
        libraries.append(torch.library.Library("_C_ascend", "DEF"))
        libraries[0].define(name + SCHEMAS[name])
        libraries[0].impl(name, lambda *args, **kwargs: _vendor(name, *args, **kwargs), "PrivateUse1")
"""


def test_the_manuals_variant_runs_what_the_vendor_refuses(board, tmp_path):
    board.set(chip=A3)
    (tmp_path / "vllm_ascend").mkdir()
    (tmp_path / "vllm_ascend/__init__.py").write_text("")
    (tmp_path / "vllm_ascend/utils.py").write_text(VLLM_ASCEND_UTILS)
    manual = (ROOT / "docs/operators.md").read_text()
    example = re.search(r"(def vllm_attention.*?)pk\.sweep", manual, re.DOTALL)[1]
    cases = [NO_ROPE, with_statistics(SMALL)]

    def sweep():
        with mock.patch("sys.path", [*sys.path, str(tmp_path)]):
            exec(example, {"__name__": "__main__", "pk": pk, "torch": torch})
            try:
                return pk.sweep(cases, ["vendor", "vllm"], "npu", effort=pk.Effort(max_rounds=10))
            finally:
                # The board's process also serves other tests.
                registry.KERNELS.pop()

    rows = board.run(sweep)
    assert rows["status"].tolist() == ["skipped", "ok"] * 2, rows["reason"].tolist()
    for reason, form in zip(rows["reason"][::2], ["rope", "paged keys"], strict=True):
        assert form in reason
        assert "vllm-ascend's build" in reason


def test_the_vendor_has_no_statistics_for_an_8_bit_cache():
    with pytest.raises(Unavailable, match=r"8-bit cache.*vllm-ascend's build"):
        vendor(**with_statistics(replace(SMALL, quant="int8")).inputs())


def test_the_vendor_gives_paged_statistics_on_a_950(board):
    case = with_statistics(SMALL)
    assert board.run(lambda: pk.check(case, "vendor", "npu"))["status"].tolist() == ["ok"]


@pytest.mark.parametrize(
    ("shapes", "dtypes", "rope"),
    [
        ("", "", False),
        (";;", ";bfloat16;bfloat16", False),
        (";4,8,64;64,16,1,64", ";bfloat16;bfloat16", True),
    ],
)
def test_a_captured_launch_shows_whether_it_has_a_rope_part(shapes, dtypes, rope):
    row = {
        "input_shapes": f"4,8,512;64,16,1,512;64,16,1,512;4,1,64;4,20;4;4{shapes}",
        "input_dtypes": f"bfloat16;bfloat16;bfloat16;int32;int32;int32;int32{dtypes}",
    }
    (case,) = profile(task("SparseFlashAttention", "MIX_AIC", 0, 9, **row)).cases(kv_len=300)
    assert case.rope is rope
