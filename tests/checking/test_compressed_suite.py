"""The result check catches each of compressed attention's bugs, and refuses no right kernel."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch

import perfkit as pk
from perfkit.operators.compressed_attention.reference import CompressedCall
from tests.checking.common import by_address, keeping, load
from tests.checking.compressed_kernels import compressed
from tests.checking.indexer_kernels import indexer
from tests.checking.test_suite import BSND, TND, given

# V4-Flash at a tensor parallel size of 8. With these lengths, a compressed key appears within the step.
CSA = pk.CompressedAttention(q_len=2, kv_len=(4096, 2303), heads=8)
HCA = pk.CompressedAttention(q_len=2, kv_len=(8192, 2303), heads=8, mode="hca")
SWA = pk.CompressedAttention(q_len=2, kv_len=(4096, 2303), heads=8, mode="swa")
DECODE = pk.CompressedAttention(kv_len=4203)
LONG = pk.CompressedAttention(kv_len=10**6, heads=4, mode="hca", dtype="float16")
PREFILL = pk.CompressedAttention(q_len=(20, 9), kv_len=(140, 6), heads=1, topk=16, **TND)
PADDED = pk.CompressedAttention(q_len=(3, 1), kv_len=(300, 41), heads=4, topk=32, return_lse=True, **BSND)
LSE = replace(CSA, return_lse=True)
UNMASKED = replace(PADDED, causal=False)
AHEAD = given(replace(PADDED, mode="hca", ratio=3), ori_win_left=5, ori_win_right=1)

ROUND = pk.CompressedAttention(q_len=2, kv_len=1024, heads=4, topk=64)
ROUND_HCA = replace(ROUND, kv_len=16384, mode="hca")
ONE_ROW, ONE_HCA_ROW = (
    replace(case, q_len=1, kv_len=case.kv_len + 1, heads=1) for case in (ROUND, ROUND_HCA)
)


def with_irregular_rows(case):
    """Upstream promises nothing for a hidden key or an early -1, so only a user's own rows have them."""
    indices = case.inputs()["cmp_sparse_indices"]
    indices[0, 0, 1], indices[:, 0, 4] = case.kv_len // 4 - 1, -1
    return given(case, cmp_sparse_indices=indices)


IRREGULAR = with_irregular_rows(ROUND)


def with_small_compressed_pages(case):
    inputs, small = case.inputs(), replace(case, page_size=32).inputs()
    return given(case, **{name: small[name] for name in inputs if name in ("cmp_kv", "cmp_block_table")})


BUGS = [
    ("window starts one early", CSA, HCA, SWA, DECODE, LONG, PREFILL, AHEAD),
    ("window starts one late", CSA, HCA, SWA, DECODE, LONG, PREFILL, AHEAD),
    ("window ends one early", CSA, HCA, SWA, DECODE, LONG, PREFILL, AHEAD),
    ("window ends one late", CSA, HCA, SWA, DECODE, LONG, PREFILL, AHEAD),
    ("window starts at its page", SWA, DECODE),
    ("last query's window", CSA, HCA, SWA),
    ("window always 128", AHEAD, UNMASKED),
    ("mask aligned top left", CSA, SWA),
    ("one compressed key more", IRREGULAR, HCA, LONG),
    ("one compressed key fewer", CSA, HCA, DECODE, LONG),
    ("key visible a token early", IRREGULAR, HCA, ROUND_HCA, ONE_HCA_ROW, LONG),
    ("key visible a token late", CSA, HCA, PREFILL, DECODE, ONE_ROW, ONE_HCA_ROW, LONG),
    ("key visible from its first token", IRREGULAR, HCA),
    ("no compressed mask", IRREGULAR, HCA),
    ("compressed keys always masked", UNMASKED),
    ("residual ignored", CSA, HCA, PREFILL, ROUND, ROUND_HCA),
    ("overlap removed", CSA, HCA, DECODE),
    ("compressed keys ignored", CSA, HCA),
    ("first compressed key dropped", CSA, HCA, LONG),
    ("a softmax for each cache", CSA, HCA),
    ("indices ignored", CSA, DECODE),
    ("indices trusted", IRREGULAR),
    ("stops at a hidden key", IRREGULAR),
    ("entries after -1 read", IRREGULAR),
    ("padding is key 0", IRREGULAR),
    ("last entry dropped", CSA, DECODE),
    ("first token's indices", CSA),
    ("sink dropped", CSA, HCA, SWA, DECODE, LONG),
    ("sink scaled", CSA, HCA, SWA, DECODE, LONG),
    ("first head's sink", CSA, DECODE),
    ("sink missing from the log-sum-exp", LSE, PADDED),
    ("max as the log-sum-exp", LSE),
    ("base 2", LSE),
    ("log-sum-exp by head", LSE),
    ("log-sum-exp of no key is -inf", PADDED),
    ("rows without keys unwritten", PADDED, PREFILL),
    ("tables swapped", CSA, HCA, DECODE),
    ("one cache for both", CSA, HCA),
    ("first request's block table", CSA, SWA),
    ("one page size for both", with_small_compressed_pages(CSA)),
    ("q prefix sums read without the zero", CSA, PREFILL),
    ("ori_kv prefix sums read without the zero", PREFILL),
    ("cmp_kv prefix sums read without the zero", PREFILL),
    ("seqused ignored", PADDED),
    ("last 64 values not in the key", CSA),
    ("last 64 values not in the value", CSA),
    ("no max subtracted", CSA, HCA, SWA, DECODE, PREFILL, ONE_ROW, replace(ONE_ROW, mode="swa")),
    ("output not rescaled", CSA, HCA, DECODE),
    ("sink in every tile", CSA, DECODE),
]
loaded = cache(load)


