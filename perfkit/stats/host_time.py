"""Time that a call spends on the host, which a device's timers do not see."""

import math

import pandas as pd

from perfkit.core.results import Row

# Ordinary launches, with the wait for their end, differ by up to this much.
USUAL_HOST_US = 100
# End-to-end times have few samples, so only this factor between two counts.
CLEARLY_LONGER = 1.25


def is_host_bound(row: Row) -> bool:
    """Return whether most of a call's end-to-end time is outside its measured time."""
    return _host_us(row) > USUAL_HOST_US and _host_us(row) > row["time_us"]


def loses_on_the_host(row: Row, rival: Row) -> bool:
    """Return whether a row takes clearly longer than its rival in all, with more time on the host."""
    has_more_host_time = _host_us(row) > _host_us(rival) + USUAL_HOST_US
    return has_more_host_time and row["end_to_end_us"] > CLEARLY_LONGER * rival["end_to_end_us"]


def is_faster_only_on_the_device(results: pd.DataFrame) -> pd.Series:
    """Return which rows look faster than the row of their case and run that is fastest end to end."""
    rows = results.reindex(columns=["case", "run", "time_us", "end_to_end_us"]).to_dict("records")
    best: dict[object, Row] = {}
    for row in sorted(
        (row for row in rows if row["end_to_end_us"] > 0), key=lambda row: row["end_to_end_us"]
    ):
        best.setdefault((row["case"], row["run"]), row)
    pairs = [(row, best.get((row["case"], row["run"]), row)) for row in rows]
    flags = [row["time_us"] <= rival["time_us"] and loses_on_the_host(row, rival) for row, rival in pairs]
    return pd.Series(flags, results.index, bool)


def host_time_note(results: pd.DataFrame) -> str:
    """Return a sentence that names those rows' variants, or empty text if there are none."""
    if not (is_misleading := is_faster_only_on_the_device(results)).any():
        return ""
    names = ", ".join(results["variant"][is_misleading.to_numpy()].unique())
    return f"Faster only on the device, and slower end to end: {names}."


def _host_us(row: Row) -> float:
    return (row.get("end_to_end_us") or math.nan) - row.get("time_us", math.nan)
