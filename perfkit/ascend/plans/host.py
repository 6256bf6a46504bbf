"""What upstream's host code sees of a case: shapes, dtypes and attributes, but no tensor's contents."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perfkit.ascend.plans.base import Counts, ceil_div
from perfkit.errors import ContractError
from perfkit.specs import Case, Indexer, Polar, SparseAttention
from perfkit.specs.attention.case import KEY_DIM, SCALE
from perfkit.specs.attention.contract import ABSORBED_MLA, QUANT_ATTRIBUTES
from perfkit.specs.attention.reference import NAMES as ATTENTION_NAMES
from perfkit.specs.batch_case import BatchCase
from perfkit.specs.indexer.contract import HEAD_DIM
from perfkit.specs.indexer.contract import NAMES as INDEXER_NAMES
from perfkit.specs.layout import CAUSAL, QUERY_LENGTHS, UNMASKED, KeyNames
from perfkit.specs.quant import LATENT_DIM, PACKED_BYTES, ROPE_DIM, STORAGE
from perfkit.specs.rules import Arguments

# A plan lists requests and query tokens, and lengths reach the kernel as int32.
MAX_QUERY_TOKENS = 2**22
MAX_LENGTH = 2**31 - 1
MAX_ELEMENTS = 2**56
LAYOUT_CODES = {"BSND": 0, "TND": 1, "PA_BSND": 2}


def host_arguments(case: Case) -> Arguments:
    """`case.inputs()` as meta tensors, which take no memory however large the case is."""
    if isinstance(case, BatchCase):
        _require_at_most(case, "batch", case.batch, MAX_QUERY_TOKENS, "requests")
        _require_at_most(case, "q_len", case.query_tokens, MAX_QUERY_TOKENS, "query tokens in all")
        keys = case._key_dims[0] if case.layout_kv == "TND" else case.longest_kv_len
        _require_at_most(case, "kv_len", keys, MAX_LENGTH, "keys, since lengths are int32")
    if isinstance(case, Polar):
        _require_at_most(case, "abs", case.elements, MAX_ELEMENTS, "output elements")
    if case.given:
        return case.inputs("meta")
    if isinstance(case, Polar):
        return {"abs": _blank(torch.float32, *case.abs), "angle": _blank(torch.float32, *case.angle)}
    assert isinstance(case, Indexer | SparseAttention)
    return _indexer(case) if isinstance(case, Indexer) else _attention(case)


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


def _blank(dtype: torch.dtype, *shape: int) -> Tensor:
    if math.prod(max(1, size) for size in shape) > MAX_ELEMENTS:
        raise ContractError("plan", "case", shape, f"expected tensors of at most {MAX_ELEMENTS} elements")
    return torch.empty(shape, dtype=dtype, device="meta")


def _layout(case: BatchCase, names: KeyNames, declared: tuple[str, str]) -> dict[str, Any]:
    arguments: dict[str, Any] = dict.fromkeys((QUERY_LENGTHS, names.lengths), _blank(torch.int32, case.batch))
    arguments |= {"layout_query": case.layout_query, names.layout: case.layout_kv}
    arguments |= {"sparse_mode": CAUSAL if case.causal else UNMASKED}
    if case.layout_kv == "PA_BSND":
        width = max(1, ceil_div(case.longest_kv_len, case.page_size))
        arguments["block_table"] = _blank(torch.int32, case.batch, width)
    return arguments | (dict.fromkeys(declared, case.quant) if case.quant == "hifloat8" else {})


def _indexer(case: Indexer) -> Arguments:
    dtype, sides = getattr(torch, case.dtype), {"query": (*case._query_dims, case.heads)}
    sides["key"] = (*case._key_dims, 1)
    arguments = _layout(case, INDEXER_NAMES, ("query_dtype", "key_dtype")) | {"sparse_count": case.topk}
    for side, dims in sides.items():
        arguments[side] = _blank(STORAGE[case.quant] if case.quant else dtype, *dims, HEAD_DIM)
        if case.quant:
            scales = _blank(torch.float16 if case.quant == "int8" else torch.float32, *dims)
            arguments |= {f"{side}_dequant_scale": scales, f"{side}_quant_mode": 0}
    if case.quant:
        dtype = torch.float16 if case.quant == "int8" else torch.bfloat16
    return arguments | {"weights": _blank(dtype, *sides["query"])}


def _attention(case: SparseAttention) -> Arguments:
    dtype, queries, keys = getattr(torch, case.dtype), (*case._query_dims, case.heads), (*case._key_dims, 1)
    arguments = _layout(case, ATTENTION_NAMES, ("key_dtype", "value_dtype"))
    if case.quant:
        key = _blank(STORAGE[case.quant], *keys, PACKED_BYTES)
        arguments |= {"query": _blank(dtype, *queries, KEY_DIM), **QUANT_ATTRIBUTES}
    else:
        key, arguments["key_rope"] = (_blank(dtype, *keys, width) for width in (LATENT_DIM, ROPE_DIM))
        arguments["query"] = _blank(dtype, *queries, LATENT_DIM)
        arguments["query_rope"] = _blank(dtype, *queries, ROPE_DIM)
    arguments |= {"key": key, "value": key, "scale_value": SCALE, "attention_mode": ABSORBED_MLA}
    indices = _blank(torch.int32, *case._query_dims, 1, case.topk)
    return arguments | {"sparse_block_size": case.block_size, "sparse_indices": indices}
