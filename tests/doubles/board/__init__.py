"""A stand-in Ascend board, on which the unchanged library runs with `device="npu"`. No time on it is real.

    def test_a_failed_export(board):
        board.set(chip="Ascend910B4", failing_exports=[0])  # See `Settings`. Each test starts from defaults.
        rows = board.run(lambda: pk.sweep(pk.Polar((64,), (64,)), ["vendor", "simd"], "npu"))
        assert board.exports == 2 and "Incorrect schedule" not in board.printed

`board.run(function, *args)` calls the function in another process, which has the stand-in `torch_npu`, and
returns its result or raises its error. The test's own process never imports the stand-in. That process and
its fork servers serve all tests, so undo any patch that the function makes. Sweeps start real workers.

- `board.package("simd", factor=0.5)` returns the folder of an operator package, for ASCEND_CUSTOM_OPP_PATH.
  A process that has it runs the vendor's operators in `factor` times their time. At the log level INFO, the
  runtime's log names the first package that has the operator's kernel, or else CANN.
- `board.python("-m", "perfkit", "selftest", "--device", "npu")` runs a fresh program on the board.
- `board.variables` is the environment for any other program.
- In a kernel, `import torch_npu; torch_npu.run_for(30)` launches a kernel of 30 µs. Its row has no shapes.

Tensors have the device type "npu", with host memory behind them. Each torch operator is one launch, and is
computed by torch's CPU kernel. Settings name a launch as torch does, without a final `_`: "neg", "polar",
"npu_lightning_indexer", or for Triton "polar_simd". A launch takes `kernel_us[name]`, or else 2 µs plus the
time of its bytes and flops. Of perfkit, only the call into Triton is replaced, so tilings and refusals apply.

The vendor's five operators take their blocks from the stream's core limit when they are launched or captured
in a graph, as upstream's tilings do. Their time grows with the square root of the cores that they lose.

A launch is queued at the host's time, and starts when its stream is free. This host is slow and shared, so
that time is simulated too: it advances by `launch_us` for each launch or event, by each `time.sleep`, and by
waiting for the device or an export. Python's own CPU time counts only with `counts_python`. Between two
readings, `time.perf_counter` gives that time if the process used the board, and otherwise the real time. So
events, end-to-end times and verdicts do not depend on the machine's load.

`site/` has `torch_npu`, written from the source of its 2.13.0 wheel, `cann_ops_transformer`, written from
its documented signatures, and `msprof`. The tables' headers, cells and noise come from the real captures in
`shared/profiles`.
"""

import io
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import cloudpickle
import torch

SITE = Path(__file__).parent / "site"
KERNELS = "op_impl/ai_core/tbe/kernel/ascend950"
ROOT = Path(__file__).parents[3]
IS_SUPPORTED = hasattr(torch._C, "_acc")
"""Older releases of torch cannot have a device that is written in Python."""


@dataclass(frozen=True)
class Settings:
    """A process reads these when it opens the board, and at each capture. Captures count from 0."""

    chip: str = "Ascend950PR_9589"
    free_bytes: int = 30 * 2**30
    seed: int = 0

    kernel_us: dict[str, float] = field(default_factory=dict)
    noise: float = 1.0
    """How much of the real kernels' scatter a time gets. With 0, times are exact."""
    drift: float = 0.0
    """The standard deviation of a random factor that all times of one capture share."""
    package_factors: dict[str, float] = field(default_factory=dict)
    """`Board.package` fills this in."""
    cache_speedup: float = 3.0
    """How much faster bytes move if they are still in L2."""
    launch_us: float = 20.0
    counts_python: bool = False

    export_s: float = 0.0
    failing_exports: list[int] | bool = False
    """The captures whose export fails, or True for all."""
    lost_launches: dict[int, int] = field(default_factory=dict)
    """How many first launches these captures lose. Any other loses 0, 1 or 2 at random."""
    has_shapes: bool = True
    """False leaves out the columns of shapes and types."""
    dropped: list[str] = field(default_factory=list)
    """Launches that get no row."""
    shapeless: list[str] = field(default_factory=list)
    """Launches whose shapes are N/A. Those of Triton always have N/A shapes, or else junk dtypes."""
    overlapping: list[str] = field(default_factory=list)
    """Launches that become three rows on three streams. Their union is the launch's time."""
    ignoring_limits: list[str] = field(default_factory=list)
    """Launches that use the whole chip under any core limit."""
    copy_after_in_place: str = ""
    """What follows each in-place operator: "kernel" for a TensorMove row, or "task" for an SDMA task."""


