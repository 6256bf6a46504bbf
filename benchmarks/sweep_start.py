"""How soon a sweep calls its first kernel: `python -m benchmarks.sweep_start`.

The baseline is a new Python process that imports torch, which is the least that a clean worker would
cost without the fork server.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

import perfkit as pk

REPEATS = 9


def seconds_to_first_call(log: Path) -> float:
    def kernel(abs: torch.Tensor, angle: torch.Tensor) -> torch.Tensor:
        if not log.exists():
            log.write_text(str(time.monotonic()))
        return torch.polar(abs, angle)

    log.unlink(missing_ok=True)
    variant = pk.register(pk.Polar, "mine", kernel)
    start_s = time.monotonic()
    pk.sweep(pk.Polar((256, 64), (64,)), variant, "cpu", effort=pk.Effort(max_rounds=1), progress=False)
    return float(log.read_text()) - start_s


def seconds_to_import_torch() -> float:
    start_s = time.monotonic()
    subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
    return time.monotonic() - start_s


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        first_s, *later_s = (seconds_to_first_call(Path(folder, "log")) for _ in range(1 + REPEATS))
    import_s = median(seconds_to_import_torch() for _ in range(3))
    print(f"first sweep: {first_s:.2f} s")
    print(f"later sweeps: median {median(later_s):.2f} s, worst {max(later_s):.2f} s (target: under 1 s)")
    print(f"a new process that imports torch: {import_s:.2f} s, {import_s / median(later_s):.1f}x as long")


if __name__ == "__main__":
    main()
