"""`pk.check`, on the CPU and in Triton's interpreter. Kernels are decorated without TRITON_INTERPRET."""

import importlib
import linecache
import os
import sys
import time

import pandas as pd
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config
from typer.testing import CliRunner

import perfkit as pk
from perfkit.cli import app
from tests.doubles.interpreter import tl

triton = pytest.importorskip("triton")
DEFAULT_BLOCK = 64


def eager(x):
    wide = x.float()
    return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True))).to(x.dtype)


@pk.operator(reference=eager)
def RowNorm(rows: int = 3, dim: int = 50):
    return {"x": torch.randn(rows, dim, dtype=torch.bfloat16)}


@triton.jit
def mean_square(x, dim):
    return tl.sum(x.to(tl.float32) * x, 0) / dim


@triton.jit
def norm_kernel(x_p, out_p, dim, BLOCK: tl.constexpr = DEFAULT_BLOCK, STORED: tl.constexpr = 64):
    tl.static_assert(BLOCK >= 64)
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * dim + columns
    x = tl.load(x_p + offsets, columns < dim, other=0)
    tl.store(out_p + offsets, x * tl.rsqrt(mean_square(x, dim)), (columns < dim) & (columns < STORED))


def launching(kernel, programs=None, **options):
    def function(x):
        out = torch.empty_like(x)
        kernel[lambda meta: (programs or x.numel() // meta["dim"],)](x, out, x.shape[1], **options)
        return out

    return function


def autotuned(*configs, **options):
    return launching(triton.autotune(list(map(triton.Config, configs)), ["dim"], **options)(norm_kernel))


def for_an_npu(x):
    if not x.is_npu:
        return eager(x)
    cores = triton.runtime.driver.active.utils.get_device_properties(torch.npu.current_device())
    assert cores["num_vectorcore"] == 64
    out = torch.empty(x.shape, dtype=x.dtype, device="npu")
    norm_kernel[(len(x),)](x, out, x.shape[1])
    return out


def interpreted(variants, **options):
    listed = [pk.Variant(function, label=label) for label, function in variants.items()]
    return pk.check(RowNorm(), listed, "interpreter", **options).set_index("variant")


def test_a_users_kernels_in_the_interpreter():
    rows = interpreted(
        {
            "right": launching(norm_kernel, multibuffer=True, compile_mode="simd", num_warps=4),
            "unwritten": launching(norm_kernel, STORED=49),
            "outside": launching(norm_kernel, programs=4),
            "crash": lambda x: os.abort(),
            "heuristics": launching(triton.heuristics({"BLOCK": lambda args: 128})(norm_kernel)),
            "tuned": autotuned({"BLOCK": 32}, {"BLOCK": 64}, {"BLOCK": 128}, restore_value=["x_p"]),
            "one_bad_config": autotuned({"STORED": 64}, {"STORED": 50}, {"STORED": 32}),
            "pruned": autotuned(
                {"STORED": 32},
                {"STORED": 64},
                prune_configs_by={"early_config_prune": lambda configs, *_, **__: configs[1:]},
            ),
            "no_config_compiles": autotuned({"BLOCK": 16}, {"BLOCK": 32}),
            "eager": lambda x: eager(x),
            "odd_block": launching(norm_kernel, BLOCK=100),
            "for_an_npu": for_an_npu,
        }
    )
    assert rows["reason_code"].to_dict() == {
        **dict.fromkeys(["right", "heuristics", "tuned", "pruned", "odd_block", "for_an_npu"], ""),
        **dict.fromkeys(["unwritten", "one_bad_config"], "wrong_result"),
        **dict.fromkeys(["outside", "no_config_compiles"], "raised"),
        "crash": "crashed",
        "eager": "no_kernel",
    }, rows["reason"].tolist()
    assert "a load is out of bounds" in rows["reason"]["outside"]
    assert "norm_kernel had the configuration {'STORED': 32}" in rows["reason"]["one_bad_config"]
    assert set(rows["device"]) == {"interpreter"}
    assert rows["time_us"].isna().all()


SOURCE = """
import torch, triton
import triton.language as tl

@triton.jit
def part(abs, angle):
    return tl.interleave(abs * tl.cos(angle), abs * tl.sin(angle))

@triton.jit
def kernel(abs_p, angle_p, out_p):
    offsets = tl.arange(0, 8)
    tl.store(out_p + tl.arange(0, 16), part(tl.load(abs_p + offsets), tl.load(angle_p + offsets)))

def mine(abs, angle):
    out = torch.empty(8, dtype=torch.complex64)
    kernel[(1,)](abs, angle, torch.view_as_real(out))
    return out
"""
POLAR = pk.Polar((8,), (8,))


def test_a_notebook_cell_runs_as_it_is_now(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}), ipython_dir=str(tmp_path))
    for cell, status in ((SOURCE, "ok"), (SOURCE.replace("tl.sin", "tl.cos"), "wrong")):
        shell.run_cell(cell).raise_error()
        assert pk.check(POLAR, shell.user_ns["mine"], "interpreter")["status"].item() == status


