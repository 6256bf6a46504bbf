"""The `options` field, from a variant to the backend, the store, the tuner and a report."""

import dataclasses
import pickle
import re
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import perfkit as pk
from perfkit import Variant
from perfkit.errors import Unavailable
from perfkit.kernels.triton import tiling
from perfkit.kernels.triton.ascend_options import translated
from perfkit.tuner.search import Search
from tests.operators.triton.test_tiling import A2, A5, ATTENTION, GPU, INDEXER, POLAR, launched
from tests.tuner.test_tuner import clocked, tune  # noqa: F401  `clocked` is a fixture.

# Some of the fields of NPUOptions in triton-ascend 3.2.0, which has no `enable_ubuf_saving`.
NPU_OPTIONS = ("num_warps", "num_stages", "multibuffer", "unit_flag", "tile_mix_cube_loop", "sync_solver")
SMALL = pk.Indexer(kv_len=16, heads=8, topk=8)


def test_a_variant_with_options_is_a_value():
    given = {"unit_flag": True, "tile_mix_cube_loop": np.int64(4), "sync_solver": None}
    variant = Variant("tiled", options=given)
    given["unit_flag"] = variant.tiling["options"]["unit_flag"] = False
    assert variant.label == "tiled(options={'tile_mix_cube_loop': 4, 'unit_flag': True})"
    assert (
        len({variant, eval(repr(variant)), pickle.loads(pickle.dumps(variant)), variant.with_tiling()}) == 1
    )
    assert Variant("tiled", options={}) == Variant("tiled") == variant.with_tiling(options=None)
    for wrong in ({"unit_flag": [False, True]}, {3: True}, {"a b": 1}, {"scale": float("nan")}):
        with pytest.raises(pk.ContractError, match="expected an option's name with one number"):
            Variant("tiled", options=wrong)


@pytest.mark.parametrize(
    ("case", "name", "target", "option", "field"),
    [
        (POLAR, "simd", A2, "multibuffer", "multibuffer"),
        (INDEXER, "tiled", A5, "num_stages", "multibuffer"),
        (ATTENTION, "tiled", GPU, "num_stages", "stages"),
        (POLAR, "simd", GPU, "num_warps", "warps"),
        (POLAR, "simt", A5, "num_warps", "threads"),
    ],
)
def test_an_option_that_a_field_sets_is_refused(case, name, target, option, field):
    with pytest.raises(pk.ContractError, match=f"{option}.*expected the field {field} instead"):
        launched(case, Variant(name, options={option: 2}), target)


def test_an_option_is_checked_against_the_backend_or_the_toolchain():
    pytest.importorskip("triton.backends.nvidia")
    assert launched(POLAR, Variant("simd", options={"maxnreg": 64}), GPU)[1][0].options["maxnreg"] == 64
    with pytest.raises(Unavailable, match=r"unit_flag.*H100 has no such option. It has .*maxnreg"):
        launched(POLAR, Variant("simd", options={"unit_flag": True}), GPU)
    with pytest.raises(pk.ContractError, match="expected a dict"):
        launched(POLAR, Variant("simd", options="unit_flag"), A2)
    with pytest.raises(Unavailable, match=r"maxnreg.*3\.2\.0 does not have this launch option"):
        pk.compile_check(POLAR, Variant("simd", options={"maxnreg": 64}), A2.name)


def test_the_interpreter_refuses_a_misspelt_option():
    pytest.importorskip("triton", "3.7")
    names = ("unit_flag", "enable_ubuf_saving", "unitflag")
    variants = [Variant("simd", options={name: True}) for name in names]
    rows = pk.check(pk.Polar(8, 8), variants, "interpreter", progress=False)
    assert list(rows["status"]) == ["ok", "ok", "skipped"]
    assert re.search("'unitflag'.*unit_flag", rows["reason"][2])


@pytest.mark.parametrize("multibuffer", [False, True])
def test_multibuffer_takes_effect_on_a_950(multibuffer):
    (step,) = launched(POLAR, Variant("simd", multibuffer=multibuffer), A5)[1]
    assert step.options["num_stages"] == 1 + multibuffer
    options = translated("check", step.options, pk.chip(A5.name))
    assert (f"--enable-auto-multi-buffer={multibuffer}" in options.flags, options.ignored) == (True, ())
    one_stage = translated("check", {"multibuffer": multibuffer, "num_stages": 1}, pk.chip(A5.name))
    assert "--enable-auto-multi-buffer=False" in one_stage.flags


