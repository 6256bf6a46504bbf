"""How often verdicts are wrong, compared with `torch.utils.benchmark`.

`python -m benchmarks.verdicts [SECTION ...] [--trials N] [--torch-trials N]`
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.benchmark import Timer
from tqdm import trange

import perfkit as pk
from benchmarks.load import under_load
from perfkit.stats.intervals import estimate
from perfkit.stats.judging import verdict_of

CASE = pk.Polar((2**13,), (2**13,))
# 5% more rows. With a third as many, a call's fixed cost shrinks the difference in time to under 4%.
ROWS = {"base": 60, "twin": 60, "more": 63}
# On one thread, a call takes as long as CASE's on two threads.
ONE_THREAD_CASE = pk.Polar((2**12,), (2**12,))
THREADED_CASE = pk.Polar((2**16,), (2**16,), preallocate=True)
PARALLEL_STEPS = 16
# For each section: the load, and the number of trials.
SECTIONS = {
    "idle": ("idle", 300),
    "loaded": ("bursts", 300),
    "one-thread": ("bursts", 100),
    "threaded": ("bursts", 20),
    "threaded-steady": ("steady", 8),
}


def repeated(abs: Tensor, angle: Tensor, rows: int) -> Tensor:
    return torch.polar(abs.expand(rows, -1), angle)[0]


def in_steps(abs: Tensor, angle: Tensor, out: Tensor, threads: int) -> Tensor:
    """Run many short parallel steps. A thread that waits for a core delays all others at each step's end."""
    torch.set_num_threads(threads)
    for _ in range(PARALLEL_STEPS):
        torch.add(abs, angle)
    return torch.polar(abs, angle, out=out)


def by_torch(call: Callable[[], Any]) -> list[float]:
    timer = Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
    # Its default of 0.2 s gives about a dozen blocks, which are too few for a narrow interval.
    return timer.blocked_autorange(min_run_time=0.5).times


def torch_verdicts(case: pk.Case) -> dict[str, str]:
    """Return verdicts from torch's times: the medians' 95% intervals must lie more than 2% apart."""
    inputs = case.inputs()
    estimates = {
        name: estimate(by_torch(partial(repeated, **inputs, rows=rows))) for name, rows in ROWS.items()
    }
    base = estimates["base"]
    return {
        name: verdict_of(base.lo / other.hi, base.hi / other.lo, 1.02) for name, other in estimates.items()
    }


def report(method: str, verdicts: list[dict[str, str]], spent_s: float) -> None:
    twin, more = (Counter(trial[name] for trial in verdicts) for name in ("twin", "more"))
    print(
        f"  {method:<23} false verdicts {twin['faster'] + twin['slower']:>3}, 5% found {more['slower']:>3}, "
        f"wrong direction {more['faster']:>3}, of {len(verdicts)}; {spent_s / len(verdicts):.2f} s a trial"
    )


