"""The cost model of the vendor's sparse attention."""

from collections.abc import Sequence
from typing import Any

from perfkit.ascend.model.base import Plan, round_up
from perfkit.ascend.model.costs import (
    CUBE_FLOPS,
    FIXED,
    RATES,
    Term,
    VendorModel,
    core_term,
    core_work,
    hbm_term,
)
from perfkit.chips import Family
from perfkit.core.sizes import ceil_div
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.attention.plan import plan_attention, selected_keys
from perfkit.operators.batch.costs import query_sizes
from perfkit.operators.batch.plan import require_plannable
from perfkit.operators.batch.quant import LATENT_DIM


def step_terms(plan: Plan, cube_flops: Any, scores: Any, step_rows: Any, row_bytes: int) -> list[Term]:
    """Return the terms that every attention kernel has. The counts are each core's, and a row is one key."""
    rates = RATES[plan.chip.family]
    work = core_work(plan)
    # Five passes over a step's scores, and two to rescale the output. Two vector cores share them.
    passes = (5 * scores + 2 * LATENT_DIM * step_rows) / 2
    terms = [
        Term(FIXED, "launch", "launch_us", 1),
        core_term(plan, "cube", "products", cube_flops / CUBE_FLOPS),
        core_term(plan, "vector", "softmax", passes / rates.lanes + work["steps"] * rates.start_cycles),
    ]
    if plan.chip.family is Family.A2_A3:
        # Cube and vector cores share no buffer. Each step goes through the workspace, and each side waits for
        # the other. The cube reads the keys once for each product.
        terms.append(core_term(plan, "cube", "handing over steps", work["steps"], "step_cycles"))
        reads = work["keys"] * (row_bytes + 2 * LATENT_DIM) / rates.read_bytes
        terms.append(core_term(plan, "cube", "loading keys", reads, "transfer_slowdown"))
    return terms


def gather_terms(
    plan: Plan, starts: Any, keys: Any, selected: Sequence[tuple[int, int, int]], key_bytes: int
) -> list[Term]:
    """Return the terms of a gather, and of all the kernel's HBM traffic.

    Args:
        plan: The kernel's plan.
        starts, keys: The copies that each core starts, and the keys that it moves.
        selected: The (query, key) pairs and the distinct keys of a request, and how many requests have them.
        key_bytes: The size of one key in the cache.
    """
    distinct_bytes = evicted_bytes = 0.0
    for pairs, distinct_keys, requests in selected:
        distinct_bytes += requests * distinct_keys * key_bytes
        # `case.bytes` counts a key once, but it is gathered again after leaving L2.
        evicted_share = max(0, 1 - plan.chip.l2_bytes / max(1, distinct_keys * key_bytes))
        evicted_bytes += requests * (pairs - distinct_keys) * evicted_share * key_bytes
    return [
        core_term(plan, "transfer", "starting gathers", starts, "gather_cycles"),
        core_term(plan, "transfer", "moving keys", keys * key_bytes / RATES[plan.chip.family].read_bytes),
        # A gather has few requests in flight, so the wait for memory adds to it and is not hidden.
        hbm_term(plan, distinct_bytes + evicted_bytes, "transfer", "waiting for HBM"),
        hbm_term(plan, plan.case.bytes - distinct_bytes, name="queries and outputs"),
    ]


def exchange_term(plan: Plan, gathered_bytes: Any) -> Term:
    """A core that shares a token writes out its part of each step, waits for the others, and reads theirs."""
    rates = RATES[plan.chip.family]
    waits = core_work(plan)["steps"] * plan.fields["cores_per_token"] * rates.start_cycles
    return core_term(plan, "transfer", "exchanging keys", gathered_bytes / rates.read_bytes + waits)


def _terms(plan: Plan, case: SparseAttention) -> list[Term]:
    rates = RATES[plan.chip.family]
    work = core_work(plan)
    row_bytes = 2 * case.key_dim
    flops = round_up(work["heads"], 16) * work["keys"] * case.flops_per_head_and_key
    rows = round_up(work["heads"], 2)
    terms = step_terms(plan, flops, rows * work["keys"], rows * work["steps"], row_bytes)
    # In template V, the cube cores that share a token have one set of gather buffers, and all their vector
    # cores share the gather. In template C, each cube core reads the keys itself.
    cores_per_token = plan.fields["cores_per_token"]
    gathered = work["keys"] / (2 * cores_per_token if plan.fields["template"] == "V" else 1)
    terms += gather_terms(
        plan, gathered / case.block_size, gathered, case.selected, case.cache_bytes_per_token
    )
    if cores_per_token > 1 and plan.fields["template"] == "V":
        terms.append(exchange_term(plan, work["keys"] * row_bytes))
    if case.quant:
        terms.append(core_term(plan, "vector", "dequantising", gathered * 3 * LATENT_DIM / rates.lanes))
    if (splits := plan.tiling["kv_splits"]) > 1:
        outputs = ceil_div(work["units"], splits) * splits * ceil_div(work["heads"], 2) * LATENT_DIM
        terms.append(core_term(plan, "vector", "merging splits", 2 * outputs / rates.lanes, "merge_slowdown"))
    return terms


def _sizes(plan: Plan, case: SparseAttention) -> dict[str, Any]:
    # The head tile matters only because it sets how many cores share a token.
    tiling = {name: value for name, value in plan.tiling.items() if name != "head_tile"}
    return {
        **tiling,
        **query_sizes(case),
        "sharing a token between cores": plan.fields["cores_per_token"] > 1,
        "splitting a token's keys": plan.tiling["kv_splits"] > 1,
        "selected_keys": int(selected_keys(case).max(initial=0)),
        "block_size": case.block_size,
    }


MODEL = VendorModel(
    require_plannable=require_plannable,
    plan=plan_attention,
    terms=_terms,
    sizes=_sizes,
    settings=("layout_kv", "selection", "page_size"),
    uses_cube_cores=True,
    aliased_inputs=("value",),
)
