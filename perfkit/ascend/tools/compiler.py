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

from perfkit.ascend.tools import toolchain
from perfkit.ascend.tools.loop_steps import LoopStep, loop_steps
from perfkit.ascend.tools.process import run_logged
from perfkit.ascend.tools.triton_source import OP
from perfkit.devices.logs import cause
from perfkit.errors import Refused, ToolchainError
from perfkit.files import replace_file

_LOWER = Path(__file__).with_name("lower.py")
_PACKAGE = Path(__file__).parents[2]
_SOURCES = (
    Path(__file__),
    _LOWER,
    _LOWER.with_name("loop_steps.py"),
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
_PRINTED_IR = re.compile(r"^// -+// IR Dump.*?^}[^\n]*", re.MULTILINE | re.DOTALL)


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

    loops: tuple[LoopStep, ...] = ()
    """What one step of each loop does on each kind of core. A SIMT kernel has no such counts."""
    both_vector_cores: bool | None = None
    """Whether both vector cores of a cube core share the work. None unless it uses both kinds of core."""
    config: str = ""
    """The configuration, for a kernel under `triton.autotune`."""
    ignored_options: tuple[str, ...] = ()
    """Launch options that were given, and that this compiler does nothing with."""

    def __str__(self) -> str:
        name = f"{self.kernel}[{self.config}]" if self.config else self.kernel
        if self.reason:
            return f"{name}: {self.reason}"
        facts = [] if self.ub_bytes is None else [f"{self.ub_bytes:,} bytes of unified buffer"]
        facts.append(f"{self.scalar_loops} scalar loop(s)")
        if self.both_vector_cores is not None:
            facts.append(
                "both vector cores work" if self.both_vector_cores else "one of two vector cores works"
            )
        if self.ignored_options:
            facts.append(f"no effect of {' or '.join(self.ignored_options)}")
        return f"{name}: {', '.join(facts)}"


def compile_launch(launch: str, timeout_s: float) -> Compiled:
    """Return the verdict on a launch, given as the JSON that `lower.py` reads. Verdicts are cached."""
    if not toolchain.is_installed():
        raise ToolchainError("Huawei's compiler is not installed: run `perfkit toolchain install` (700 MB)")
    key = hashlib.sha256(b"".join([launch.encode(), *map(Path.read_bytes, _SOURCES)])).hexdigest()
    cache_file = toolchain.folder() / f"verdicts/{key}.json"
    described = json.loads(launch)
    kernel = described["name"]
    if cache_file.exists():
        fields = json.loads(cache_file.read_text())
        loops = tuple(map(LoopStep.from_json, fields["loops"]))
        return Compiled(**fields | {"loops": loops, "ignored_options": ()})
    with suppress(OSError):
        cache_file.parent.mkdir(exist_ok=True)
    # Prefer the cache folder, since the compiler runs a script there and /tmp may forbid that.
    is_writable = os.access(cache_file.parent, os.W_OK | os.X_OK)
    with tempfile.TemporaryDirectory(dir=cache_file.parent if is_writable else None) as name:
        folder = Path(name)
        (folder / "launch.json").write_text(launch)
        # The user's variables could swap in their own Triton, or switch it to its interpreter.
        env = {"PYTHONPATH": str(toolchain.folder() / "wheels"), "HOME": name, "TMPDIR": name}
        # Source lines in the IR tell the source's loops from those that the compiler makes.
        env |= described["env"] | {"TRITON_DISABLE_LINE_INFO": "0"}
        command = [sys.executable, "-S", str(_LOWER)]
        for _ in range(_ATTEMPTS):
            status, log = run_logged(command, folder / "log", timeout_s, cwd=folder, env=env)
            if not (status and re.search(_CRASH, log)):
                break
        if status is None:
            raise ToolchainError(
                f"Huawei's compiler was stopped on {kernel} at the timeout of {timeout_s:g} s"
            )
        compiled = _verdict(kernel, status, log, folder)
    with suppress(OSError):
        replace_file(cache_file, json.dumps(asdict(compiled)).encode())
    return compiled


def _verdict(kernel: str, status: int, log: str, folder: Path) -> Compiled:
    printed = _PRINTED_IR.findall(log)
    log = _PRINTED_IR.sub("", log).replace(str(folder), "")
    if status == 0 and (folder / "planned.mlir").exists():
        sizes_bytes = [int(bits) // 8 for bits in re.findall(r"Allocated UB size = (\d+) bits", log)]
        # The front end marks the accesses that it unrolls. The back end adds loops of its own, as for cumsum.
        marked = (folder / "lowered.mlir").read_text().count("ExtractedLoadOrStore")
        looped = re.findall(r"memref\.store .*\[.*%arg\d+.*<ub>", (folder / "planned.mlir").read_text())
        loops, both_vector_cores = loop_steps(printed[-1] if printed else "")
        return Compiled(
            kernel,
            ub_bytes=max(sizes_bytes, default=None),
            scalar_loops=max(marked, len(looped)),
            loops=loops,
            both_vector_cores=both_vector_cores,
        )
    if lacking := re.search(r"^lacking: (.*)|(Unknown command line argument \S+)", log, re.MULTILINE):
        reason = f"{kernel} was not checked, because it uses something that triton-ascend 3.2.0 lacks"
        raise Refused(OP, f"{reason}: {lacking[1] or lacking[2]}")
    if overflows := re.findall(r"(\w+) overflow, requires (\d+) bits while (\d+) bits available", log):
        buffer, *sizes_bits = overflows[-1]
        needed_bytes, available_bytes = (int(bits) // 8 for bits in sizes_bits)
        buffer_name = _BUFFERS.get(buffer, buffer)
        reason = f"needs {needed_bytes:,} bytes of {buffer_name}, and {available_bytes:,} are available"
        return Compiled(kernel, reason, needed_bytes, available_bytes)
    if errors := re.findall(r"(?:error:|LLVM ERROR:|Assertion) .*", log):
        return Compiled(kernel, f"the compiler says {'; '.join(dict.fromkeys(errors))[:400]}")
    if "Failed to run BiShengIR pipeline" in log:
        return Compiled(kernel, "the compiler fails with no reason, as on 950 it does for an oversize tile")
    if "include the crash backtrace" in log:
        return Compiled(kernel, "the compiler crashes with no reason; try a smaller tile")
    # The compiler was killed or its install is broken. That says nothing of the kernel, so it is not cached.
    raise ToolchainError(f"Huawei's compiler ended with status {status} on {kernel}. {cause(log)}")
