"""Isolation, with real crashes in real processes. A new worker takes seconds, so tests share them."""

import ctypes
import itertools
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import nbformat
import papermill
import pytest
import torch

import perfkit as pk
from perfkit.core.tensors import checksum
from perfkit.devices import find_device
from perfkit.devices.cpu import Cpu
from perfkit.workers import worker
from perfkit.workers.dependencies import Reads
from perfkit.workers.operator_packages import require_exported_packages
from perfkit.workers.output import SHOWN_BYTES
from perfkit.workers.process import LocalLauncher
from tests.brief import CASE, CASES, has_ended, sweep, wait_until


def logging_to(log, note=lambda abs: os.getpid()):
    def logged(abs, angle):
        with log.open("a") as file:
            print(note(abs), file=file)
        return torch.polar(abs, angle)

    return logged


def after(calls, misdeed):
    count = itertools.count()
    return lambda abs, angle: torch.polar(abs, angle) if next(count) < calls else misdeed()


def segfault():
    os.write(2, b"writing past the tile\n")
    ctypes.string_at(0)


def hang_holding_the_interpreter():
    ctypes.PyDLL(None).sleep(10**6)


def fault():
    def stuck(*_):
        raise RuntimeError("aicore error")

    vars(find_device("cpu")).update(synchronise=stuck, time_us=stuck)
    stuck()


def test_a_crash_a_hang_and_a_fault_each_cost_their_own_row():
    variants = [
        "vendor",
        pk.register(pk.Polar, "crashes while timed", after(25, segfault)),
        pk.register(pk.Polar, "hangs", after(0, hang_holding_the_interpreter)),
        pk.register(pk.Polar, "faults", after(1, fault)),
        "reference",
    ]
    results = sweep(CASE, variants, effort=pk.Effort(min_rounds=20, max_rounds=20, timeout_s=5))
    assert results["status"].tolist() == ["ok", "failed", "failed", "failed", "ok"]
    _, crash, hang, faulted, _ = results["reason"]
    assert results["reason_code"].tolist() == ["", "crashed", "timed_out", "device_fault", ""]
    assert "SIGSEGV" in crash
    assert "writing past the tile" in crash
    assert "no answer in 5 s" in hang
    assert faulted.endswith("RuntimeError: aicore error; it faulted the device")
    assert pk.compare(results)["pairs"].tolist() == [20, 0, 0, 0, 20]


def test_a_crash_in_a_capture_leaves_the_others_their_kernels():
    def crash_when_profiled(abs, angle):
        return os._exit(3) if torch.autograd._profiler_enabled() else torch.polar(abs, angle)

    results = sweep(CASE, [pk.register(pk.Polar, "shy", crash_when_profiled), "vendor"], counters="pipe")
    assert "exited with status 3" in results["reason"][0]
    assert results["kernels"][1] == ("aten::polar",)


def test_each_sweep_has_one_new_worker_and_what_it_prints_is_shown(tmp_path, capsys):
    pk.register(pk.Polar, "logged", logging_to(tmp_path / "pids"))
    pk.register(pk.Polar, "raises", lambda abs, angle: print("a clue") or 1 / 0)
    for _ in range(2):
        sweep(CASES, ["logged", "raises"])
    pids = set(map(int, (tmp_path / "pids").read_text().split()))
    assert len(pids - {os.getpid()}) == 2
    assert all(map(has_ended, pids))
    assert "a clue" in capsys.readouterr().err


def test_what_a_worker_prints_is_cut_and_its_last_line_still_explains_a_crash(capsys):
    def loud(abs, angle):
        print("x" * 2**24, "\nthe last line", flush=True)
        os.abort()

    assert sweep(CASE, pk.register(pk.Polar, "loud", loud))["reason"].item().endswith("the last line")
    shown = capsys.readouterr().err
    assert len(shown) < SHOWN_BYTES + 100
    assert shown.count("output was cut") == 1


def test_a_worker_uses_the_callers_thread_count():
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(before + 1)
        assert sweep(CASE, "vendor")["torch_threads"][0] == before + 1
    finally:
        torch.set_num_threads(before)


