"""Finding what limits one kernel, from its counters."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from perfkit.profiles.advice import HOW_TO_COUNT, advice_for
from perfkit.profiles.balance import balance_from_averages, balance_of_cores, blocks_of, core_time_us
from perfkit.profiles.columns import PIPES
from perfkit.profiles.counters import bandwidth_gb_per_s

# The lowest ratio at which one of msprof-analyze's rules calls a pipe the bound.
BUSY = 0.7
# The ratio at which msprof-analyze, and the roofline of msprof op, call a kernel compute bound.
SATURATED = 0.8
# Below this share of the kernel's time, the average core is mostly waiting for something else.
BALANCED = 0.75
# In a shorter kernel, cores are idle because of its start and end, and not because of imbalance.
SHORT_US = 50
# A kernel on few cores whose pipes are mostly idle has too little work to split, unless it runs this long.
SPLITTABLE_US = 10
# Pipes whose ratios add up to this fill the kernel when they take turns. It is msprof-analyze's threshold.
FILLED = 0.9
# About what kernels reach of the 1.6 TB/s memory of A2 and A3.
HIGH_GB_PER_S = 1000
# A launch that takes this many times the median is named, if it is also most of its group's time.
FAR_SLOWER = 5

PIPE_LIMITS = {
    **{"mac": "cube", "vec": "vector", "scalar": "scalar"},
    **dict.fromkeys(("mte1", "mte2"), "memory in"),
    **dict.fromkeys(("mte3", "fixpipe"), "memory out"),
}
# Matrix products that are fused with an exchange between ranks.
_ALSO_COMMUNICATES = r"all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|alltoall|dispatch.*combine"


class Limit(NamedTuple):
    limit: str
    evidence: str
    advice: str


class _Cause(NamedTuple):
    """A limit, and the finer `kind` that chooses the advice, if there is one."""

    limit: str
    evidence: str
    kind: str = ""


def limit_of(kernel: Mapping[str, Any], cores: pd.DataFrame | None = None) -> Limit:
    """Return a kernel's limit, from its row of `kernel_rows` and its per-core rows, if there are any."""
    known = {name: value for name, value in kernel.items() if not pd.isna(value)}
    cause = _by_role(known) or _by_work(known, cores)
    if cause is None:
        limit = _unknown(known)
    else:
        limit = Limit(cause.limit, cause.evidence, advice_for(cause.kind or cause.limit, known))
    notes = [limit.evidence, _clock_note(known), _slow_launch_note(known)]
    if impossible_calls := known.get("impossible_calls"):
        notes.append(f"the counters of {impossible_calls:.0f} launch(es) are impossible, and were set aside")
    return limit._replace(evidence="; ".join(filter(None, notes)))


def _by_role(known: Mapping[str, Any]) -> _Cause | None:
    role = known.get("role", "compute")
    core = f"core {known['core']}" if "core" in known else "no core was recorded"
    if role == "communication":
        return _Cause(
            role, f"it exchanges data between ranks ({core})", "late rank" if _slow_launch_note(known) else ""
        )
    if role == "scheduling":
        return _Cause(role, f"it prepares or schedules the work of other kernels ({core})")
    return _Cause("AI CPU fallback", core) if known.get("core") == "AI_CPU" else None


def _by_work(known: Mapping[str, Any], cores: pd.DataFrame | None) -> _Cause | None:
    ratios = working_ratios(known)
    cause = _by_counters(known, ratios, cores) if ratios else None
    if cause and cause.limit in ("cube", "vector"):
        return cause
    is_unexplained = cause and not cause.limit.startswith("memory")
    if cause and is_unexplained and re.search(_ALSO_COMMUNICATES, known.get("op", ""), re.IGNORECASE):
        return _Cause("communication", f"it both computes and exchanges data between ranks; {cause.evidence}")
    rates = bandwidth_gb_per_s(known)
    # Shapes can overstate the bytes, so idle copy pipes overrule them.
    if rates is None or (is_unexplained and _copying(ratios) < 0.5):
        return cause
    reached = f"its tensors, moved once, make {sum(rates):,.0f} GB/s"
    evidence = f"{cause.evidence}; {reached}" if cause else reached
    if cause and not is_unexplained:
        return _Cause(cause.limit, evidence, "bandwidth" if sum(rates) >= HIGH_GB_PER_S else "")
    if sum(rates) >= HIGH_GB_PER_S:
        return _Cause("memory in" if rates[0] >= rates[1] else "memory out", evidence, "bandwidth")
    return cause


