"""The cost of the result check, as a ratio to that of an earlier version of perfkit.

Usage: `python -m benchmarks.result_check [CHECKOUT]`. Without a checkout, it takes version 0.1.0 from git.

Each version runs in a process of its own, and they take turns. One measurement loads a case, which makes
its inputs, and checks each built-in variant twice, as a sweep does. The time of the references is included.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import perfkit as pk
from perfkit.devices import find_device

ROOT = Path(__file__).parents[1]
RELEASE = "0033cff"
ROUNDS = 3
TARGET = 2

SPARSE, POLAR = ("reference", "tiled"), ("reference", "vendor", "simd", "simt")
CASES: dict[str, tuple[pk.Case, tuple[str, ...]]] = {
    "Indexer decode": (pk.Indexer(batch=16, kv_len=16384), SPARSE),
    "Indexer decode, int8": (pk.Indexer(batch=16, kv_len=16384, quant="int8"), SPARSE),
    "Indexer prefill": (pk.Indexer(q_len=512, kv_len=4096), SPARSE),
    "Attention decode": (pk.SparseAttention(batch=8, kv_len=8192), SPARSE),
    "Attention decode, 64 requests": (pk.SparseAttention(batch=64, kv_len=2048), SPARSE),
    "Attention prefill": (pk.SparseAttention(q_len=256, kv_len=4096, heads=16), SPARSE),
    "Pipeline decode": (pk.Pipeline(batch=8, kv_len=8192), SPARSE),
    "Polar, equal shapes": (pk.Polar((2**24,), (2**24,), preallocate=True), POLAR),
    "Polar, broadcast": (pk.Polar((4096, 4096), (4096,)), POLAR),
}


def load(case: pk.Case) -> Callable[[str, Callable[..., Any]], None]:
    """Load a case with the version that this process has imported.

    Returns a function that checks a variant twice, and calls it through a given wrapper.
    """
    # In version 0.1.0 the check takes a launch, and looks for changed inputs once, in a step of its own.
    is_first_version = Path(pk.__file__).with_name("bench").joinpath("worker.py").exists()
    if is_first_version:
        find_kernel = import_module("perfkit.kernels").find_kernel
        loaded_case = import_module("perfkit.bench.worker")._LoadedCase
        settings = import_module("perfkit.bench.settings")
    else:
        find_kernel = import_module("perfkit.core.registry").find_kernel
        loaded_case = import_module("perfkit.workers.checking").LoadedCase
        settings = import_module("perfkit.workers.settings")
    defaults = settings.checked_settings("sweep", "cold", None, None, None, 0, None)
    loaded = loaded_case(case, find_device("cpu"), defaults)

    def check_twice(name: str, wrapper: Callable[..., Any]) -> None:
        launch = find_kernel(type(case), name, "cpu", case.op).launch(
            pk.Variant(name), case.op, loaded.inputs
        )
        function = partial(wrapper, launch.function)
        for _ in range(2):
            loaded.check(launch._replace(function=function) if is_first_version else function)
        if is_first_version:
            loaded.changed_inputs()

    return check_twice


def measure(case: pk.Case, variants: tuple[str, ...]) -> tuple[float, float]:
    """Return the seconds that loading and checking take, with and without the calls of the kernels."""
    calls_s = []

    def call(function: Callable[..., Any], **inputs: Any) -> Any:
        call_start_s = time.perf_counter()
        result = function(**inputs)
        calls_s.append(time.perf_counter() - call_start_s)
        return result

    start_s = time.perf_counter()
    check_twice = load(case)
    for name in variants:
        check_twice(name, call)
    total_s = time.perf_counter() - start_s
    return total_s, total_s - sum(calls_s)


def serve() -> None:
    """Measure each case whose name arrives on standard input."""
    # Numba compiles or loads its kernels here, outside the measurements.
    measure(pk.Polar((256, 256), (256,)), POLAR)
    for quant in (None, "int8"):
        measure(pk.Pipeline(kv_len=256, quant=quant), SPARSE)
    print("ready", flush=True)
    for line in sys.stdin:
        print(json.dumps(measure(*CASES[line.strip()])), flush=True)


def start(checkout: Path, numba_cache: Path) -> subprocess.Popen[str]:
    env = os.environ | {"PYTHONPATH": str(checkout), "NUMBA_CACHE_DIR": str(numba_cache)}
    command = [sys.executable, __file__, "--serve"]
    return subprocess.Popen(command, env=env, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def ask(process: subprocess.Popen[str], name: str) -> list[float]:
    assert process.stdin and process.stdout
    # The other process's threads spin for a while after their work.
    time.sleep(0.1)
    print(name, file=process.stdin, flush=True)
    return list(json.loads(process.stdout.readline()))


def compare(earlier: Path, folder: Path) -> None:
    with start(earlier, folder / "earlier") as old, start(ROOT, folder / "current") as new:
        for process in (old, new):
            assert process.stdout and process.stdout.readline(), "a version could not start"
        print(f"{'':<32}{'earlier':>9}{'now':>9}{'ratio':>8}{'without the kernels':>21}")
        for name in CASES:
            pairs = [(ask(old, name), ask(new, name)) for _ in range(ROUNDS)]
            old_s, new_s = (statistics.median(pair[side][0] for pair in pairs) for side in (0, 1))
            ratio, ratio_without_kernels = (
                statistics.median(now[part] / before[part] for before, now in pairs) for part in (0, 1)
            )
            verdict = f"target at most {TARGET}: {'met' if ratio <= TARGET else 'MISSED'}"
            print(
                f"{name:<32}{old_s:7.2f} s{new_s:7.2f} s{ratio:8.2f}{ratio_without_kernels:21.2f}  {verdict}",
                flush=True,
            )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        earlier = Path(sys.argv[1] if sys.argv[1:] else folder).resolve()
        if not sys.argv[1:]:
            archive = subprocess.check_output(["git", "archive", RELEASE, "perfkit"], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        if not (earlier / "perfkit").is_dir():
            sys.exit(f"{earlier} is not a checkout of perfkit")
        compare(earlier, Path(folder))


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        serve()
    else:
        main()
