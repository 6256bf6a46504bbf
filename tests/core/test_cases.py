import dataclasses
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.core.registry import case_types
from perfkit.core.tensors import checksum

CASES = [
    pk.Polar((3, 1), (4,)),
    pk.Indexer(q_len=(2, 0), kv_len=(200, 3), heads=8, topk=16, quant="fp8"),
    pk.SparseAttention(batch=2, kv_len=50, heads=4, topk=8, layout_query="BSND", layout_kv="BSND"),
    pk.Pipeline(kv_len=50, heads=4, index_heads=8, topk=8, quant="int8"),
    pk.DenseAttention(kv_len=(50, 20), heads=4, page_size=16),
    pk.DenseAttention(q_len=2, kv_len=50, heads=4, dtype="float16", causal=False),
    pk.CompressedAttention(q_len=(3, 0), kv_len=(300, 9), heads=4, page_size=16, return_lse=True),
    pk.CompressedAttention(q_len=2, kv_len=300, heads=4, mode="hca", layout_kv="TND", window=None),
    pk.CompressedAttention(kv_len=50, mode="swa", causal=False, layout_query="BSND", layout_kv="BSND"),
]


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_inputs_follow_the_seed_alone(case):
    state = torch.get_rng_state()
    assert checksum(case.inputs(seed=1)) == checksum(case.inputs(seed=1)) != checksum(case.inputs(seed=2))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_a_case_is_a_value(case):
    assert len({case, eval(repr(case), case_types()), pickle.loads(pickle.dumps(case))}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        case.name = "other"


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_from_inputs_recovers_the_sizes(case):
    own = pk.Case.from_inputs(case.op, **case.inputs())
    assert (own.fields(), own.flops, own.bytes) == (case.fields(), case.flops, case.bytes)


def test_from_inputs_keeps_its_own_copy_with_its_strides():
    abs, angle = torch.rand(4, 6).T, torch.rand(4).expand(6, 4)
    case, original = pk.Case.from_inputs(pk.ops.polar, abs=abs, angle=angle), abs.clone()
    abs.zero_()
    case.inputs()["abs"].zero_()
    assert torch.equal(case.inputs()["abs"], original)
    assert [tensor.stride() for tensor in case.inputs().values()] == [(1, 6), (0, 1)]
    other = pk.Case.from_inputs("polar", abs=abs, angle=angle)
    assert other != case
    assert repr(other) != repr(case)
    assert torch.equal(dataclasses.replace(case, name="layer 7").inputs()["abs"], original)
    with pytest.raises(pk.ContractError, match="tensors it was made from"):
        dataclasses.replace(case, abs=(1,)).inputs()


def test_spellings_of_one_case_are_equal():
    assert pk.Indexer(kv_len=[np.int64(3), 4], dtype=torch.float16) == pk.Indexer(
        batch=2, kv_len=(3, 4), dtype="float16"
    )


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 30)), min_size=1, max_size=3),
    st.integers(1, 20),
    st.booleans(),
)
def test_flops_count_the_visible_and_selected_keys(lengths, topk, causal):
    q_len, kv_len = zip(*lengths, strict=True)
    visible = [max(0, kv - q + i + 1) if causal else kv for q, kv in lengths for i in range(q)]
    sizes = {"q_len": q_len, "kv_len": kv_len, "topk": topk, "causal": causal, "heads": 2}
    assert pk.Indexer(**sizes).flops == 2 * 2 * 128 * sum(visible)
    attention = pk.SparseAttention(**sizes)
    selected = int((attention.inputs()["sparse_indices"] >= 0).sum())
    assert selected == sum(min(topk, count) for count in visible)
    assert attention.flops == 2 * 2 * (576 + 512) * selected


def test_bytes():
    assert pk.Polar((8, 1), (4,)).bytes == 4 * 12 + 8 * 32
    assert pk.Indexer(kv_len=1000, heads=8, topk=10).bytes == 8 * 258 + 40 + 1000 * 256
    assert pk.SparseAttention(kv_len=1000, heads=1, topk=10, quant="int8").bytes == 2 * 1088 + 40 + 10 * 656


def test_selection_sets_the_locality():
    def rows(selection):
        indices = pk.SparseAttention(q_len=2, kv_len=900, heads=1, topk=30, selection=selection).inputs()[
            "sparse_indices"
        ]
        return [set(row) for row in indices[:, 0].tolist()]

    assert rows("recent") == [set(range(869, 899)), set(range(870, 900))]
    assert len(set.intersection(*rows("shared"))) >= 29
    assert len(set.intersection(*rows("random"))) < 10


def test_default_pages_are_shuffled():
    pages = pk.Indexer(batch=2, kv_len=1280).inputs()["block_table"].flatten().tolist()
    assert pages != sorted(pages) == list(range(20))


@pytest.mark.parametrize(
    ("make", "argument", "value"),
    [
        (lambda: pk.Indexer(kv_len=-1), "kv_len", -1),
        (lambda: pk.Indexer(kv_len=1e3), "kv_len", 1e3),
        (lambda: pk.Indexer(kv_len=8, batch=0), "batch", 0),
        (lambda: pk.Indexer(kv_len=(8, 9), batch=3), "kv_len", (8, 9)),
        (lambda: pk.Indexer(kv_len=8, quant="int4"), "quant", "int4"),
        (lambda: pk.Indexer(kv_len=8, causal="no"), "causal", "no"),
        (lambda: pk.SparseAttention(kv_len=8, selection="near"), "selection", "near"),
        (lambda: pk.Polar((3,), (4,)), "angle", (4,)),
        (lambda: pk.Polar((3, -1), ()), "abs", -1),
        (lambda: pk.Case.from_inputs("softmax"), "op", "softmax"),
        (lambda: pk.Case.from_inputs("polar", abs=torch.ones(1)), "angle", None),
        (lambda: pk.Case.from_inputs("polar", theta=1), "theta", 1),
    ],
)
def test_bad_fields_are_named(make, argument, value):
    with pytest.raises(pk.ContractError) as caught:
        make()
    assert (caught.value.argument, caught.value.value) == (argument, value)