@pytest.fixture(scope="module", autouse=True)
def _free_the_inputs():
    yield
    loaded.cache_clear()


def assert_caught(make_kernel, cases):
    for case in cases:
        with pytest.raises(pk.Mismatch, match=r"on the (timed|hard) inputs"):
            loaded(case).check(make_kernel())
            pytest.fail(f"passed on {case}")


@pytest.mark.parametrize(("bug", "cases"), [pytest.param(bug, cases, id=bug) for bug, *cases in BUGS])
def test_a_bug_is_caught(bug, cases):
    assert_caught(lambda: partial(compressed, bug=bug, style="vendor"), cases)


@pytest.mark.parametrize(
    "name", ["ori_kv", "cmp_kv", "cmp_sparse_indices", "ori_block_table", "cmp_block_table", "sinks"]
)
def test_a_kept_input_is_caught(name):
    assert_caught(lambda: keeping(compressed, name, by_address), [CSA])


@pytest.mark.parametrize("case", [CSA, DECODE, PREFILL, PADDED, UNMASKED])
def test_generated_rows_have_exactly_the_valid_entries_that_upstream_expects(case):
    for inputs in (case.inputs(), *case.hard_sets(case.inputs()).values()):
        call = CompressedCall(case.check_inputs(inputs))
        for request, row in call.compressed.batch.seeing_rows():
            entries, visible = call.indices[row].tolist(), request.visible(row)
            assert len(set(entries[:visible]) & set(range(visible))) == min(case.topk, visible)
            assert set(entries[visible:]) <= {-1}


@pytest.mark.parametrize("quant", [None, "int8"])
@pytest.mark.parametrize("kv_len", [2048, 2050, 2052])
def test_an_indexers_mask_is_checked_at_any_length(kv_len, quant):
    def with_one_more_token(actual_seq_lengths_key, cmp_residual_k, **arguments):
        tokens = 4 * actual_seq_lengths_key + cmp_residual_k + 1
        return indexer(actual_seq_lengths_key=tokens // 4, cmp_residual_k=tokens % 4, **arguments)

    decode = pk.Indexer(kv_len=kv_len, heads=16, topk=16, ratio=4, quant=quant)
    both = decode, replace(decode, q_len=2)
    assert_caught(lambda: with_one_more_token, both)
    assert_caught(lambda: partial(indexer, bug="key visible one token late"), both)
    for bug in ("key visible one token early", "residual ignored"):
        assert_caught(lambda bug=bug: partial(indexer, bug=bug), both[1:])
    for case in both:
        loaded(case).check(indexer)


def test_a_kernel_is_prepared_again_for_other_lengths():
    buffer = torch.zeros(1, dtype=torch.int32)

    def prepare(cmp_residual_kv, **_):
        return {"residuals": buffer.copy_(cmp_residual_kv)}

    def kernel(residuals, **arguments):
        return compressed(**arguments | {"cmp_residual_kv": residuals})

    variants = [
        pk.register(pk.CompressedAttention, "prepared", kernel, prepare=prepare),
        pk.Variant(partial(compressed, bug="residual ignored"), label="buggy"),
    ]
    effort = pk.Effort(max_rounds=1)
    rows = pk.sweep(ROUND_HCA, variants, "cpu", "warm", effort=effort, isolate=False, progress=False)
    assert rows["status"].tolist() == ["ok", "wrong"], rows["reason"].tolist()
    assert "on the hard inputs with a residual of 127, attention_out" in rows["reason"][1]
    assert buffer.tolist() == [0]


@pytest.mark.parametrize("style", [None, "vendor", "16-bit"])
def test_a_right_kernel_passes(style):
    for case in dict.fromkeys(case for _, *cases in BUGS for case in cases):
        assert loaded(case).check(partial(compressed, style=style)) < 0.1, case
