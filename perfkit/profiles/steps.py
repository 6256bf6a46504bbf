"""Splitting each step's time into compute, communication and idle time."""

import numpy as np
import pandas as pd

from perfkit.profiles.columns import PLACEHOLDER
from perfkit.profiles.intervals import bounds_ns, covered_ns
from perfkit.profiles.summary import PLACE_KEYS

STEP_KEYS = [*PLACE_KEYS, "step"]
PARTS = ["compute_us", "communication_us", "idle_us"]
STEP_END = "step_end_ns"
"""A column of a selection's tasks. It keeps a step's length when the next step is no longer there."""
# A rank is named if the others spend this share of its step longer in communication than it does.
WAITING_SHARE = 0.05
# The clocks of two servers differ. Captures that are further apart than this are of different runs.
CLOCK_ERROR_NS = 10**10
# In a capture with no steps, a longer gap is a pause: the program was doing something else.
PAUSE_NS = 10**9

_NO_STEP = -1


def step_times(tasks: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each step of each capture and device."""
    timed = timed_tasks(tasks)
    steps, groups = step_bounds(timed)
    starts_ns, ends_ns = timed["start_ns"].to_numpy(), timed["end_ns"].to_numpy()

    def covered(chosen: np.ndarray) -> np.ndarray:
        return covered_ns(starts_ns[chosen], ends_ns[chosen], groups[chosen], len(steps))

    communicates = timed["communicates"].to_numpy()
    compute_ns, busy_ns = covered(~communicates), covered(np.ones(len(timed), bool))
    total_ns = steps["end_ns"] - steps["start_ns"]
    steps = steps.assign(
        total_us=total_ns / 1e3,
        compute_us=compute_ns / 1e3,
        communication_us=(busy_ns - compute_ns) / 1e3,
        idle_us=(total_ns - busy_ns) / 1e3,
        overlapped_us=(covered(communicates) + compute_ns - busy_ns) / 1e3,
    )
    whole_ns = covered_ns(starts_ns, ends_ns, groups, len(steps), bridged_ns=PAUSE_NS)
    steps["paused_us"] = ((total_ns - whole_ns) / 1e3).where(steps["step"].isna(), 0)
    steps["others_wait_us"] = _others_wait_us(steps)
    steps["waited_for"] = steps["others_wait_us"].notna()
    shown = [
        "total_us",
        *PARTS,
        "overlapped_us",
        "paused_us",
        "waited_for",
        "others_wait_us",
        "start_ns",
        "origin",
    ]
    return steps[["capture", "device", "step", *shown]]


def timed_tasks(tasks: pd.DataFrame) -> pd.DataFrame:
    """Return the interval and the step of each task that has them, with the index of `tasks`."""
    columns = [*STEP_KEYS, "start_ns", "duration_us", STEP_END]
    is_timed = tasks["start_ns"].notna() & tasks["duration_us"].between(0, np.inf, inclusive="left")
    timed = tasks.filter(columns).assign(communicates=tasks["role"].isin(["communication"]))
    timed = timed[is_timed & ~tasks["core"].isin([PLACEHOLDER])].astype({"start_ns": "int64"})
    timed["end_ns"] = timed["start_ns"] + (timed["duration_us"] * 1e3).round().astype("int64")
    has_step = timed["step"].notna()
    if has_step.all() or not has_step.any():
        return timed
    # In a capture with steps, a task without one belongs to the step in which it starts, if there is one.
    is_outside = pd.Series(False, timed.index)
    for place, steps in step_bounds(timed[has_step])[0].groupby(PLACE_KEYS):
        steps = steps.sort_values("start_ns")
        loose = timed[~has_step & (timed[PLACE_KEYS] == list(place)).all(axis=1)]
        latest = np.searchsorted(steps["start_ns"], loose["start_ns"], side="right") - 1
        timed.loc[loose.index, "step"] = steps["step"].to_numpy("int64")[latest]
        is_outside[loose.index] = (latest < 0) | (loose["start_ns"] >= steps["end_ns"].to_numpy()[latest])
    return timed[~is_outside]


def step_bounds(timed: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    """Return each step's start and end, and each task's row in that table.

    As in the vendor's table, a step lasts until the next one starts. The last ends with its last task.
    """
    grouped = timed.assign(step=timed["step"].fillna(_NO_STEP)).groupby(STEP_KEYS)
    steps, groups = grouped.size().index.to_frame(index=False), grouped.ngroup().to_numpy("int64")
    ends_ns = timed["end_ns"].to_numpy()
    if STEP_END in timed:
        ends_ns = np.maximum(ends_ns, timed[STEP_END].to_numpy("int64", na_value=0))
    first_ns, last_ns = bounds_ns(timed["start_ns"].to_numpy(), ends_ns, groups, len(steps))
    next_step = steps.groupby(PLACE_KEYS)["step"].shift(-1)
    has_next = (next_step == steps["step"] + 1).to_numpy(bool, na_value=False)
    last_ns = np.where(has_next, np.maximum(last_ns, np.roll(first_ns, -1)), last_ns)
    step = steps["step"].astype("Int64")
    return steps.assign(step=step.mask(step == _NO_STEP), start_ns=first_ns, end_ns=last_ns), groups


def _others_wait_us(steps: pd.DataFrame) -> pd.Series:
    """Return how much longer the other ranks communicate, for the rank that they wait for. Else NaN.

    A collective ends on all ranks together, so the rank that arrives last spends the least time in it.
    """
    ranks = steps.assign(spent_us=steps["communication_us"] + steps["overlapped_us"])
    ranks = ranks[ranks["spent_us"] > 0].sort_values("start_ns")
    is_new_run = ranks["start_ns"] > ranks["end_ns"].cummax().shift(fill_value=0) + CLOCK_ERROR_NS
    same_step = ranks.groupby([is_new_run.cumsum(), "step"], dropna=False).ngroup()
    is_least = ranks["spent_us"] == ranks["spent_us"].groupby(same_step).transform("min")
    others_us = ranks["spent_us"].mask(is_least).groupby(same_step).transform("median")
    wait_us = others_us - ranks["spent_us"]
    # If most ranks share the least time, then none of them stands out.
    is_few = is_least.groupby(same_step).transform("mean") <= 0.5
    is_named = is_least & is_few & (wait_us >= WAITING_SHARE * ranks["total_us"])
    return wait_us[is_named].reindex(steps.index)