def test_what_cannot_be_sent_is_a_row_that_says_what_to_do():
    jobs = queue.SimpleQueue()
    pk.register(pk.Polar, "queued", lambda abs, angle: jobs and torch.polar(abs, angle))
    results = sweep(CASE, ["queued", "vendor"])
    assert results["reason_code"].tolist() == ["not_copied", ""]
    assert re.search("SimpleQueue.*isolate=False", results["reason"][0])
    assert sweep(CASE, "queued", isolate=False)["status"][0] == "ok"


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16, torch.bfloat16, torch.complex64])
def test_a_tensor_travels_with_its_dtype_strides_and_identity(dtype):
    tensor = torch.arange(24).reshape(4, 6).to(dtype)[1:, ::2].T
    pair, expected = [tensor, tensor], checksum(tensor)

    def kernel(abs, angle):
        assert pair[0] is pair[1]
        assert checksum(pair[0]) == expected
        return torch.polar(abs, angle)

    assert sweep(CASE, pk.register(pk.Polar, "mine", kernel))["reason"].item() == ""


def package(folder):
    (folder / "op_api/lib").mkdir(parents=True)
    (folder / "op_api/lib/libcust_opapi.so").write_bytes(b"first build")
    return folder


def test_an_env_has_its_own_worker_in_the_same_rounds_and_a_rebuilt_package_is_measured_again(tmp_path):
    log, built = tmp_path / "calls", package(tmp_path / "simd_math")
    env = {"ASCEND_CUSTOM_OPP_PATH": built, "TOKEN": "a-secret"}
    library_path = str(built / "op_api/lib")

    def note(abs):
        return f"{os.environ.get('TOKEN')},{library_path in os.environ.get('LD_LIBRARY_PATH', '')}"

    pk.register(pk.Polar, "logged", logging_to(log, note))
    options = {
        "variants": ["logged", pk.Variant("logged", env=env)],
        "store": tmp_path / "run.jsonl",
        "reuse": True,
    }
    first = sweep(cache="cold", **options)
    turns = [call for call, _ in itertools.groupby(log.read_text().split())]
    assert set(turns) == {"None,False", "a-secret,True"}
    assert len(turns) > 8
    assert pk.compare(first)["pairs"].tolist() == [8, 8]
    assert "a-secret" not in options["store"].read_text()
    assert sweep(cache="cold", **options)["run"][0] == first["run"][0]
    (built / "op_api/lib/libcust_opapi.so").write_bytes(b"other build")
    assert sweep(cache="cold", **options)["run"][0] != first["run"][0]


@pytest.mark.parametrize("path", ["{}/typo", "{}", "{}/real:{}/typo", "{}/real/op_api/lib", ""])
def test_a_path_without_a_package_is_refused(tmp_path, path):
    package(tmp_path / "real")
    variant = pk.Variant("vendor", env={"ASCEND_CUSTOM_OPP_PATH": path.replace("{}", str(tmp_path))})
    with pytest.raises(pk.ContractError, match="built-in operator would run") as caught:
        sweep(CASE, ["vendor", variant])
    assert caught.value.argument == "env"


def test_an_npu_refuses_an_exported_path_without_a_package(tmp_path, monkeypatch):
    (tmp_path / "for_graphs/op_impl").mkdir(parents=True)
    real = f"{package(tmp_path / 'real')}:{tmp_path / 'for_graphs'}:"
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", f"{real}{tmp_path / 'typo'}")
    assert sweep(CASE, "vendor", isolate=False)["status"][0] == "ok"
    monkeypatch.setattr(worker, "find_device", lambda _: type("Npu", (Cpu,), {"kind": "npu"})())
    with pytest.raises(pk.ContractError, match="built-in operator would run") as caught:
        sweep(CASE, "vendor", isolate=False)
    assert (caught.value.argument, caught.value.value) == ("ASCEND_CUSTOM_OPP_PATH", str(tmp_path / "typo"))
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", real)
    assert sweep(CASE, "vendor", isolate=False)["status"][0] == "ok"


