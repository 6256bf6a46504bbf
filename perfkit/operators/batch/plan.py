"""What upstream's host code sees of a case: shapes, dtypes and attributes, but no tensor's contents."""

import math

import numpy as np

from perfkit.ascend.model.base import Counts
from perfkit.core.case import MAX_ELEMENTS, Case
from perfkit.core.rules import Arguments
from perfkit.core.sizes import ceil_div
from perfkit.errors import ContractError
from perfkit.operators.batch.case import BatchCase
from perfkit.operators.polar.case import Polar

# A plan lists requests and query tokens, and lengths reach the kernel as int32.
MAX_QUERY_TOKENS = 2**22
MAX_LENGTH = 2**31 - 1
LAYOUT_CODES = {"BSND": 0, "TND": 1, "PA_BSND": 2}


def host_arguments(case: Case) -> Arguments:
    """The case's outline, if it is small enough to plan."""
    if isinstance(case, BatchCase):
        _require_at_most(case, "batch", case.batch, MAX_QUERY_TOKENS, "requests")
        _require_at_most(case, "q_len", case.query_tokens, MAX_QUERY_TOKENS, "query tokens in all")
        keys = case.key_dims[0] if case.layout_kv == "TND" else case.longest_kv_len
        _require_at_most(case, "kv_len", keys, MAX_LENGTH, "keys, since lengths are int32")
    if isinstance(case, Polar):
        _require_at_most(case, "abs", case.elements, MAX_ELEMENTS, "output elements")
    return case.outline()


def padded_tokens(arguments: Arguments) -> int:
    return math.prod(arguments["query"].shape[:-2])


def padded_keys(arguments: Arguments) -> int:
    """Upstream's S2: what a row of the block table can reach, or the key tensor's length."""
    width = arguments["block_table"].shape[1] if "block_table" in arguments else 1
    return int(width * arguments["key"].shape[-3])


def layout_key(case: BatchCase) -> tuple[int, ...]:
    """The layouts' part of a tiling key."""
    return int(case.layout_kv == "PA_BSND"), LAYOUT_CODES[case.layout_query], LAYOUT_CODES[case.layout_kv]


def query_tiles(case: BatchCase, size: int) -> tuple[Counts, Counts, Counts]:
    """For each tile of `size` queries, in order: its tokens, the keys its last slot sees, and all keys."""
    q_lens, kv_lens = (np.broadcast_to(lengths, case.batch) for lengths in (case.q_len, case.kv_len))
    counts = ceil_div(q_lens, size)
    q_len, kv_len, first = (each.repeat(counts) for each in (q_lens, kv_lens, counts.cumsum() - counts))
    left = q_len - (np.arange(len(q_len)) - first) * size
    visible = np.clip(kv_len - left + size, 0, kv_len) if case.causal else kv_len
    return np.minimum(left, size), visible, kv_len


def _require_at_most(case: Case, argument: str, size: int, most: int, what: str) -> None:
    if size > most:
        raise ContractError("plan", argument, getattr(case, argument), f"expected at most {most} {what}")
