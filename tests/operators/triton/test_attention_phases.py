"""Attention's workspace, and the forms that only its launch shows: no rope part, and 8-bit statistics."""

import math
from dataclasses import replace

import pytest
import torch

import perfkit as pk
from perfkit import Variant
from perfkit.core.registry import find_kernel
from perfkit.kernels.triton.target import aiming_at
from perfkit.operators.attention import triton_launch, triton_phases
from perfkit.operators.batch.quant import unpack_kv
from tests.doubles.interpreter import A2, A5, GPU, Launches, check, interpret, run

SMALL = pk.SparseAttention(q_len=(2, 1), kv_len=(70, 9), heads=2, topk=64, page_size=16)


def recording(target, steps):
    return replace(target, run=lambda step: (steps.append(step), run(step)))


def launched(arguments):
    with aiming_at(A5), Launches().interpreted():
        return triton_launch.tiled(tiling=triton_launch.Tiling().resolved(arguments), **arguments)


@pytest.mark.parametrize(("splits", "pass_keys"), [(1, 64), (1, 16), (2, 32)])
def test_groups_of_rows_and_passes_over_keys_give_one_softmax(monkeypatch, splits, pass_keys):
    monkeypatch.setattr(triton_phases, "PASS_KEYS", pass_keys)
    workspace = triton_phases.Workspace.of(SMALL.heads, SMALL.topk, 16, splits)
    monkeypatch.setattr(triton_phases, "WORKSPACE_BYTES", 2 * workspace.row_bytes)
    inputs, steps = SMALL.inputs() | {"return_softmax_lse": True, "sinks": torch.tensor([3.0, -1.0])}, []
    inputs["sparse_indices"][0, 0, 40] = -1
    variant = Variant("tiled", key_tile=16, kv_splits=splits, cores=1)
    assert SMALL.check(inputs, interpret(SMALL.op, inputs, variant, recording(A5, steps))) <= 2**-6
    packs = [step.arguments for step in steps if step.kernel.endswith("pack")]
    assert [(pack["first_row"], pack["first_key"]) for pack in packs] == [
        (row, key) for row in (0, 2) for key in range(0, 64, pass_keys)
    ]


@pytest.mark.parametrize("key_tile", [16, 32], ids=["in place", "packed"])
def test_dense_attention_in_groups_of_rows(monkeypatch, key_tile):
    monkeypatch.setattr(triton_phases, "WORKSPACE_BYTES", 1)
    case = pk.DenseAttention(q_len=(2, 4), kv_len=(40, 19), heads=8, page_size=16)
    assert check(case, Variant("tiled", head_tile=16, key_tile=key_tile, kv_splits=2), A2) <= 2**-6


@pytest.mark.parametrize("fields", [{}, {"key_tile": 64, "kv_splits": 1}, {"key_tile": 256, "kv_splits": 64}])
@pytest.mark.parametrize("target", [A2, GPU], ids=lambda target: target.name)
@pytest.mark.parametrize(
    "case",
    [
        pk.SparseAttention(kv_len=300),
        pk.SparseAttention(q_len=4096, kv_len=8192, quant="int8"),
        pk.SparseAttention(q_len=9, kv_len=2**20, topk=2**19),
        pk.DenseAttention(q_len=40, kv_len=2**17),
        pk.CompressedAttention(q_len=3, kv_len=8192, mode="hca"),
    ],
    ids=str,
)
def test_scratch_bytes_bounds_the_workspace(case, target, fields):
    steps, arguments, variant = (
        [],
        case.check_inputs(case.outline(), contents=False),
        Variant("tiled", **fields),
    )
    kernel = find_kernel(type(case), "tiled", "npu", case.op)
    with aiming_at(replace(target, run=steps.append)):
        result = kernel.launch(variant, case.op, arguments).function(**arguments)

    def storages(values):
        return {value.untyped_storage() for value in values if isinstance(value, torch.Tensor)}

    outside = storages([*arguments.values(), *(result if isinstance(result, tuple) else [result])])
    used = storages(value for step in steps for value in step.arguments.values()) - outside
    # Dense attention's few bytes of lengths stay on the device between calls.
    used_bytes = sum(storage.nbytes() for storage in used if storage.nbytes() > 256)
    stated_bytes = kernel.scratch_bytes(case, kernel.checked_tiling(variant, case.op))
    assert used_bytes <= stated_bytes <= 2**28
    if fields:
        # A group may have fewer rows than fit, to load the cores evenly.
        assert used_bytes >= stated_bytes / 2


def test_no_rope_part_is_the_same_as_one_of_zeros():
    inputs = SMALL.check_inputs(SMALL.inputs())
    result = launched({name: value for name, value in inputs.items() if not name.endswith("_rope")})
    inputs["query_rope"].zero_()
    assert SMALL.check(inputs, result) <= 2**-6


def test_an_8_bit_cache_gives_the_statistics_of_its_values():
    case = replace(SMALL, quant="int8")
    inputs = case.check_inputs(case.inputs()) | {"return_softmax_lse": True}
    key, key_rope = unpack_kv(inputs["key"], inputs["query"].dtype)
    query, query_rope = inputs["query"].split([512, 64], -1)
    plain = {name: inputs.get(name, value) for name, value in SMALL.inputs().items()}
    plain |= {"query": query, "query_rope": query_rope, "key": key, "value": key, "key_rope": key_rope}
    assert SMALL.check(plain | {"return_softmax_lse": True}, launched(inputs)) <= 2**-6


def test_hidden_rows_of_an_8_bit_cache_do_not_leak():
    case = replace(SMALL, quant="fp8", q_len=1, kv_len=70, batch=1, layout_query="BSND", layout_kv="BSND")
    inputs = case.inputs()
    indices = inputs["sparse_indices"]
    indices[indices == 0] = 99
    indices[..., 5] = 70
    inputs["key"].view(torch.uint8)[0, 0] = 0xFF
    result = interpret(case.op, inputs, "tiled", A5)
    assert math.isfinite(result.float().sum())
    assert case.check(inputs, result) <= 2**-6