def test_a_library_that_torch_npu_would_skip_is_refused(tmp_path, monkeypatch):
    library = package(tmp_path) / "op_api/lib/libcust_opapi.so"
    env = {"ASCEND_CUSTOM_OPP_PATH": str(tmp_path)}
    if os.getuid() == 0:
        os.chown(library, 12345, -1)
    else:
        monkeypatch.setattr(os, "getuid", lambda: 0)
    with pytest.raises(pk.ContractError, match="belong to you or to root"):
        sweep(CASE, pk.Variant("vendor", env=env))
    monkeypatch.setenv(*env.popitem())
    with pytest.raises(pk.ContractError, match="belong to you or to root"):
        require_exported_packages()
    monkeypatch.setattr(os, "getuid", lambda: library.stat().st_uid)
    require_exported_packages()


def other_python():
    """Return a Python 3 of another minor version, and that version."""
    folders = [*os.get_exec_path(), "/usr/bin"]
    folders += Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv").glob("versions/3.*/bin")
    for minor in sorted(set(range(8, 20)) - {sys.version_info.minor}):
        for program in (Path(folder, f"python3.{minor}") for folder in folders):
            # A shim of pyenv exists even if it cannot run.
            if (
                os.access(program, os.X_OK)
                and not subprocess.run([program, "-V"], capture_output=True).returncode
            ):
                return str(program), minor
    pytest.skip("no Python of another minor version on PATH, in /usr/bin or in pyenv")


def test_a_variant_can_start_a_python_of_another_version():
    """msprof's export runs whichever python3 is on PATH."""
    program, minor = other_python()
    command = [program, "-c", "import json, re, sys; print(sys.version_info.minor)"]

    def starts_python(abs, angle):
        ran = subprocess.run(command, capture_output=True, text=True)
        assert ran.stdout.strip() == str(minor), ran.stderr
        return torch.polar(abs, angle)

    assert sweep(CASE, starts_python, effort=pk.Effort(max_rounds=1), cache="cold")["reason"].item() == ""


@pytest.mark.skipif(not shutil.which("gcc"), reason="no gcc")
def test_a_stored_row_does_not_depend_on_tritons_launcher(tmp_path, monkeypatch):
    build = pytest.importorskip("triton.runtime.build")
    if not hasattr(build, "compile_module_from_src"):
        pytest.skip("this Triton builds its launchers in another way")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    source = """#include <Python.h>
    static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "__triton_launcher", NULL, -1};
    PyMODINIT_FUNC PyInit___triton_launcher(void) { return PyModule_Create(&module); }"""
    reads = Reads()
    try:
        with reads.recording():
            launcher = build.compile_module_from_src(source, "__triton_launcher")
        own_library = shutil.copy(launcher.__file__, tmp_path / "own.so")
        ctypes.CDLL(own_library)
        assert [path for path in reads.digests() if path.startswith(str(tmp_path))] == [str(own_library)]
    finally:
        sys.modules.pop("__triton_launcher", None)


