"""How often verdicts are wrong, beside `torch.utils.benchmark`.

`python -m benchmarks.verdicts [TRIALS [idle | loaded]]`
"""

import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.benchmark import Timer
from tqdm import trange

import perfkit as pk
from perfkit.stats.intervals import estimate
from perfkit.stats.verdicts import verdict_of

CASE = pk.Polar((2**13,), (2**13,))
# 5% more rows. With a third as many, a call's fixed cost shrinks the difference in time to under 4%.
ROWS = {"base": 60, "twin": 60, "more": 63}
# Busy and idle in turn, as a neighbour's job is. A steady load would slow every sample alike.
LOAD = """
import random, time
while True:
    end = time.time() + random.uniform(0.05, 0.5)
    while time.time() < end:
        pass
    time.sleep(random.uniform(0.05, 0.5))
"""


def repeated(abs: Tensor, angle: Tensor, rows: int) -> Tensor:
    return torch.polar(abs.expand(rows, -1), angle)[0]


def by_torch(call: Callable[[], Any]) -> list[float]:
    timer = Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
    # Its default of 0.2 s gives about a dozen blocks, which are too few for a narrow interval.
    return timer.blocked_autorange(min_run_time=0.5).times


def torch_verdicts() -> dict[str, str]:
    """It gives no verdict itself. This asks that the medians' 95% intervals lie over 2% apart."""
    inputs = CASE.inputs()
    times = {name: estimate(by_torch(partial(repeated, **inputs, rows=rows))) for name, rows in ROWS.items()}
    base = times["base"]
    return {name: verdict_of(base.lo / own.hi, base.hi / own.lo, 1.02) for name, own in times.items()}


@contextmanager
def loaded(is_loaded: bool) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", LOAD if is_loaded else ""]) as neighbour:
        try:
            yield
        finally:
            neighbour.kill()


def report(method: str, verdicts: list[dict[str, str]], spent_s: float) -> None:
    twin, more = (Counter(own[name] for own in verdicts) for name in ("twin", "more"))
    print(
        f"  {method:<23} false verdicts {twin['faster'] + twin['slower']:>3}, 5% found {more['slower']:>3}, "
        f"wrong direction {more['faster']:>3}, of {len(verdicts)}; {spent_s / len(verdicts):.2f} s a trial"
    )


def report_separate_runs(runs: list[pd.DataFrame]) -> None:
    """Each run beside the one half the benchmark later, as it is and with its samples made longer."""
    pairs = list(zip(runs, runs[len(runs) // 2 :], strict=False))
    false = sum(pk.compare_runs(*pair)["verdict"].isin(["faster", "slower"]).any() for pair in pairs)
    print(f"  pk.compare_runs: {false} of {len(pairs)} pairs of identical runs had a false verdict")
    for factor in (1.3, 1.5, 2):
        found = [pk.compare_runs(old, slowed(new, factor))["regression"] for old, new in pairs]
        print(f"    samples × {factor}: a regression in {np.mean(found):.0%} of rows")


def slowed(run: pd.DataFrame, factor: float) -> pd.DataFrame:
    return run.assign(samples_us=[np.multiply(own, factor) for own in run["samples_us"]])


def main(trials: int, conditions: list[str]) -> None:
    variants = [pk.register(pk.Polar, name, partial(repeated, rows=rows)) for name, rows in ROWS.items()]
    sweep = partial(pk.sweep, CASE, variants, "cpu", progress=False)
    print(f"one call takes {sweep()['time_us'][0] / 1e3:.2f} ms on {torch.get_num_threads()} threads")
    print(
        "targets: false verdicts in at most 2%, 5% found in at least 90% when idle, never the wrong direction"
    )
    for condition in conditions:
        runs: list[pd.DataFrame] = []
        theirs, spent_s = [], np.zeros(2)
        with loaded(condition == "loaded"):
            for trial in trange(trials, leave=False):
                start_s = time.perf_counter()
                runs.append(sweep(seed=trial))
                middle_s = time.perf_counter()
                theirs.append(torch_verdicts())
                spent_s += middle_s - start_s, time.perf_counter() - middle_s
        compared = [pk.compare(run, "base").set_index("variant") for run in runs]
        longer = np.median([1 / table["speedup"]["more"] - 1 for table in compared])
        print(f"{condition}: over all trials, 5% more work took {longer:.1%} longer")
        report("pk.compare", [table["verdict"].to_dict() for table in compared], spent_s[0])
        report("torch.utils.benchmark", theirs, spent_s[1])
        report_separate_runs(runs)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 300, sys.argv[2:] or ["idle", "loaded"])
