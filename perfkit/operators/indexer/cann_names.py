"""The quantised indexer's arguments as cann_ops_transformer names them (ops-transformer `1b2712d2`)."""

from typing import Any

import torch
from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.errors import ContractError, is_among, require_among, require_integer
from perfkit.operators.batch.layout import QUERY_LENGTHS, UNMASKED
from perfkit.operators.batch.quant import STORAGE

_OP = "quant_lightning_indexer"
TENSORS = {
    "q": "query",
    "k": "key",
    "w": "weights",
    "q_descale": "query_dequant_scale",
    "k_descale": "key_dequant_scale",
}
QUANT_MODES = {STORAGE["int8"]: 2, STORAGE["fp8"]: 1}
_PAGED = "PA_BBND"
_RENAMED = TENSORS | {"topk": "sparse_count", "mask_mode": "sparse_mode"}
# They describe how the work is split, and do not change the result.
_HINTS = ("metadata", "max_seqlen_q")
_SIDES = (("q", "layout_query", QUERY_LENGTHS), ("k", "layout_key", "actual_seq_lengths_key"))


def shared_keywords(arguments: Arguments) -> dict[str, Any]:
    """Return the layouts, lengths and mask of a `pk.ops` call, for both of the package's functions."""
    keywords = {name: arguments.get(name) for name in ("cmp_ratio", "cmp_residual_k")}
    for side, layout_name, lengths_name in _SIDES:
        layout = arguments[layout_name]
        keywords[f"layout_{side}"] = _PAGED if layout == "PA_BSND" else layout
        if layout == "TND":
            sums = arguments[lengths_name]
            keywords[f"cu_seqlens_{side}"] = torch.cat([sums.new_zeros(1), sums])
        else:
            keywords[f"seqused_{side}"] = arguments.get(lengths_name)
    return keywords | {"mask_mode": arguments["sparse_mode"]}


def from_cann_names(arguments: Arguments) -> dict[str, Any]:
    """Return a call of cann_ops_transformer's indexer with the names and the lengths of `pk.ops`."""
    given = {
        _RENAMED.get(name, name): value
        for name, value in arguments.items()
        if value is not None and name not in _HINTS
    }
    mode = given.pop("quant_mode", None)
    require_among(_OP, "quant_mode", mode, QUANT_MODES.values())
    require_integer(_OP, "topk", given.get("sparse_count"), 1)
    dtype = getattr(given.get("key"), "dtype", None)
    if dtype not in QUANT_MODES or QUANT_MODES[dtype] != mode:
        raise ContractError(_OP, "k", dtype, f"expected the dtype of quant_mode {mode}, got {dtype}")
    require_among(_OP, "return_value", given.pop("return_value", 0), (0, False))
    for side, layout_name, lengths_name in _SIDES:
        layout = given.pop(f"layout_{side}", "BSND")
        given[layout_name] = "PA_BSND" if is_among(layout, [_PAGED]) else layout
        lengths = given.pop(f"seqused_{side}", None)
        if is_among(layout, ["TND"]):
            lengths = _prefix_sums(side, given.pop(f"cu_seqlens_{side}", None), lengths)
        given[lengths_name] = lengths
    return {"sparse_mode": UNMASKED, "cmp_ratio": 1, "query_quant_mode": 0, "key_quant_mode": 0} | given


def _prefix_sums(side: str, sums: object, used: object) -> Tensor:
    if not (isinstance(sums, Tensor) and sums.ndim == 1 and sums[:1].tolist() == [0]):
        reason = "expected a tensor of prefix sums that start with 0, for the layout TND"
        raise ContractError(_OP, f"cu_seqlens_{side}", sums, reason)
    if used is not None and not (isinstance(used, Tensor) and used.tolist() == sums.diff().tolist()):
        reason = (
            f"expected the lengths in cu_seqlens_{side}, since perfkit has no padding between TND requests"
        )
        raise ContractError(_OP, f"seqused_{side}", used, reason)
    return sums[1:].clone()
