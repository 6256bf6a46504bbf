"""Dense MLA: its values on each kind of device, its result check and its contract."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import perfkit as pk
from perfkit import Variant
from perfkit.core.registry import find_kernel
from perfkit.kernels.triton.target import aiming_at
from tests.checking.common import load
from tests.doubles.interpreter import A2, A5, GPU, interpret
from tests.golden import read
from tests.operators.test_contracts import cast, put, resize

dense = pk.ops.fused_infer_attention_score_v2
OP = dense.__name__
DECODE = pk.DenseAttention(kv_len=(300, 70), heads=8)
SPECULATIVE = pk.DenseAttention(q_len=(4, 2), kv_len=(130, 41), heads=4, page_size=16)
# Longer than the pool of hard keys, and so long that one key is lost in the rounding of Gaussian inputs.
LONG = pk.DenseAttention(q_len=2, kv_len=4200, heads=1)


def in_triton(target, variant="tiled"):
    return lambda **arguments: interpret(OP, arguments, variant, target)


KERNELS = {
    "reference": partial(dense, variant="reference"),
    "tiled": dense,
    "small tiles": partial(dense, variant=Variant("tiled", cores=1, head_tile=3, kv_splits=2, key_tile=7)),
    "A2": in_triton(A2),
    "950": in_triton(A5, Variant("tiled", kv_splits=1)),
    "GPU, across pages": in_triton(GPU, Variant("tiled", key_tile=256)),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_upstreams_outputs(shared, kernel):
    (golden,) = (golden for golden in read(shared / "golden-v4") if golden["op"] == OP)
    out, statistic = KERNELS[kernel](**golden["kwargs"])
    expected = golden["expected"]["attention_out"]
    torch.testing.assert_close(out.float(), expected, **golden["tolerance"]["attention_out"])
    case = pk.Case.from_inputs(f"npu_{OP}", **golden["kwargs"])
    assert (case.q_len, case.kv_len, case.heads) == ((3, 1), (150, 20), 8)
    assert case.check(golden["kwargs"], (expected.to(out.dtype), statistic)) <= 2**-8


@st.composite
def cases(draw):
    requests = draw(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 70)), min_size=1, max_size=3))
    multiple = draw(st.integers(1, 3))
    return pk.DenseAttention(
        q_len=[multiple * q_len for q_len, _ in requests],
        kv_len=[kv_len for _, kv_len in requests],
        heads=draw(st.sampled_from([1, 4, 32])),
        dtype=draw(st.sampled_from(["bfloat16", "float16"])),
        causal=draw(st.booleans()),
        page_size=draw(st.sampled_from([16, 48, 128])),
    )


@settings(max_examples=20)
@given(cases(), st.sampled_from(list(KERNELS)))
def test_every_kernel_passes_on_ragged_and_empty_requests(case, kernel):
    assert load(case).check(KERNELS[kernel]) <= 2**-6


@pytest.mark.parametrize("kernel", KERNELS)
def test_queries_that_share_a_tile_keep_their_masks_and_ignore_the_rest_of_a_page(kernel):
    case = replace(SPECULATIVE, q_len=(4, 2, 4), kv_len=(33, 41, 2), batch=3)
    load(case).check(KERNELS[kernel])
    inputs = case.inputs()
    for pages, kv_len in zip(inputs["block_table"], case.kv_len, strict=True):
        for name in ("key", "key_rope"):
            inputs[name][pages[kv_len // 16], 0, kv_len % 16 :] = torch.nan
    result = KERNELS[kernel](**inputs)
    assert result[0].isfinite().all()
    case.check(inputs, result)


@pytest.mark.parametrize(
    ("fields", "query_tile", "key_tile"),
    [({"q_len": 4}, 4, 32), ({"q_len": (6, 3), "page_size": 48}, 3, 16), ({"q_len": 4, "heads": 64}, 1, 32)],
)
def test_triton_reads_keys_once_for_a_requests_queries_and_within_a_page(fields, query_tile, key_tile):
    case, steps = pk.DenseAttention(**{"kv_len": 999, "heads": 8} | fields), []
    kernel = find_kernel(case, "tiled", "cuda", OP)
    with aiming_at(replace(GPU, run=steps.append)):
        kernel.at_default_tiling(**case.outline())
    launch = steps[0].arguments
    assert (launch["head_count"], launch["KEY_TILE"]) == (query_tile * case.heads, key_tile)
    assert launch["QUERY_HEADS"] == (case.heads if query_tile > 1 else 0)


def plain(bug=None, **arguments):
    """Dense MLA from its definition, with none of perfkit's code."""
    query = torch.cat([arguments["query"], arguments["query_rope"]], -1).float()
    cache = torch.cat([arguments["key"], arguments["key_rope"]], -1)[:, 0].float()
    scale = arguments["softmax_scale"] * {"scale of the absorbed size": 3**-0.5, "scale 5% off": 1.05}.get(
        bug, 1
    )
    page_size = cache.shape[1]
    out = torch.zeros_like(arguments["query"])
    start = 0
    for number, stop in enumerate(arguments["actual_seq_qlen"]):
        kv_len = arguments["actual_seq_kvlen"][number]
        pages = arguments["block_table"][0 if bug == "first request's pages" else number].long()
        keys = cache[pages].flatten(0, 1)
        for row in range(start, stop):
            visible = kv_len - (stop - 1 - row)
            positions = {
                "mask one too wide": range(min(visible + 1, kv_len)),
                "mask one too narrow": range(visible - 1),
                "no mask": range(kv_len),
                "mask aligned top left": range(row - start + 1),
                "one key past the end": range(visible + (visible == kv_len)),
                "last page missed": range(min(visible, max(1, kv_len // page_size) * page_size)),
                "first key missed": range(1, visible),
                "second page missed": [at for at in range(visible) if at // page_size != 1],
            }.get(bug, range(visible))
            seen = keys[list(positions)]
            columns = 512 if bug == "rope ignored" else 576
            logits = scale * query[row, :, :columns] @ seen[:, :columns].T
            weights = (logits if bug == "no max subtracted" else logits - logits.amax(1, keepdim=True)).exp()
            # The vendor rounds the weights before the second product.
            out[row] = weights.to(out.dtype).float() @ seen[:, :512] / weights.sum(1, keepdim=True)
        start = stop
    return out, torch.empty(0)


@pytest.mark.parametrize(
    ("bug", "cases"),
    [
        ("mask one too wide", [SPECULATIVE, LONG]),
        ("mask one too narrow", [DECODE, SPECULATIVE, LONG]),
        ("no mask", [SPECULATIVE, LONG]),
        ("mask aligned top left", [DECODE, SPECULATIVE]),
        ("one key past the end", [DECODE, LONG]),
        ("last page missed", [DECODE, SPECULATIVE, replace(LONG, q_len=1, kv_len=4097)]),
        ("first key missed", [DECODE, replace(LONG, heads=4)]),
        ("second page missed", [DECODE, LONG]),
        ("first request's pages", [DECODE]),
        ("scale of the absorbed size", [DECODE, LONG]),
        ("scale 5% off", [DECODE, LONG]),
        ("rope ignored", [DECODE]),
        ("no max subtracted", [DECODE, LONG]),
    ],
)
def test_the_result_check_catches(bug, cases):
    for case in cases:
        with pytest.raises(pk.Mismatch, match=r"attention_out\[row"):
            load(case).check(partial(plain, bug))
            pytest.fail(f"passed on {case}")


@pytest.mark.parametrize("case", [DECODE, SPECULATIVE, LONG, replace(LONG, dtype="float16")], ids=repr)
def test_the_result_check_passes_a_kernel_that_rounds_as_the_vendor_does(case):
    for seed in (0, 1):
        assert load(case, seed).check(plain) <= 2**-6


@pytest.mark.parametrize(
    ("argument", "change", "words"),
    [
        ("input_layout", "BSH", "expected 'TND'"),
        ("query", cast(torch.float32), "expected dtype"),
        ("query", resize(1, 3), "head count 1, 2, 4"),
        ("query", resize(2, 576), "head size 512"),
        ("key", lambda key: key.transpose(1, 2), "the one head before the slots"),
        ("key", resize(2, 24), "page size 16 to 1024"),
        ("key", cast(torch.int8), "dtype torch.bfloat16"),
        ("value", lambda value: value + 1, "expected the key tensor.* position 0 of request 0"),
        ("query_rope", None, "in MLA mode"),
        ("key_rope", resize(3, 32), "expected shape"),
        ("block_table", None, "paged cache"),
        ("block_table", cast(torch.int64), "int32"),
        ("block_table", put((1, 2), 12), r"a page from 0 to 11 at \[1, 2\]"),
        ("num_query_heads", 1, "expected 4"),
        ("num_key_value_heads", 0, "expected 1"),
        ("block_size", 128, "expected 16"),
        ("softmax_scale", float("nan"), "finite"),
        ("sparse_mode", 4, "0 or 3"),
        ("atten_mask", None, "with sparse_mode=3"),
        ("atten_mask", resize(0, 4), "2048, 2048"),
        ("atten_mask", put((5, 5), 1), r"above the diagonal .* at \[5, 5\]"),
        ("return_softmax_lse", True, "False"),
        ("actual_seq_qlen", torch.tensor, "Python list.*tolist"),
        ("actual_seq_qlen", [0, 4, 6], "drop the leading zero"),
        ("actual_seq_qlen", [4, 2], "prefix sums"),
        ("actual_seq_qlen", [4, 7], "at most the 6 tokens"),
        ("actual_seq_kvlen", None, "Python list"),
        ("actual_seq_kvlen", [130.0, 41], "integers"),
        ("actual_seq_kvlen", [130, 171], "9 pages of 16"),
        ("actual_seq_kvlen", [130, -1], "not negative"),
    ],
)
def test_a_broken_rule_blames_its_argument(argument, change, words):
    inputs = SPECULATIVE.inputs()
    inputs[argument] = change(inputs[argument]) if callable(change) else change
    with pytest.raises(pk.ContractError, match=words) as raised:
        dense(**inputs)
    assert (raised.value.op, raised.value.argument) == (OP, argument)


def test_a_mask_that_the_kernels_would_ignore_and_a_huge_batch_are_refused():
    with pytest.raises(pk.ContractError, match="None with sparse_mode=0"):
        dense(**SPECULATIVE.inputs() | {"sparse_mode": 0})
    with pytest.raises(pk.ContractError, match="at most 4096 requests"):
        pk.DenseAttention(batch=10**12, kv_len=1).outline()


def test_it_counts_the_work_of_selecting_every_key():
    sparse = pk.SparseAttention(**SPECULATIVE.fields(), topk=130)
    assert SPECULATIVE.flops == sparse.flops
    assert SPECULATIVE.bytes == sparse.bytes - 6 * 130 * 4


@pytest.mark.parametrize("timer", ["kernel", "graph"])
def test_on_the_board_the_vendor_is_one_kernel_and_triton_copies_no_lengths(board, timer):
    def sweep():
        variants = ["vendor", Variant("tiled", kv_splits=2)]
        effort = pk.Effort(max_rounds=2)
        return pk.sweep([DECODE, SPECULATIVE], variants, "npu", timer=timer, effort=effort, isolate=False)

    rows = board.run(sweep)
    assert rows["status"].tolist() == ["ok"] * 4, rows["reason"].tolist()
    if timer == "kernel":
        expected = [("FusedInferAttentionScore",), ("attention_tiles", "attention_merge")]
        assert rows["kernels"].tolist() == expected * 2
        assert DECODE.operator.kernel_type == "FusedInferAttentionScore"
