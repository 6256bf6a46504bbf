"""Compares `pk.read_profile` with `pandas.read_csv` on the same generated op_summary, in alternating runs.

It then times each analysis of the largest file.
"""

import multiprocessing
import resource
import statistics
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import perfkit as pk
from perfkit.profiles.columns import PIPE_RATIOS, TEXT

RUNS = 9
ANALYSIS_RUNS = 3
DISTINCT_ROWS = 50_000


def write_op_summary(path: Path, rows: int) -> None:
    """Write the 45 columns of a Level1 capture on A2, with 200 operator types and thousands of shapes."""
    rng = np.random.default_rng(0)
    counters = [
        "aicore_time(us)",
        "aic_total_cycles",
        "aic_icache_miss_rate",
        "aiv_time(us)",
        "aiv_total_cycles",
    ]
    counters += ["aiv_icache_miss_rate", "cube_utilization(%)"]
    counters += [
        name
        for ratio in PIPE_RATIOS
        if ratio != "aic_mte3_ratio"
        for name in (ratio.replace("ratio", "time(us)"), ratio)
    ]
    bodies = [
        f'{rng.uniform(1, 900):.3f},{rng.uniform(0, 9):.3f},24,48,NO,"""{size},7168;7168,1536""",'
        f'DT_BF16;DT_BF16,ND;ND,"""{size},1536""",DT_BF16,ND,N/A,'
        + ",".join(f"{value:.3f}" for value in rng.uniform(0, 99, len(counters)))
        for size in rng.integers(1, 4096, DISTINCT_ROWS)
    ]
    with path.open("w") as file:
        file.write(
            "Device_id,Model ID,Task ID,Stream ID,Op Name,OP Type,OP State,Task Type,Task Start Time(us),"
            "Task Duration(us),Task Wait Time(us),Block Dim,Mix Block Dim,HF32 Eligible,Input Shapes,"
            "Input Data Types,Input Formats,Output Shapes,Output Data Types,Output Formats,Context ID,"
            f"{','.join(counters)}\n"
        )
        for row in range(rows):
            kernel = f"aclnnOp{row % 200}_Op{row % 200}AiCore_Op{row % 200},Op{row % 200},dynamic,"
            kernel += "MIX_AIC" if row % 200 else "HCCL"
            start = f"{1780295077845342 + 1000 * row}.{row % 1000:03}\t"
            file.write(f"0,4294967295,{row % 65536},2,{kernel},{start},{bodies[row % DISTINCT_ROWS]}\n")


def read_once(path: Path, with_perfkit: bool) -> tuple[float, float]:
    """Return the seconds that reading takes, and the peak memory of the whole process in GB."""
    read = pk.read_profile if with_perfkit else pd.read_csv
    start_s = time.perf_counter()
    _table = read(path)
    return time.perf_counter() - start_s, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def read_in_new_process(path: Path, with_perfkit: bool) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(read_once, path, with_perfkit).result()


def time_analyses(path: Path) -> None:
    """Time each analysis, with 8 ranks of 125 steps, and a quarter of the kernels as matrix products."""
    kernels = pk.read_profile(path).kernels
    rows = np.arange(len(kernels))
    kernels["type"] = kernels["type"].mask(rows % 4 == 1, "MatMulV2")
    kernels["device"] = pd.array([f"npu:{rank}" for rank in range(8)], TEXT).take(rows * 8 // len(rows))
    kernels["step"] = pd.array(rows // 1000 % 125, "Int64")
    kernels["core"] = kernels["core"].mask(rows % 4 > 1, "AI_VECTOR_CORE")
    profile = pk.Profile(kernels)
    analyses = {
        "steps()": profile.steps,
        "select(step=3)": lambda: profile.select(step=3),
        'summary(by="op")': lambda: profile.summary(by="op"),
        "headroom(soc)": lambda: profile.headroom("Ascend910B2"),
        "slow_launches()": profile.slow_launches,
        "short_runs(max_us=900)": lambda: profile.short_runs(max_us=900),
    }
    print(f"analyses of {len(kernels):,} rows, median of {ANALYSIS_RUNS} runs")
    for name, analysis in analyses.items():
        times_s = timeit.repeat(analysis, number=1, repeat=ANALYSIS_RUNS)
        print(f"  {name:<24}{statistics.median(times_s):6.2f} s")


def main() -> None:
    print("read_profile beside pandas.read_csv; targets at 1,000,000 rows: at most 2x, under 2 GB")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "op_summary_20000101000000.csv")
        for rows in (250_000, 500_000, 1_000_000):
            write_op_summary(path, rows)
            pairs = [(read_in_new_process(path, True), read_in_new_process(path, False)) for _ in range(RUNS)]
            ratio = statistics.median(perfkit_s / pandas_s for (perfkit_s, _), (pandas_s, _) in pairs)
            median_s = statistics.median(perfkit_s for (perfkit_s, _), _ in pairs)
            peak_gb = max(perfkit_gb for (_, perfkit_gb), _ in pairs)
            print(
                f"  {rows:>9,} rows, {path.stat().st_size / 1e6:.0f} MB: "
                f"{median_s:.2f} s, {ratio:.2f}x read_csv, peak {peak_gb:.2f} GB"
            )
        time_analyses(path)


if __name__ == "__main__":
    main()
