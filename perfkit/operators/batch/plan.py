"""What the plans of the indexer and attention share. Like upstream's host code, they read only shapes."""

import math

import numpy as np

from perfkit.ascend.model.base import Counts, require_at_most
from perfkit.core.rules import Arguments
from perfkit.core.sizes import ceil_div
from perfkit.operators.batch.case import BatchCase

# A plan lists requests and query tokens, and lengths reach the kernel as int32.
MAX_QUERY_TOKENS = 2**22
MAX_LENGTH = 2**31 - 1
LAYOUT_CODES = {"BSND": 0, "TND": 1, "PA_BSND": 2}


def require_plannable(case: BatchCase) -> None:
    require_at_most(case, "batch", case.batch, MAX_QUERY_TOKENS, "requests")
    require_at_most(case, "q_len", case.query_tokens, MAX_QUERY_TOKENS, "query tokens in all")
    keys = case.key_dims[0] if case.layout_kv == "TND" else case.longest_kv_len
    require_at_most(case, "kv_len", keys, MAX_LENGTH, "keys, since lengths are int32")


def padded_tokens(arguments: Arguments) -> int:
    return math.prod(arguments["query"].shape[:-2])


def padded_keys(arguments: Arguments) -> int:
    """Return upstream's S2: the keys that one block table row can address, or the key tensor's length."""
    width = arguments["block_table"].shape[1] if "block_table" in arguments else 1
    return int(width * arguments["key"].shape[-3])


def short_context_notes(case: BatchCase, selectable_keys: int) -> tuple[str, ...]:
    """Return a note if top-k takes every key of some requests."""
    short = sum(requests for (_, kv_len), requests in case.length_pairs.items() if kv_len <= selectable_keys)
    if not short:
        return ()
    subject = "There are" if short == case.batch else f"In {short:,} of {case.batch:,} requests there are"
    return (
        f"{subject} no more keys than top-k, so every visible key is selected and sparsity saves nothing.",
    )


def layout_key(case: BatchCase) -> tuple[int, ...]:
    """Return the layouts' part of a tiling key."""
    return int(case.layout_kv == "PA_BSND"), LAYOUT_CODES[case.layout_query], LAYOUT_CODES[case.layout_kv]


def query_tiles(case: BatchCase, size: int, ratio: int = 1) -> tuple[Counts, Counts, Counts]:
    """Return, for each tile of `size` queries: its tokens, the keys that its last slot sees, and all keys.

    A key stands for `ratio` tokens.
    """
    q_lens, kv_lens = (np.broadcast_to(lengths, case.batch) for lengths in (case.q_len, case.kv_len))
    counts = ceil_div(q_lens, size)
    q_len, kv_len = q_lens.repeat(counts), kv_lens.repeat(counts)
    first_tile = (counts.cumsum() - counts).repeat(counts)
    remaining = q_len - (np.arange(len(q_len)) - first_tile) * size
    visible = np.clip(kv_len - remaining + size, 0, kv_len) if case.causal else kv_len
    return np.minimum(remaining, size), visible // ratio, kv_len // ratio
