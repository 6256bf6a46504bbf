"""The result check must fail for each kind of wrong answer, and pass what the operator allows."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.core.registry import find_kernel
from perfkit.operators.attention.checker import AttentionChecker
from perfkit.operators.attention.reference import AttentionCall

BSND = {"layout_query": "BSND", "layout_kv": "BSND"}
POLAR = pk.Polar((50, 7), (7,))
INDEXER = pk.Indexer(q_len=(2, 1), kv_len=(300, 5), heads=8, topk=16, **BSND)
ATTENTION = pk.SparseAttention(q_len=(2, 1), kv_len=(4000, 5), heads=16, **BSND)


def solved(case, **extra):
    inputs = case.inputs() | extra
    return inputs, getattr(pk.ops, case.op)(**inputs, variant="reference")


def edited(result, output, index, value):
    result[output][index] = value
    return result


@pytest.mark.parametrize(
    ("case", "extra", "spoil", "words"),
    [
        (POLAR, {}, lambda out: (out, out), "1 output"),
        (POLAR, {}, lambda out: None, "got NoneType"),
        (POLAR, {}, lambda out: out[None], "shape"),
        (POLAR, {}, lambda out: out.to(torch.complex128), "dtype"),
        (POLAR, {}, torch.conj, "scaled error"),
        (POLAR, {}, lambda out: out * (1 + 2e-6), "scaled error"),
        (POLAR, {}, lambda out: edited([out], 0, (49, 6), torch.nan), "got nan"),
        (INDEXER, {}, lambda r: r[0], "2 output"),
        (INDEXER, {}, lambda r: (r[0].long(), r[1]), "dtype"),
        (INDEXER, {}, lambda r: edited(r, 0, (0, 0, 0, 3), r[0][0, 0, 0, 2]), "twice"),
        (INDEXER, {}, lambda r: edited(r, 0, (0, 0, 0, 3), 299), "below 299"),
        (INDEXER, {}, lambda r: edited(r, 0, (0, 0, 0, 15), -1), "got -1"),
        (INDEXER, {}, lambda r: edited(r, 0, (1, 1, 0, 0), 0), "expected -1"),
        (INDEXER, {}, lambda r: edited(r, 0, (0, 0, 0), torch.arange(16)), "swapped"),
        (INDEXER, {"return_value": True}, lambda r: (r[0], r[1] * 1.05), "sparse_values"),
        (INDEXER, {"return_value": True}, lambda r: (r[0], r[1].nan_to_num(neginf=0)), "-inf"),
        (ATTENTION, {}, lambda r: r[:2], "3 output"),
        (ATTENTION, {}, lambda r: (r[0] * 1.03, *r[1:]), "scaled error"),
        (ATTENTION, {}, lambda r: edited(r, 0, (0, 1), 0), "scaled error"),
        (ATTENTION, {}, lambda r: edited(r, 0, (1, 1, 0, 0), torch.nan), "sees no key"),
        (ATTENTION, {"return_softmax_lse": True}, lambda r: (r[0], r[1] * 1.03, r[2]), "softmax_max"),
        (ATTENTION, {"return_softmax_lse": True}, lambda r: (r[0], r[1], r[2] * 1.1), "softmax_sum"),
    ],
)
def test_wrong_results_fail(case, extra, spoil, words):
    inputs, result = solved(case, **extra)
    assert case.check(inputs, result) < 0.01
    with pytest.raises(pk.Mismatch, match=words):
        case.check(inputs, spoil(result))


def test_attention_that_misses_a_few_of_2048_keys_fails():
    inputs, _ = solved(ATTENTION)
    result = pk.ops.sparse_flash_attention(**inputs | {"sparse_indices": inputs["sparse_indices"][..., :-8]})
    with pytest.raises(pk.Mismatch):
        ATTENTION.check(inputs, result)


def test_top_k_is_a_set_in_which_only_ties_may_swap():
    case = pk.Indexer(kv_len=6, heads=1, topk=3, **BSND)
    inputs = case.inputs()
    inputs["query"].fill_(1), inputs["weights"].fill_(1)
    inputs["key"].copy_(torch.tensor([9, 5, 5, 5, 4.9, 1]).view(1, 6, 1, 1))

    def check(*positions):
        indices = torch.tensor(positions, dtype=torch.int32).view(1, 1, 1, 3)
        return case.check(inputs, (indices, torch.empty(0, dtype=torch.bfloat16)))

    assert check(3, 0, 2) == check(1, 2, 0) == 0
    for wrong in [(0, 1, 4), (1, 2, 3)]:
        with pytest.raises(pk.Mismatch):
            check(*wrong)


@pytest.mark.parametrize("shapes", [((2**21 + 3,), ()), ((3, 1, 70_000), (2, 1)), ((700, 300), (700, 1))])
def test_polar_is_compared_at_every_element(shapes):
    case = pk.Polar(*shapes)
    inputs, out = solved(case)
    for place in torch.randint(case.elements, (3,), generator=torch.Generator().manual_seed(0)):
        wrong = out.clone()
        wrong.view(-1)[place] *= 1.00001
        with pytest.raises(pk.Mismatch, match="1 of"):
            case.check(inputs, wrong)


@pytest.fixture
def few_rows(monkeypatch):
    """Small cases are then sampled, as large ones are."""
    monkeypatch.setattr("perfkit.operators.batch.case.CHECK_FLOPS", 0)


def unsampled_row(checker, rows):
    return max(set(range(rows)) - checker.sample)


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf, 1e4])
@pytest.mark.parametrize("output", range(3))
def test_one_unwritten_element_outside_the_sample_fails(few_rows, output, value):
    case = pk.SparseAttention(q_len=60, kv_len=100, heads=2, topk=16, **BSND)
    inputs, result = solved(case, return_softmax_lse=True)
    checker = case.checker(case.check_inputs(inputs))
    row = unsampled_row(checker, 60)
    values = result[output].view(60, -1)[row]
    values[values.abs().argmax()] = value
    with pytest.raises(pk.Mismatch, match=f"row {row}"):
        checker(result)


def test_a_nan_score_outside_the_sample_fails(few_rows):
    case = pk.Indexer(q_len=60, kv_len=100, heads=8, topk=16, **BSND)
    inputs, result = solved(case, return_value=True)
    checker = case.checker(case.check_inputs(inputs))
    row = unsampled_row(checker, 60)
    with pytest.raises(pk.Mismatch, match=f"sparse_values.row {row}"):
        checker(edited(result, 1, (0, row, 0, 3), torch.nan))


def test_rows_that_are_rightly_zero_do_not_hide_an_unwritten_one(few_rows):
    case = pk.SparseAttention(q_len=80, kv_len=100, heads=2, topk=16)
    inputs = case.inputs()
    inputs["sparse_indices"][:40] = -1
    result, checker = pk.ops.sparse_flash_attention(**inputs), case.checker(inputs)
    with pytest.raises(pk.Mismatch):
        checker(edited(result, 0, unsampled_row(checker, 80), 0))


@given(st.lists(st.integers(0, 9), min_size=1, max_size=40), st.integers(0, 99), st.integers(1, 30))
def test_a_sample_covers_every_request_and_is_no_larger_than_it_must_be(q_len, seed, size):
    call = AttentionCall(pk.SparseAttention(q_len=q_len, kv_len=9, heads=1, topk=1, page_size=16).inputs())
    sample = AttentionChecker(call, size).using(seed, None).sample
    assert all(sample & set(request.rows) for request in call.batch.requests if request.rows)
    assert min(size, sum(q_len)) <= len(sample) <= max(size, len(q_len) + 2)


def test_the_seed_moves_the_sample(few_rows):
    case = pk.Indexer(q_len=40, kv_len=200, heads=8, topk=8)
    inputs, result = solved(case)
    row = unsampled_row(case.checker(inputs), 40)
    edited(result, 0, row, torch.arange(8))
    case.check(inputs, result)
    with pytest.raises(pk.Mismatch, match=f"row {row}"):
        for seed in range(1, 20):
            case.check(inputs, result, seed=seed)


@pytest.mark.parametrize(
    ("case", "spoil", "loose"),
    [
        (POLAR, lambda out: out * 1.001, 2e-3),
        (ATTENTION, lambda r: (r[0] * 1.1, *r[1:]), 0.12),
        (INDEXER, lambda r: edited(r, 0, (0, 0, 0), torch.arange(16)), 2),
        (pk.Pipeline(kv_len=50, heads=4, index_heads=8, topk=8), lambda r: (r[0], r[1] * 1.1), 0.12),
    ],
)
def test_a_tolerance_replaces_the_limit(case, spoil, loose):
    inputs = case.check_inputs(case.inputs())
    result = spoil(find_kernel(type(case), "reference", "cpu", case.op).at_default_tiling(**inputs))
    with pytest.raises(pk.Mismatch):
        case.check(inputs, result)
    error = case.check(inputs, result, tolerance=loose)
    with pytest.raises(pk.Mismatch):
        case.check(inputs, result, tolerance=0.99 * error)


def test_no_tolerance_lets_a_nan_pass():
    inputs, out = solved(POLAR)
    with pytest.raises(pk.Mismatch):
        POLAR.check(inputs, edited([out], 0, 0, torch.nan), tolerance=1e300)


@pytest.mark.parametrize("tolerance", [-1, torch.nan, torch.inf, "0.1", True])
def test_a_bad_tolerance_is_refused(tolerance):
    with pytest.raises(pk.ContractError, match="tolerance"):
        POLAR.check(*solved(POLAR), tolerance=tolerance)
    with pytest.raises(pk.ContractError, match="tolerance"):
        pk.sweep(POLAR, tolerance=tolerance)


def test_heads_with_large_logits_do_not_widen_the_limit_of_the_others():
    inputs = ATTENTION.inputs()
    inputs["query"][:, :, :8] *= 60
    result = pk.ops.sparse_flash_attention(**inputs)
    result[0][:, :, 8:] *= 1.08
    with pytest.raises(pk.Mismatch):
        ATTENTION.check(inputs, result)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("quant", [None, "int8"])
def test_an_indexer_whose_mask_is_off_fails_among_many_keys(seed, quant):
    case = pk.Indexer(q_len=2, kv_len=8000, topk=64, quant=quant)
    inputs, lengths = case.inputs(seed=seed), "actual_seq_lengths_key"
    for fault in ({"sparse_mode": 0}, {lengths: inputs[lengths] - 1}):
        with pytest.raises(pk.Mismatch):
            case.check(inputs, getattr(pk.ops, case.op)(**inputs | fault))


def test_large_logits_leave_room_for_rounding_in_the_sum():
    inputs = ATTENTION.inputs() | {"return_softmax_lse": True}
    inputs["key"] += 6
    inputs["query"] += 6
    assert ATTENTION.check(inputs, pk.ops.sparse_flash_attention(**inputs)) < 0.01
