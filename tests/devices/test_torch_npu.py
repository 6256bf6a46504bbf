"""perfkit against the real torch_npu wheel, loaded with empty stand-ins for CANN's libraries."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

WHEEL = Path(sys.prefix, "npu-wheel")


def build_libraries(folder):
    """torch_npu binds every CANN symbol at load, so each must exist. They all report failure."""
    binaries = [*WHEEL.glob("torch_npu/_C*.so"), *WHEEL.glob("torch_npu/lib/*.so")]
    undefined = subprocess.check_output(["nm", "-D", "--undefined-only", *binaries], text=True)
    names = sorted(set(re.findall(r" U ((?:acl|Hccl|rt[A-Z]|Msprof)\w*)", undefined)))
    returns_text = {"aclGetRecentErrMsg", "aclrtGetSocName"}
    source = "".join(f"long {name}(void) {{ return {int(name not in returns_text)}; }}\n" for name in names)
    for library in ("ascendcl", "hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel"):
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / f"lib{library}.so"]
        subprocess.run(command, input=source if library == "ascendcl" else "", text=True, check=True)


def test_profiler_and_operator_calls_bind(tmp_path):
    if not WHEEL.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "no torch_npu wheel: `make test` fetches it into .venv"
        )
    build_libraries(tmp_path)
    paths = {"PYTHONPATH": str(WHEEL), "LD_LIBRARY_PATH": str(tmp_path), "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    script = Path(__file__).parents[1] / "doubles/bind_torch_npu.py"
    run = subprocess.run(
        [sys.executable, script, tmp_path], env=os.environ | paths, capture_output=True, text=True
    )
    assert "bound" in run.stdout, run.stderr
