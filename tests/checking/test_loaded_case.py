"""A loaded case keeps its timed inputs intact, and checks timed calls."""

from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch

import perfkit as pk
from perfkit.core.tensors import checksum
from perfkit.workers.passed import PassedResults
from tests.checking.attention_kernels import attention
from tests.checking.common import load
from tests.checking.indexer_kernels import indexer
from tests.checking.polar_kernels import float16_trig, magnitude_of_abs, parts_swapped, plain
from tests.checking.test_suite import pipeline

POLAR = pk.Polar((40, 8), (8,))
PIPELINE = pk.Pipeline(q_len=60, kv_len=200, heads=2, index_heads=8, topk=16)


def test_the_reason_names_the_set():
    loaded = load(POLAR)
    for kernel, words in [(parts_swapped, "on the timed inputs"), (magnitude_of_abs, "on the hard inputs")]:
        with pytest.raises(pk.Mismatch, match=words):
            loaded.check(kernel)


def test_the_tolerance_applies_to_both_sets_and_to_timed_calls():
    loaded = load(POLAR, tolerance=1e-3)
    assert 1e-5 < loaded.check(float16_trig) < 1e-3
    loaded.check_timed(float16_trig(**loaded.inputs) * 1.0001)


@pytest.mark.parametrize("on_call", [0, 1])
@pytest.mark.parametrize(
    ("damage", "error", "words"),
    [
        (lambda abs: abs.zero_(), pk.Mismatch, "changed its input abs"),
        (lambda abs: abs.numpy().put(319, 5), pk.Mismatch, "changed its input abs"),
        (lambda abs: abs.t_(), pk.Mismatch, "changed its input abs"),
        (lambda abs: abs.set_(torch.ones(3)), pk.Mismatch, "changed its input abs"),
        (lambda abs: abs.t_().zero_()[999], Exception, "out of bounds"),
    ],
)
def test_inputs_are_restored_whatever_a_kernel_does(damage, error, words, on_call):
    loaded, calls = load(POLAR, seed=3), iter(range(2))
    abs, address = loaded.inputs["abs"], loaded.inputs["abs"].data_ptr()

    def kernel(abs, angle):
        result = plain(abs, angle)
        if next(calls) == on_call:
            damage(abs)
        return result

    with pytest.raises(error, match=words) as raised:
        loaded.check(kernel)
    assert ("hard inputs" in str(raised.value)) == (on_call == 1)
    assert loaded.inputs["abs"] is abs
    assert abs.data_ptr() == address
    assert checksum(loaded.inputs) == checksum(POLAR.inputs(seed=3))
    assert loaded.repair_inputs() == []


def test_a_pipelines_dicts_and_tensors_are_repaired():
    loaded = load(PIPELINE)
    before = checksum(loaded.inputs)
    loaded.inputs["indexer"].pop("weights")
    loaded.inputs["attention"]["key"][0, 0] = 1
    assert loaded.repair_inputs() == ["indexer", "attention.key"]
    assert checksum(loaded.inputs) == before


def test_a_case_with_no_hard_set_of_its_own_gets_a_second_draw():
    @dataclass(frozen=True, repr=False)
    class Mine(pk.Polar):
        hard_values = pk.Case.hard_values

    loaded = load(Mine((40, 8), (8,), preallocate=True))
    loaded.check(plain)
    first = plain(**loaded.inputs).clone()
    with pytest.raises(pk.Mismatch, match="hard inputs"):
        loaded.check(lambda abs, angle, out: out.copy_(first))


def test_a_timed_call_that_leaves_out_unwritten_is_wrong():
    loaded = load(replace(POLAR, preallocate=True))
    loaded.check_timed(plain(**loaded.inputs))
    loaded.overwrite_outputs()
    for result in (loaded.inputs["out"], plain(loaded.inputs["abs"], loaded.inputs["angle"])):
        with pytest.raises(pk.Mismatch, match="timed call's output was wrong"):
            loaded.check_timed(result)


@pytest.mark.parametrize("keep_copy", [False, True])
def test_only_the_same_bits_skip_the_checker(keep_copy):
    inputs = POLAR.inputs()
    results, right = PassedResults(POLAR.checker(inputs)), plain(**inputs)
    for result in (right, right.clone(), right * (1 + 1e-7), right):
        results.error_of([result], keep_copy)
    assert results.judged == 2
    same_memory = [
        right.conj(),
        right.view(8, 40),
        right.view(8, 40).T,
        right.view(torch.float64),
        [right] * 2,
    ]
    for wrong in [*same_memory, right.flip(0), None]:
        with pytest.raises(pk.Mismatch):
            results.error_of(results.checker.tensors_of(wrong), keep_copy)
    right[3, 3] = 0
    with pytest.raises(pk.Mismatch):
        results.error_of([right], keep_copy)


@pytest.mark.parametrize(
    ("case", "kernel", "output"),
    [(PIPELINE.indexer, indexer, 0), (PIPELINE.attention, attention, 0), (PIPELINE, pipeline(), 1)],
)
@pytest.mark.parametrize("wrong_comes_first", [False, True])
def test_a_race_in_any_row_shows_beside_a_right_result(case, kernel, output, wrong_comes_first):
    with mock.patch("perfkit.operators.batch.case.CHECK_FLOPS", 0):
        right, passed_alone = kernel(**load(case).inputs), 0
        for row in range(20, 60, 7):
            loaded, wrong = load(case), [tensor.clone() for tensor in right]
            wrong[output][row] = right[output][row - 1]
            if wrong_comes_first:
                try:
                    loaded.check_timed(wrong)
                    passed_alone += 1
                except pk.Mismatch:
                    continue
            loaded.check_timed(right)
            with pytest.raises(pk.Mismatch, match=f"timed call's output was wrong.*row {row}"):
                loaded.check_timed(wrong)
    assert passed_alone or not wrong_comes_first


def test_a_timed_call_that_changes_small_inputs_is_blamed():
    loaded = load(POLAR)
    result = plain(**loaded.inputs)
    loaded.inputs["angle"].numpy()[0] = 1
    with pytest.raises(pk.Mismatch, match="changed its input angle"):
        loaded.check_timed(result)
    loaded.check_timed(plain(**loaded.inputs))


@pytest.fixture
def large_inputs(monkeypatch):
    monkeypatch.setattr("perfkit.workers.checking.ALWAYS_COMPARED_BYTES", 0)


def timed_call(loaded, damage=lambda angle: None):
    loaded.overwrite_outputs()
    result = plain(**loaded.inputs)
    damage(loaded.inputs["angle"])
    loaded.check_timed(result)


def through_a_pointer(angle):
    angle.numpy()[0] = 1


def test_a_write_by_torch_to_large_inputs_is_blamed_at_once(large_inputs):
    with pytest.raises(pk.Mismatch, match="changed its input angle"):
        timed_call(load(POLAR), torch.Tensor.zero_)


def test_unseen_damage_to_large_inputs_is_not_blamed_on_the_next_variant(large_inputs):
    loaded = load(POLAR)
    timed_call(loaded, through_a_pointer)
    timed_call(loaded)
    with pytest.raises(pk.Mismatch, match="changed its input angle"):
        timed_call(loaded, through_a_pointer)

    loaded = load(POLAR)
    timed_call(loaded, through_a_pointer)
    assert loaded.check(plain) < 4e-7
