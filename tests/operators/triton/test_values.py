"""The Triton kernels' values in Triton's interpreter, against the reference and upstream's outputs."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import perfkit as pk
from perfkit import Variant
from perfkit.errors import Unavailable
from perfkit.kernels.triton.target import Step
from perfkit.operators.batch.quant import code_values
from perfkit.operators.indexer import triton_launch as indexer
from tests.doubles.interpreter import A2, A5, GPU, check, interpret, interpreter, run, tl
from tests.golden import judge_attention, judge_indexer, of_kind

LAYOUTS = [("BSND", "BSND"), ("BSND", "PA_BSND"), ("TND", "TND"), ("TND", "PA_BSND")]
targets = st.sampled_from([A2, A5, GPU])


@st.composite
def polar_cases(draw):
    sizes = draw(st.lists(st.sampled_from([1, 2, 3, 5, 8, 17, 70]), max_size=8))
    while np.prod(sizes) > 600:
        sizes[int(np.argmax(sizes))] //= 2
    owners = draw(st.lists(st.sampled_from(["a", "b", "ab"]), min_size=len(sizes), max_size=len(sizes)))
    abs, angle = (
        [size if name in own else 1 for size, own in zip(sizes, owners, strict=True)] for name in "ab"
    )
    return pk.Polar(abs, angle[draw(st.integers(0, len(sizes))) :], preallocate=draw(st.booleans()))


@st.composite
def batch_cases(draw, kind):
    requests = draw(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 150)), min_size=1, max_size=4))
    (q_len, kv_len), (layout_query, layout_kv) = zip(*requests, strict=True), draw(st.sampled_from(LAYOUTS))
    return kind(
        q_len=q_len,
        kv_len=kv_len,
        heads=draw(st.sampled_from([8, 24, 32] if kind is pk.Indexer else [1, 8, 32])),
        topk=draw(st.sampled_from([1, 7, 64, 100])),
        dtype=draw(st.sampled_from(["bfloat16", "float16"])),
        quant=draw(st.sampled_from([None, "int8", "fp8"])),
        causal=draw(st.booleans()),
        layout_query=layout_query,
        layout_kv=layout_kv,
        page_size=draw(st.sampled_from([16, 48, 128])),
    )


def tilings(name, **fields):
    choices = {field: st.sampled_from([None, *values]) for field, values in fields.items()}
    return st.builds(Variant, st.just(name), cores=st.sampled_from([None, 1, 3]), **choices)


@given(polar_cases(), tilings("simd", tile=[16, 64, 512], reuse_trig=[True]), targets)
def test_simd_polar(case, variant, target):
    assert check(case, variant, target) < 4e-7


@given(polar_cases(), tilings("simt", threads=[32, 128], merge_axes=[True]), st.sampled_from([A5, GPU]))
def test_simt_polar(case, variant, target):
    assert check(case, variant, target) < 4e-7


@pytest.mark.parametrize("variant", ["simd", "simt"])
def test_polar_on_strided_overlapping_empty_and_special_values(variant):
    def polar(abs, angle, out=None):
        return interpret("polar", {"abs": abs, "angle": angle, "out": out}, variant, A5)

    abs, angle = torch.rand(6, 20)[:, ::2].T, torch.tensor([0, 1e30, torch.inf, torch.nan, -3, 1e-40])
    abs[0] = torch.inf
    out = torch.zeros(6, 10, dtype=torch.complex64).T
    assert polar(abs, angle, out) is out
    torch.testing.assert_close(out, torch.polar(abs, angle), equal_nan=True)
    pairs = torch.randn(40, dtype=torch.complex64)
    inside = torch.view_as_real(pairs).flatten()[:40]
    expected = torch.polar(inside, inside)
    torch.testing.assert_close(polar(inside, inside, pairs), expected)
    assert polar(torch.ones(0, 3), torch.ones(3)).shape == (0, 3)


@pytest.mark.parametrize(
    "variant", [Variant("simd", cores=65535, tile=2**15), Variant("simt", cores=65535)], ids=str
)
def test_polar_reaches_its_last_element_past_2_to_the_30(variant):
    """Only the last busy program runs, so nearly all of the memory is never touched."""
    count = 2**30 + 5
    angle, out = torch.empty(count), torch.empty(count, dtype=torch.complex64)
    angle[-5:] = torch.arange(5.0)
    program = 2**15 if variant.name == "simd" else 65534

    def last_program(step):
        with mock.patch.multiple(
            interpreter.InterpreterBuilder,
            create_get_program_id=lambda *_: interpreter.TensorHandle(np.int32([program]), tl.int32),
            create_get_num_programs=lambda *_: interpreter.TensorHandle(np.int32([65535]), tl.int32),
        ):
            run(step._replace(programs=1))

    interpret(
        "polar",
        {"abs": torch.tensor(2.0), "angle": angle, "out": out},
        variant,
        replace(GPU, run=last_program),
    )
    torch.testing.assert_close(out[-5:], torch.polar(torch.tensor(2.0), torch.arange(5.0)))


@settings(max_examples=25)
@given(
    batch_cases(pk.Indexer),
    tilings("tiled", query_tile=[1, 2, 4], key_tile=[32, 64], kv_splits=[1, 3], select_tile=[64, 256]),
    targets,
)
def test_indexer(case, variant, target):
    assert check(case, variant, target) <= 2**-7


@settings(max_examples=25)
@given(
    batch_cases(pk.SparseAttention),
    tilings("tiled", head_tile=[16, 32], key_tile=[32, 64], kv_splits=[1, 2, 5]),
    targets,
)
def test_attention(case, variant, target):
    assert check(case, variant, target) <= 2**-6


@pytest.mark.parametrize("quant", [None, "int8"])
def test_pipeline(quant):
    assert check(pk.Pipeline(q_len=2, kv_len=200, heads=8, topk=32, quant=quant), "tiled", A2) <= 2**-6


@pytest.mark.parametrize(
    ("variant", "target"),
    [("tiled", A2), (Variant("tiled", query_tile=4, key_tile=256, kv_splits=2, select_tile=512), GPU)],
    ids=["default", "other"],
)
def test_indexer_goldens(shared, variant, target, subtests):
    for golden in of_kind(shared, "topk"):
        with subtests.test(golden["name"]):
            result = interpret(golden["op"], golden["kwargs"], variant, target)
            if "sparse_values" in golden["expected"]:
                result = result[0], result[1].sort(descending=True).values
            judge_indexer(golden, result)


@pytest.mark.parametrize(
    ("variant", "target"),
    [("tiled", A5), (Variant("tiled", head_tile=64, key_tile=128, kv_splits=3), GPU)],
    ids=["default", "other"],
)
def test_attention_goldens(shared, variant, target, subtests):
    for golden in of_kind(shared, "allclose"):
        with subtests.test(golden["name"]):
            if golden["kwargs"]["key"].dtype == torch.uint8:
                with pytest.raises(Unavailable, match="hifloat8"):
                    interpret(golden["op"], golden["kwargs"], variant, target)
            else:
                judge_attention(golden, interpret(golden["op"], golden["kwargs"], variant, target))


def scored(scores, topk, target=A2, **tiling):
    """The positions that the indexer picks from these scores, each the product of two exact factors."""
    query, key = torch.zeros(1, 1, 2, 128), torch.zeros(1, len(scores), 1, 128)
    query[0, 0, :, 0], key[0, :, 0, 0] = torch.tensor([1, -1]), torch.tensor(scores)
    arguments = {"query": query.bfloat16(), "key": key.bfloat16(), "weights": torch.tensor([[[1.0, -1.0]]])}
    indices, _ = interpret(
        "lightning_indexer", arguments | {"sparse_count": topk}, Variant("tiled", **tiling), target
    )
    return indices.flatten().tolist()


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from([0, -0.0, 1, 1, -1, -2, 2**-120, -(2**100), 2**100]), min_size=1, max_size=80),
    st.integers(1, 50),
    st.sampled_from([A2, GPU]),
)
def test_ties_go_to_the_lower_position(scores, topk, target):
    best = sorted(sorted(range(len(scores)), key=lambda position: -scores[position])[:topk])
    assert scored([float(score) for score in scores], topk, target, select_tile=32) == best + [-1] * (
        topk - len(best)
    )


def test_numpy_attributes_and_an_axis_of_one_with_any_stride():
    case = pk.Indexer(q_len=3, kv_len=40, heads=1, topk=5)
    inputs = case.inputs() | {"sparse_count": np.int64(5), "sparse_mode": np.int32(3)}
    inputs["weights"] = inputs["weights"].as_strided((3, 1), (1, 3))
    steps = []
    result = interpret(
        case.op, inputs, "tiled", replace(A2, run=lambda step: (steps.append(step), run(step)))
    )
    assert case.check(inputs, result) == 0
    assert not [value for step in steps for value in step.arguments.values() if isinstance(value, np.generic)]


def test_a_row_of_nan_scores_still_fills():
    assert scored([torch.nan, torch.inf, torch.nan, torch.nan], 3)[1:] in ([1, 2], [1, 3], [2, 3])


@pytest.mark.parametrize("layout", ["PA_BSND", "TND"])
def test_rows_are_scored_in_groups_that_fit_the_workspace(monkeypatch, layout):
    monkeypatch.setattr(indexer, "WORKSPACE_BYTES", 3 * 4 * 128)
    steps = []
    target = replace(A2, run=lambda step: (steps.append(step), run(step)))
    assert (
        check(
            pk.Indexer(q_len=(4, 0, 4), kv_len=(128, 5, 90), heads=16, topk=9, layout_kv=layout),
            Variant("tiled", query_tile=2),
            target,
        )
        == 0
    )
    assert [step.arguments["scores"].shape for step in steps] == [(3, 128)] * 6


@pytest.mark.parametrize("splits", [1, 3])
def test_attention_obeys_its_own_mask_and_stops_at_the_first_minus_one(splits):
    case = pk.SparseAttention(q_len=3, kv_len=70, heads=2, topk=64, layout_query="BSND", layout_kv="BSND")
    inputs = case.inputs() | {"return_softmax_lse": True, "sinks": torch.tensor([0.5, -200])}
    indices = inputs["sparse_indices"][0, :, 0]
    indices[indices == 0] = 1
    indices[0, :4] = torch.tensor([69, 68, 2**31 - 1, 5])
    indices[1, 20], indices[1, 40], indices[2, 0] = -1, -7, -1
    inputs["key"][0, 0] = inputs["key_rope"][0, 0] = torch.nan
    result = interpret(case.op, inputs, Variant("tiled", kv_splits=splits), A5)
    assert case.check(inputs, result) <= 2**-6


@pytest.mark.parametrize("kind", [pk.Indexer, pk.SparseAttention])
@pytest.mark.parametrize("quant", [None, "int8"])
@pytest.mark.parametrize("gaps", ["pages", "everywhere"])
def test_strided_inputs(kind, quant, gaps):
    case = kind(q_len=(2, 1), kv_len=(90, 20), heads=16, topk=16, quant=quant, page_size=32)
    inputs = case.inputs()
    for name, tensor in inputs.items():
        if isinstance(tensor, torch.Tensor):
            axis = 1 if gaps == "pages" else tensor.ndim
            inputs[name] = torch.stack([tensor.flip(0), tensor], axis).select(axis, 1)
    assert case.check(inputs, interpret(case.op, inputs, "tiled", A2)) <= 2**-6


def test_every_fp8_byte_decodes_without_the_dtype():
    fp8_values = Step("perfkit.operators.batch.triton_kernel.fp8_values", 1, {}, {}).function()

    @interpreter.InterpretedFunction
    def decode(codes, values, convert: tl.constexpr):
        tl.store(values + tl.arange(0, 256), convert(tl.load(codes + tl.arange(0, 256))))

    values = torch.empty(256, dtype=torch.float16)
    decode[(1,)](torch.arange(256).to(torch.int8), values, fp8_values)
    torch.testing.assert_close(
        values.float(), code_values(torch.float8_e4m3fn), rtol=0, atol=0, equal_nan=True
    )
