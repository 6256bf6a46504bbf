"""The physical model: what a plan asks of each pipe, and how the pipes add up to a time.

Every term is a count from the plan at a published rate, times one named constant. Terms are for the busiest
core, so waves and idle cores need no term of their own.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from perfkit.ascend.model.base import Plan, round_up
from perfkit.chips import Family
from perfkit.core.sizes import ceil_div
from perfkit.operators.attention.case import FLOPS_PER_HEAD_AND_KEY, SparseAttention
from perfkit.operators.attention.plan import ROW_BYTES, selected_keys
from perfkit.operators.batch.quant import LATENT_DIM
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.indexer.contract import HEAD_DIM
from perfkit.operators.indexer.plan import ENTRY_BYTES
from perfkit.operators.polar.case import Polar
from perfkit.operators.polar.plan import COMPOSITE_KERNELS

FIXED = "fixed"
PIPES = ("cube", "vector", "transfer", "hbm")
TIMERS = ("kernel", "event")
HEAD_ROWS = "heads × query_tokens"


class Prior(NamedTuple):
    """What a constant is taken to be before any timing, by what factor that may be off, and its limits."""

    value: float
    factor: float
    least: float = 0
    most: float = math.inf


# docs/prediction.md explains each. A slowdown is the time taken over the time at the published rate.
# Only the rates of the cube and HBM are peaks. The other pipes rest on assumed counts, which may be too high.
PRIORS = {
    "launch_us": Prior(15, 2),
    "event_us": Prior(15, 2),
    "exposed": Prior(0.25, 2, most=1),
    "cube_slowdown": Prior(1.1, 1.1, least=1),
    "vector_slowdown": Prior(1.5, 1.5),
    "merge_slowdown": Prior(1.5, 2),
    "transfer_slowdown": Prior(1, 1.5),
    "hbm_slowdown": Prior(1.25, 1.15, least=1),
    "gather_cycles": Prior(100, 2),
    "vector_launch_us": Prior(2.2, 2),
    "trig_cycles": Prior(0.6, 3),
    "thread_cycles": Prior(0.4, 2),
}


class Rates(NamedTuple):
    """What one core does in a cycle (Ascend/mskpp 065b75c; hicann/runtime 681ef7610)."""

    lanes: int
    read_bytes: int
    start_cycles: int
    """What a transfer takes however small it is."""


RATES = {Family.A2_A3: Rates(32, 110, 175), Family.ASCEND_950: Rates(64, 100, 140)}
CUBE_FLOPS = 2 * 16**3
MERGE_BYTES = 16
# The compiler's cost model treats a shorter innermost block apart (hicann/graph-autofusion 628a6d0).
SHORT_ROW_BYTES = 256
# Fewer threads are assumed to hide less latency. 512 were as fast as 1024 (hicann/asc-devkit 57ffc0e).
ENOUGH_THREADS = 512


class Term(NamedTuple):
    pipe: str
    name: str
    constant: str
    us: float
    """The time if the constant were 1."""


def terms_of(plan: Plan, timer: str) -> list[Term]:
    if not plan.block_dim:
        return []
    events = [Term(FIXED, "gaps between events", "event_us", 1)] if timer == "event" else []
    return [*_MODELS[type(plan.case)](plan, plan.case), *events]


def overlaps(plan: Plan) -> bool:
    """Whether pipes work at once. In a chain of kernels, one's arithmetic cannot hide the next's traffic."""
    return plan.build != "composite"


def total_us(fixed_us: Any, pipes_us: Any, exposed: Any) -> Any:
    """Pipes overlap, so the longest sets the time, and the others add the share that it fails to hide."""
    longest = np.max(pipes_us, -1)
    return fixed_us + longest + exposed * (np.sum(pipes_us, -1) - longest)


def roofline_us(plan: Plan, cached_bytes: int = 0) -> float:
    """The longer of the FLOPs at the cube's peak and the uncached bytes at HBM's."""
    case, chip = plan.case, plan.chip
    # Only the indexer multiplies in 8 bits.
    tflops = chip.cube_tflops * (2 if isinstance(case, Indexer) and case.quant else 1)
    return max(case.flops / tflops / 1e6, (case.bytes - cached_bytes) / chip.hbm_gb_per_s / 1e3)


def sizes_of(plan: Plan) -> dict[str, Any]:
    """The quantities in which a prediction can lie far from what was fitted. A bool picks another kernel."""
    case = plan.case
    sizes = {"hbm_gb_per_s": plan.chip.hbm_gb_per_s, "clock_mhz": plan.chip.clock_mhz} | plan.tiling
    if isinstance(case, Polar):
        # A broadcast timed on a few elements, where the launch hides it, says nothing of a large one.
        return (
            sizes
            | {"elements": case.elements}
            | {
                f"elements with {name} broadcast": case.elements * (math.prod(shape) < case.elements)
                for name, shape in (("abs", case.abs), ("angle", case.angle))
            }
        )
    assert isinstance(case, Indexer | SparseAttention)
    sizes |= {"q_len": max(q_len for q_len, _ in case.length_pairs), "query_tokens": case.query_tokens}
    sizes |= {"heads": case.heads, HEAD_ROWS: case.heads * case.query_tokens}
    if isinstance(case, Indexer):
        # Keys that are not paged are copied a tile at a time, as from pages of that size.
        page_size = case.page_size if case.layout_kv == "PA_BSND" else plan.vendors_tiling.key_tile
        return sizes | {"kv_len": case.longest_kv_len, "topk": case.topk, "page_size": page_size}
    # The head tile matters only through the cores that it spreads a token over.
    del sizes["head_tile"]
    sizes |= {"sharing a token between cores": plan.fields["cores_per_token"] > 1}
    sizes |= {"splitting a token's keys": plan.tiling["kv_splits"] > 1}
    return sizes | {"selected_keys": int(selected_keys(case).max(initial=0)), "block_size": case.block_size}


def settings_of(plan: Plan) -> list[str]:
    """Choices that may change a real kernel's time in ways that the model does not see."""
    if isinstance(plan.case, Polar):
        return []
    names = (
        ("layout_kv", "selection", "page_size") if isinstance(plan.case, SparseAttention) else ("layout_kv",)
    )
    columns = plan.case.columns()
    return [f"{name}={columns[name]!r}" for name in names]