def test_a_worker_that_cannot_start_and_an_env_without_one_are_refused(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('a broken stack')")
    with pytest.raises(pk.ContractError, match=r"exited with status 1, after printing.*a broken stack"):
        sweep(CASE, pk.Variant("vendor", env={"PYTHONPATH": tmp_path}))
    with pytest.raises(pk.ContractError, match="since a variant has an env"):
        sweep(CASE, pk.Variant("vendor", env={"A": "1"}), isolate=False)
    with pytest.raises(pk.ContractError, match="'wall'"):
        sweep(timer="event")


def test_devices_share_a_sweep_by_case(tmp_path):
    def waits_for_the_other_device(abs, angle):
        (tmp_path / f"{os.getpid()}.pid").touch()
        while len(list(tmp_path.glob("*.pid"))) < 2:
            time.sleep(0.01)
        return logged(abs, angle)

    logged = logging_to(tmp_path / "calls", lambda abs: f"{os.getpid()},{len(abs)}")
    variants = [pk.register(pk.Polar, name, waits_for_the_other_device) for name in "ab"]
    second = LocalLauncher("cpu", threading.Lock())
    results = sweep(CASES, variants, device=["cpu", second], store=tmp_path / "run.jsonl")
    assert results["case"].tolist() == [repr(case) for case in CASES for _ in "ab"]
    assert set(results["status"]) == {"ok"}
    assert pk.load(tmp_path / "run.jsonl").equals(results)
    calls = [line.split(",") for line in (tmp_path / "calls").read_text().split()]
    assert len({pid for pid, _ in calls}) == 2
    stretches = [
        own
        for pid in {pid for pid, _ in calls}
        for own, _ in itertools.groupby(rows for by, rows in calls if by == pid)
    ]
    assert sorted(stretches) == list("123456")


SCRIPT = """
import ctypes, os, pathlib, subprocess, sys, torch
import perfkit as pk


def hangs_on_the_third(abs, angle):
    if len(abs) == 3 and not os.path.exists("pids"):
        compiler = subprocess.Popen(["sleep", "1000"])
        pathlib.Path("pids").write_text(f"{os.getpid()} {compiler.pid}")
        ctypes.PyDLL(None).sleep(1000)
    return torch.polar(abs, angle)

cases = [pk.Polar((rows, 8), (8,)) for rows in range(1, 5)]
variants = ["vendor", pk.register(pk.Polar, "mine", hangs_on_the_third)]
try:
    results = pk.sweep(cases, variants, "cpu", "warm", None, *sys.argv[1:], effort=pk.Effort(max_rounds=3))
except KeyboardInterrupt:
    results = pk.last_results()
print(*results["run"].unique())
"""


def interrupted(folder, how, *arguments):
    command = [sys.executable, "script.py", *arguments]
    options = {
        "cwd": folder,
        "text": True,
        "env": os.environ | {"PYTHONPATH": str(Path(pk.__file__).parents[1])},
    }
    # A shell's background job passes on an order to ignore Ctrl-C.
    heed = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    (folder / "script.py").write_text(heed + SCRIPT)
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        wait_until(lambda: (folder / "pids").exists() and (folder / "pids").read_text())
        process.send_signal(how)
        runs = process.communicate()[0].split()
    wait_until(lambda: all(has_ended(int(pid)) for pid in (folder / "pids").read_text().split()))
    return runs, lambda: subprocess.check_output(command, **options).split()


def test_after_kill_9_no_worker_is_left_and_the_same_call_resumes(tmp_path):
    _, run_again = interrupted(tmp_path, signal.SIGKILL, "run.jsonl")
    kept = pk.load(tmp_path / "run.jsonl")["run"].unique().tolist()
    runs = run_again()
    assert (len(kept), len(runs), runs[:2]) == (2, 4, kept)


def test_ctrl_c_without_a_store_leaves_the_finished_rows(tmp_path):
    assert len(interrupted(tmp_path, signal.SIGINT)[0]) == 2


CELLS = """
import ctypes, dataclasses, enum, functools, numba, torch, triton
import triton.language as tl
import perfkit as pk

class Order(enum.Enum):
    FORWARD = 1

@dataclasses.dataclass
class Tiling:
    order: Order = None

@functools.cache
def one():
    return 1.0

@numba.njit
def same(value):
    return value

@triton.jit
def inner(x):
    return x

@triton.jit
def outer(pointer, BLOCK: tl.constexpr):
    tl.store(pointer, inner(BLOCK))

def mine(abs, angle, tiling):
    assert tiling.order is Order.FORWARD and "inner(BLOCK)" in outer.src and outer.cache_key
    return torch.polar(abs * same(one()), angle)

pk.register(pk.Polar, "mine", mine, Tiling)
pk.register(pk.Polar, "crash", lambda abs, angle: ctypes.string_at(0))
variants = [pk.Variant("mine", order=Order.FORWARD), "crash"]
case = pk.Polar((9,), (9,))
first, again = (pk.sweep(case, variants, "cpu", store="run.jsonl", reuse=True) for _ in range(2))
assert first["status"].tolist() == ["ok", "failed"], first["reason"].tolist()
first.equals(again)
"""


def test_a_notebooks_own_functions_run_in_a_worker(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELLS)])
    nbformat.write(notebook, tmp_path / "in.ipynb")
    executed = papermill.execute_notebook(
        tmp_path / "in.ipynb",
        None,
        kernel_name="python3",
        language="python",
        cwd=tmp_path,
        progress_bar=False,
    )
    assert executed.cells[-1].outputs[-1].data["text/plain"] == "True"
