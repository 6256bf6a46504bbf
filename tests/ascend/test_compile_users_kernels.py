"""Users' Triton kernels, through Huawei's real compiler."""

import ctypes
import math
import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from unittest import mock

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import perfkit as pk
from perfkit import Variant
from perfkit.ascend.tools import compiler, host_runner, toolchain
from perfkit.ascend.tools.compile_check import refusals
from perfkit.ascend.tools.loop_steps import Copy
from perfkit.show.explorer.sections import Compiled
from perfkit.show.report import review
from tests.ascend.test_compile_check import A2, A5, cache, installed  # noqa: F401

# The tests of values share this process, and need Triton's own functions to be defined for its interpreter.
with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
    triton = pytest.importorskip("triton")
tl = language = pytest.importorskip("triton.language")
exp = tl.exp
pytestmark = pytest.mark.usefixtures("installed")

HALF = tl.constexpr(tl.float16)
FACTOR: tl.constexpr = 3
helpers = ModuleType("helpers")
# A kernel's parameter of this name must not bring this along.
x = torch.ones(3)
# This saves a worker, in the tests that do not depend on where the host code runs.
check_here = partial(pk.compile_check, isolate=False)


@pytest.fixture
def case():
    @pk.operator(reference=lambda x, count: x)
    def Copying(size: int = 4096, dtype: torch.dtype = torch.float32):
        return {"x": torch.randn(size).to(dtype), "count": torch.tensor(size)}

    return Copying()


@triton.jit
def copy_kernel(x, out, count, block: tl.constexpr):
    for start in range(tl.program_id(0) * block, count, tl.num_programs(0) * block):
        index = start + tl.arange(0, block)
        tl.store(out + index, tl.load(x + index, index < count), index < count)


def copying(x, count, block=1024, programs=4, **options):
    copy_kernel[(programs,)](x.contiguous(), torch.empty_like(x), x.numel(), block, **options)


def launching(kernel, *arguments, **options):
    return lambda x, count: kernel[(1,)](x, *arguments, **options)


def test_a_function_a_name_and_a_tiling_class_are_checked(case):
    @dataclass
    class Tiling:
        block: int = 1024

    pk.register(type(case), "mine", lambda x, count, tiling: copying(x, count, tiling.block), Tiling)
    check = check_here(case, copying, A2)
    assert (check.verdict, check.tiling) == ("fits", {"block": 1024, "programs": 4})
    (step,) = (step for step in check.kernels[0].loops if step.depth)
    assert step.loop == "for start in range(tl.program_id(0) * block, count, tl.num_programs(0) * block)"
    assert step.transfers == (Copy("GM", "UB", 4096, 1), Copy("UB", "GM", 4096, 1))
    assert check.kernels[0].both_vector_cores is None
    assert check_here(case, "mine", A2).kernels == check.kernels
    assert check_here(case, Variant("mine", block=2**16), A2).needed_bytes >= 4 * 2**16
    assert "copying compiles and fits" in review.compiled([case], [Variant(copying)], A2)

    def of_built_in(abs, angle):
        copying(abs, None)

    def through_ops(abs, angle):
        return pk.ops.polar(abs, angle, variant="simd")

    assert check_here(pk.Polar(2**36, ()), of_built_in, A2).ok
    assert check_here(pk.Polar(64, 64), through_ops, A2).kernels[0].kernel == "polar_simd"


@triton.jit
def scaled(value):
    return value * FACTOR * math.pi


helpers.scaled = scaled


