"""What the host decides for each target, without running a kernel."""

import contextlib
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit import Variant
from perfkit.chips import Family
from perfkit.core.registry import find_kernel, kernels_of
from perfkit.errors import Unavailable
from perfkit.kernels.triton import target as targets
from perfkit.kernels.triton.target import Step, Target, aiming_at
from perfkit.tuner.space import default_space

A2 = Target("Ascend910B4", Family.A2_A3, 20, 40, print)
A5 = Target("Ascend950PR_9589", Family.ASCEND_950, 32, 64, print)
GPU = Target("H100", None, 132, 1056, print, 227 * 1024, True)
POLAR, INDEXER = pk.Polar((4096, 8, 64), (4096, 1, 64)), pk.Indexer(q_len=64, kv_len=8192)
ATTENTION = pk.SparseAttention(kv_len=8192)


def launched(case, variant, target):
    steps, arguments = [], case.check_inputs(case.outline(), contents=False)
    with aiming_at(replace(target, run=steps.append)):
        launch = find_kernel(type(case), variant.name, "npu", case.op).launch(variant, case.op, arguments)
        launch.function(**arguments)
    return launch.tiling, steps


def schedule(steps):
    def plain(arguments):
        return {name: value for name, value in arguments.items() if not isinstance(value, torch.Tensor)}

    return [(step.kernel, step.programs, step.options, plain(step.arguments)) for step in steps]


@pytest.mark.parametrize("target", [A5, GPU], ids=lambda target: target.name)
@pytest.mark.parametrize(
    ("case", "name"),
    [(POLAR, "simd"), (pk.Polar((9, 9, 9), (9, 9, 9)), "simt"), (INDEXER, "tiled"), (ATTENTION, "tiled")],
)
def test_every_field_changes_the_launch_or_is_refused(case, name, target):
    default, steps = launched(case, Variant(name), target)
    assert schedule(launched(case, Variant(name, **default), target)[1]) == schedule(steps)
    for field in find_kernel(type(case), name, "npu", case.op).fields():
        if field.name == "options":
            changed = launched(case, Variant(name, options={"debug": True}), target)[1]
            assert [step.options for step in changed] == [step.options | {"debug": True} for step in steps]
            continue
        other = next(value for value in field.metadata["choices"] if value != default.get(field.name))
        if field.name in default:
            tiling, changed = launched(case, Variant(name, **{field.name: other}), target)
            assert tiling[field.name] == other
            assert schedule(changed) != schedule(steps), field.name
        else:
            with pytest.raises(
                Unavailable,
                match=f"{field.name}.*is not available: it is only for .*, and this device is {target.name}",
            ):
                launched(case, Variant(name, **{field.name: other}), target)


def test_an_npu_always_gets_its_mode_and_warps_and_a_gpu_no_ascend_option():
    assert launched(POLAR, Variant("simt", threads=2048), A5)[1][0].options == {
        "compile_mode": "simt_only",
        "num_warps": 64,
    }
    for case, name in [(POLAR, "simd"), (INDEXER, "tiled"), (ATTENTION, "tiled")]:
        for step in launched(case, Variant(name), A2)[1]:
            assert step.options == {
                "compile_mode": "simd",
                "num_warps": 4,
                "multibuffer": True,
                "num_stages": 2,
            }
            assert step.programs <= (20 if step.kernel.endswith(("scores", "tiles")) else 40)
        for step in launched(case, Variant(name), GPU)[1]:
            assert set(step.options) <= {"num_warps", "num_stages"}


@pytest.mark.parametrize(
    ("case", "variant", "target", "reason"),
    [
        (POLAR, Variant("simt"), A2, "Ascend910B4 has no SIMT unit"),
        (POLAR, Variant("simt", threads=2048), GPU, "at most 1024"),
        (replace(INDEXER, quant="hifloat8"), Variant("tiled"), A5, "no hifloat8"),
        (replace(ATTENTION, kv_len=2**24 + 1), Variant("tiled"), A5, "16,777,216 keys"),
    ],
)
def test_what_a_target_lacks_is_named(case, variant, target, reason):
    with pytest.raises(Unavailable, match=reason):
        launched(case, variant, target)


