"""The cost model of the vendor's polar."""

import math
from typing import Any

import numpy as np

from perfkit.ascend.model.base import Plan, round_up
from perfkit.ascend.model.costs import FIXED, RATES, Term, VendorModel, core_term, core_work, hbm_term
from perfkit.operators.polar.case import Polar
from perfkit.operators.polar.plan import BUILDS, COMPOSITE_KERNELS, plan_polar, require_plannable

# The compiler's cost model has a rule for a shorter innermost block (hicann/graph-autofusion 628a6d0).
SHORT_ROW_BYTES = 256
# Fewer threads are assumed to hide less latency. 512 were as fast as 1024 (hicann/asc-devkit 57ffc0e).
ENOUGH_THREADS = 512


def _terms(plan: Plan, case: Polar) -> list[Term]:
    rates = RATES[plan.chip.family]
    work = core_work(plan)
    angles = math.prod(case.angle)
    elements = trig_inputs = work["elements"]
    launches = 1
    size_bytes = case.bytes
    # Two products and the interleaving.
    terms = [core_term(plan, "vector", "products", 4 * elements / rates.lanes)]
    if plan.build == "composite":
        launches = len(COMPOSITE_KERNELS)
        trig_inputs = elements * angles / case.elements
        size_bytes = 24 * angles + 8 * math.prod(case.abs) + 24 * case.elements
    elif plan.build == "simt":
        threads = plan.tiling["threads"]
        slots = round_up(elements, 32) * max(1, ENOUGH_THREADS / threads)
        # One division for each axis. A thread's loads and stores cost as much as two more.
        terms.append(
            core_term(plan, "vector", "offsets", slots * (plan.fields["dimNum"] + 2), "thread_cycles")
        )
    else:
        trig_inputs = np.minimum(elements, angles) if plan.tiling["reuse_trig"] else elements
        padding = max(1, SHORT_ROW_BYTES / 4 / plan.fields["dims"][-1]) if len(plan.fields["dims"]) > 1 else 1
        copies = 3 * work["units"] * rates.start_cycles + 8 * elements * (padding + 1) / rates.read_bytes
        terms.append(core_term(plan, "transfer", "staging tiles", copies))
    return [
        Term(FIXED, "launch", "vector_launch_us", launches),
        core_term(plan, "vector", "sine and cosine", 2 * trig_inputs, "trig_cycles"),
        *terms,
        hbm_term(plan, size_bytes),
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
