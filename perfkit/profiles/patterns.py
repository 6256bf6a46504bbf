"""Launches that are far slower than their like, and repeated runs of short kernels."""

from collections import defaultdict

import numpy as np
import pandas as pd

from perfkit.errors import require_real
from perfkit.profiles.summary import LAUNCH_COLUMNS, PLACE_KEYS, SHAPE_KEYS, compute_launches, launches

# With fewer launches, there is no usual time to compare with.
LEAST_LAUNCHES = 4
# A smaller delay is ordinary noise, whatever its ratio.
LEAST_EXCESS_US = 10
LEAST_REPEATS = 3
LONGEST_PERIOD = 64
# These kernels end a run: a matrix product or an AI CPU task does not fuse like element-wise steps.
_UNFUSED_CORES = ["AI_CPU", "MIX_AIC", "DSA_SQE"]
_UNFUSED_OPS = "matmul|gemm|conv[23]d|attention"
_RUN_COLUMNS = ["capture", "device", "ops", "kernels", "repeats", "total_us", "gaps_us", "gain_us", "origin"]


def slow_launches(kernels: pd.DataFrame, min_ratio: float) -> pd.DataFrame:
    require_real("Profile.slow_launches", "min_ratio", min_ratio, 1)
    shown = ["step", "stream", "task", "start_ns", "duration_us"]
    # Without shapes, launches of one operator need not be alike.
    rows = compute_launches(kernels, [*SHAPE_KEYS, "output_shapes", *shown]).dropna(
        subset=["input_shapes", "duration_us"]
    )
    numbers = rows.groupby([*PLACE_KEYS, *SHAPE_KEYS, "output_shapes"], dropna=False, sort=False).ngroup()
    durations = rows["duration_us"].groupby(numbers)
    rows = rows.assign(median_us=durations.transform("median"), calls=durations.transform("size"))
    rows["ratio"] = rows["duration_us"] / rows["median_us"]
    rows["excess_us"] = rows["duration_us"] - rows["median_us"]
    # If over a quarter of the launches are slow, then they are a second kind of launch, and not exceptions.
    usual_us = durations.quantile(0.75, interpolation="lower").to_numpy()[numbers.to_numpy("int64")]
    is_slow = (rows["duration_us"] >= min_ratio * usual_us) & (rows["excess_us"] >= LEAST_EXCESS_US)
    slow = rows[is_slow & (rows["calls"] >= LEAST_LAUNCHES)]
    columns = ["capture", "device", *SHAPE_KEYS, *shown, "median_us", "ratio", "excess_us", "calls", "origin"]
    return slow[columns].sort_values("excess_us", ascending=False, kind="stable", ignore_index=True)


def short_runs(tasks: pd.DataFrame, max_us: float) -> pd.DataFrame:
    require_real("Profile.short_runs", "max_us", max_us, 0)
    rows = launches(tasks.filter([*LAUNCH_COLUMNS, "stream", "step", "start_ns", "duration_us"]))
    rows = rows.dropna(subset=["start_ns", "op"])
    found = [run for _, device in rows.groupby(PLACE_KEYS) for run in _runs_of_device(device, max_us)]
    table = pd.DataFrame(found, columns=_RUN_COLUMNS).astype(dict.fromkeys(_RUN_COLUMNS[5:8], float))
    return table.sort_values("gain_us", ascending=False, kind="stable", ignore_index=True)


def _runs_of_device(rows: pd.DataFrame, max_us: float) -> list[dict[str, object]]:
    rows = rows.sort_values(["stream", "start_ns"], kind="stable")
    codes, ops = rows["op"].factorize()
    durations_us = rows["duration_us"].to_numpy()
    starts_us = (rows["start_ns"] - rows["start_ns"].min()).to_numpy(float) / 1e3
    is_unfused = np.asarray(ops.str.contains(_UNFUSED_OPS, case=False), bool)[codes]
    is_unfused |= ((rows["role"] != "compute") | rows["core"].isin(_UNFUSED_CORES)).to_numpy(bool)
    is_short = (durations_us <= max_us) & ~is_unfused
    parts = rows[["stream", "step"]].fillna(-1).to_numpy("int64")
    joins_next = is_short[:-1] & is_short[1:] & (parts[:-1] == parts[1:]).all(axis=1)
    edges = np.flatnonzero(np.diff(joins_next, prepend=False, append=False)).reshape(-1, 2)

    firsts: dict[tuple[int, ...], list[int]] = defaultdict(list)
    all_codes = codes.tolist()
    for first, last in edges.tolist():
        run = all_codes[first : last + 1]
        period = _period(run)
        firsts[tuple(run[:period])].extend(range(first, last + 2 - period, period))
    found = []
    for pattern, positions in firsts.items():
        if len(positions) < LEAST_REPEATS:
            continue
        members = np.add.outer(positions, np.arange(len(pattern)))
        times_us = durations_us[members]
        found.append(
            {name: rows[name].iloc[0] for name in PLACE_KEYS}
            | {
                "ops": " → ".join(ops[list(pattern)]),
                "kernels": len(pattern),
                "repeats": len(positions),
                "total_us": times_us.sum(),
                "gaps_us": (np.diff(starts_us[members]) - times_us[:, :-1]).clip(min=0).sum(),
                # A fused kernel is assumed to be no faster than the longest of its parts.
                "gain_us": times_us.sum() - times_us.max(axis=1).sum(),
            }
        )
    return found


def _period(run: list[int]) -> int:
    """Return the length of the shortest sequence that a run repeats, or else the run's own length."""
    for period in range(1, min(LONGEST_PERIOD, len(run) // LEAST_REPEATS) + 1):
        if run[period] == run[0] and run[period:] == run[:-period]:
            return period if period > 1 else len(run)
    return len(run)