def _on_core(plan: Plan, pipe: str, name: str, cycles: Any, constant: str | None = None) -> Term:
    return Term(pipe, name, constant or f"{pipe}_slowdown", float(np.max(cycles)) / plan.chip.clock_mhz)


def _from_hbm(plan: Plan, size_bytes: float, pipe: str = "hbm", name: str = "memory traffic") -> Term:
    return Term(pipe, name, "hbm_slowdown", size_bytes / plan.chip.hbm_gb_per_s / 1e3)


def _columns(plan: Plan) -> dict[str, np.ndarray]:
    return dict(zip(plan.cores.columns, plan.cores.to_numpy(float).T, strict=True))


def _indexer(plan: Plan, case: Indexer) -> list[Term]:
    rates, work = RATES[plan.chip.family], _columns(plan)
    # The cube takes 16 rows at a time, and 8-bit values twice as fast.
    rows = np.maximum(work["pairs"] * case.heads, 16 * work["keys"])
    products = rows * 2 * HEAD_DIM / CUBE_FLOPS / (2 if case.quant else 1)
    # Each score is multiplied by its head's weight and added. int8 scores are float16, which halves that.
    weighting = work["vector_pairs"] * case.heads * 2 / rates.lanes / (2 if case.quant == "int8" else 1)
    # Sorting and merging on A2/A3, and histogram passes on 950 (hicann/cann-recipes-infer fbc225d).
    if plan.chip.family is Family.A2_A3:
        per_key, per_row = 0.68 + max(math.log2(case.topk) - 5, 0) / 4, 1.66 * case.topk
    else:
        per_key, per_row = 111 / 256, 192
    # A tile is one transfer, or one for each of its pages.
    pages = work["keys"] / case.page_size if case.layout_kv == "PA_BSND" else 0
    starts = np.maximum(work["tiles"], pages) * rates.start_cycles
    loads = starts + work["keys"] * case.cache_bytes_per_token / rates.read_bytes
    merges = work["merges"] * case.topk * ENTRY_BYTES / MERGE_BYTES
    return [
        Term(FIXED, "launch", "launch_us", 1),
        _on_core(plan, "cube", "products", products),
        _on_core(plan, "vector", "weighting", weighting),
        _on_core(plan, "vector", "starting tiles", work["tiles"] * rates.start_cycles),
        _on_core(plan, "vector", "top-k", work["vector_pairs"] * per_key + work["vector_rows"] * per_row),
        _on_core(plan, "vector", "merging splits", merges, "merge_slowdown"),
        _on_core(plan, "transfer", "loading keys", loads),
        _from_hbm(plan, case.bytes),
    ]


