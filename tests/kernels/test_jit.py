"""The disk cache of the CPU kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import perfkit
from perfkit.kernels.cpu import jit
from perfkit.operators.attention import cpu_gather as attention_gather
from perfkit.operators.polar import cpu_simd as polar_simd
from perfkit.operators.polar import cpu_trig as trig
from perfkit.operators.polar import cpu_vectors

PROGRAM = """
import sys, pathlib, numpy as np
from perfkit.operators.polar.cpu_trig import rotate
if len(sys.argv) > 1:
    path = pathlib.Path("perfkit/kernels/cpu/emit.py")
    call = "builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)"
    edited = f"result_type({sys.argv[1]}) if 'fma' in name else {call}"
    path.write_text(path.read_text().replace(call, edited))
pairs = np.empty(2, np.float32)
rotate(np.ones(1, np.float32), np.zeros(1, np.float32), pairs, False)
print(pairs[0], "loaded" if rotate.stats.cache_hits else "compiled")
"""


@pytest.fixture
def run(tmp_path):
    """Runs a kernel from a copy of the package, with a home that cannot be written."""
    shutil.copytree(
        Path(perfkit.__file__).parent,
        tmp_path / "perfkit",
        ignore=shutil.ignore_patterns("__pycache__", "suite"),
    )
    (tmp_path / "home").touch()
    env = {
        name: value for name, value in os.environ.items() if not name.endswith(("CACHE_DIR", "CACHE_HOME"))
    }
    env["HOME"] = str(tmp_path / "home")

    def run(*edit):
        command = [sys.executable, "-c", PROGRAM, *edit]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).strip()

    return run


def test_an_edit_of_a_helper_counts_from_the_next_import(run):
    assert run("7.0") == "1.0 compiled"
    assert run() == "7.0 compiled"
    assert run() == "7.0 loaded"


def test_a_kernel_runs_with_no_folder_to_cache_in(run, tmp_path):
    # A file stands in for a read-only folder, since root ignores permissions.
    (tmp_path / "perfkit/operators/polar/__pycache__").touch()
    assert run() == "1.0 compiled"


@pytest.mark.parametrize(
    ("kernel", "owner", "name", "value"),
    [
        (attention_gather._unpack, attention_gather, "SCALE_GROUP", 64),
        (polar_simd._run_tiles, trig, "_SINE", (np.float32(0),) * 3),
        (polar_simd._run_tiles, cpu_vectors.copy_vector, "_defn", cpu_vectors.fill_vector._defn),
        (polar_simd._run_tiles, trig._Steps, "write", trig._Steps.reduce),
        (polar_simd._run_tiles, trig.rotate, "targetoptions", {"fastmath": True}),
    ],
)
def test_the_digest_follows_what_a_kernel_uses(monkeypatch, kernel, owner, name, value):
    def in_a_new_process():
        monkeypatch.setattr(jit, "_FIRST_DIGESTS", {})
        return jit._digest(kernel.py_func, ())

    before = in_a_new_process()
    assert in_a_new_process() == before
    monkeypatch.setattr(owner, name, value)
    changed_after_compiling = jit._digest(kernel.py_func, ())
    assert len({before, changed_after_compiling, in_a_new_process()}) == 3
