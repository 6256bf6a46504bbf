"""Merging passes. A capture takes one group of counters, so several groups need several runs."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from perfkit.errors import CaptureError, ContractError, require_among
from perfkit.profiles.columns import COMMUNICATION

GROUPS = {
    "pipe": "PipeUtilization",
    "arithmetic": "ArithmeticUtilization",
    "memory": "Memory",
    "memory_l0": "MemoryL0",
    "memory_ub": "MemoryUB",
    "conflicts": "ResourceConflictRatio",
    "l2": "L2Cache",
    "memory_access": "MemoryAccess",
}

Counters = str | Sequence[str] | None


def counter_groups(counters: Counters, op: str) -> list[str]:
    """Return the vendor's names of these groups. `counters` may use those names or the short ones."""
    if counters is None:
        return []
    groups: list[Any] = list(counters) if isinstance(counters, list | tuple) else [counters]
    for group in groups:
        if group not in GROUPS.values():
            require_among(op, "counters", group, GROUPS)
    if not groups:
        raise ContractError(op, "counters", counters, "expected at least one group, or None")
    return list(dict.fromkeys(GROUPS.get(group, group) for group in groups))


def merge_passes(passes: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return the first pass's kernels and times, with the counters of all passes.

    The nth launch of a kernel in one pass is matched with its nth launch in the others.
    """
    merged, *others = (_by_launch(kernels) for kernels in passes)
    for other in others:
        if len(unmatched := merged.index.symmetric_difference(other.index)):
            reason = f"they differ in {unmatched[0][1]}. Warm the code up, and make each run do the same work"
            raise CaptureError(
                f"the passes launched different kernels, so their counters cannot be merged: {reason}"
            )
        merged = merged.join(other[other.columns.difference(merged.columns, sort=False)])
    return merged.reset_index(drop=True)


def _by_launch(kernels: pd.DataFrame) -> pd.DataFrame:
    kernels = kernels.sort_values("start_ns", kind="stable")
    # A collective's name ends in a serial number that differs between runs.
    names = kernels["name"].mask(kernels["core"].isin([COMMUNICATION]), kernels["type"])
    keys = [kernels["device"], names.fillna(""), kernels["input_shapes"].fillna("")]
    return kernels.set_axis(
        pd.MultiIndex.from_arrays([*keys, kernels.groupby(keys).cumcount()], names=range(4))
    )
