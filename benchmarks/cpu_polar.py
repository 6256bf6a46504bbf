"""Compares polar's CPU kernels with `torch.polar` and with a copy. Every ratio is from paired samples."""

import argparse
import re
import timeit
from functools import partial
from pathlib import Path

import numba
import numpy as np
import torch

import perfkit as pk
from benchmarks.ratios import checked_call, paired_us, report
from perfkit.devices import find_device
from perfkit.devices.sampling import copy_call
from perfkit.measure.rounds import time_calls
from perfkit.operators.polar.cpu_trig import rotate

CPU = find_device("cpu")
WORKLOAD = pk.read_cases(Path(__file__).parents[1] / "data/workloads/polar.csv")
EFFORT = pk.Effort(budget_s=1, min_rounds=20)
# One small call is too short for the clock.
CALLS_IN_A_SAMPLE = 200


def small() -> None:
    for preallocate in (False, True):
        print(f"pk.ops.polar, 256 elements, warm, {'with' if preallocate else 'without'} out=")
        case = pk.Polar((256,), (256,), preallocate=preallocate)
        inputs = case.inputs()
        case.check(inputs, pk.ops.polar(**inputs))
        arguments = "abs, angle, out=out" if preallocate else "abs, angle"
        timers = {
            name: timeit.Timer(f"polar({arguments})", globals=inputs | {"polar": polar})
            for name, polar in (("pk.ops.polar", pk.ops.polar), ("torch.polar", torch.polar))
        }
        calls = {name: partial(timer.timeit, CALLS_IN_A_SAMPLE) for name, timer in timers.items()}
        samples = time_calls(calls, CPU, "warm", EFFORT)
        pairs = min(map(len, samples.values()))
        us = {name: np.array(times[:pairs]) / CALLS_IN_A_SAMPLE for name, times in samples.items()}
        print("  " + ", ".join(f"{name} {np.median(times):.1f} µs" for name, times in us.items()))
        report("time / torch.polar's", us["pk.ops.polar"] / us["torch.polar"], at_most=5)


def large() -> None:
    print("simd polar, 2^24 elements, out= given")
    case = pk.Polar((2**24,), (2**24,), preallocate=True)
    variants = {"simd": "simd", "torch.polar": "vendor", "torch cos and sin": "reference"}
    us = paired_us(
        {name: checked_call(case, variant) for name, variant in variants.items()}
        | {"copy": copy_call(case.bytes, CPU)}
    )
    report("time / copy of the same bytes", us["simd"] / us["copy"], at_most=1.15)
    report("speed-up over torch.polar", us["torch.polar"] / us["simd"])
    report("speed-up over torch cos and sin", us["torch cos and sin"] / us["simd"])

    # Code loaded from Numba's cache has no assembly, so compile it again.
    compiled = numba.njit(rotate.py_func)
    compiled(*(np.zeros(2 * size, np.float32) for size in (1, 1, 2)), False)
    assembly = compiled.inspect_asm(compiled.signatures[0])
    registers = re.findall(r"vfn?m(?:add|sub)\d+ps\b.*%([xyz]mm)|fml[as]\s+v\d+\.(4s)", assembly)
    counts = {name: sum(name in match for match in registers) for name in ("zmm", "ymm", "xmm", "4s")}
    print(f"  vector multiply-adds in the assembly, by register: {counts}")


def patterns() -> None:
    print("simd polar, the largest case of each pattern in data/workloads/polar.csv")
    for name, case in {case.name: case for case in WORKLOAD}.items():
        us = paired_us(
            {"simd": checked_call(case, "simd"), "copy": copy_call(case.bytes, CPU)}, effort=EFFORT
        )
        report(f"{name}: time / copy of the same bytes", us["simd"] / us["copy"], at_most=2)


def main() -> None:
    sections = {section.__name__: section for section in (small, large, patterns)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; the default is all")
    names = parser.parse_args().sections or sections
    if unknown := set(names) - set(sections):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    versions = f"torch {torch.__version__}, numba {numba.__version__}"
    print(f"Measured on cpu ({CPU.chip}, {torch.get_num_threads()} threads), {versions}")
    for name in names:
        sections[name]()


if __name__ == "__main__":
    main()