def report_separate_runs(runs: list[pd.DataFrame]) -> None:
    """Compare each run with the run half a benchmark later, unchanged and with its samples scaled up."""
    pairs = list(zip(runs, runs[len(runs) // 2 :], strict=False))
    false_verdicts = sum(pk.compare_runs(*pair)["verdict"].isin(["faster", "slower"]).any() for pair in pairs)
    print(f"  pk.compare_runs: {false_verdicts} of {len(pairs)} pairs of identical runs had a false verdict")
    for factor in (1.3, 1.5, 2):
        regressions = [pk.compare_runs(old, slowed(new, factor))["regression"] for old, new in pairs]
        print(f"    samples × {factor}: a regression in {np.mean(regressions):.0%} of rows")


def slowed(run: pd.DataFrame, factor: float) -> pd.DataFrame:
    return run.assign(samples_us=[np.multiply(samples, factor) for samples in run["samples_us"]])


def error_rates(case: pk.Case, load: str, trials: int, torch_trials: int) -> None:
    """Time a kernel, its twin, and the same kernel with 5% more work."""
    variants = [pk.register(pk.Polar, name, partial(repeated, rows=rows)) for name, rows in ROWS.items()]
    sweep = partial(pk.sweep, case, variants, "cpu", progress=False)
    first = sweep().iloc[0]
    print(f"  one call takes {first['time_us'] / 1e3:.2f} ms on {first['torch_threads']} threads")
    print("  targets: at most 2% false verdicts, at least 90% found when idle, never the wrong direction")
    runs: list[pd.DataFrame] = []
    torch_results: list[dict[str, str]] = []
    spent_s = np.zeros(2)
    with under_load(load):
        for trial in trange(trials, leave=False):
            start_s = time.perf_counter()
            runs.append(sweep(seed=trial))
            middle_s = time.perf_counter()
            # Torch's trials are spread over the whole section.
            if len(torch_results) * trials < (trial + 1) * torch_trials:
                torch_results.append(torch_verdicts(case))
            spent_s += middle_s - start_s, time.perf_counter() - middle_s
    compared = [pk.compare(run, "base").set_index("variant") for run in runs]
    longer = np.median([1 / table["speedup"]["more"] - 1 for table in compared])
    print(f"  over all trials, 5% more work took {longer:.1%} longer")
    report("pk.compare", [table["verdict"].to_dict() for table in compared], spent_s[0])
    if torch_results:
        report("torch.utils.benchmark", torch_results, spent_s[1])
    report_separate_runs(runs)


def threaded(load: str, trials: int) -> None:
    """Time a kernel on all threads and on one. Under load, a verdict must be `unclear` or as when idle."""
    threads = {"all": torch.get_num_threads(), "twin": torch.get_num_threads(), "one": 1}
    variants = [
        pk.register(pk.Polar, name, partial(in_steps, threads=count)) for name, count in threads.items()
    ]
    sweep = partial(pk.sweep, THREADED_CASE, variants, "cpu", progress=False)
    idle_run = sweep()
    idle = pk.compare(idle_run, "all").set_index("variant").loc["one"]
    print(f"  idle: one thread is {idle['verdict']}, at a speed-up of {idle['speedup']:.2f}")
    if idle["verdict"] not in ("faster", "slower"):
        print("  this section needs an idle machine with several cores")
        return
    truth = {"twin": "same", "one": idle["verdict"]}
    counts: dict[str, Counter[str]] = {"pk.compare": Counter(), "without waits_us": Counter()}
    regressions = 0
    with under_load(load):
        for trial in trange(trials, leave=False):
            run = sweep(seed=trial)
            for method, table in zip(counts, (run, run.drop(columns="waits_us")), strict=True):
                verdicts = pk.compare(table, "all").set_index("variant")["verdict"]
                for name, expected in truth.items():
                    kind = "right" if verdicts[name] == expected else "wrong"
                    counts[method]["unclear" if verdicts[name] == "unclear" else kind] += 1
            regressions += pk.compare_runs(idle_run, run)["regression"].any()
    for method, count in counts.items():
        print(f"  {method:<23} right {count['right']}, unclear {count['unclear']}, wrong {count['wrong']}")
    print(f"  pk.compare_runs: {regressions} of {trials} runs had a false regression against the idle run")


def main() -> None:
    parser = argparse.ArgumentParser(description="How often verdicts are wrong.")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; unset, all")
    parser.add_argument("--trials", type=int, help="unset, each section has its own number")
    parser.add_argument("--torch-trials", type=int, help="how many trials also time torch.utils.benchmark")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(unknown)}")
    all_threads = torch.get_num_threads()
    for section in arguments.sections or SECTIONS:
        load, trials = SECTIONS[section]
        trials = arguments.trials or trials
        torch_trials = trials if arguments.torch_trials is None else arguments.torch_trials
        torch.set_num_threads(1 if section == "one-thread" else all_threads)
        print(f"{section}: {trials} trials")
        start_s = time.perf_counter()
        if section.startswith("threaded"):
            threaded(load, trials)
        else:
            error_rates(ONE_THREAD_CASE if section == "one-thread" else CASE, load, trials, torch_trials)
        print(f"  {time.perf_counter() - start_s:.0f} s")


if __name__ == "__main__":
    main()
