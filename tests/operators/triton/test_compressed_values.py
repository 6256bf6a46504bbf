"""Compressed attention's Triton launch in the interpreter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import perfkit as pk
from perfkit import Variant
from perfkit.operators.attention import triton_phases
from tests.doubles.interpreter import A2, A5, GPU, interpret
from tests.golden import read

OP = "sparse_flash_mla"
LAYOUTS = [("BSND", "BSND"), ("BSND", "PA_BSND"), ("TND", "TND"), ("TND", "PA_BSND")]


def test_upstreams_outputs(shared, subtests):
    goldens = [golden for golden in read(shared / "golden-v4") if golden["op"] == OP]
    assert goldens
    for golden in goldens:
        with subtests.test(golden["name"]):
            result = interpret(OP, golden["kwargs"], "tiled", A2)
            for name, value in zip(("attention_out", "softmax_lse"), result, strict=True):
                if name in golden["expected"]:
                    expected = golden["expected"][name].float()
                    torch.testing.assert_close(value.float(), expected, **golden["tolerance"][name])


@st.composite
def cases(draw):
    requests = draw(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 90)), min_size=1, max_size=3))
    (q_len, kv_len), (layout_query, layout_kv) = zip(*requests, strict=True), draw(st.sampled_from(LAYOUTS))
    return pk.CompressedAttention(
        q_len=q_len,
        kv_len=kv_len,
        heads=draw(st.sampled_from([1, 24])),
        mode=draw(st.sampled_from(["csa", "hca", "swa"])),
        ratio=draw(st.sampled_from([1, 4, 7])),
        topk=draw(st.sampled_from([1, 20])),
        window=draw(st.sampled_from([None, 1, 19])),
        causal=draw(st.booleans()),
        return_lse=draw(st.booleans()),
        layout_query=layout_query,
        layout_kv=layout_kv,
        page_size=draw(st.sampled_from([5, 16])),
    )


@settings(max_examples=12)
@given(cases(), st.sampled_from([None, 32]), st.sampled_from([None, 1, 3]), st.sampled_from([A5, GPU]))
def test_hard_inputs_at_random_tilings(case, key_tile, splits, target):
    inputs = case.hard_inputs(case.check_inputs(case.inputs()))
    variant = Variant("tiled", key_tile=key_tile, kv_splits=splits)
    assert case.check(inputs, interpret(OP, inputs, variant, target)) <= 2**-6


@pytest.mark.parametrize("pass_keys", [16, 1024])
@pytest.mark.parametrize("layout", ["TND", "PA_BSND"])
@pytest.mark.parametrize("right", [0, 1, -1])
def test_used_lengths_and_a_window_to_the_right(monkeypatch, pass_keys, layout, right):
    monkeypatch.setattr(triton_phases, "PASS_KEYS", pass_keys)
    sizes = {"q_len": (3, 2), "kv_len": (29, 6), "heads": 2, "window": 9, "page_size": 16}
    case = pk.CompressedAttention(**sizes, mode="hca", ratio=4, return_lse=True, layout_kv=layout)
    inputs = case.inputs() | {"ori_win_right": right, "seqused_q": torch.tensor([2, 2], dtype=torch.int32)}
    inputs.pop("seqused_cmp_kv", None)
    assert_as_reference(inputs)


def test_a_row_with_no_window_counts_its_sink_once_over_several_passes(monkeypatch):
    monkeypatch.setattr(triton_phases, "PASS_KEYS", 16)
    case = pk.CompressedAttention(kv_len=80, heads=2, mode="hca", ratio=2, causal=False, return_lse=True)
    assert_as_reference(case.inputs() | {"seqused_ori_kv": torch.zeros(1, dtype=torch.int32)})


@pytest.mark.parametrize("splits", [1, 2])
def test_a_row_that_selects_no_key_does_not_count_its_sink(splits):
    case = pk.CompressedAttention(q_len=4, kv_len=80, heads=2, topk=20, causal=False, return_lse=True)
    inputs = case.inputs() | {"seqused_ori_kv": torch.zeros(1, dtype=torch.int32)}
    inputs["seqused_cmp_kv"] -= 1
    # Key 19 is not visible. Only the last row selects a key, and it does so in the second split.
    lists = inputs["cmp_sparse_indices"][:, 0]
    lists[:] = 19
    lists[0, 0], lists[1, 1], lists[1, 2], lists[3, 17] = -1, -1, 3, 3
    assert assert_as_reference(inputs, splits).any(-1).tolist() == [[False, False, False, True]]


def assert_as_reference(inputs, splits=1):
    out, lse = interpret(OP, inputs, Variant("tiled", key_tile=16, kv_splits=splits), A5)
    expected_out, expected_lse = pk.ops.sparse_flash_mla(**inputs, variant="reference")
    torch.testing.assert_close(out, expected_out, atol=2**-6, rtol=2**-6)
    torch.testing.assert_close(lse, expected_lse, atol=1e-3, rtol=1e-3)
    return lse
