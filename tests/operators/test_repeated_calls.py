"""A call of `pk.ops` is remembered, and a later one must behave as if it were the first."""

import gc
import weakref
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

import perfkit as pk
from perfkit.core.registry import KERNELS
from perfkit.core.rules import Operator
from perfkit.operators import call
from perfkit.operators.polar import cpu_simd
from perfkit.operators.polar.contract import POLAR
from perfkit.operators.polar.cpu_host import cores_for

ONES = torch.ones(4)


@pytest.fixture
def contract_runs(monkeypatch):
    runs, original = [], Operator.passed_rules
    monkeypatch.setattr(call, "_remembered", {})
    monkeypatch.setattr(Operator, "passed_rules", lambda *given: runs.append(1) or original(*given))
    return runs


@pytest.fixture
def indexer_inputs():
    return pk.Indexer(batch=2, kv_len=256, topk=16).inputs()


@pytest.mark.parametrize("variant", [lambda: None, lambda: "simt", lambda: pk.Variant("simd", tile=3)])
def test_the_contract_runs_once_and_new_values_are_used(contract_runs, variant):
    for _ in range(3):
        abs, angle = torch.rand(2, 5)
        torch.testing.assert_close(pk.ops.polar(abs, angle, variant=variant()), torch.polar(abs, angle))
    assert len(contract_runs) == 1


@pytest.mark.parametrize(("check_contents", "runs"), [(False, 1), (True, 3)])
def test_another_operator_is_remembered_too(indexer_inputs, contract_runs, check_contents, runs):
    for _ in range(3):
        pk.ops.lightning_indexer(**indexer_inputs, variant="reference", check_contents=check_contents)
    assert len(contract_runs) == runs


@pytest.mark.parametrize(
    ("change", "argument"),
    [
        ({"abs": ONES.double()}, "abs"),
        ({"abs": ONES.numpy()}, "abs"),
        ({"angle": torch.ones(3)}, "angle"),
        ({"angle": ONES.to("meta")}, "angle"),
        ({"out": torch.zeros(1, dtype=torch.complex64).expand(4)}, "out"),
        ({"check_contents": 1}, "check_contents"),
        ({"soc": "no chip"}, "soc"),
        ({"variant": pk.Variant("simd", tile=True, label="mine")}, "tile"),
        ({"variant": pk.Variant("simd", tile=1.0, label="mine")}, "tile"),
        ({"variant": pk.Variant("simd", tile=1, label="mine", env={"A": "b"})}, "variant"),
        ({"variant": {}}, "variant"),
    ],
)
def test_bad_input_is_refused_after_a_good_call(change, argument):
    out = torch.zeros(4, dtype=torch.complex64)
    good = {"abs": ONES, "angle": ONES, "out": out, "variant": pk.Variant("simd", tile=1, label="mine")}
    pk.ops.polar(**good)
    for _ in range(2):
        with pytest.raises(pk.ContractError) as refusal:
            pk.ops.polar(**good | change)
        assert refusal.value.argument == argument


def test_true_is_not_one(indexer_inputs):
    pk.ops.lightning_indexer(
        **indexer_inputs | {"sparse_count": 1}, variant="reference", check_contents=False
    )
    with pytest.raises(pk.ContractError, match="sparse_count"):
        inputs = indexer_inputs | {"sparse_count": True}
        pk.ops.lightning_indexer(**inputs, variant="reference", check_contents=False)


def test_changed_contents_are_checked(indexer_inputs):
    pk.ops.lightning_indexer(**indexer_inputs, variant="reference")
    indexer_inputs["block_table"][0, 0] = -5
    with pytest.raises(pk.ContractError, match="block_table"):
        pk.ops.lightning_indexer(**indexer_inputs, variant="reference")


def test_a_changed_list_is_checked():
    inputs = pk.DenseAttention(kv_len=64, heads=1).inputs() | {"actual_seq_kvlen": [64]}
    pk.ops.fused_infer_attention_score_v2(**inputs, variant="reference", check_contents=False)
    inputs["actual_seq_kvlen"][0] = 10**6
    with pytest.raises(pk.ContractError, match="actual_seq_kvlen"):
        pk.ops.fused_infer_attention_score_v2(**inputs, variant="reference", check_contents=False)


def test_a_kernel_that_is_registered_again_runs():
    for answer in (1, 2):
        pk.register(pk.Polar, "mine", lambda abs, angle, answer=answer: answer)
        assert [pk.ops.polar(ONES, ONES, variant="mine") for _ in range(2)] == [answer] * 2


