"""The cost model of compressed attention. It has sparse attention's terms, and no constant of its own."""

from dataclasses import replace
from typing import Any

from perfkit.ascend.model.base import Plan
from perfkit.ascend.model.costs import RATES, Term, VendorModel, core_term, core_work, hbm_term
from perfkit.chips import Family
from perfkit.operators.attention.costs import exchange_term, gather_terms, step_terms
from perfkit.operators.batch.costs import query_sizes
from perfkit.operators.batch.plan import require_plannable
from perfkit.operators.compressed_attention.case import (
    FLOPS_PER_HEAD_AND_KEY,
    KEY_BYTES,
    CompressedAttention,
)
from perfkit.operators.compressed_attention.plan import plan_compressed, tiles_of


def _terms(plan: Plan, case: CompressedAttention) -> list[Term]:
    # Cores with equal loads have many short steps or a few long ones. Each term must be of the same core.
    plan = replace(plan, cores=plan.cores.nlargest(1, "load"))
    rates = RATES[plan.chip.family]
    work = core_work(plan)
    flops = work["cube_scores"] * FLOPS_PER_HEAD_AND_KEY
    terms = step_terms(plan, flops, work["scores"], work["step_rows"], KEY_BYTES)
    # Only CSA's compressed keys are gathered. All other keys are read in order, as in dense attention.
    ordered = work["keys"] - work["gathered_keys"]
    pages = ordered / case.page_size if case.layout_kv == "PA_BSND" else work["steps"]
    terms.append(core_term(plan, "transfer", "starting pages", pages * rates.start_cycles))
    if plan.chip.family is not Family.A2_A3:
        terms.append(core_term(plan, "transfer", "moving keys", ordered * KEY_BYTES / rates.read_bytes))
    if case.mode != "csa":
        return [*terms, hbm_term(plan, case.bytes)]
    cores_per_token = plan.fields["cores_per_token"]
    gathered = work["gathered_keys"] / (2 * cores_per_token)
    selected = [(group.compressed_pairs, group.compressed_keys, group.requests) for group in case.key_counts]
    terms += gather_terms(plan, gathered, gathered, selected, KEY_BYTES)
    if cores_per_token > 1:
        terms.append(exchange_term(plan, work["gathered_keys"] * KEY_BYTES))
    return terms


def _sizes(plan: Plan, case: CompressedAttention) -> dict[str, Any]:
    tiles = tiles_of(case, plan.tiling["query_tile"])
    tile_tokens, window_keys, compressed_keys = (int(counts.max(initial=0)) for counts in tiles)
    return {
        # Each mode is a kernel of its own, so only its own timings support it.
        **{f"mode={mode!r}": case.mode == mode for mode in ("csa", "hca", "swa")},
        "cores": plan.tiling["cores"],
        **query_sizes(case),
        "sharing a token between cores": plan.fields["cores_per_token"] > 1,
        "query tokens in a tile": tile_tokens,
        # All published timings of this kind are far above the prediction.
        "having several query tokens in a tile with pages": tile_tokens > 1 and case.layout_kv == "PA_BSND",
        "window_keys": window_keys,
        "selected_keys": compressed_keys if case.mode == "csa" else 0,
        "HCA's compressed keys": compressed_keys if case.mode == "hca" else 0,
    }


MODEL = VendorModel(
    require_plannable=require_plannable,
    plan=plan_compressed,
    terms=_terms,
    sizes=_sizes,
    settings=("layout_kv", "selection", "page_size", "return_lse"),
    uses_cube_cores=True,
)
