"""Finding a capture's chip from its core count and clock."""

import math

import pandas as pd

from perfkit.chips import Chip, chip, known_chips

# The counters are rounded, so a figure that follows from them can be off by this share.
TOLERANCE = 0.01
# A chip that is listed at 1500 MHz can run at 1650.
MOST_OVER_LISTED_CLOCK = 1.1
# The time of a shorter kernel has too few digits.
LEAST_US = 1
COLUMNS = [
    *("core", "block_dim", "duration_us", "cube_utilization_percent"),
    *("aic_time_us", "aic_total_cycles", "aiv_time_us", "aiv_total_cycles"),
]


def possible_chips(kernels: pd.DataFrame) -> list[Chip]:
    """Return the chips that fit one device's counters, at its clock. The slowest memory comes first.

    The list is empty if no listed chip fits, or if those that fit differ in their cores.
    """
    rows = kernels.reindex(columns=COLUMNS)
    blocks = rows["block_dim"].astype(float)
    # The cycles are summed over the cores in use, so these two are the clock times that number.
    cube_mhz = (rows["aic_total_cycles"] / rows["aic_time_us"])[rows["aic_time_us"] >= LEAST_US]
    is_vector = (rows["aiv_time_us"] >= LEAST_US) & rows["core"].isin(["AI_VECTOR_CORE"])
    vector_mhz = (rows["aiv_total_cycles"] / rows["aiv_time_us"])[is_vector]
    per_block_mhz = pd.concat([cube_mhz / blocks, vector_mhz / blocks]).loc[lambda mhz: mhz.between(1, 1e4)]
    if per_block_mhz.empty:
        return []
    # A launch with more blocks than cores gives too low a figure.
    clock_mhz = float(round(per_block_mhz.quantile(0.75, interpolation="higher"), -1))
    used_cores = pd.concat([cube_mhz, vector_mhz / 2]).quantile(0.99, interpolation="higher") / clock_mhz
    # The utilisation is a share of all cube cores. On some chips it also counts a spare one.
    occupied = rows[rows["cube_utilization_percent"] > 1]
    all_mhz = (
        100 * occupied["aic_total_cycles"] / occupied["cube_utilization_percent"] / occupied["duration_us"]
    )
    counted_cores = all_mhz.median() / clock_mhz if len(all_mhz) else math.nan
    fitting = [
        listed
        for listed in known_chips()
        if 1 - TOLERANCE <= clock_mhz / listed.clock_mhz <= MOST_OVER_LISTED_CLOCK + TOLERANCE
        and listed.cube_cores >= used_cores * (1 - TOLERANCE)
        and (math.isnan(counted_cores) or -0.25 <= counted_cores - listed.cube_cores <= 1.25)
    ]
    if math.isnan(counted_cores):
        # Launches that fill a chip exactly are the only other sign of its size.
        fitting = [listed for listed in fitting if abs(listed.cube_cores - used_cores) < 0.25]
        if len(cube_mhz) + len(vector_mhz) < 2:
            return []
    if len({listed.cube_cores for listed in fitting}) != 1:
        return []
    fitting.sort(key=lambda listed: (listed.hbm_gb_per_s, abs(listed.clock_mhz - clock_mhz)))
    return [chip(listed, clock_mhz=clock_mhz) for listed in fitting]


def chip_of_label(label: str) -> Chip:
    """Return the one of `possible_chips` that has this label."""
    name, _, clock_mhz = label.partition(", clock_mhz=")
    return chip(name, clock_mhz=float(clock_mhz)) if clock_mhz else chip(name)