def test_an_edited_file_counts_only_after_a_reload(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_kernels.py").write_text(SOURCE)
    module = importlib.import_module("edited_kernels")
    (tmp_path / "edited_kernels.py").write_text("\n\n" + SOURCE.replace("tl.sin", "tl.cos"))
    linecache.checkcache()
    before = pk.Variant(module.mine, label="before")
    assert pk.check(POLAR, before, "interpreter")["status"].item() == "ok"
    assert pk.check(POLAR, importlib.reload(module).mine, "interpreter")["status"].item() == "wrong"
    del sys.modules["edited_kernels"]


def test_the_command(tmp_path):
    for text, status in ((SOURCE, 0), (SOURCE.replace("tl.sin", "tl.cos"), 1)):
        (script := tmp_path / f"script{status}.py").write_text(text)
        arguments = ["check", repr(POLAR), "--kernels", str(script), "-v", "mine", "--device", "interpreter"]
        result = CliRunner().invoke(app, arguments)
        assert (result.exit_code, "wrong" in result.output) == (status, bool(status)), result.output


def test_built_in_kernels_are_tiled_for_the_chip():
    results = pk.check(POLAR, device="interpreter")
    statuses = {"reference": "ok", "vendor": "skipped", "simd": "ok", "simt": "ok"}
    assert dict(results[["variant", "status"]].to_numpy()) == statuses
    results = pk.check(
        pk.Polar((512,), (512,)), [pk.Variant("simd", tile=8), "simt"], "interpreter", soc="Ascend910B4"
    )
    assert results["status"].tolist() == ["ok", "skipped"]
    assert (results["tiling"][0]["cores"], results["chip"][0]) == (40, "Ascend910B4")


def test_statuses_are_those_of_a_sweep():
    def rough(x):
        return eager(x) * 1.25

    def raises(x):
        raise ValueError("no")

    cases, variants = pk.grid(RowNorm, rows=[2, 1]), ["reference", rough, raises]
    checked = pk.check(cases, variants, "cpu", seed=3)
    swept = pk.sweep(cases, variants, "cpu", "warm", seed=3, effort=pk.Effort(max_rounds=1))
    columns = ["case", "variant", "status", "reason", "reason_code", "max_error", "tiling", "tolerance"]
    pd.testing.assert_frame_equal(checked[columns], swept[columns])
    assert checked["status"].tolist() == ["ok", "wrong", "failed"] * 2
    assert pk.check(RowNorm(), rough, "cpu", tolerance=0.5, isolate=False)["status"].item() == "ok"


def test_on_an_npu_nothing_is_captured(board):
    results = board.run(pk.check, POLAR, ["reference", "vendor"], "npu")
    assert (results["status"].tolist(), results["device"][0], board.exports) == (["ok", "ok"], "npu:0", 0)
    assert results[["time_us", "end_to_end_us"]].isna().all(axis=None)


def test_a_kernel_is_built_first(tmp_path, monkeypatch):
    def builder(tiling, folder):
        (folder / "scale").write_text(str(1 / tiling["divisor"]))

    def scaled(x, built, divisor=1):
        return eager(x) * float((built / "scale").read_text())

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    pk.register(RowNorm, "scaled", scaled, builder=builder)
    results = pk.check(
        RowNorm(), [pk.Variant("scaled", divisor=divisor) for divisor in (1, 2, 0)], "cpu", isolate=False
    )
    assert results["reason_code"].tolist() == ["", "wrong_result", "build_failed"]


def test_no_call_is_too_slow_but_a_hang_fails():
    @pk.operator(reference=eager, flops=lambda: 10**18)
    def Huge():
        return {"x": torch.randn(2, 8)}

    assert pk.check(Huge(), device="cpu", isolate=False)["status"].item() == "ok"
    results = pk.check(RowNorm(), lambda x: time.sleep(60), "cpu", timeout_s=0.2)
    assert results["reason_code"].item() == "timed_out"


def test_a_check_is_not_taken_for_timings(tmp_path):
    results = pk.check(pk.grid(RowNorm, rows=[1, 2]), device="cpu", isolate=False)
    assert "A check gives no times" in str(pk.findings.status(results))
    for use in (
        pk.compare,
        pk.dispatch_rule,
        pk.copy_floor,
        pk.plot.roofline,
        lambda rows: pk.findings.growth(rows, "rows"),
        lambda rows: pk.compare_runs(rows, rows),
        lambda rows: pk.plot.bars(rows, "variant"),
        lambda rows: pk.plot.scaling(rows, "rows"),
        lambda rows: pk.report(rows, tmp_path / "report.html"),
    ):
        with pytest.raises(pk.ContractError, match=r"pk\.check, which have no times"):
            use(results)


def test_refusals(monkeypatch):
    for call in (
        lambda: pk.sweep(POLAR, "simd", "interpreter"),
        lambda: pk.tune(POLAR, "simd", "interpreter"),
        lambda: pk.check(POLAR, "simd", ["cpu", "interpreter"]),
    ):
        with pytest.raises(pk.ContractError, match=r"pk\.check"):
            call()
    with pytest.raises(pk.ContractError, match="needs a worker"):
        pk.check(POLAR, "simd", "interpreter", isolate=False)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(pk.ContractError, match="needs Triton, which is not installed"):
        pk.check(POLAR, "simd", "interpreter")