def test_a_users_tiling_is_resolved_for_each_call():
    @dataclass
    class Tiling:
        first: float = 0

        def resolved(self, arguments):
            return Tiling(float(arguments["abs"][0]))

    pk.register(pk.Polar, "mine", lambda abs, angle, tiling: tiling.first, Tiling)
    assert [pk.ops.polar(ONES * scale, ONES, variant="mine") for scale in (1, 2)] == [1, 2]


def test_the_tiling_follows_the_thread_count(monkeypatch):
    used, large, before = [], torch.ones(2**17), torch.get_num_threads()
    monkeypatch.setattr(cpu_simd, "run_on_cores", lambda name, cores, *_: used.append(cores))
    expected = []
    try:
        for threads in (2, 1, 2):
            torch.set_num_threads(threads)
            expected.append(cores_for({"abs": large, "angle": large}, 1))
            pk.ops.polar(large, large)
    finally:
        torch.set_num_threads(before)
    assert used == expected


def test_autocast_and_gradients_are_off_in_a_later_call():
    pk.register(
        pk.Polar, "mine", lambda abs, angle: (torch.is_autocast_enabled("cpu"), torch.is_grad_enabled())
    )
    assert pk.ops.polar(ONES, ONES, variant="mine") == (False, False)
    with torch.autocast("cpu"):
        assert pk.ops.polar(ONES, ONES, variant="mine") == (False, False)
        assert torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()


@pytest.mark.parametrize("variant", ["vendor", "reference", "simd"])
def test_an_input_that_starts_to_require_gradients(variant):
    abs = torch.ones(4)
    pk.ops.polar(abs, ONES, variant=variant)
    assert not pk.ops.polar(abs.requires_grad_(), ONES, variant=variant).requires_grad


@pytest.mark.parametrize("overlapping", ["abs", "angle"])
def test_an_output_that_starts_to_overlap(overlapping):
    out = torch.randn(500, dtype=torch.complex64)
    inputs = {"abs": torch.rand(500), "angle": torch.rand(500)}
    pk.ops.polar(**inputs, out=out)
    inputs[overlapping] = torch.view_as_real(out).flatten()[100:600]
    expected = torch.polar(**inputs)
    torch.testing.assert_close(pk.ops.polar(**inputs, out=out), expected)


def test_lazy_negation_and_conjugation():
    out = torch.zeros(1, dtype=torch.complex64)
    pk.ops.polar(ONES[:1], ONES[:1], out=out)
    negated = torch.tensor([2j]).conj().imag
    torch.testing.assert_close(pk.ops.polar(negated, negated, out=out.conj()), torch.polar(negated, negated))


def test_memory_is_bounded_and_holds_no_tensor(contract_runs):
    for size in range(call.MAX_REMEMBERED + 5):
        pk.ops.polar(abs := torch.ones(size), abs)
    assert 0 < len(call._remembered) <= call.MAX_REMEMBERED
    reference = weakref.ref(abs)
    del abs
    gc.collect()
    assert reference() is None


def test_a_value_of_another_type_is_checked_each_time(indexer_inputs, contract_runs):
    inputs = indexer_inputs | {"sparse_count": np.int64(16)}
    for _ in range(2):
        pk.ops.lightning_indexer(**inputs, variant="reference", check_contents=False)
    assert len(contract_runs) == 2


def test_a_built_in_kernel_prepares_each_call():
    pk.register(
        pk.Polar, "mine", lambda abs, angle, first: first, prepare=lambda abs, angle: {"first": abs[0]}
    )
    owner, kernel = KERNELS[-1]
    KERNELS[-1] = owner, replace(kernel, built_in=True)
    assert [pk.ops.polar(ONES * scale, ONES, variant="mine") for scale in (1, 2)] == [1, 2]


def test_a_renamed_argument_is_read_on_each_call():
    class Renaming(Operator):
        def completed(self, arguments):
            return super().completed({"abs": arguments["length"], "angle": arguments["angle"]})

    operator = Renaming("polar", POLAR.required, POLAR.defaults, POLAR.contract)
    for length in (ONES, 2 * ONES):
        out = call.call_operator(pk.Polar, operator, None, None, True, length=length, angle=ONES)
        torch.testing.assert_close(out, torch.polar(length, ONES))
