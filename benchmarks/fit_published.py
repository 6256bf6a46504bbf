"""Fit the time model to the published timings, and report its errors and speed.

python -m benchmarks.fit_published [--write]

--write replaces the calibration that perfkit ships. The exit status is 1 if a target is missed.
"""

import argparse
import sys
import timeit
from functools import partial
from pathlib import Path

import pandas as pd

import perfkit as pk
from perfkit.ascend.model.calibration import PUBLISHED_PATH
from perfkit.ascend.published import accuracy, fit_published, left_out, read_published

TIMINGS = Path(__file__).parents[1] / "data/published/timings.csv"
TARGETS = {"median_error": 0.15, "p90_error": 0.35}
TARGET_GROUPS = [
    ("lightning_indexer", "910C"),
    ("lightning_indexer", "950DT"),
    ("sparse_flash_attention", "910C"),
]
TIMED_CASES = [
    pk.Polar((256, 256, 64), (64,)),
    pk.Indexer(batch=64, kv_len=131072),
    pk.Indexer(q_len=32768, kv_len=400_000),
    pk.SparseAttention(q_len=32768, kv_len=400_000),
]


def show(heading: str, table: pd.DataFrame) -> None:
    print(f"\n{heading}\n{table.to_string(float_format='{:.3f}'.format)}")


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
    by_case, by_source = (accuracy(left_out(published, by)) for by in ("case", "source"))
    show("Leaving out one case", by_case)
    show("Leaving out one source", by_source[by_source["sources"] > 1].filter(regex="^(?!roofline|priors)"))
    times_s = {repr(case): min(timeit.repeat(partial(pk.predict, case), number=1)) for case in TIMED_CASES}
    show("One prediction on this machine", (pd.Series(times_s) * 1e3).to_frame("ms"))
    is_met = (by_case.loc[TARGET_GROUPS, list(TARGETS)] <= pd.Series(TARGETS)).all(axis=None)
    print(f"\nTargets {TARGETS}: {'met' if is_met else 'MISSED'}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
