"""The scatter of real kernel times."""

import csv
import math
import statistics
from collections import defaultdict
from functools import cache, lru_cache
from pathlib import Path

# The model has 28 layers. A longer series mixes several calls of each layer, and has two peaks.
_SERIES_LENGTHS = range(14, 29)
_CAPTURE = "torch-910b-cann83-llm/rank_0_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv"


def factor(profiles, duration_us, random):
    """Draw a time over its median, from the real kernel whose median is nearest to `duration_us`."""
    ratios = _nearest(profiles, round(math.log2(duration_us)))
    # Between two real samples, since a real timer does not repeat a few values.
    position = random.random() * (len(ratios) - 1)
    below = int(position)
    return ratios[below] + (position - below) * (ratios[below + 1] - ratios[below])


@lru_cache
def _nearest(profiles, log2_us):
    times_us = min(_series(profiles), key=lambda times: abs(math.log2(statistics.median(times)) - log2_us))
    return [time_us / statistics.median(times_us) for time_us in times_us]


@cache
def _series(profiles):
    series = defaultdict(list)
    with Path(profiles, _CAPTURE).open(newline="") as file:
        for row in csv.DictReader(file):
            if row["Input Shapes"] != "N/A":
                series[row["Name"], row["Input Shapes"], row["Input Data Types"]].append(row["Duration(us)"])
    return [sorted(map(float, times)) for times in series.values() if len(times) in _SERIES_LENGTHS]
