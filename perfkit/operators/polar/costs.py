"""The cost model of the vendor's polar. `benchmarks/fit_vector_kernels.py` fits its constants for a 950."""

import math
from typing import Any

import numpy as np

from perfkit.ascend.model.base import Plan, round_up
from perfkit.ascend.model.costs import FIXED, RATES, Term, VendorModel, core_term, core_work, hbm_term
from perfkit.chips import Chip
from perfkit.operators.polar.case import Polar
from perfkit.operators.polar.plan import BUILDS, COMPOSITE_KERNELS, plan_polar, require_plannable

# Fewer threads do their arithmetic no sooner. 512 were as fast as 1024 (hicann/asc-devkit 57ffc0e), and a
# sine on 32 threads took as long as the fitted rate gives for 800 (triton-lang/triton-ascend PR 2150).
ENOUGH_THREADS = 512
# A thread loads both inputs, and stores the real and the imaginary part separately.
THREAD_ACCESSES = 4
# The vendor's model of an NDDMA copy on few cores (hicann/graph-autofusion ed14e7a). On many, it doubles.
COPY_START_CYCLES, COPY_BYTES_PER_CYCLE = 235, 57.3
# Assumed: the time to start and finish the vector calls of one tile.
TILE_CYCLES = 300
# SIMD's vector code takes whole blocks of this many elements. A SIMT call does the rest of a tile.
BLOCK_ELEMENTS = 8


def launch_terms(blocks: int) -> list[Term]:
    """Return the fixed cost of a vector kernel on a 950."""
    return [
        Term(FIXED, "launch", "vector_launch_us", 1),
        Term(FIXED, "starting blocks", "block_launch_us", blocks),
    ]


def memory_terms(chip: Chip, read_bytes: int, written_bytes: int) -> list[Term]:
    """Return the cost of memory traffic. Writes stay in L2 as far as they fit beside the reads."""
    cached_bytes = min(written_bytes, max(0, chip.l2_bytes - read_bytes))
    hbm_us = (read_bytes + written_bytes - cached_bytes) / chip.hbm_gb_per_s / 1e3
    return [
        Term("hbm", "memory traffic", "vector_hbm_slowdown", hbm_us),
        Term("hbm", "writes to L2", "l2_us_per_mb", cached_bytes / 1e6),
    ]


def thread_terms(chip: Chip, elements: int, threads: int, accesses: int, trig: int) -> list[Term]:
    """Return the cost of one core's SIMT threads, with `accesses` and `trig` calls for each element."""
    counts = [
        ("waiting for memory", "thread_wait_cycles", math.ceil(elements / threads)),
        ("loads and stores", "thread_access_cycles", accesses * elements),
        ("sine and cosine", "thread_trig_cycles", trig * thread_slots(elements, threads)),
    ]
    return [Term("vector", name, constant, count / chip.clock_mhz) for name, constant, count in counts]


def thread_slots(elements: int, threads: int) -> float:
    """Return how many elements a core's SIMT arithmetic pays for. Threads run in warps of 32."""
    return max(round_up(elements, 32) * max(1, ENOUGH_THREADS / threads), ENOUGH_THREADS)


def _terms(plan: Plan, case: Polar) -> list[Term]:
    if plan.build == "composite":
        return _composite_terms(plan, case)
    written_bytes = 8 * case.elements
    return [
        *launch_terms(plan.block_dim),
        *(_simt_terms(plan) if plan.build == "simt" else _simd_terms(plan, case)),
        *memory_terms(plan.chip, case.bytes - written_bytes, written_bytes),
    ]


def _composite_terms(plan: Plan, case: Polar) -> list[Term]:
    elements = core_work(plan)["elements"]
    angles = math.prod(case.angle)
    return [
        Term(FIXED, "launch", "vector_launch_us", len(COMPOSITE_KERNELS)),
        *_vector_terms(plan, elements, elements * angles / case.elements),
        hbm_term(plan, 24 * angles + 8 * math.prod(case.abs) + 24 * case.elements),
    ]


def _simt_terms(plan: Plan) -> list[Term]:
    elements, threads = int(plan.cores["elements"].max()), plan.tiling["threads"]
    divisions = plan.fields["dimNum"] * thread_slots(elements, threads)
    return [
        *thread_terms(plan.chip, elements, threads, THREAD_ACCESSES, trig=2),
        core_term(plan, "vector", "offsets", divisions, "thread_cycles"),
    ]


def _simd_terms(plan: Plan, case: Polar) -> list[Term]:
    work, fields = core_work(plan), plan.fields
    elements, tiles = work["elements"], work["units"]
    angles = np.minimum(elements, math.prod(case.angle)) if plan.tiling["reuse_trig"] else elements
    tile = fields.get("tileNum") or fields["ubFormer"] * math.prod(
        fields["dims"][fields["ubSplitAxis"] + 1 :]
    )
    tails = tiles if tile % BLOCK_ELEMENTS and fields["tiles"] > 1 else elements % BLOCK_ELEMENTS > 0
    # Each tile has two loads and a store, of 16 bytes an element together.
    copies = 3 * tiles * COPY_START_CYCLES + 16 * elements / COPY_BYTES_PER_CYCLE
    return [
        *_vector_terms(plan, elements, angles),
        core_term(plan, "vector", "SIMT tails", 2 * ENOUGH_THREADS * tails, "thread_trig_cycles"),
        core_term(plan, "vector", "starting tiles", tiles * TILE_CYCLES, "tile_slowdown"),
        core_term(plan, "transfer", "staging tiles", copies, "tile_slowdown"),
    ]


def _vector_terms(plan: Plan, elements: np.ndarray, angles: np.ndarray) -> list[Term]:
    return [
        core_term(plan, "vector", "sine and cosine", 2 * angles, "trig_cycles"),
        # Two products and the interleaving.
        core_term(plan, "vector", "products", 4 * elements / RATES[plan.chip.family].lanes),
    ]


def _sizes(plan: Plan, case: Polar) -> dict[str, Any]:
    sizes = plan.tiling | {"elements": case.elements}
    # The launch hides the cost of a small broadcast, so its timing says nothing about a large broadcast.
    for name, shape in (("abs", case.abs), ("angle", case.angle)):
        sizes[f"elements with {name} broadcast"] = case.elements if math.prod(shape) < case.elements else 0
    return sizes


MODEL = VendorModel(
    require_plannable=require_plannable,
    plan=plan_polar,
    terms=_terms,
    sizes=_sizes,
    settings=(),
    uses_cube_cores=False,
    builds=BUILDS,
)