def _attention(plan: Plan, case: SparseAttention) -> list[Term]:
    rates, work = RATES[plan.chip.family], _columns(plan)
    products = round_up(work["heads"], 16) * work["keys"] * FLOPS_PER_HEAD_AND_KEY / CUBE_FLOPS
    # Five passes over a step's scores, and two to rescale the output.
    passes = ceil_div(work["heads"], 2) * (5 * work["keys"] + 2 * LATENT_DIM * work["steps"])
    softmax = passes / rates.lanes + work["steps"] * rates.start_cycles
    # The vector cores of all the cube cores that share a token share its gather: upstream gives those cores
    # one set of gather buffers. Otherwise each cube reads.
    sharers = plan.fields["cores_per_token"]
    gathered = work["keys"] / (2 * sharers if plan.fields["template"] == "V" else 1)
    key_bytes = sum(own.distinct_keys * own.requests for own in case.selected) * case.cache_bytes_per_token
    terms = [
        Term(FIXED, "launch", "launch_us", 1),
        _on_core(plan, "cube", "products", products),
        _on_core(plan, "vector", "softmax", softmax),
        _on_core(plan, "transfer", "starting gathers", gathered / case.block_size, "gather_cycles"),
        _on_core(plan, "transfer", "moving keys", gathered * case.cache_bytes_per_token / rates.read_bytes),
        # A gather has few requests in flight, so the wait for memory adds to it and is not hidden.
        _from_hbm(plan, key_bytes + _evicted_bytes(case, plan.chip.l2_bytes), "transfer", "waiting for HBM"),
        _from_hbm(plan, case.bytes - key_bytes, name="queries and outputs"),
    ]
    if sharers > 1 and plan.fields["template"] == "V":
        # A core writes out its part of each step, waits for the others, and reads theirs.
        exchange = work["keys"] * ROW_BYTES / rates.read_bytes + work["steps"] * sharers * rates.start_cycles
        terms.append(_on_core(plan, "transfer", "exchanging keys", exchange))
    if case.quant:
        terms.append(_on_core(plan, "vector", "dequantising", gathered * 3 * LATENT_DIM / rates.lanes))
    if (splits := plan.tiling["kv_splits"]) > 1:
        outputs = ceil_div(work["units"], splits) * splits * ceil_div(work["heads"], 2) * LATENT_DIM
        terms.append(_on_core(plan, "vector", "merging splits", 2 * outputs / rates.lanes, "merge_slowdown"))
    return terms


def _evicted_bytes(case: SparseAttention, l2_bytes: int) -> float:
    """The keys that are gathered again and that L2 no longer holds. `case.bytes` has each key once."""
    evicted = 0.0
    for pairs, distinct, requests in case.selected:
        share = max(0, 1 - l2_bytes / max(1, distinct * case.cache_bytes_per_token))
        evicted += requests * (pairs - distinct) * share
    return evicted * case.cache_bytes_per_token


def _polar(plan: Plan, case: Polar) -> list[Term]:
    rates, work, angles = RATES[plan.chip.family], _columns(plan), math.prod(case.angle)
    elements = trig_inputs = work["elements"]
    launches, size_bytes = 1, case.bytes
    # Two products and the interleaving.
    terms = [_on_core(plan, "vector", "products", 4 * elements / rates.lanes)]
    if plan.build == "composite":
        launches, trig_inputs = len(COMPOSITE_KERNELS), elements * angles / case.elements
        size_bytes = 24 * angles + 8 * math.prod(case.abs) + 24 * case.elements
    elif plan.build == "simt":
        threads = plan.tiling["threads"]
        slots = round_up(elements, 32) * max(1, ENOUGH_THREADS / threads)
        # A division for each axis, and as much as two more for a thread's own loads and stores.
        terms.append(
            _on_core(plan, "vector", "offsets", slots * (plan.fields["dimNum"] + 2), "thread_cycles")
        )
    else:
        trig_inputs = np.minimum(elements, angles) if plan.tiling["reuse_trig"] else elements
        padding = max(1, SHORT_ROW_BYTES / 4 / plan.fields["dims"][-1]) if len(plan.fields["dims"]) > 1 else 1
        copies = 3 * work["units"] * rates.start_cycles + 8 * elements * (padding + 1) / rates.read_bytes
        terms.append(_on_core(plan, "transfer", "staging tiles", copies))
    return [
        Term(FIXED, "launch", "vector_launch_us", launches),
        _on_core(plan, "vector", "sine and cosine", 2 * trig_inputs, "trig_cycles"),
        *terms,
        _from_hbm(plan, size_bytes),
    ]


_MODELS: Mapping[type, Callable[..., list[Term]]] = {
    Polar: _polar,
    Indexer: _indexer,
    SparseAttention: _attention,
}
