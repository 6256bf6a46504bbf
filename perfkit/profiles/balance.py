"""How a kernel's blocks fill the cores. A block is not a core: there may be far fewer, or far more."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

# The cube cores of the chips that have separate cores. Each has twice as many vector cores.
CUBE_CORE_COUNTS = (20, 24, 28, 32, 36)


@dataclass(frozen=True)
class Blocks:
    """A kernel's blocks, on a chip with separate cube and vector cores."""

    count: int
    unit: str

    @property
    def core_counts(self) -> list[int]:
        return [count * (2 if self.unit == "vector" else 1) for count in CUBE_CORE_COUNTS]

    @property
    def are_few(self) -> bool:
        """Whether over half of the cores get no block, even on the smallest chip."""
        return 2 * self.count < self.core_counts[0]

    @property
    def waves(self) -> int:
        """About how many blocks each core runs in turn. A count that some chip has is taken as one wave."""
        return 1 if self.count in self.core_counts else math.ceil(self.count / self.core_counts[1])

    @property
    def evidence(self) -> str:
        if self.are_few:
            return f"{self.count} block(s) for at least {self.core_counts[0]} {self.unit} cores"
        return f"{self.count:,} blocks run in waves" if self.waves > 1 else ""


class Balance(NamedTuple):
    """How much of the kernel's time the average core is busy."""

    busy_share: float
    evidence: str


def blocks_of(known: Mapping[str, Any], cores: pd.DataFrame | None) -> Blocks | None:
    """Return a kernel's blocks, or None if they are unknown or the chip has one kind of core."""
    units = set() if cores is None else set(cores["unit"])
    if not known.get("block_dim") or not ("aiv_time_us" in known or units & {"cube", "vector"}):
        return None
    is_vector = known.get("core") in ("AI_VECTOR_CORE", "MIX_AIV") or units == {"vector"}
    return Blocks(round(known["block_dim"]), "vector" if is_vector else "cube")


def balance_of_cores(cores: pd.DataFrame, duration_us: float) -> Balance | None:
    """Compare the average core's time with the slowest block's, from the rows of `msprof op`."""
    slowest = cores.loc[cores["time_us"].fillna(0).idxmax()]
    times_us = cores.loc[cores["unit"] == slowest["unit"], "time_us"].dropna()
    if not times_us.max() > 0:
        return None
    blocks = Blocks(len(times_us), slowest["unit"])
    span = f"{times_us.min():.3g} to {times_us.max():.3g} µs, mean {times_us.mean():.3g}"
    if blocks.count > blocks.core_counts[0] and 1.5 * times_us.max() < duration_us:
        return None  # No block lasts as long as the kernel, so the cores ran several each.
    if blocks.waves > 1:
        core_us = times_us.sum() / blocks.core_counts[0]
        return Balance(core_us / times_us.max(), f"{blocks.unit} blocks take {span}")
    return Balance(times_us.mean() / times_us.max(), f"{blocks.unit} cores take {span}")


def balance_from_averages(known: Mapping[str, Any], blocks: Blocks | None) -> Balance | None:
    """Compare the average core's time with the kernel's, for a capture that has no per-core rows."""
    core_us, duration_us = core_time_us(known), known.get("median_us", 0)
    if not (core_us and duration_us):
        return None
    if blocks and blocks.waves > 1 and 0.5 < core_us * blocks.waves / duration_us < 1.25:
        return None  # The time is one block's, and the waves together fill the kernel.
    evidence = f"the average core runs {core_us:,.1f} of the kernel's {duration_us:,.1f} µs"
    return Balance(core_us / duration_us, evidence)


def core_time_us(known: Mapping[str, Any]) -> float:
    return float(max(known.get("aic_time_us", 0), known.get("aiv_time_us", 0)))
