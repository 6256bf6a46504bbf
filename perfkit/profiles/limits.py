"""Finding what limits one kernel, from its counters."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from perfkit.profiles.columns import PIPES

# The lowest ratio at which one of msprof-analyze's rules calls a pipe the bound.
BUSY = 0.7
# The ratio at which msprof-analyze, and the roofline of msprof op, call a kernel compute bound.
SATURATED = 0.8
# Below this share of the kernel's time, the average core is mostly waiting for something else.
BALANCED = 0.75
# In a shorter kernel, cores are idle because of its start and end, and not because of imbalance.
SHORT_US = 50
# Chips with separate cube and vector cores have at least 20 and 40, so this many blocks leave half idle.
FEW_BLOCKS = 10

PIPE_LIMITS = {
    **{"mac": "cube", "vec": "vector", "scalar": "scalar"},
    **dict.fromkeys(("mte1", "mte2"), "memory in"),
    **dict.fromkeys(("mte3", "fixpipe"), "memory out"),
}
ADVICE = {
    "cube": "Near the compute roof: do fewer products, or use an 8-bit dtype.",
    "vector": "Cut vector passes: fuse element-wise steps, avoid casts, or move work to the cube.",
    "memory in": "Read fewer bytes in larger transfers: reuse tiles, quantise, gather contiguous blocks. "
    "A busy pipe need not mean full bandwidth; the memory counters tell.",
    "memory out": "Write less: fuse with the consumer, keep partial results on chip, align the stores.",
    "scalar": "Hoist address arithmetic and use fewer, larger instructions. Scalar time includes waiting; "
    "msprof op separates the two.",
    "latency": "No pipe is saturated: give each launch more work, fuse it with neighbours, or double-buffer.",
    "core imbalance": "Split the work more evenly or more finely, such as over keys for a small batch.",
    "AI CPU fallback": "It did not run on an AI core: use a dtype or an operator that has an AI Core kernel.",
    "communication": "It includes waiting for other ranks: compare them, and overlap it with compute.",
    "scheduling": "It runs on the AI CPU by design.",
}
_HOW_TO_COUNT = (
    "Capture with counters='pipe'; in torch_npu, profiler_level=Level1 and aic_metrics=PipeUtilization; "
    "in msprof, --task-time=l1 --ai-core=on --aic-metrics=PipeUtilization."
)


class Limit(NamedTuple):
    limit: str
    evidence: str
    advice: str


class _Balance(NamedTuple):
    """How much of the kernel's time the average core is busy."""

    busy_share: float
    evidence: str


def limit_of(kernel: Mapping[str, Any], cores: pd.DataFrame | None = None) -> Limit:
    """Return a kernel's limit, from its row of a summary and its per-core rows, if there are any."""
    known = {name: value for name, value in kernel.items() if not pd.isna(value)}
    core, role = known.get("core"), known.get("role", "compute")
    if role != "compute" or core == "AI_CPU":
        return _with_advice("AI CPU fallback" if role == "compute" else role, f"core {core}")
    ratios = working_ratios(known)
    if not ratios:
        return _unknown(known)
    busiest = sorted(ratios, key=ratios.__getitem__, reverse=True)
    waiting = {name: " (mostly waiting)" for name in busiest if _only_waits(name, known)}
    evidence = ", ".join(f"{name} {ratios[name]:.2f}{waiting.get(name, '')}" for name in busiest[:3])
    balance = _balance_of_cores(cores) if cores is not None else _balance_from_averages(known)
    if balance and balance.busy_share < BALANCED:
        limit = "latency" if cores is None and known["median_us"] < SHORT_US else "core imbalance"
        # A short kernel's fixed cost is always a large share. It is the limit only if it is over half.
        if limit != "latency" or balance.busy_share < 0.5:
            return _with_advice(limit, f"{balance.evidence}; {evidence}")
    # A saturated arithmetic pipe comes first, since the copies overlap with it. The scalar pipe comes last,
    # since its time includes waiting for the others.
    saturated = [name for name in ("aic_mac_ratio", "aiv_vec_ratio") if ratios.get(name, 0) >= SATURATED]
    for name in sorted(busiest, key=lambda name: (name not in saturated, "scalar" in name)):
        if ratios[name] >= BUSY and name not in waiting:
            return _with_advice(PIPE_LIMITS[name.split("_")[1]], evidence + _clock_note(known))
    return _with_advice("latency", f"no pipe works {BUSY:.0%} of the time: {evidence}{_clock_note(known)}")


