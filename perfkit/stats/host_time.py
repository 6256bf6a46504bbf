"""Time that a call spends on the host, which a device's timers do not see."""

import math

from perfkit.core.results import Row

# A launch and the wait for its end take up to this long for any kernel.
USUAL_HOST_US = 100
# End-to-end times have few samples, so only this factor between two counts.
CLEARLY_LONGER = 1.25


def is_host_bound(row: Row) -> bool:
    """Return whether most of a call's end-to-end time is outside its measured time."""
    host_us = _end_to_end_us(row) - row.get("time_us", math.nan)
    return host_us > USUAL_HOST_US and host_us > row["time_us"]


def loses_on_the_host(winner: Row, loser: Row) -> bool:
    """Return whether the row with the shorter device time takes longer in all, because of the host."""
    return is_host_bound(winner) and _end_to_end_us(winner) > CLEARLY_LONGER * _end_to_end_us(loser)


def _end_to_end_us(row: Row) -> float:
    return row.get("end_to_end_us") or math.nan
