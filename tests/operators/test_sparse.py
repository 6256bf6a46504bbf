"""The indexer and attention kernels on random batches, layouts and tilings."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.kernels import products
from perfkit.kernels.cpu import product
from perfkit.operators.attention import cpu as attention
from perfkit.operators.indexer import cpu as indexer

LAYOUTS = [("BSND", "BSND"), ("BSND", "PA_BSND"), ("TND", "TND"), ("TND", "PA_BSND")]
BSND = {"layout_query": "BSND", "layout_kv": "BSND"}
ATTENTION_VARIANTS = ["reference", "tiled", "dense", pk.Variant("tiled", key_tile=1, kv_splits=2)]


@st.composite
def batches(draw):
    requests = draw(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 70)), min_size=1, max_size=3))
    quant = draw(st.sampled_from([None, "int8", "fp8", "hifloat8"]))
    fields = dict(zip(("q_len", "kv_len"), zip(*requests, strict=True), strict=True))
    fields |= dict(zip(("layout_query", "layout_kv"), draw(st.sampled_from(LAYOUTS)), strict=True))
    return fields | {
        "quant": quant,
        "topk": 2048 if quant == "hifloat8" else draw(st.integers(1, 40)),
        "dtype": draw(st.sampled_from(["float16", "bfloat16"])),
        "causal": draw(st.booleans()),
        "page_size": draw(st.sampled_from([16, 48])),
        "heads": 8,
    }


def run(case, inputs, variant):
    return getattr(pk.ops, case.op)(**inputs, variant=variant)


def units(has_units):
    """Choose the kinds of word as a processor with or without bfloat16 and int8 units does."""
    return mock.patch.multiple(product, HAS_BFLOAT16_UNITS=has_units, HAS_INT8_UNITS=has_units)


@given(batches(), st.booleans(), st.integers(1, 6), st.integers(1, 80))
def test_tiled_indexer(fields, has_units, query_tile, key_tile):
    case = pk.Indexer(**fields)
    inputs = case.inputs() | (
        {"return_value": True} if not case.quant and case.layout_kv != "PA_BSND" else {}
    )
    variant = pk.Variant("tiled", query_tile=query_tile, key_tile=key_tile)
    with units(has_units):
        assert case.check(inputs, run(case, inputs, variant)) < 1e-5


@given(
    batches(),
    st.sampled_from([1, 2, 16]),
    st.booleans(),
    st.booleans(),
    st.integers(1, 9),
    st.integers(1, 50),
    st.integers(1, 4),
)
def test_tiled_and_dense_attention(fields, block_size, sinks, has_units, head_tile, key_tile, kv_splits):
    on_950 = sinks or fields["quant"] in ("fp8", "hifloat8")
    case = pk.SparseAttention(**fields, block_size=1 if on_950 else block_size)
    inputs = case.inputs() | ({"sinks": torch.linspace(-4, 4, 8)} if sinks else {})
    if not case.quant and case.layout_kv != "PA_BSND":
        inputs["return_softmax_lse"] = True
    for variant in (
        "dense",
        pk.Variant("tiled", head_tile=head_tile, key_tile=key_tile, kv_splits=kv_splits),
    ):
        # The bfloat16 units take rounded weights, as the vendor's kernel does.
        limit = 0.008 if has_units and variant != "dense" else 0.005
        with units(has_units):
            assert case.check(inputs, run(case, inputs, variant)) < limit


def test_dense_without_onednn(monkeypatch):
    monkeypatch.setattr(products, "_HAS_ONEDNN", False)
    case = pk.SparseAttention(q_len=3, kv_len=2300, topk=64)
    assert case.check(case.inputs(), run(case, case.inputs(), "dense")) < 0.005


@pytest.mark.parametrize("variant", ["reference", "tiled"])
def test_indexer_ranks_negative_scores_and_breaks_ties_by_position(variant):
    key = torch.tensor([3.0, -1, 1, -2, 2]).view(1, 5, 1, 1).repeat(1, 1, 1, 128).half()
    query, weights = torch.ones(1, 1, 1, 128).half(), -torch.ones(1, 1, 1)
    indices, values = pk.ops.lightning_indexer(
        query, key, weights, sparse_count=6, return_value=True, variant=variant
    )
    assert indices.flatten().tolist() == [1, 3, 2, 4, 0, -1]
    assert values.flatten().tolist() == [0, 0, -128, -256, -384, -math.inf]


@pytest.mark.parametrize("variant", ATTENTION_VARIANTS, ids=str)
@pytest.mark.parametrize(
    ("entries", "sink", "out", "largest", "total"),
    [
        ([1, 1, 4], None, 2, 0, 3),
        ([3, -1, 4], None, 3, 0, 1),
        ([3, 99, 1], None, 2, 0, 2),
        ([0, 0, 0, 0, 0, 4], None, 0, 0, 5),
        ([-1, 2], None, 0, 0, 0),
        ([4], 0.0, 2, 0, 2),
        ([-1], -1.5, 0, -1.5, 1),
    ],
    ids=["repeat", "stop", "invisible", "read limit", "nothing", "sink", "sink alone"],
)
def test_selection_rules(variant, entries, sink, out, largest, total):
    """Key j holds the value j, and every logit is 0, so the output is the mean selected position."""
    case = pk.SparseAttention(kv_len=5, heads=1, **BSND)
    inputs = case.inputs() | {"return_softmax_lse": True, "scale_value": 0}
    inputs["key"].copy_(torch.arange(5).view(1, 5, 1, 1))
    inputs["sparse_indices"] = torch.tensor(entries, dtype=torch.int32).view(1, 1, 1, -1)
    inputs["sinks"] = None if sink is None else torch.tensor([sink])
    result = run(case, inputs, variant)
    assert [tensor.flatten()[0].item() for tensor in result] == pytest.approx([out, largest, total])


@pytest.mark.parametrize("case_type", [pk.Indexer, pk.SparseAttention])
def test_nan_past_the_end_of_a_request_has_no_effect(case_type):
    case = case_type(q_len=2, kv_len=(20, 3), heads=8, topk=8, **BSND)
    inputs = case.inputs()
    for variant in ["reference", "tiled", *["dense"] * (case_type is pk.SparseAttention)]:
        clean = run(case, case.inputs(), variant)[0]
        inputs["key"][1, 3:] = math.nan
        assert torch.equal(run(case, inputs, variant)[0], clean)


def test_tiling_fields_reach_the_kernels(monkeypatch):
    seen = []

    def record_scores(*arguments):
        *_, scores, key_tile, cores = arguments
        scores[:] = 0
        seen.append((len(scores), key_tile, cores))

    monkeypatch.setattr(indexer, "_score", record_scores)
    monkeypatch.setattr(
        attention, "attend_rows", lambda *given: seen.append((*given[-2], given[-1].shape[1]))
    )
    case = pk.Indexer(q_len=3, kv_len=10, heads=8)
    run(case, case.inputs(), pk.Variant("tiled", cores=1, query_tile=2, key_tile=6))
    case = pk.SparseAttention(kv_len=10, heads=4)
    run(case, case.inputs(), pk.Variant("tiled", cores=1, head_tile=3, key_tile=6, kv_splits=5))
    assert seen == [(2, 6, 1), (1, 6, 1), (3, 6, 1, 5)]


@pytest.mark.parametrize("case_type", [pk.Indexer, pk.SparseAttention])
@pytest.mark.parametrize("page", [-1, 10**6])
def test_an_unchecked_table_cannot_read_outside_the_cache(case_type, page):
    case = case_type(kv_len=100, heads=8)
    inputs = case.inputs() | {"check_contents": False}
    inputs["block_table"].fill_(page)
    with pytest.raises(IndexError, match="outside the key tensor"):
        run(case, inputs, "tiled")


@pytest.mark.parametrize("has_units", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_selected_key_that_is_not_finite_spoils_only_its_own_row(value, has_units):
    case = pk.SparseAttention(batch=2, kv_len=201, heads=8, **BSND)
    inputs = case.inputs() | {"return_softmax_lse": True}
    inputs["key"][0, 7, 0, 3] = value
    with units(has_units):
        tiled = run(case, inputs, pk.Variant("tiled", cores=1))
    for got, expected in zip(tiled, run(case, inputs, "reference"), strict=True):
        torch.testing.assert_close(got, expected, rtol=0.02, atol=0.02, equal_nan=True)


def test_autocast_does_not_change_a_result():
    inputs = pk.Indexer(kv_len=500, topk=64).inputs()
    with torch.autocast("cpu"):
        inside = pk.ops.lightning_indexer(**inputs, variant="reference")[0]
    assert torch.equal(inside, pk.ops.lightning_indexer(**inputs, variant="reference")[0])
