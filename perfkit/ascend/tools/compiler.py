"""Running Huawei's compiler on one launch, reading its log, and caching the verdict."""

import hashlib
import json
import os
import re
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from perfkit.ascend.tools import toolchain
from perfkit.ascend.tools.process import run_logged
from perfkit.chips import Chip, Family
from perfkit.devices.logs import cause
from perfkit.errors import ToolchainError
from perfkit.files import replace_file
from perfkit.kernels.triton.counts import COUNTS
from perfkit.kernels.triton.target import Step

_LOWER = Path(__file__).with_name("lower.py")
_PACKAGE = Path(__file__).parents[2]
_SOURCES = (
    Path(__file__),
    _LOWER,
    _PACKAGE / "kernels/triton/counts.py",
    *sorted(_PACKAGE.rglob("triton_kernel.py")),
)
# The compiler sometimes crashes on a kernel that it usually accepts. So a crash counts only if it repeats.
_CRASH = r"Assertion|include the crash backtrace"
_ATTEMPTS = 3
_BUFFERS = {
    "ub": "unified buffer",
    "cbuf": "L1 buffer",
    "cc": "L0C buffer",
    "ca": "L0A buffer",
    "cb": "L0B buffer",
}
# Triton compiles a kernel again only for an integer that is 1, a multiple of this, or beyond 32 bits.
_ALIGNMENT = 16


@dataclass(frozen=True)
class Compiled:
    """One kernel's verdict. `reason` is empty if it passed."""

    kernel: str
    reason: str = ""
    needed_bytes: int | None = None
    available_bytes: int | None = None
    ub_bytes: int | None = None
    """The planned use of the unified buffer. Only the 950's compiler reports it."""
    scalar_loops: int = 0
    """Operations that became a loop over rows or elements, as a gather from memory must."""

    def __str__(self) -> str:
        if self.reason:
            return f"{self.kernel}: {self.reason}"
        uses = "" if self.ub_bytes is None else f"{self.ub_bytes:,} bytes of unified buffer, "
        return f"{self.kernel}: {uses}{self.scalar_loops} scalar loop(s)"


def describe(step: Step, chip: Chip) -> str:
    """Return a launch as JSON. It has only what affects the compiled code, so shapes share a verdict."""

    def simplified(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return {
                "dtype": str(value.dtype),
                "address": value.storage_offset() * value.itemsize % _ALIGNMENT,
            }
        if isinstance(value, float):
            return 1.0
        if name.isupper() or value is None or (value == 1 and name not in COUNTS):
            return value
        is_aligned = value % _ALIGNMENT == 0 and name not in COUNTS
        small = _ALIGNMENT if is_aligned else 3
        return small + 2**32 if value >= 2**31 else small

    arguments = {name: simplified(name, value) for name, value in step.arguments.items()}
    target = {"soc": chip.name, "is_950": chip.family == Family.ASCEND_950}
    return json.dumps({"kernel": step.kernel, "arguments": arguments, "options": step.options, **target})


def compile_launch(launch: str, timeout_s: float) -> Compiled:
    """Return the verdict on a launch from `describe`. The compiler runs only if none is cached."""
    if not toolchain.is_installed():
        raise ToolchainError("Huawei's compiler is not installed: run `perfkit toolchain install` (700 MB)")
    key = hashlib.sha256(b"".join([launch.encode(), *map(Path.read_bytes, _SOURCES)])).hexdigest()
    cache_file = toolchain.folder() / f"verdicts/{key}.json"
    kernel = json.loads(launch)["kernel"].split(".")[-1]
    if cache_file.exists():
        return Compiled(**json.loads(cache_file.read_text()))
    with suppress(OSError):
        cache_file.parent.mkdir(exist_ok=True)
    # Prefer the cache folder, since the compiler runs a script there and /tmp may forbid that.
    is_writable = os.access(cache_file.parent, os.W_OK | os.X_OK)
    with tempfile.TemporaryDirectory(dir=cache_file.parent if is_writable else None) as name:
        folder = Path(name)
        (folder / "launch.json").write_text(launch)
        # The user's variables could swap in their own Triton, or switch it to its interpreter.
        env = {"PYTHONPATH": str(toolchain.folder() / "wheels"), "HOME": name, "TMPDIR": name}
        command = [sys.executable, "-S", str(_LOWER)]
        for _ in range(_ATTEMPTS):
            status, log = run_logged(command, folder / "log", timeout_s, cwd=folder, env=env)
            if not (status and re.search(_CRASH, log)):
                break
        if status is None:
            raise ToolchainError(
                f"Huawei's compiler was stopped on {kernel} at the timeout of {timeout_s:g} s"
            )
        compiled = _verdict(kernel, status, log.replace(name, ""), folder)
    with suppress(OSError):
        replace_file(cache_file, json.dumps(asdict(compiled)).encode())
    return compiled


def _verdict(kernel: str, status: int, log: str, folder: Path) -> Compiled:
    if status == 0 and (folder / "planned.mlir").exists():
        sizes_bytes = [int(bits) // 8 for bits in re.findall(r"Allocated UB size = (\d+) bits", log)]
        # The front end marks the accesses that it unrolls. The back end adds loops of its own, as for cumsum.
        marked = (folder / "lowered.mlir").read_text().count("ExtractedLoadOrStore")
        looped = re.findall(r"memref\.store .*\[.*%arg\d+.*<ub>", (folder / "planned.mlir").read_text())
        return Compiled(
            kernel, ub_bytes=max(sizes_bytes, default=None), scalar_loops=max(marked, len(looped))
        )
    if overflows := re.findall(r"(\w+) overflow, requires (\d+) bits while (\d+) bits available", log):
        buffer, *sizes_bits = overflows[-1]
        needed_bytes, available_bytes = (int(bits) // 8 for bits in sizes_bits)
        buffer_name = _BUFFERS.get(buffer, buffer)
        reason = f"needs {needed_bytes:,} bytes of {buffer_name}, and {available_bytes:,} are available"
        return Compiled(kernel, reason, needed_bytes, available_bytes)
    if errors := re.findall(r"(?:error:|LLVM ERROR:|Assertion|Unknown command line) .*", log):
        return Compiled(kernel, f"the compiler says {'; '.join(dict.fromkeys(errors))[:400]}")
    if "Failed to run BiShengIR pipeline" in log:
        return Compiled(kernel, "the compiler fails with no reason, as on 950 it does for an oversize tile")
    if "include the crash backtrace" in log:
        return Compiled(kernel, "the compiler crashes with no reason; try a smaller tile")
    # The compiler was killed or its install is broken. That says nothing of the kernel, so it is not cached.
    raise ToolchainError(f"Huawei's compiler ended with status {status} on {kernel}. {cause(log)}")
