"""The cost model of the vendor's indexer."""

import math
from typing import Any

import numpy as np

from perfkit.ascend.model.base import Plan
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
from perfkit.operators.batch.costs import query_sizes
from perfkit.operators.batch.plan import require_plannable
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.indexer.contract import HEAD_DIM
from perfkit.operators.indexer.plan import ENTRY_BYTES, plan_indexer

MERGE_BYTES_PER_CYCLE = 16
# On A2/A3, the workspace has room for lists of this length whatever top-k is. The cores are assumed to pass
# whole lists to each other, since merging takes as long in published times with a top-k of 512 as of 2048.
SHORTEST_LIST = 2048


def _terms(plan: Plan, case: Indexer) -> list[Term]:
    rates = RATES[plan.chip.family]
    work = core_work(plan)
    # The cube takes 16 rows at a time, and 8-bit values twice as fast.
    rows = np.maximum(work["pairs"] * case.heads, 16 * work["keys"])
    products = rows * 2 * HEAD_DIM / CUBE_FLOPS / (2 if case.quant else 1)
    # Each score is multiplied by its head's weight and added. int8 scores are float16, which halves that.
    weighting = work["vector_pairs"] * case.heads * 2 / rates.lanes / (2 if case.quant == "int8" else 1)
    # Sorting and merging on A2/A3, and histogram passes on 950 (hicann/cann-recipes-infer fbc225d).
    if plan.chip.family is Family.A2_A3:
        list_length = max(case.topk, SHORTEST_LIST)
        cycles_per_key = 0.68 + max(0, math.log2(case.topk) - 5) / 4
        cycles_per_row = 1.66 * list_length
    else:
        list_length = case.topk
        cycles_per_key = 111 / 256
        cycles_per_row = 192
    # A tile is one transfer, or one for each of its pages.
    pages = work["keys"] / case.page_size if case.layout_kv == "PA_BSND" else 0
    starts = np.maximum(work["tiles"], pages) * rates.start_cycles
    loads = starts + work["keys"] * case.cache_bytes_per_token / rates.read_bytes
    merges = work["merges"] * list_length * ENTRY_BYTES / MERGE_BYTES_PER_CYCLE
    return [
        Term(FIXED, "launch", "launch_us", 1),
        core_term(plan, "cube", "products", products),
        core_term(plan, "vector", "weighting", weighting),
        core_term(plan, "vector", "starting tiles", work["tiles"] * rates.start_cycles),
        core_term(plan, "vector", "top-k", work["vector_pairs"] * cycles_per_key),
        core_term(plan, "vector", "finishing lists", work["vector_rows"] * cycles_per_row, "merge_slowdown"),
        core_term(plan, "vector", "merging splits", merges, "merge_slowdown"),
        core_term(plan, "transfer", "loading keys", loads),
        hbm_term(plan, case.bytes),
    ]


def _sizes(plan: Plan, case: Indexer) -> dict[str, Any]:
    # Keys that are not paged are copied a tile at a time, as if a page were as large as a tile.
    page_size = case.page_size if case.layout_kv == "PA_BSND" else plan.vendors_tiling.key_tile
    key_sizes = {"kv_len": case.longest_kv_len, "topk": case.topk, "page_size": page_size}
    return plan.tiling | query_sizes(case) | key_sizes


MODEL = VendorModel(
    require_plannable=require_plannable,
    plan=plan_indexer,
    terms=_terms,
    sizes=_sizes,
    settings=("layout_kv",),
    uses_cube_cores=True,
    # The quantised indexer multiplies in 8 bits.
    cube_speedup=lambda case: 2 if case.quant else 1,
)
