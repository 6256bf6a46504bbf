"""The copy floor: how long the device takes just to move a case's bytes."""

import numpy as np
import pandas as pd

from perfkit.core.results import require_columns
from perfkit.devices import find_device
from perfkit.devices.sampling import copy_call
from perfkit.errors import ContractError
from perfkit.measure.rounds import time_calls
from perfkit.workers.settings import Effort


def copy_floor(results: pd.DataFrame, effort: Effort | None = None) -> pd.DataFrame:
    """Add `floor_us`, the time to copy each row's bytes, and `floor_ratio`, the row's time over that.

    Args:
        results: Rows that were measured on this machine.
        effort: When the sampling of each copy stops.
    """
    require_columns("copy_floor", results, ("device", "chip", "cache", "bytes", "time_us"))
    floors_us = np.full(len(results), np.nan)
    timed = results.reset_index(drop=True).dropna(subset="time_us")
    for (name, chip, cache, moved_bytes), rows in timed.groupby(["device", "chip", "cache", "bytes"]):
        device = find_device(name, "copy_floor")
        if device.chip != chip:
            raise ContractError(
                "copy_floor", "results", chip, f"expected rows measured on this {device.chip}"
            )
        samples_us = time_calls(
            {"copy": copy_call(int(moved_bytes), device)}, device, cache, effort or Effort()
        )
        floors_us[rows.index] = np.median(samples_us["copy"])
    return results.assign(floor_us=floors_us, floor_ratio=results["time_us"].to_numpy() / floors_us)