def _with_advice(limit: str, evidence: str) -> Limit:
    return Limit(limit, evidence, ADVICE[limit])


def _unknown(known: Mapping[str, Any]) -> Limit:
    if not known.get("device", "npu").startswith("npu"):
        return Limit(
            "unknown", f"{known['device']} has no pipe counters", f"They need an NPU. {_HOW_TO_COUNT}"
        )
    if known.get("core", "").endswith("_SQE"):
        return Limit("unknown", f"a {known['core']} task uses no AI core, so it has no pipe counters", "")
    return Limit("unknown", "no pipe counters", _HOW_TO_COUNT)


def working_ratios(known: Mapping[str, Any]) -> dict[str, float]:
    """Return the pipe ratios. A kind of core that ended early is left out: its scalar pipe looks busy."""
    measure = "time_us" if any(known.get(f"{side}_time_us") for side in PIPES) else "total_cycles"
    spent = {side: known.get(f"{side}_{measure}", math.nan) for side in PIPES}
    longest = max((value for value in spent.values() if value > 0), default=0)
    names = [
        f"{side}_{pipe}_ratio"
        for side, pipes in PIPES.items()
        if not spent[side] < longest / 3
        for pipe in pipes
    ]
    ratios = {name: known[name] for name in names if name in known}
    return ratios if any(ratios.values()) else {}


def _balance_of_cores(cores: pd.DataFrame) -> _Balance | None:
    slowest = cores.loc[cores["time_us"].fillna(0).idxmax()]
    times_us = cores.loc[cores["unit"] == slowest["unit"], "time_us"]
    if not times_us.max() > 0:
        return None
    span = f"{times_us.min():.3g} to {times_us.max():.3g} µs, mean {times_us.mean():.3g}"
    return _Balance(times_us.mean() / times_us.max(), f"{slowest['unit']} cores take {span}")


def _balance_from_averages(known: Mapping[str, Any]) -> _Balance | None:
    """Compare the average core's time with the kernel's, for a capture that has no per-core rows."""
    core_us = max(known.get(f"{side}_time_us", 0) for side in PIPES)
    duration_us = known.get("median_us", 0)
    if not (core_us and duration_us):
        return None
    if duration_us >= SHORT_US and "aiv_time_us" in known and 0 < known.get("block_dim", 0) < FEW_BLOCKS:
        return _Balance(0, f"{known['block_dim']:.0f} block(s) do all {duration_us:,.1f} µs")
    evidence = f"the average core runs {core_us:,.1f} of the kernel's {duration_us:,.1f} µs"
    return _Balance(core_us / duration_us, evidence)


def _only_waits(name: str, known: Mapping[str, Any]) -> bool:
    """Return whether a pipe issues instructions for less than half of its time."""
    issuing = [name.replace("ratio", f"{issue}_time_us") for issue in ("single", "dual")]
    if not all(column in known for column in issuing):
        return False
    return bool(sum(known[column] for column in issuing) < known[name.replace("ratio", "time_us")] / 2)


def _clock_note(known: Mapping[str, Any]) -> str:
    clock_mhz, rated_mhz = known.get("clock_mhz", math.inf), known.get("rated_clock_mhz", 0)
    return f"; the clock was {clock_mhz:.0f} of {rated_mhz:.0f} MHz" if clock_mhz < rated_mhz else ""
