"""The Triton indexer's top-k in parts, its skipped rows, compressed keys and native fp8."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import perfkit as pk
from benchmarks.triton_counts.indexer import counted_top_k, hard_rows
from perfkit import Variant
from perfkit.errors import Unavailable
from perfkit.kernels.triton import target as targets
from tests.doubles.interpreter import A2, A5, GPU, check, interpret, interpreting, run
from tests.operators.triton import test_tiling
from tests.operators.triton.test_values import scored

CHIP = pk.chip("Ascend910B4")


@interpreting()
@pytest.mark.parametrize("kind", hard_rows(1))
def test_a_row_of_three_levels_is_exact_in_five_passes(kind):
    work = counted_top_k(hard_rows(270)[kind], 31, CHIP, select_tile=32)
    assert 270 < work.score_loads <= 5 * 270
    assert len(work.loads_by_program) == 5


@pytest.mark.parametrize("target", [test_tiling.A2, test_tiling.A5], ids=lambda target: target.name)
def test_one_long_request_uses_half_of_the_vector_cores(target):
    tiling, steps = test_tiling.launched(pk.Indexer(kv_len=131072), Variant("tiled"), target)
    assert tiling["key_tile"] == 128
    assert steps[1].programs == 131072 // steps[1].arguments["PART"] >= target.vector_cores / 2


@pytest.mark.parametrize("target", [A2, GPU], ids=lambda target: target.name)
def test_rows_finish_at_different_levels_with_their_values(target):
    case = pk.Indexer(q_len=(1, 2, 1, 1), kv_len=(560, 129, 0, 20), heads=16, topk=32, layout_kv="TND")
    inputs = case.inputs() | {"return_value": True}
    assert case.check(inputs, interpret(case.op, inputs, Variant("tiled", select_tile=32), target)) == 0


@interpreting()
def test_a_row_with_no_more_keys_than_top_k_is_not_scored():
    steps = []
    target = replace(A2, run=lambda step: (steps.append(step), run(step)))
    assert (
        check(pk.Indexer(q_len=3, kv_len=33, heads=16, topk=32), Variant("tiled", query_tile=1), target) == 0
    )
    # In the interpreter, memory that nothing wrote is NaN.
    assert steps[0].arguments["scores"][:, 0].isnan().tolist() == [True, True, False]
    assert counted_top_k(torch.randn(32), 32, CHIP).score_loads == 0


def test_padding_heads_do_not_turn_an_infinite_score_into_nan():
    assert scored([1, torch.inf, -torch.inf, torch.nan, -2], 3) == [0, 1, 4]


def test_a_nan_product_gives_a_nan_value_as_in_the_reference():
    case = pk.Indexer(kv_len=5, heads=16, topk=8, layout_query="BSND", layout_kv="BSND")
    inputs = case.inputs() | {"return_value": True}
    inputs["key"][0, 3, 0, 0] = torch.nan
    result = interpret(case.op, inputs, "tiled", A2)
    assert result[1].isnan().flatten().nonzero().tolist() == [[3]]
    assert case.check(inputs, result) == 0


@pytest.mark.parametrize("causal", [True, False])
def test_compressed_keys_are_seen_once_all_their_tokens_are(causal):
    case = pk.Indexer(q_len=(5, 5), kv_len=(5, 43), ratio=4, heads=16, topk=9, causal=causal)
    assert check(case, "tiled", A2) == 0


def test_an_ordinary_tnd_prefill_does_not_read_its_lengths():
    case = pk.Indexer(batch=4, q_len=1024, kv_len=32768, layout_kv="TND")
    _, steps = test_tiling.launched(case, Variant("tiled"), test_tiling.A2)
    assert steps[0].arguments["scores"].shape == (512, 4 * 32768)


def test_a_950_multiplies_fp8_itself_if_it_can():
    steps = []
    target = replace(A5, has_fp8=True, run=lambda step: (steps.append(step), run(step)))
    assert check(pk.Indexer(q_len=2, kv_len=150, heads=24, topk=7, quant="fp8"), "tiled", target) <= 2**-7
    assert steps[0].arguments["key"].dtype == torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("chip", "options", "has_fp8"),
    [
        ("Ascend950PR_9589", {"supported_fp8_dtypes": ("fp8e5", "fp8e4nv")}, True),
        ("Ascend950PR_9589", {"allow_fp8e4nv": False}, False),
        ("Ascend910B4", {"supported_fp8_dtypes": ("fp8e5", "fp8e4nv")}, False),
    ],
)
def test_fp8_needs_a_950_and_a_backend_that_lists_it(monkeypatch, chip, options, has_fp8):
    properties = SimpleNamespace(name=chip, cube_core_num=20, vector_core_num=40)
    monkeypatch.setattr(
        torch, "npu", SimpleNamespace(get_device_properties=lambda _: properties), raising=False
    )
    backend = SimpleNamespace(NPUOptions=SimpleNamespace(**options))
    for name in ("triton.backends.ascend", "triton.backends.ascend.compiler"):
        monkeypatch.setitem(sys.modules, name, backend)
    assert targets._device_target.__wrapped__("npu", 0).has_fp8 == has_fp8


def test_a_gpu_refuses_a_triton_that_spills(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.4.0")
    with pytest.raises(Unavailable, match=r"Triton 3\.4\.0 is too old.*triton>=3\.5"):
        targets._device_target.__wrapped__("cuda", 0)
    for version in ("3.5.0", "3.10.0+git1"):
        monkeypatch.setattr("triton.__version__", version)
        assert targets.why_no_triton("cuda") == ""
