"""Speed-ups and verdicts from paired samples."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from perfkit.bench.intervals import estimate
from perfkit.errors import ContractError, require_among, require_real
from perfkit.kernels import Variant
from perfkit.results import Status, require_columns

MIN_PAIRS = 7
_DEFAULT_BASELINES = ("vendor", "reference")
_MEASURED_ALIKE = ("device", "cache", "origin")
_NO_VERDICT = {
    "speedup": math.nan,
    "speedup_lo": math.nan,
    "speedup_hi": math.nan,
    "pairs": 0,
    "verdict": "unclear",
}


def compare(
    results: pd.DataFrame,
    baseline: str | Variant | None = None,
    min_effect: float = 0.02,
    *,
    at: str | Sequence[str] = "case",
) -> pd.DataFrame:
    """The results, with each row's speed-up over its case's baseline, an interval and a verdict.

    The verdict is `faster` or `slower` if the whole interval lies beyond `min_effect`, `same` if it lies
    within, and otherwise `unclear`. `baseline=None` takes `vendor`, else `reference`, else the first timed.
    To compare interleaved cases, give their rows distinct `variant` labels and name in `at` what they share.
    """
    shared = [at] if isinstance(at, str) else list(at)
    require_columns("compare", results, (*shared, "variant", "status", "samples_us"))
    margin = 1 + require_real("compare", "min_effect", min_effect, 0)
    label = baseline.label if isinstance(baseline, Variant) else baseline
    if label is not None and len(results):
        require_among("compare", "baseline", label, list(results["variant"].unique()))
    added: list[dict[str, Any]] = [{"baseline": label, **_NO_VERDICT} for _ in range(len(results))]
    numbered = results.reset_index(drop=True)
    timed = numbered[numbered["status"] == Status.OK]
    for samples in timed["samples_us"]:
        if not isinstance(samples, list | tuple | np.ndarray):
            reason = "expected a list in samples_us; a CSV file turns it into text, and Parquet keeps it"
            raise ContractError("compare", "results", type(samples), reason)
    point = [*shared, *(name for name in _MEASURED_ALIKE if name in results and name not in shared)]
    for _, alike in timed.groupby(point, sort=False, dropna=False):
        # Samples are paired only if they come from the same rounds.
        for _, rows in alike.groupby("run", dropna=False) if "run" in alike else [(None, alike)]:
            samples_us = dict(zip(rows["variant"], rows["samples_us"], strict=True))
            if len(samples_us) < len(rows):
                reason = "expected each variant label once at this point"
                raise ContractError("compare", "results", rows[shared].iloc[0].to_dict(), reason)
            against = label or _default_baseline(list(samples_us), list(alike["variant"]))
            for number, row in rows.iterrows():
                added[number]["baseline"] = against
                if against in samples_us and row.get("origin") == "predicted":
                    added[number] |= _judge_predicted(rows[rows["variant"] == against].iloc[0], row, margin)
                elif against in samples_us:
                    added[number] |= _judge(samples_us[against], row["samples_us"], margin)
    columns = pd.DataFrame(added, columns=["baseline", *_NO_VERDICT])
    return results.assign(**{name: values.to_numpy() for name, values in columns.items()})


def _default_baseline(in_run: list[str], in_any_run: list[str]) -> str:
    """A variant swept alone has no partner. It must not become its own baseline and read as `same`."""
    labels = in_run if len(in_run) > 1 else in_any_run
    return next(label for label in (*_DEFAULT_BASELINES, *labels) if label in labels)


def _judge(baseline_us: list[float], own_us: list[float], margin: float) -> dict[str, Any]:
    # A variant that used up its budget has only the first rounds.
    pairs = min(len(baseline_us), len(own_us))
    speedup, lo, hi = np.exp(estimate(np.log(np.divide(baseline_us[:pairs], own_us[:pairs]))))
    verdict = "unclear" if pairs < MIN_PAIRS else _verdict(lo, hi, margin)
    return {"speedup": speedup, "speedup_lo": lo, "speedup_hi": hi, "pairs": pairs, "verdict": verdict}


def _judge_predicted(baseline: pd.Series, own: pd.Series, margin: float) -> dict[str, Any]:
    """Predictions have no samples. Overlapping intervals allow either order, so they give `unclear`."""
    if own["variant"] == baseline["variant"]:
        return {"speedup": 1.0, "speedup_lo": 1.0, "speedup_hi": 1.0, "verdict": "same"}
    lo, hi = baseline["time_lo_us"] / own["time_hi_us"], baseline["time_hi_us"] / own["time_lo_us"]
    speedup = baseline["time_us"] / own["time_us"]
    return {"speedup": speedup, "speedup_lo": lo, "speedup_hi": hi, "verdict": _verdict(lo, hi, margin)}


def _verdict(speedup_lo: float, speedup_hi: float, margin: float) -> str:
    if speedup_lo > margin:
        return "faster"
    if speedup_hi < 1 / margin:
        return "slower"
    return "same" if speedup_lo >= 1 / margin and speedup_hi <= margin else "unclear"
