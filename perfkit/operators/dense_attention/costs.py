"""The cost model of the vendor's dense attention. It is assumed to be sparse attention's, with no gather."""

from typing import Any

from perfkit.ascend.model.base import Plan
from perfkit.ascend.model.costs import RATES, Term, VendorModel, core_term, core_work, hbm_term
from perfkit.chips import Family
from perfkit.operators.attention.case import FLOPS_PER_HEAD_AND_KEY
from perfkit.operators.attention.costs import step_terms
from perfkit.operators.batch.costs import query_sizes
from perfkit.operators.batch.plan import require_plannable
from perfkit.operators.batch.quant import LATENT_DIM
from perfkit.operators.dense_attention.case import DenseAttention
from perfkit.operators.dense_attention.plan import plan_dense


def _terms(plan: Plan, case: DenseAttention) -> list[Term]:
    rates = RATES[plan.chip.family]
    work = core_work(plan)
    flops = work["cube_scores"] * FLOPS_PER_HEAD_AND_KEY
    # All vector cores share the merge, which has two passes over each partial result.
    merge_passes = 2 * LATENT_DIM * work["partial_rows"].sum() / (2 * plan.block_dim)
    terms = [
        *step_terms(plan, flops, work["scores"], work["step_rows"], case.cache_bytes_per_token),
        core_term(plan, "vector", "merging splits", merge_passes / rates.lanes, "merge_slowdown"),
        # The latent part of a page is one copy, and its rope part is another.
        core_term(plan, "transfer", "starting pages", 2 * work["keys"] / case.page_size * rates.start_cycles),
        hbm_term(plan, case.bytes),
    ]
    if plan.chip.family is not Family.A2_A3:
        key_bytes = work["keys"] * case.cache_bytes_per_token
        terms.append(core_term(plan, "transfer", "moving keys", key_bytes / rates.read_bytes))
    return terms


def _sizes(plan: Plan, case: DenseAttention) -> dict[str, Any]:
    return {**plan.tiling, **query_sizes(case), "kv_len": case.longest_kv_len}


MODEL = VendorModel(
    require_plannable=require_plannable,
    plan=plan_dense,
    terms=_terms,
    sizes=_sizes,
    settings=("page_size",),
    uses_cube_cores=True,
    aliased_inputs=("value",),
)
