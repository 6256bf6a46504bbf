"""The hard inputs are valid inputs of the same layout, and every built-in kernel is right on them."""

from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import perfkit as pk
from perfkit.core.registry import case_types, kernels_of
from perfkit.core.tensors import checksum, copied
from tests.checking.common import load

LAYOUTS = [("BSND", "BSND"), ("BSND", "PA_BSND"), ("TND", "TND"), ("TND", "PA_BSND")]
seeds = st.integers(0, 1000)


@st.composite
def batch_cases(draw, kinds=(pk.Indexer, pk.SparseAttention, pk.Pipeline)):
    kind = draw(st.sampled_from(kinds))
    requests = draw(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 150)), min_size=1, max_size=3))
    q_len, kv_len = zip(*requests, strict=True)
    layout_query, layout_kv = draw(st.sampled_from(LAYOUTS))
    quant = draw(st.sampled_from([None, None, "int8", "fp8", "hifloat8"]))
    case = kind(
        q_len=q_len,
        kv_len=kv_len,
        heads=draw(st.sampled_from([8, 32] if kind is pk.Indexer else [1, 2, 8])),
        topk=2048 if quant == "hifloat8" else draw(st.sampled_from([1, 2, 7, 64])),
        dtype=draw(st.sampled_from(["bfloat16", "float16"])),
        quant=quant,
        causal=draw(st.booleans()),
        layout_query=layout_query,
        layout_kv=layout_kv,
        page_size=draw(st.sampled_from([16, 48])),
    )
    if kind is pk.SparseAttention and quant in (None, "int8"):
        return replace(case, block_size=draw(st.sampled_from([1, 1, 4, 16])))
    return case


polar_cases = st.builds(
    pk.Polar,
    st.sampled_from([(), (1,), (5, 1), (5, 70), (0, 70)]),
    st.sampled_from([(), (70,), (1, 70)]),
    st.booleans(),
    max_angle=st.sampled_from([0.5, 100, 65504, 1e7]),
)


def layout_of(value):
    if isinstance(value, dict):
        return {name: layout_of(item) for name, item in value.items()}
    return (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else value


def check_built_in_kernels(case, seed=0):
    loaded = load(case, seed)
    for kernel in kernels_of(type(case), "cpu"):
        loaded.check(kernel.launch(pk.Variant(kernel.name), case.op, loaded.inputs).function)


@given(batch_cases() | polar_cases, seeds)
def test_hard_inputs_keep_the_layout_and_the_contract_and_follow_the_seed(case, seed):
    inputs = case.check_inputs(case.inputs(seed=seed))
    before = checksum(inputs)
    hard = case.hard_inputs(inputs, seed)
    case.check_inputs(hard)
    assert layout_of(hard) == layout_of(inputs)
    assert checksum(inputs) == before != checksum(hard) == checksum(case.hard_inputs(inputs, seed))


@given(batch_cases() | polar_cases, seeds)
def test_cpu_kernels_pass(case, seed):
    check_built_in_kernels(case, seed)


@settings(max_examples=20)
@given(batch_cases((pk.Indexer, pk.SparseAttention)) | polar_cases, st.sampled_from(["A5", "GPU"]))
def test_triton_kernels_pass(case, target):
    from tests.doubles import interpreter

    # Triton has no such dtype, and the kernels refuse it by name.
    assume(getattr(case, "quant", None) != "hifloat8")
    if getattr(case, "block_size", 1) > 1:
        target = "A2"
    inputs = case.hard_inputs(case.check_inputs(case.inputs()))
    for variant in ("simd", "simt") if isinstance(case, pk.Polar) else ("tiled",):
        case.check(inputs, interpreter.interpret(case.op, inputs, variant, getattr(interpreter, target)))


def test_a_users_strided_shared_and_separate_tensors():
    values = torch.rand(6, 20)
    attention = pk.SparseAttention(q_len=2, kv_len=40, heads=4, topk=8, page_size=16)
    plain, packed = attention.inputs(), replace(attention, quant="fp8").inputs()
    joined = torch.cat([plain["query"], plain["query_rope"]], -1)
    indexer = pk.Indexer(kv_len=40, heads=8, topk=8, layout_query="BSND", layout_kv="BSND")
    without_lengths = {name: value for name, value in indexer.inputs().items() if "lengths" not in name}
    scaled = replace(indexer, quant="fp8").inputs()
    in_float16 = {
        name: scaled[name].half() for name in ("weights", "query_dequant_scale", "key_dequant_scale")
    }
    for op, arguments in [
        ("polar", {"abs": values, "angle": values}),
        ("polar", {"abs": values[:, ::2], "angle": values[:1, :1].expand(6, 10)}),
        ("polar", {"abs": values, "angle": values[0], "out": torch.zeros(20, 6, dtype=torch.complex64).T}),
        (attention.op, plain | {"value": plain["key"].clone(), "scale_value": -1.0}),
        (
            attention.op,
            plain | {"query": joined[..., :512], "query_rope": joined[..., 512:], "scale_value": 0},
        ),
        (attention.op, plain | {"sparse_indices": plain["sparse_indices"][:1].expand(2, 1, 8)}),
        ("kv_quant_sparse_flash_attention", packed | {"value": packed["key"][..., :512]}),
        (indexer.op, without_lengths | {"weights": without_lengths["weights"].float()}),
        ("quant_lightning_indexer", scaled | in_float16),
    ]:
        case = pk.Case.from_inputs(op, **arguments)
        hard = case.check_inputs(case.hard_inputs(case.inputs()))
        assert layout_of(hard) == layout_of(copied(case.given.arguments, "cpu"))
        check_built_in_kernels(case)


@pytest.mark.parametrize("max_angle", [1, 3.5, 65504])
def test_hard_angles_reach_max_angle_and_timed_ones_ignore_it(max_angle):
    case = pk.Polar((3,), (30_000, 3), max_angle=max_angle)
    assert checksum(case.inputs()) == checksum(pk.Polar((3,), (30_000, 3)).inputs())
    assert case.hard_inputs(case.inputs())["angle"].abs().max() == max_angle


def test_max_angle_is_a_field_like_the_others(tmp_path):
    assert repr(pk.Polar(2, 2, max_angle=65504)) == "Polar(abs=(2,), angle=(2,))"
    cases = [pk.Polar(2, 2, max_angle=value) for value in (100, 6.283185307179586, 1e-5, 1e20, 65504)]
    assert [eval(repr(case), case_types()) for case in cases] == cases
    pk.write_cases(cases, tmp_path / "cases.csv")
    assert pk.read_cases(tmp_path / "cases.csv") == cases


@pytest.mark.parametrize("max_angle", [0, -1, torch.inf, torch.nan, 1e39, "100", None, True])
def test_a_bad_max_angle_is_refused(max_angle):
    with pytest.raises(pk.ContractError, match="max_angle"):
        pk.Polar(2, 2, max_angle=max_angle)
