"""The result check must fail for each kind of wrong answer, and pass what the operator allows."""

import pytest
import torch

import perfkit as pk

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


def test_a_sampled_check_sees_the_tail_and_unwritten_rows():
    polar = pk.Polar((2**21 + 3,), ())
    inputs, out = solved(polar)
    with pytest.raises(pk.Mismatch):
        polar.check(inputs, edited([out], 0, -1, 0))

    attention = pk.SparseAttention(q_len=1500, kv_len=1500, heads=1, topk=2)
    inputs, result = solved(attention)
    checker = attention.checker(inputs)
    unsampled = min(set(range(1500)) - set(checker._expected))
    with pytest.raises(pk.Mismatch, match=f"row {unsampled}"):
        checker(edited(result, 0, unsampled, 0))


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
