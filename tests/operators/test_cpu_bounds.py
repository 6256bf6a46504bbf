"""The CPU kernels on odd values: they stay inside their tensors, and inside their stated memory."""

import math
import tracemalloc

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import perfkit as pk
from perfkit.errors import Refused
from perfkit.operators.attention import cpu as attention
from perfkit.operators.indexer import cpu as indexer

BSND = {"layout_query": "BSND", "layout_kv": "BSND"}
SMALL = {"batch": 2, "q_len": 2, "kv_len": 40, "heads": 8}


@pytest.mark.parametrize(
    ("case", "name", "lengths"),
    [
        (pk.SparseAttention(**SMALL), "actual_seq_lengths_query", [-3, 2]),
        (pk.SparseAttention(**SMALL, **BSND), "actual_seq_lengths_query", [4, 2]),
        (pk.CompressedAttention(**SMALL, mode="swa"), "cu_seqlens_q", [0, 2, 30]),
        (pk.Indexer(**SMALL), "actual_seq_lengths_query", [3, 1]),
        (pk.Indexer(**SMALL), "actual_seq_lengths_key", [40, 2**31 - 1]),
        (pk.Indexer(**SMALL, ratio=4), "cmp_residual_k", [0, 10**6]),
    ],
)
def test_unchecked_lengths_cannot_read_outside_a_tensor(case, name, lengths):
    inputs = case.inputs() | {name: torch.tensor(lengths, dtype=torch.int32)}
    with pytest.raises(IndexError, match="points outside"):
        getattr(pk.ops, case.op)(**inputs, variant="tiled", check_contents=False)


def test_a_cache_that_only_wraps_other_tensors_is_refused():
    inputs = pk.Indexer(**SMALL).inputs()
    inputs["key"] = TwoTensor(inputs["key"], inputs["key"].clone())
    with pytest.raises(Refused, match="no memory of its own"):
        pk.ops.lightning_indexer(**inputs, variant="tiled")


@pytest.mark.parametrize("nan", [math.nan, -math.nan], ids=["positive", "negative"])
def test_the_indexer_ranks_nan_first_as_the_reference_does(nan):
    inputs = pk.Indexer(kv_len=40, heads=8, topk=4, dtype="float16", **BSND).inputs()
    inputs["key"][0, 17] = nan
    tiled, reference = (
        pk.ops.lightning_indexer(**inputs, variant=name)[0] for name in ("tiled", "reference")
    )
    assert tiled.flatten()[0] == 17
    assert torch.equal(tiled, reference)


@pytest.mark.parametrize(
    ("module", "case", "tiling"),
    [
        (indexer, pk.Indexer(kv_len=4096, topk=8), indexer.IndexerTiling(cores=1, key_tile=4096)),
        (indexer, pk.Indexer(q_len=64, kv_len=64, topk=8), indexer.IndexerTiling(cores=1, query_tile=64)),
        (attention, pk.SparseAttention(kv_len=2048), attention.AttentionTiling(cores=1, key_tile=2048)),
        (attention, pk.SparseAttention(kv_len=64), attention.AttentionTiling(cores=1, kv_splits=64)),
    ],
)
def test_scratch_bytes_covers_large_tiles(module, case, tiling):
    inputs = case.check_inputs(case.inputs())
    # The first call may compile the kernel.
    module.tiled(tiling=tiling.resolved(inputs), **inputs)
    tracemalloc.start()
    try:
        module.tiled(tiling=tiling.resolved(inputs), **inputs)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes <= module.scratch_bytes(case, tiling) <= 3 * peak_bytes


@pytest.mark.parametrize("case_type", [pk.Indexer, pk.SparseAttention, pk.CompressedAttention])
def test_another_default_device_does_not_change_a_result(case_type):
    case = case_type(q_len=2, kv_len=300, heads=8)
    inputs = case.inputs()
    with torch.device("meta"):
        result = getattr(pk.ops, case.op)(**inputs)
    assert case.check(inputs, result) < 0.008
