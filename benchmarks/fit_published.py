"""Fit the time model to the published timings, and report its errors and speed.

python -m benchmarks.fit_published [--write]

--write replaces the calibration that perfkit ships. The exit status is 1 if a target is missed.
"""

import argparse
import itertools
import sys
import timeit
from functools import partial
from pathlib import Path

import pandas as pd

import perfkit as pk
from perfkit.ascend.model.calibration import PUBLISHED_PATH
from perfkit.ascend.published import accuracy, fit_published, left_out, read_published
from perfkit.stats.draws import judge_predicted

TIMINGS = Path(__file__).parents[1] / "data/published/timings.csv"
TARGETS = {"median_error": 0.15, "p90_error": 0.35}
COVERED = (0.75, 0.90)
TIMED_CASES = [
    pk.Polar((256, 256, 64), (64,)),
    pk.Indexer(batch=64, kv_len=131072),
    pk.Indexer(q_len=32768, kv_len=400_000),
    pk.SparseAttention(q_len=32768, kv_len=400_000),
]


def show(heading: str, table: pd.DataFrame) -> None:
    print(f"\n{heading}\n{table.to_string(float_format='{:.3f}'.format)}")


def pairs(judged: pd.DataFrame) -> pd.DataFrame:
    """Return how well the predicted ratios of two left-out timings of one publisher, chip and timer hold."""
    rows = []
    for _, group in judged.groupby(["publisher", "chip", "timer"]):
        predicted = group.assign(published_us=group["time_us"], time_us=group["predicted_us"])
        for baseline, row in itertools.combinations(predicted.to_dict("records"), 2):
            judgement = judge_predicted(baseline, row, margin=1.02)
            speedup = baseline["published_us"] / row["published_us"]
            has_winner = judgement.verdict in ("faster", "slower")
            rows.append(
                {
                    "sides": "one kernel" if baseline["op"] == row["op"] else "two kernels",
                    "product": row["product"],
                    "pairs": 1,
                    "inside": judgement.speedup_lo <= speedup <= judgement.speedup_hi,
                    "with a winner": has_winner,
                    "wrong winner": has_winner and (speedup > 1) != (judgement.verdict == "faster"),
                }
            )
    counts = pd.DataFrame(rows).groupby(["sides", "product"]).sum()
    counts.loc[("all", ""), :] = counts.sum()
    return counts.astype(int).assign(covered=counts["inside"] / counts["pairs"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--write", action="store_true")
    published = read_published(TIMINGS)
    calibration = fit_published(published)
    if parser.parse_args().write:
        calibration.save(PUBLISHED_PATH)
    print(calibration)
    show("Constants", calibration.table())
    unused = published[published["status"] != "ok"]
    show("Not fitted", unused.groupby(["source", "reason"]).size().to_frame("rows"))
    judged = left_out(published)
    for by in ([], "publisher", ["op", "product"], "timer", "calibrated"):
        table = accuracy(judged, by).drop(columns=["sources", "priors_p90_error", "roofline_p90_error"])
        show(f"Leaving out one publisher, by {by}" if by else "Leaving out one publisher", table)
    show("Pairs of left-out timings", pairs(judged))
    times_s = {repr(case): min(timeit.repeat(partial(pk.predict, case), number=1)) for case in TIMED_CASES}
    show("One prediction on this machine", (pd.Series(times_s) * 1e3).to_frame("ms"))
    overall = accuracy(judged, []).iloc[0]
    is_met = all(overall[name] <= most for name, most in TARGETS.items())
    is_met = is_met and COVERED[0] <= overall["covered"] <= COVERED[1]
    print(f"\nTargets {TARGETS}, covered {COVERED}: {'met' if is_met else 'MISSED'}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
