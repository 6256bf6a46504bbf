"""Prints what Huawei's compiler makes of the Triton kernels, beside the targets. These are counts, not times.

With `--before COMMIT`, it first prints the same for the library as it was at that commit.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.triton_counts import attention, indexer, polar

SOCS = "Ascend910B4", "Ascend950PR_9589"


def print_counts() -> None:
    for soc in SOCS:
        for kernel in (attention, indexer, polar):
            print(f"{kernel.__name__.rpartition('.')[2]}, {soc}")
            for what, value, target, is_met in kernel.counts(soc):
                shown = f"{value:.3g}" if isinstance(value, float) and value < 1000 else str(value)
                verdict = f"target {target}: {'met' if is_met else 'MISSED'}" if target else ""
                print(f"  {what:<72}{shown:>8}  {verdict}", flush=True)


def print_counts_at(commit: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "library.tar")
        subprocess.run(["git", "archive", f"--output={archive}", commit, "perfkit"], check=True)
        shutil.unpack_archive(archive, folder)
        shutil.copytree(Path(__file__).parents[1], Path(folder, "benchmarks"))
        subprocess.run([sys.executable, "-m", "benchmarks.triton_counts"], cwd=folder, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--before", metavar="COMMIT")
    if commit := parser.parse_args().before:
        print(f"Before, at {commit}", flush=True)
        print_counts_at(commit)
        print("Now")
    print_counts()
