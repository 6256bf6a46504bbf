"""The default result check: right kernels of many kinds pass, and their usual bugs do not."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def case_of(reference, inputs, **options):
    @pk.operator(reference=reference, **options)
    def Mine():
        return inputs()

    return Mine()


def error_of(case, kernel, seed=0):
    inputs = case.inputs(seed=seed)
    return case.check(inputs, kernel(**case.inputs(seed=seed)))


def in_float32(kernel):
    return lambda **inputs: kernel(**{name: value.float() for name, value in inputs.items()}).to(
        next(iter(inputs.values())).dtype
    )


def norm_rope(x, weight, angle, eps=1e-6):
    left, right = (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight).chunk(2, -1)
    return torch.cat([left * angle.cos() - right * angle.sin(), right * angle.cos() + left * angle.sin()], -1)


def attention(q, k, v):
    return (q @ k.T / math.sqrt(q.shape[-1])).softmax(-1) @ v


def split_matmul(a, b):
    return sum(left @ right for left, right in zip(a.split(256, 1), b.split(256), strict=True))


def last_value_lost(kernel):
    def buggy(**inputs):
        result = kernel(**inputs).clone()
        row = result.view(-1, result.shape[-1])[-1]
        row[row.abs().argmax()] = 0
        return result

    return buggy


# The shapes, a plain implementation, and another right one that rounds differently.
OPERATORS = {
    "norm and rope": (
        {"x": (64, 256), "weight": (256,), "angle": (64, 128)},
        norm_rope,
        in_float32(norm_rope),
    ),
    "matmul": ({"a": (24, 1024), "b": (1024, 40)}, lambda a, b: a @ b, split_matmul),
    "attention": ({"q": (32, 64), "k": (300, 64), "v": (300, 64)}, attention, in_float32(attention)),
    "softmax": ({"x": (16, 2000)}, lambda x: x.softmax(-1), lambda x: x.exp() / x.exp().sum(-1, True)),
    "swiglu": (
        {"a": (64, 300), "b": (64, 300)},
        lambda a, b: F.silu(a) * b,
        lambda a, b: a * b * a.sigmoid(),
    ),
    "row sums": ({"x": (500, 512)}, lambda x: x.sum(-1), lambda x: x[:, ::2].sum(-1) + x[:, 1::2].sum(-1)),
    "relu of a product": (
        {"a": (24, 1024), "b": (1024, 40)},
        lambda a, b: (a @ b).relu(),
        lambda a, b: split_matmul(a, b).relu(),
    ),
}


def random_inputs(shapes, dtype):
    return lambda: {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_right_kernels_pass_against_each_other_and_bugs_do_not(name, dtype):
    shapes, *kernels = OPERATORS[name]
    for reference, kernel in (kernels, kernels[::-1]):
        case = case_of(reference, random_inputs(shapes, dtype))
        assert error_of(case, reference) == 0
        for seed in range(3):
            error_of(case, kernel, seed)
        bias = {torch.float32: 1.0002, torch.float16: 1.01, torch.bfloat16: 1.06}[dtype]
        for bug in (
            last_value_lost(kernel),
            lambda kernel=kernel, bias=bias, **inputs: kernel(**inputs) * bias,
        ):
            with pytest.raises(pk.Mismatch):
                error_of(case, bug)


def test_a_float32_kernel_that_rounds_to_16_bits_is_wrong_unless_the_operator_allows_it():
    inputs = random_inputs({"x": (50, 50)}, torch.float32)
    with pytest.raises(pk.Mismatch, match="rtol and atol"):
        error_of(case_of(lambda x: x.exp(), inputs), lambda x: x.exp().half().float())
    assert error_of(case_of(lambda x: x.exp(), inputs, rtol=1e-3), lambda x: x.exp().half().float()) > 0


@given(st.floats(1e-6, 0.1), st.sampled_from([0, 1e-4, 0.3]), st.sampled_from([0.9, 1.1]))
def test_rtol_and_atol_mean_what_they_do_in_torch(rtol, atol, share):
    case = case_of(lambda x: x * 2, random_inputs({"x": (40,)}, torch.float64), rtol=rtol, atol=atol)
    inputs = case.inputs()
    expected = inputs["x"] * 2
    actual = expected + share * (atol + rtol * expected.abs())
    assert torch.allclose(actual, expected, rtol, atol) == (share < 1)
    if share < 1:
        case.check(inputs, actual)
    else:
        with pytest.raises(pk.Mismatch):
            case.check(inputs, actual)


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min, -1e9])
def test_masked_values_do_not_hide_errors_in_the_others(mask):
    def scores(x, factor=1.0):
        return (x * factor).masked_fill(torch.ones_like(x).tril() == 0, mask)

    case = case_of(scores, random_inputs({"x": (8, 64)}, torch.float32))
    assert error_of(case, scores) == 0
    with pytest.raises(pk.Mismatch):
        error_of(case, lambda x: scores(x, 1.01))


def test_a_row_of_small_values_is_judged_on_its_own_scale():
    case = case_of(lambda x: x + 0, lambda: {"x": torch.randn(2, 64) * torch.tensor([[1e3], [1e-3]])})
    with pytest.raises(pk.Mismatch):
        error_of(case, lambda x: x * torch.tensor([[1], [1.01]]))


def test_nan_must_be_where_the_reference_has_it():
    case = case_of(lambda x: x.log(), random_inputs({"x": (64,)}, torch.float32))
    assert error_of(case, lambda x: x.log()) == 0
    for bug in (lambda x: x.abs().log(), lambda x: x.log() * math.nan):
        with pytest.raises(pk.Mismatch):
            error_of(case, bug)


def test_integers_are_exact_whatever_the_relative_limit():
    case = case_of(lambda x: x.topk(4), random_inputs({"x": (5000,)}, torch.float32), rtol=0.1, atol=0.1)
    assert error_of(case, lambda x: tuple(x.topk(4))) == 0
    with pytest.raises(pk.Mismatch, match="output 1: expected"):
        error_of(case, lambda x: (x.topk(4).values, x.topk(4).indices + 1))
    hashes = case_of(lambda x: x + 2**60, lambda: {"x": torch.arange(4)})
    with pytest.raises(pk.Mismatch):
        hashes.check(hashes.inputs(), torch.arange(1, 5) + 2**60, tolerance=0.5)


def test_each_output_may_have_its_own_limit():
    def quantise(x, rounding=torch.round, factor=1):
        scale = x.abs().amax(-1, keepdim=True) / 127
        return rounding(x / scale).to(torch.int8), scale * factor

    case = case_of(quantise, random_inputs({"x": (8, 64)}, torch.float32), atol=(1, None))
    assert error_of(case, lambda x: quantise(x, torch.trunc)) == 0
    with pytest.raises(pk.Mismatch, match="output 1"):
        error_of(case, lambda x: quantise(x, factor=1.01))
    with pytest.raises(pk.ContractError, match="atol has 3 values"):
        error_of(case_of(quantise, case.inputs, atol=(1, 0, 0)), quantise)


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: {"low": x.min(), "rest": [x > 0, None, x.to(torch.float8_e4m3fn)]},
        lambda x: torch.fft.fft(x),
        lambda x: x.nonzero()[:0].float(),
        lambda x: (x.sum(),),
    ],
)
def test_outputs_of_any_form(reference):
    case = case_of(reference, random_inputs({"x": (20,)}, torch.float32))
    assert error_of(case, reference) == 0
    for wrong in (None, torch.zeros(3), (), {"other": torch.zeros(20)}):
        with pytest.raises(pk.Mismatch):
            case.check(case.inputs(), wrong)


def test_a_dicts_outputs_are_matched_by_key():
    case = case_of(lambda x: {"a": x + 1, "b": x - 1}, random_inputs({"x": (20,)}, torch.float32))
    assert error_of(case, lambda x: {"b": x - 1, "a": x + 1}) == 0
    with pytest.raises(pk.Mismatch):
        error_of(case, lambda x: {"b": x + 1, "a": x - 1})


def test_checking_an_update_in_place_needs_both_states():
    case = case_of(lambda x: x.mul_(2), random_inputs({"x": (20,)}, torch.float32))
    before, after = case.inputs(), case.inputs()
    with pytest.raises(pk.Mismatch, match="updated x"):
        case.check(before, before["x"] * 2, updated=after)
    assert case.check(before, after["x"].mul_(2), updated=after) == 0
    assert case.check(before, None, updated=after) == 0
    with pytest.raises(pk.Mismatch, match="the output"):
        case.check(before, before["x"], updated=after)
    with pytest.raises(pk.ContractError, match="updates x in place"):
        case.check(before, after["x"])