def _by_counters(known: Mapping[str, Any], ratios: dict[str, float], cores: pd.DataFrame | None) -> _Cause:
    busiest = sorted(ratios, key=ratios.__getitem__, reverse=True)
    waiting = {name: " (mostly waiting)" for name in busiest if _only_waits(name, known)}
    evidence = ", ".join(f"{name} {ratios[name]:.2f}{waiting.get(name, '')}" for name in busiest[:3])
    if (blocks := blocks_of(known, cores)) and blocks.evidence:
        evidence += f"; {blocks.evidence}"
    if idle_cores := _by_idle_cores(known, ratios, cores, evidence):
        return idle_cores
    # A saturated arithmetic pipe comes first, since the copies overlap with it. The scalar pipe comes last,
    # since its time includes waiting for the others.
    saturated = [name for name in ("aic_mac_ratio", "aiv_vec_ratio") if ratios.get(name, 0) >= SATURATED]
    working = [name for name in busiest if "scalar" not in name]
    for name in sorted(working, key=lambda name: name not in saturated):
        if ratios[name] >= BUSY:
            return _Cause(PIPE_LIMITS[name.split("_")[1]], evidence)
    if _copying(ratios) >= FILLED and re.search("mte[23]", working[0]):
        together = f"loads and stores add up to {_copying(ratios):.2f}"
        return _Cause(PIPE_LIMITS[working[0].split("_")[1]], f"{together}: {evidence}")
    if any(ratios[name] >= BUSY and name not in waiting for name in busiest):
        return _Cause("scalar", evidence)
    if known.get("median_us", math.inf) < SPLITTABLE_US:
        kind = "short"
    elif blocks and blocks.waves > 2:
        kind = "waves"
    else:
        kind = "taking turns" if sum(ratios[name] for name in working) >= BUSY else "stalls"
    return _Cause("latency", f"no pipe works {BUSY:.0%} of the time: {evidence}", kind)


def _by_idle_cores(
    known: Mapping[str, Any], ratios: dict[str, float], cores: pd.DataFrame | None, evidence: str
) -> _Cause | None:
    blocks = blocks_of(known, cores)
    if blocks and blocks.are_few:
        is_working = any(ratio >= 0.5 for name, ratio in ratios.items() if "scalar" not in name)
        if is_working or core_time_us(known) >= SPLITTABLE_US:
            return _Cause("core imbalance", evidence, "few blocks")
    duration_us = known.get("median_us", 0)
    balance = balance_from_averages(known, blocks) if cores is None else balance_of_cores(cores, duration_us)
    if balance is None or balance.busy_share >= BALANCED:
        return None
    evidence = f"{balance.evidence}; {evidence}"
    if cores is None and blocks and blocks.waves > 2:
        return _Cause("latency", evidence, "waves")
    if cores is not None or duration_us >= SHORT_US:
        return _Cause("core imbalance", evidence)
    # A short kernel's fixed cost is always a large share. It is the limit only if it is over half.
    return _Cause("latency", evidence, "short") if balance.busy_share < 0.5 else None


def _copying(ratios: Mapping[str, float]) -> float:
    """Return the sum of the load and store pipes' ratios, for the kind of core that copies most."""
    return max(ratios.get(f"{side}_mte2_ratio", 0) + ratios.get(f"{side}_mte3_ratio", 0) for side in PIPES)


def _unknown(known: Mapping[str, Any]) -> Limit:
    if not known.get("device", "npu").startswith("npu"):
        return Limit(
            "unknown", f"{known['device']} has no pipe counters", f"They need an NPU. {HOW_TO_COUNT}"
        )
    if known.get("core", "").endswith("_SQE"):
        return Limit("unknown", f"a {known['core']} task uses no AI core, so it has no pipe counters", "")
    if known.get("impossible_calls"):
        return Limit("unknown", "", advice_for("impossible counters", known))
    return Limit("unknown", "no pipe counters", HOW_TO_COUNT)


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


def _only_waits(name: str, known: Mapping[str, Any]) -> bool:
    """Return whether a pipe issues instructions for less than half of its time."""
    issuing = [name.replace("ratio", f"{issue}_time_us") for issue in ("single", "dual")]
    if not all(column in known for column in issuing):
        return False
    return bool(sum(known[column] for column in issuing) < known[name.replace("ratio", "time_us")] / 2)


def _clock_note(known: Mapping[str, Any]) -> str:
    clock_mhz, rated_mhz = known.get("clock_mhz", math.inf), known.get("rated_clock_mhz", 0)
    return f"the clock was {clock_mhz:.0f} of {rated_mhz:.0f} MHz" if clock_mhz < rated_mhz else ""


def _slow_launch_note(known: Mapping[str, Any]) -> str:
    slowest_us, median_us = known.get("max_us", 0), known.get("median_us", 0)
    if not (slowest_us > FAR_SLOWER * median_us and 2 * slowest_us > known["total_us"]):
        return ""
    share = slowest_us / known["total_us"]
    return f"one launch takes {slowest_us:,.0f} µs, {share:.1%} of the time, and the median {median_us:,.1f}"