def tune_where_unit_flag_helps(store):
    import torch_npu

    def launch(step, *arguments):
        torch_npu.run_for(100 if step.options.get("unit_flag") else 200)
        real_launch(step, *arguments)

    kernels = sys.modules["torch_npu.kernels"]
    real_launch = kernels._triton
    compiler = SimpleNamespace(NPUOptions=dataclasses.make_dataclass("NPUOptions", NPU_OPTIONS))
    backends = {"triton.backends.ascend.compiler": compiler}
    quick = {"cache": "warm", "timer": "event", "isolate": False, "progress": False}
    tiling.backend_options.cache_clear()
    with (
        mock.patch.object(tiling, "importlib", SimpleNamespace(import_module=backends.__getitem__)),
        mock.patch.object(kernels, "_triton", launch),
        mock.patch("perfkit.tuner.refusals.toolchain.is_installed", lambda: False),
    ):
        fixed = pk.sweep(SMALL, "tiled", "npu", **quick)["tiling"][0] | {"multibuffer": None}
        tuning = pk.tune(SMALL, Variant("tiled", **fixed), "npu", store, budget_s=60, **quick)
    tiling.backend_options.cache_clear()
    return tuning


def test_the_tuner_tries_the_backends_options_and_keeps_only_those_that_gain(board, tmp_path):
    board.set(noise=0, chip=A2.name)
    tuning = board.run(tune_where_unit_flag_helps, tmp_path / "store.jsonl")
    assert tuning.best.tiling["options"] == {"unit_flag": True}
    assert tuning.fields == ["multibuffer", "options.unit_flag", "options.tile_mix_cube_loop"]
    assert set(tuning.tilings["options.tile_mix_cube_loop"]) == {"unset", 2, 4, 8}
    assert tuning.tilings["speedup"].notna().all()
    assert tuning.importance().index[0] == "options.unit_flag"
    tuning.save(tmp_path / "tuning.json")
    assert pk.Tuning.load(tmp_path / "tuning.json").best == tuning.best == eval(tuning.code)
    text = pk.report(tmp_path / "tuning.json", tmp_path / "report.md").read_text()
    assert "'options': {'unit_flag': [False, True, None], 'tile_mix_cube_loop': [2, 4, 8, None]}" in text


@pytest.mark.parametrize(("budget_s", "has_options"), [(0.1, False), (3, True)])
def test_options_come_late_and_only_for_a_settled_leader(clocked, monkeypatch, budget_s, has_options):  # noqa: F811
    clocked()
    shares = []
    monkeypatch.setattr(
        Search, "_race_options", lambda search, _, left: shares.append(left / search._racing_s())
    )
    tune(budget_s=budget_s)
    assert bool(shares) == has_options
    assert max(shares, default=0) < 0.25


def flagged(abs, angle, options=None):
    return torch.polar(abs, angle)


def test_options_reach_a_worker_a_store_a_plot_and_a_report(tmp_path):
    variants = pk.grid(Variant, name=[flagged], options=[{"loops": 2}, {"loops": 4, "mode": "no-l0c"}])
    store, case = tmp_path / "store.jsonl", pk.Polar(64, 64)
    rows = pk.sweep(case, variants, "cpu", store=store, cache="warm", effort=pk.Effort(max_rounds=8))
    for table in (rows, pk.load(store)):
        assert list(table["tiling"]) == [variant.tiling for variant in variants]
    assert pk.plot.bars(rows, "options.loops").get_xlabel()
    text = pk.report(store, tmp_path / "report.md").read_text()
    assert "options={'loops': 4, 'mode': 'no-l0c'})" in text.partition("```python")[2]


@pytest.mark.parametrize(
    "space",
    [
        {"options": {"loops": [None, 2, 4]}},
        {"options.loops": [None, 2, 4]},
        [Variant(flagged, options={"loops": loops}) for loops in (None, 2, 4)],
    ],
)
def test_a_space_can_name_options(space):
    tuning = tune(pk.Polar(64, 64), Variant(flagged, options={"mode": "a"}), space=space, budget_s=0.3)
    assert sorted(tuning.tilings["options.loops"], key=str) == [2, 4, "unset"]
    assert {used["options"]["mode"] for used in tuning.trials["tiling"]} == {"a"}


def test_the_panel_reads_options():
    panel = pk.explore(pk.Polar(64, 64), [flagged], "cpu")
    (row,) = [row for row in panel.measured.controls.children if "options" in row.form.controls]
    row.form.controls["options"].value = "{'unit_flag': True}"
    assert Variant(flagged, options={"unit_flag": True}) in panel.variants