class Board:
    def __init__(self, folder: Path, profiles: Path, timeout_s: float | None = 900) -> None:
        self._folder, self._profiles, self._timeout_s = folder, profiles, timeout_s
        self._caller: subprocess.Popen[bytes] | None = None
        self.printed = ""
        """What the last `run` wrote to stdout and stderr."""
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        self.variables |= {
            "STAND_IN_BOARD": str(folder),
            "PYTHONPATH": os.pathsep.join(map(str, [SITE, ROOT])),
            "PATH": os.pathsep.join(
                map(str, [SITE / "bin", Path(sys.executable).parent, *os.get_exec_path()])
            ),
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
            # Two boards are two devices, so their sweeps need not take turns.
            "PERFKIT_LOCK_DIR": str(folder),
            "PERFKIT_BUILD_DIR": str(folder / "builds"),
            "OMP_NUM_THREADS": "1",
            "MPLBACKEND": "agg",
        }
        self.reset()

    def reset(self) -> None:
        """Go back to the default settings, and count captures and exports from 0."""
        for name in ("opened", "captures", "exports"):
            (self._folder / f"{name}.log").write_text("")
        self.settings = Settings()
        self.set()

    def set(self, **changes: Any) -> None:
        self.settings = replace(self.settings, **changes)
        settings = asdict(self.settings) | {"profiles": str(self._profiles)}
        (self._folder / "settings.json").write_text(json.dumps(settings))

    @property
    def exports(self) -> int:
        """How often any process has run msprof's export since the reset, with or without success."""
        return len((self._folder / "exports.log").read_text().splitlines())

    def package(self, name: str, factor: float = 1.0, kernel: str = "polar") -> str:
        folder = self._folder / "vendors" / f"{name}_math"
        (folder / "op_api/lib").mkdir(parents=True, exist_ok=True)
        (folder / "op_api/lib/libcust_opapi.so").write_text(name)
        (folder / KERNELS / kernel).mkdir(parents=True, exist_ok=True)
        (folder / KERNELS / kernel / "kernel.o").write_text(name)
        self.set(package_factors=self.settings.package_factors | {str(folder): factor})
        return str(folder)

    def python(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, env=self.variables, capture_output=True, text=True, timeout=self._timeout_s
        )

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._caller is None:
            self._start()
        output = self._folder / "printed.log"
        output.write_text("")
        request = _pickled_with_its_code(function, args, kwargs)
        try:
            self._connection.send_bytes(request)
            if not self._connection.poll(self._timeout_s):
                raise TimeoutError("the board did not answer")
            reply = self._connection.recv_bytes()
        except BaseException:
            self.close()
            raise
        finally:
            self.printed = output.read_text(errors="replace")
            print(self.printed, end="")
        result, error, trace = pickle.loads(reply)
        if error is not None:
            raise error from RuntimeError(f"on the board:\n{trace}")
        return result

    def close(self) -> None:
        if self._caller is not None:
            self._connection.close()
            self._caller.kill()
            self._caller.wait()
            self._caller = None

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs, (self._folder / "printed.log").open("a") as output:
            self._caller = subprocess.Popen(
                [sys.executable, "-uc", f"from torch_npu.caller import serve; serve({theirs.fileno()})"],
                env=self.variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
            )


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        # cloudpickle takes `torch.ops` along if a function names `torch` and `pk.ops`, and cannot pickle it.
        return (getattr, (torch, "ops")) if value is torch.ops else super().reducer_override(value)


def _pickled_with_its_code(function: Callable[..., Any], *arguments: object) -> bytes:
    """Send a test's functions by value, as if they were defined in a notebook."""
    name, file = getattr(function, "__module__", ""), io.BytesIO()
    with ExitStack() as undoing:
        if name.startswith(("tests.", "test_", "benchmarks.")):
            cloudpickle.register_pickle_by_value(sys.modules[name])
            undoing.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        _Pickler(file).dump((function, *arguments))
    return file.getvalue()
