"""The cost model of the vendor's sparse attention."""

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


def _terms(plan: Plan, case: SparseAttention) -> list[Term]:
    rates = RATES[plan.chip.family]
    work = core_work(plan)
    row_bytes = 2 * case.key_dim
    products = round_up(work["heads"], 16) * work["keys"] * case.flops_per_head_and_key / CUBE_FLOPS
    # Five passes over a step's scores, and two to rescale the output.
    passes = ceil_div(work["heads"], 2) * (5 * work["keys"] + 2 * LATENT_DIM * work["steps"])
    softmax = passes / rates.lanes + work["steps"] * rates.start_cycles
    # In template V, the cube cores that share a token have one set of gather buffers, and all their vector
    # cores share the gather. In template C, each cube core reads the keys itself.
    cores_per_token = plan.fields["cores_per_token"]
    gathered = work["keys"] / (2 * cores_per_token if plan.fields["template"] == "V" else 1)
    distinct_keys = sum(keys * requests for _, keys, requests in case.selected)
    key_bytes = distinct_keys * case.cache_bytes_per_token
    terms = [
        Term(FIXED, "launch", "launch_us", 1),
        core_term(plan, "cube", "products", products),
        core_term(plan, "vector", "softmax", softmax),
        core_term(plan, "transfer", "starting gathers", gathered / case.block_size, "gather_cycles"),
        core_term(plan, "transfer", "moving keys", gathered * case.cache_bytes_per_token / rates.read_bytes),
        # A gather has few requests in flight, so the wait for memory adds to it and is not hidden.
        hbm_term(plan, key_bytes + _evicted_bytes(case, plan.chip.l2_bytes), "transfer", "waiting for HBM"),
        hbm_term(plan, case.bytes - key_bytes, name="queries and outputs"),
    ]
    if plan.chip.family is Family.A2_A3:
        # Cube and vector cores share no buffer. Each step goes through the workspace, and each side waits for
        # the other. The cube reads the gathered keys from there, once for each product.
        terms.append(core_term(plan, "cube", "handing over steps", work["steps"], "step_cycles"))
        reads = work["keys"] * (row_bytes + 2 * LATENT_DIM) / rates.read_bytes
        terms.append(core_term(plan, "cube", "loading keys", reads, "transfer_slowdown"))
    if cores_per_token > 1 and plan.fields["template"] == "V":
        # A core writes out its part of each step, waits for the others, and reads theirs.
        exchange = (
            work["keys"] * row_bytes / rates.read_bytes + work["steps"] * cores_per_token * rates.start_cycles
        )
        terms.append(core_term(plan, "transfer", "exchanging keys", exchange))
    if case.quant:
        terms.append(core_term(plan, "vector", "dequantising", gathered * 3 * LATENT_DIM / rates.lanes))
    if (splits := plan.tiling["kv_splits"]) > 1:
        outputs = ceil_div(work["units"], splits) * splits * ceil_div(work["heads"], 2) * LATENT_DIM
        terms.append(core_term(plan, "vector", "merging splits", 2 * outputs / rates.lanes, "merge_slowdown"))
    return terms


def _evicted_bytes(case: SparseAttention, l2_bytes: int) -> float:
    """Return the bytes of keys that are gathered again after leaving L2. `case.bytes` counts a key once."""
    evicted_keys = 0.0
    for pairs, distinct_keys, requests in case.selected:
        share = max(0, 1 - l2_bytes / max(1, distinct_keys * case.cache_bytes_per_token))
        evicted_keys += requests * (pairs - distinct_keys) * share
    return evicted_keys * case.cache_bytes_per_token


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
