"""Kernel launches grouped by operator and shape, alone or against another profile."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from perfkit.errors import ContractError, require_among, require_real
from perfkit.profiles.columns import PLACEHOLDER, TEXT, counter_names, operators

PLACE_KEYS = ["capture", "device", "origin"]
LAUNCH_COLUMNS = [*PLACE_KEYS, "name", "type", "core", "role", "is_repeat"]
SHAPE_KEYS = ["op", "input_shapes", "input_dtypes"]
KEYS = ["capture", "device", *SHAPE_KEYS, "core", "role", "origin"]


def launches(kernels: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that are not placeholders or repeats, with a column `op` to group them by."""
    return kernels.assign(op=operators(kernels))[~kernels["core"].isin([PLACEHOLDER]) & ~kernels["is_repeat"]]


def compute_launches(kernels: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Return the `launches` that compute, with those of these columns that the table has."""
    narrow = kernels.filter(dict.fromkeys([*LAUNCH_COLUMNS, *columns]))
    return launches(narrow[narrow["role"].isin(["compute"])])


def summarise(kernels: pd.DataFrame, by: str = "shape") -> pd.DataFrame:
    """Return one row for each operator and shape, with its median counters, or one for each operator.

    `share` is of `share_of_us`, the summed compute time on that device. Other roles have no share, since
    they overlap compute.
    """
    require_among("Profile.summary", "by", by, ["shape", "op"])
    keys = KEYS if by == "shape" else ["capture", "device", "op", "role", "origin"]
    medians = ["block_dim", *counter_names(kernels), *kernels.filter(like="clock_mhz")]
    if by == "op":
        kernels, medians = kernels[[*LAUNCH_COLUMNS, "duration_us"]], []
    groups = launches(kernels).groupby(keys, dropna=False, sort=False)
    durations = groups["duration_us"]
    table = durations.agg(calls="size", median_us="median", min_us="min", max_us="max")
    table.insert(1, "total_us", durations.sum(min_count=1))
    if medians:
        table = pd.concat([table, groups[medians].median()], axis=1).copy()
    table = table.reset_index()
    compute_us = table["total_us"].mask(table["role"] != "compute")
    share_of_us = compute_us.groupby([table["capture"], table["device"]]).transform("sum")
    table.insert(len(keys) + 2, "share", compute_us / share_of_us)
    table.insert(len(keys) + 3, "share_of_us", share_of_us.where(compute_us.notna()))
    return table.sort_values("total_us", ascending=False, kind="stable", ignore_index=True)


def compare_summaries(kernels: pd.DataFrame, baseline: pd.DataFrame, min_effect: float) -> pd.DataFrame:
    margin = 1 + require_real("Profile.compare", "min_effect", min_effect, 0)
    kinds, baseline_kinds = _device_kinds(kernels), _device_kinds(baseline)
    if kinds and baseline_kinds and kinds != baseline_kinds:
        reason = f"expected a profile of {kinds}, since times of different devices cannot be compared"
        raise ContractError("Profile.compare", "baseline", baseline_kinds, reason)
    # A capture at the lowest level has no types or shapes, and then only names can be matched.
    if kernels["type"].isna().all() != baseline["type"].isna().all():
        kernels, baseline = _without_types_and_shapes(kernels), _without_types_and_shapes(baseline)
    table = _totals(baseline, "baseline_").merge(_totals(kernels, ""), "outer", on=SHAPE_KEYS)
    is_new, is_gone = table["baseline_calls"].isna(), table["calls"].isna()
    table["ratio"] = table["median_us"] / table["baseline_median_us"]
    table["change_us"] = table["total_us"].mask(is_gone, 0) - table["baseline_total_us"].mask(is_new, 0)
    ratios = pd.concat([table["ratio"], table["total_us"] / table["baseline_total_us"]], axis=1)
    has_changed = ((ratios > margin) | (ratios < 1 / margin)).any(axis=1)
    states = {"new": is_new, "gone": is_gone, "unknown": table["change_us"].isna(), "changed": has_changed}
    table.insert(len(SHAPE_KEYS), "status", np.select(list(states.values()), list(states), "same"))
    table[["calls", "baseline_calls"]] = table[["calls", "baseline_calls"]].fillna(0).astype(int)
    table["origin"] = ", ".join(sorted({*kernels["origin"].unique(), *baseline["origin"].unique()}))
    return table.sort_values("change_us", key=abs, ascending=False, kind="stable", ignore_index=True)


def _device_kinds(kernels: pd.DataFrame) -> str:
    return ", ".join(sorted({device.partition(":")[0] for device in kernels["device"].unique()}))


def _without_types_and_shapes(kernels: pd.DataFrame) -> pd.DataFrame:
    missing = pd.Series(pd.NA, kernels.index, TEXT)
    return kernels.assign(type=missing, input_shapes=missing, input_dtypes=missing)


def _totals(kernels: pd.DataFrame, prefix: str) -> pd.DataFrame:
    durations = launches(kernels).groupby(SHAPE_KEYS, dropna=False)["duration_us"]
    totals = durations.agg(calls="size", median_us="median").assign(total_us=durations.sum(min_count=1))
    return totals.add_prefix(prefix).reset_index()


def busy_us(kernels: Iterable[Mapping[str, Any]]) -> float:
    """Return how long at least one of the kernels ran, or NaN if one has no duration.

    Kernels on several streams run at the same time, so this can be far less than the sum of their durations.
    """
    total_us, last_start_ns, ahead_us = 0.0, 0, 0.0
    for start_ns, duration_us in sorted((kernel["start_ns"], kernel["duration_us"]) for kernel in kernels):
        # How long earlier kernels still run. The nanoseconds since 1970 are too many for a float.
        ahead_us = max(0.0, ahead_us - (start_ns - last_start_ns) / 1e3)
        total_us += duration_us - min(duration_us, ahead_us)
        last_start_ns, ahead_us = start_ns, max(ahead_us, duration_us)
    return total_us