@given(st.integers(1, 80), st.sampled_from([8, 16, 128]), st.sampled_from([A2, A5, GPU]))
def test_a_small_decode_batch_keeps_most_cores_busy(batch, heads, target):
    tiling, steps = launched(replace(ATTENTION, batch=batch, heads=heads), Variant("tiled"), target)
    units = batch * -(-heads // tiling["head_tile"]) * tiling["kv_splits"]
    assert units / (-(-units // target.cube_cores) * target.cube_cores) > (0.7 if target.is_npu else 0.45)
    assert len(steps) == 2 + (tiling["kv_splits"] > 1)


def test_prefill_is_not_split():
    assert launched(replace(ATTENTION, q_len=4097), Variant("tiled"), A2)[0]["kv_splits"] == 1


def test_tnd_keys_launch_as_paged_ones_do():
    paged = pk.Indexer(batch=256, kv_len=131072)
    launches = [
        len(launched(case, Variant("tiled"), A2)[1]) for case in (paged, replace(paged, layout_kv="TND"))
    ]
    # One launch scores, and three levels select.
    assert launches == [4, 4]


def test_long_prefill_keeps_its_scores_within_the_workspace():
    _, steps = launched(pk.Indexer(q_len=4096, kv_len=202752), Variant("tiled"), A2)
    assert max(step.arguments["scores"].nbytes for step in steps) <= 2**28
    assert steps[-1].arguments["stop_row"] == 4096


def test_each_device_has_each_variant_once():
    for case_type in (pk.Polar, pk.Indexer, pk.SparseAttention, pk.Pipeline, pk.DenseAttention):
        names = {kind: [own.name for own in kernels_of(case_type, kind)] for kind in ("cpu", "cuda", "npu")}
        assert names["cuda"] == names["cpu"]
        assert sorted(names["npu"]) == sorted({"vendor", *names["cpu"]})


def test_an_attached_npu_gives_its_own_cores_and_launches_on_its_own_index(monkeypatch):
    log, properties = [], SimpleNamespace(name="Ascend910_9362", cube_core_num=20, vector_core_num=40)
    backend = SimpleNamespace(
        get_device_properties=lambda index: properties,
        device=lambda index: contextlib.nullcontext(log.append(index)),
    )
    monkeypatch.setattr(torch, "npu", backend, raising=False)
    monkeypatch.setitem(sys.modules, "triton.backends.ascend", None)
    with pytest.raises(Unavailable, match="triton-ascend"):
        targets._device_target.__wrapped__("npu", 3)
    monkeypatch.setattr(targets, "why_no_triton", lambda kind: "")
    target = targets._device_target.__wrapped__("npu", 3)
    assert (target.family, target.cube_cores, target.vector_cores) == (Family.A2_A3, 20, 40)
    with mock.patch.object(Step, "function", lambda step: {(7,): lambda **passed: log.append(passed)}):
        target.run(
            Step("perfkit.operators.polar.triton_kernel.polar_simd", 7, {"multibuffer": True}, {"tiles": 2})
        )
    assert log == [3, {"tiles": 2, "multibuffer": True}]


@given(
    st.sampled_from([pk.Indexer, pk.SparseAttention, pk.Pipeline]),
    st.sampled_from([("BSND", "BSND"), ("BSND", "PA_BSND"), ("TND", "TND"), ("TND", "PA_BSND")]),
    st.sampled_from([None, "int8", "fp8", "hifloat8"]),
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 300)), min_size=1, max_size=3),
)
def test_an_outline_is_the_inputs_without_their_values(kind, layouts, quant, requests):
    def form(value):
        if isinstance(value, dict):
            return {name: form(item) for name, item in value.items()}
        return (value.shape, value.dtype, value.stride(0)) if isinstance(value, torch.Tensor) else value

    q_len, kv_len = zip(*requests, strict=True)
    case = kind(
        q_len=q_len, kv_len=kv_len, heads=8, quant=quant, layout_query=layouts[0], layout_kv=layouts[1]
    )
    assert form(case.outline()) == form(case.inputs())


@pytest.mark.parametrize(
    ("target", "own", "other"), [(A2, "multibuffer", "warps"), (GPU, "warps", "multibuffer")]
)
def test_the_tuner_searches_only_this_devices_fields(target, own, other):
    fields = find_kernel(pk.Polar, "simd", "npu", "polar").fields()
    axes = default_space(fields, Variant("simd"), [launched(POLAR, Variant("simd"), target)[0]]).axes
    assert (own in axes, other in axes) == (True, False)