def test_each_configuration_is_checked_with_all_that_the_kernel_uses(case):
    offset = tl.constexpr(1.5)
    configs = [triton.Config({"block": block}, num_warps=8) for block in (64, 256, 2**16)]

    @triton.autotune(
        configs, ["count"], prune_configs_by={"early_config_prune": lambda all, *_, **__: all[1:]}
    )
    @triton.heuristics({"is_even": lambda arguments: arguments["count"] % arguments["block"] == 0})
    @triton.jit
    def kernel(x, bias, count, eps, block: tl.constexpr, is_even: tl.constexpr, out: tl.constexpr = HALF):
        tl.static_assert(bias is None and is_even == (block == 256))
        index = language.program_id(0) * block + language.arange(0, block)
        value = helpers.scaled(exp(tl.math.sqrt(tl.load(x + index)))) + eps + offset
        tl.store(x + index, value.to(out))

    def tuned(x, count):
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["block"]),)](x, None, x.numel(), 1e-5)
        assert kernel.best_config.kwargs == {"block": 256}

    check = pk.compile_check(case, tuned, A2)
    assert [(kernel.config, bool(kernel.reason)) for kernel in check.kernels] == [
        ("block=256, num_warps=8", False),
        ("block=65536, num_warps=8", True),
    ]
    assert (check.ok, check.can_launch) == (False, True)
    assert refusals([case], [Variant(tuned)], A2) == [False]
    assert "fits" not in repr(check)
    assert "no effect of num_warps" in repr(check)


CELL = """
import triton, triton.language as tl
SIZE = tl.constexpr({size})
@triton.jit
def lanes():
    return tl.arange(0, SIZE * {factor})
@triton.jit
def kernel(x):
    tl.store(x + lanes(), tl.load(x + lanes()) + 1)
def mine(**inputs):
    kernel[(1,)](next(iter(inputs.values())))
"""


