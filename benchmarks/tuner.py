"""Compares `pk.tune` with exhaustive and random search.

`python -m benchmarks.tuner [SECTION ...] [--repeats N]`
"""

import argparse
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import pandas as pd

import perfkit as pk
from benchmarks.load import under_load

Result = TypeVar("Result")

SHARE_OF_TIME, WITHIN = 0.2, 1.03
# Shorter than a default sweep, which would make 20% of the exhaustive time an easy budget.
EXHAUSTIVE = pk.Effort(max_rounds=30)
RANDOM = pk.Effort(max_rounds=10)
JUDGING = pk.Effort(budget_s=20, min_rounds=120, max_rounds=120)


def powers(least: int, most: int) -> list[int]:
    return [2**power for power in range(least, most + 1)]


SPACES: dict[str, tuple[pk.Case, str, dict[str, Any]]] = {
    "polar": (
        pk.Polar((2048, 8, 64), (2048, 1, 64), preallocate=True),
        "simd",
        {
            "cores": [1, 2],
            "tile": [size * part for size in powers(4, 17) for part in (2, 3)],
            "reuse_trig": [False, True],
        },
    ),
    "indexer": (
        pk.Indexer(q_len=8, kv_len=2048, heads=32, topk=256),
        "tiled",
        {
            "cores": [1, 2],
            "query_tile": [1, 2, 3, 4, 6, 8],
            "key_tile": [128, 192, 256, 384, 512, 768, 1024, 1536, 2048],
        },
    ),
    "attention": (
        pk.SparseAttention(kv_len=4096, heads=32, topk=1024),
        "tiled",
        {
            "cores": [1, 2],
            "head_tile": [8, 12, 16, 32],
            "key_tile": [128, 256, 384, 512, 1024],
            "kv_splits": [1, 2, 4],
        },
    ),
}
# These sections search the polar space, whose best tilings use all cores, under a load.
LOADS = {"loaded": "bursts", "loaded-steady": "steady"}


def fastest(case: pk.Case, variants: Sequence[pk.Variant], effort: pk.Effort) -> list[pk.Variant]:
    times_us = pk.sweep(case, variants, "cpu", effort=effort, progress=False)["time_us"]
    return [variants[index] for index in times_us.sort_values().index]


def random_search(case: pk.Case, variants: list[pk.Variant], budget_s: float, seed: int) -> pk.Variant:
    """Time random batches, each together with the best so far, so that drift does not affect the choice."""
    deadline_s = time.perf_counter() + budget_s
    waiting = random.Random(seed).sample(variants, len(variants))
    best = waiting.pop()
    while waiting and time.perf_counter() < deadline_s:
        best = fastest(case, [best, *waiting[:8]], RANDOM)[0]
        waiting = waiting[8:]
    return best


def compare_searches(case: pk.Case, name: str, space: dict[str, Any], repeats: int, load: str) -> None:
    """Run each search under the load. The exhaustive search and the final timings run without it."""
    variants = pk.grid(pk.Variant, name=name, **space)
    # Start the worker, compile and import first, so that no method's time includes that.
    fastest(case, variants[:4], pk.Effort(max_rounds=1))
    pk.tune(case, name, "cpu", budget_s=0, progress=False)
    ranked, exhaustive_s = timed(partial(fastest, case, variants, EXHAUSTIVE))
    print(f"{case}: {len(variants)} tilings in {exhaustive_s:.0f} s; load: {load}")
    # Leave 20% for the work that `budget_s` does not count: making the inputs and checking the default.
    budget_s = 0.8 * SHARE_OF_TIME * exhaustive_s
    # A built-in default is often the best already, which would leave a search nothing to find.
    slow_starts = random.Random(0).sample(ranked[len(ranked) // 2 :], repeats)

    def tuned(start: pk.Variant, seed: int) -> tuple[pk.Variant, str]:
        tuning = pk.tune(case, start, "cpu", space=space, budget_s=budget_s, seed=seed, progress=False)
        return tuning.best, tuning.reason_code

    methods: dict[str, Callable[[int], tuple[pk.Variant, str]]] = {
        "from the default": partial(tuned, pk.Variant(name)),
        "from a poor start": lambda seed: tuned(slow_starts[seed], seed),
        "random search": lambda seed: (random_search(case, variants, budget_s, seed), ""),
    }
    rows = []
    with under_load(load):
        for seed in range(repeats):
            for method, search in methods.items():
                (pick, reason_code), spent_s = timed(partial(search, seed))
                rows.append({"method": method, "pick": pick, "reason_code": reason_code, "spent_s": spent_s})
                print(
                    f"    {method}: {pick.label} in {spent_s:.1f} s",
                    f"(inconclusive: {reason_code})" if reason_code else "",
                )
    picks = pd.DataFrame(rows)
    # Time every pick again, and compare it with the best of the exhaustive search's top three.
    judged = dict.fromkeys([pk.Variant(name), *ranked[:3], *picks["pick"]])
    results = pk.sweep(case, judged, "cpu", effort=JUDGING, progress=False).set_index("variant", drop=False)
    best = results["time_us"][[variant.label for variant in ranked[:3]]].idxmin()
    ratios = 1 / pk.compare(results, best)["speedup"]
    print(f"  the best is {best}, and the default takes {ratios[name]:.2f}× its time")
    for method, picked in picks.groupby("method", sort=False):
        pick_ratios = ratios[[pick.label for pick in picked["pick"]]]
        share = picked["spent_s"].max() / exhaustive_s
        is_inconclusive = picked["reason_code"].to_numpy() != ""
        silent_misses = (pick_ratios[~is_inconclusive] > WITHIN).sum()
        print(
            f"  {method:<17} time ÷ best: median {pick_ratios.median():.3f}, worst {pick_ratios.max():.3f}; "
            f"within 3% in {(pick_ratios <= WITHIN).sum()} of {repeats}; at most {share:.0%} of the time; "
            f"inconclusive {is_inconclusive.sum()}; missed without saying so {silent_misses}"
        )


def timed(work: Callable[[], Result]) -> tuple[Result, float]:
    start_s = time.perf_counter()
    return work(), time.perf_counter() - start_s


def main() -> None:
    sections = [*SPACES, *LOADS]
    parser = argparse.ArgumentParser(description="How well pk.tune searches.")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; unset, all")
    parser.add_argument("--repeats", type=int, default=5, help="the number of seeds")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"no section {', '.join(unknown)}")
    for section in arguments.sections or sections:
        space = SPACES["polar" if section in LOADS else section]
        _, spent_s = timed(partial(compare_searches, *space, arguments.repeats, LOADS.get(section, "idle")))
        print(f"  {spent_s:.0f} s")


if __name__ == "__main__":
    main()