def test_a_notebooks_edited_helper_or_constant_is_compiled_again(case, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell, copied_bytes = (
        InteractiveShell(str(tmp_path), config=Config({"HistoryManager": {"enabled": False}})),
        [],
    )
    for size, factor in [(64, 1), (64, 2), (128, 2)]:
        shell.run_cell(CELL.format(size=size, factor=factor)).raise_error()
        copied_bytes += list(pk.compile_check(case, shell.user_ns["mine"], A2).loops["copy_bytes"])
    assert copied_bytes == [512, 1024, 2048]


def test_a_script_is_checked_even_under_the_interpreter(cache, tmp_path, monkeypatch):  # noqa: F811
    script = tmp_path / "script.py"
    script.write_text(
        CELL.format(size=64, factor=1)
        + "import pathlib, perfkit as pk, perfkit.ascend.tools.toolchain as toolchain\n"
        + f"toolchain.folder = lambda: pathlib.Path({str(cache)!r})\n"
        + f"print(pk.compile_check(pk.Polar(64, 64), mine, {A2!r}, isolate=False))"
    )
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("PYTHONPATH", pk.__path__[0].removesuffix("perfkit"))
    assert "2 copies of 512 bytes" in subprocess.check_output([sys.executable, script], text=True)


def test_host_code_sees_an_npu_of_that_chip_and_the_values_of_its_inputs(case):
    seen, run = [], triton.JITFunction.run

    def host(x, count):
        assert __import__("torch_npu").npu.get_device_name() == A2
        assert x.is_npu and x.device.type == "npu"
        cores = triton.runtime.driver.active.utils.get_device_properties(torch.npu.current_device())
        out = torch.empty(count.item(), device="npu") + torch.zeros(1).npu().to(x.device)
        seen.append((cores["num_vectorcore"], len(out)))
        with torch.npu.device(x.device):
            copy_kernel[(cores["num_vectorcore"],)](x, out, int(count), 1024)

    assert check_here(case, host, A2).ok
    assert seen == [(40, 4096)]
    assert triton.JITFunction.run is run
    assert not hasattr(x, "is_npu")


kept = {}


def keeping(x, count):
    out = kept.setdefault("workspace", torch.empty_like(x))
    cores = kept.setdefault("cores", torch.npu.get_device_properties(0).vector_core_num)
    copy_kernel[(1,)](x, out, int(count), 1024 if cores == 40 else 2**17)
    assert not out.is_meta


def test_what_host_code_keeps_reaches_neither_the_caller_nor_the_next_check(case):
    table = pk.compile_check(case, keeping, [A2, A5])
    assert list(table["verdict"]) == ["fits", "fails"]
    assert not kept
    with pytest.raises(pk.ContractError, match="SIGABRT"):
        pk.compile_check(case, lambda x, count: os.abort(), A2)


def test_no_launch_of_a_variant_is_missed(case):
    def too_large(x):
        copying(x, None, 2**17)
        return x.clone()

    def in_a_thread(x, count):
        copying(x, count)
        thread = threading.Thread(target=too_large, args=(x,))
        thread.start()
        thread.join()

    def in_an_operator(x, count):
        copying(x, count)
        torch.ops.compile_test.too_large(x)

    def with_a_fallback(x, count):
        try:
            copying(x, count, 32 * count.item())
        except Exception:
            copying(x, count)

    with torch.library._scoped_library("compile_test", "FRAGMENT") as library:
        library.define("too_large(Tensor x) -> Tensor")
        library.impl("too_large", too_large, "PrivateUse1")
        library.impl("too_large", torch.empty_like, "Meta")
        table = check_here(case, [in_a_thread, in_an_operator, with_a_fallback], A2)
    assert list(table["needed_bytes"] >= 4 * 2**17) == [True] * 3


def test_a_signature_means_what_it_meant_when_the_kernel_was_defined(case):
    size = 64

    @triton.jit
    def kernel(x: torch.Tensor, count: int, block: tl.constexpr = size) -> None:
        tl.store(x + tl.arange(0, block), count)

    assert list(check_here(case, launching(kernel, 5), A2).loops["copy_bytes"]) == [256]


def test_the_panel_checks_registered_and_given_functions(case):
    pk.register(type(case), "mine", copying)
    section = Compiled(case, [Variant(lambda x, count: x, label="plain")])
    section.case, section.chip = case, pk.chip(A2)
    section.refresh()
    section.controls.children[0].form.controls["block"].value = str(2**17)
    section.button.click()
    assert "mine(block=131072) fails" in section.answer.value
    assert "plain has no verdict" in section.answer.value


def reads_a_result(x, count):
    out = torch.empty_like(x)
    copy_kernel[(1,)](x, out, 4096, 1024)
    copy_kernel[(1,)](x, out, int(out.sum()), 1024)


def needs_cuda(x, count):
    assert x.is_cuda


@triton.jit
def uses_cann(x):
    tl.store(x, tl.extra.cann.extension.sub_vec_id())


@triton.jit
def uses_fp8(x):
    tl.store(x, tl.load(x).to(tl.float8e4nv).to(tl.float32))


@triton.jit
def uses_libdevice(x):
    tl.store(x, tl.extra.libdevice.tanh(tl.load(x)))


UNCHECKABLE = [
    (reads_a_result, "reads a kernel's result"),
    (lambda x, count: sys.exit(3), "SystemExit: 3"),
    (lambda x, count: copy_kernel[(1, 1, 1, 1)](x, x, 1, 8), "at most 3 axes"),
    (needs_cuda, "host code failed without a device"),
    (lambda x, count: x * 2, "launches no Triton kernel"),
    (lambda x, count: ctypes.string_at(x.data_ptr(), 4), "launches no Triton kernel"),
    (lambda x, count: copying(x.to(torch.float8_e4m3fn), count), "3.2.0 has no fp8"),
    (Variant(copying, maxnreg=64), "maxnreg.*does not have this launch option"),
    (launching(uses_cann), "3.2.0 lacks.*cann"),
    (launching(uses_fp8), "3.2.0 lacks.*fp8"),
    (launching(uses_libdevice), "3.2.0 lacks.*tanh"),
]


@pytest.mark.parametrize(("variant", "reason"), UNCHECKABLE)
def test_what_cannot_be_checked_is_an_error(case, variant, reason):
    with pytest.raises(pk.ContractError, match=reason):
        check_here(case, variant, A2)


def test_what_cannot_be_checked_is_no_refusal(case, monkeypatch):
    monkeypatch.setattr(compiler, "run_logged", lambda *_, **__: (1, "lacking: the same"))
    monkeypatch.setattr(host_runner, "LocalLauncher", host_runner.InProcess)
    variants = [variant if isinstance(variant, Variant) else Variant(variant) for variant, _ in UNCHECKABLE]
    assert refusals([case], variants, A2) == [None] * len(variants)


def test_an_error_in_a_kernel_fails_with_its_line(case):
    @triton.jit
    def kernel(x):
        tl.store(x + tl.arange(0, 4), tl.arange(0, 8))

    reason = check_here(case, launching(kernel), A2).reason
    assert "Cannot broadcast" in reason
    assert "tl.store(x + tl.arange(0, 4)" in reason


def test_copies_of_a_loop_are_not_counted_as_one_step(case):
    @triton.jit
    def kernel(x, count):
        for half in tl.static_range(2):
            for row in range(count):
                pointers = x + (2 * row + half) * 64 + tl.arange(0, 64)
                tl.store(pointers, tl.load(pointers) + 1)

    loops = check_here(case, launching(kernel, 5), A2).loops
    assert list(loops["copy_bytes"]) == [0, 512, 512]


def test_launch_options_reach_the_compiler(case):
    @triton.jit
    def kernel(x):
        tile = x + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        tl.store(tile, tl.dot(tl.load(tile), tl.load(tile + 4096)) * 3)

    default, unbound = (
        check_here(case, launching(kernel, **options), A5).kernels[0]
        for options in ({}, {"enable_auto_bind_sub_block": False})
    )
    assert (default.both_vector_cores, unbound.both_vector_cores) == (True, False)
    assert 2 * default.ub_bytes == unbound.ub_bytes
    # Two operands in and one product out, which each vector core then stores half of.
    assert [step.copy_bytes for step in default.loops] == [3 * 16384, 8192]


def test_lists_give_a_table_in_which_only_a_size_verdict_says_fits(case):
    variants = [
        copying,
        Variant(copying, compile_mode="simt_only"),
        Variant(copying, programs=2**16),
        "reference",
    ]
    table = check_here([case], variants, [A2, A5])
    assert list(table["verdict"]) == ["fits", "fits", "fails", "compiles", "fails", "fails", "error", "error"]
    assert list(table["ok"]) == [verdict in ("fits", "compiles") for verdict in table["verdict"]]
    assert (list(table["soc"][:2]), set(table["size"])) == ([A2, A5], {4096})
    assert "no SIMT unit" in table["reason"][2]
    assert "65,536 programs" in table["reason"][4]
    assert table["check"][0] == check_here(case, copying, A2)
    assert len(check_here(case, [copying], A2)) == 1
    with pytest.raises(pk.ContractError, match="launches no Triton kernel"):
        pk.compile_check([case], "reference", A2)


def test_only_a_verdict_counts_as_a_refusal(case, monkeypatch, tmp_path):
    variants = [Variant(copying, block=2**17), Variant(copying), Variant(copying, maxnreg=64)]
    assert refusals([case], variants, A2) == [True, False, None]
    built = pk.register(type(case), "built", copying, builder=lambda tiling, folder: None)
    with pytest.raises(pk.ContractError, match="has a builder"):
        pk.compile_check(case, built, A2)
    monkeypatch.setattr(toolchain, "folder", lambda: tmp_path)
    assert refusals([case], variants, A2) == [None] * 3


def test_the_tuner_tries_refused_tilings_last_and_drops_none(board, tmp_path):
    """The stand-in cannot run a user's Triton kernel, so only the check sees the launch."""
    (tmp_path / "users_tiles.py").write_text(USERS_TILES)

    def tune():
        sys.path.insert(0, str(tmp_path))
        try:
            kernel = __import__("users_tiles").tiled
            space = {"block": [256, 512, 2**17], "programs": [1, 2]}
            options = {"space": space, "budget_s": 600, "timer": "event", "progress": False}
            return pk.tune(pk.Polar(64, 64), kernel, "npu", **options).trials
        finally:
            sys.path.pop(0)
            del sys.modules["users_tiles"]

    board.set(chip=A2)
    races = board.run(tune).query("stage == 'race'")
    blocks = [{tiling["block"] for tiling in rows} for _, rows in races.groupby("run", sort=False)["tiling"]]
    assert [2**17 in race for race in blocks] == [False, True]
    assert races[races["variant"].str.contains("131072")]["status"].tolist() == ["ok", "ok"]


USERS_TILES = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, block: tl.constexpr):
    tl.store(x + tl.arange(0, block), 2 * tl.load(x + tl.arange(0, block)))

def tiled(abs, angle, block=256, programs=1):
    if abs.is_meta:
        kernel[(programs,)](abs, block)
    return torch.polar(abs, angle)
"""
