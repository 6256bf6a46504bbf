"""The vendor's compressed attention, through cann_ops_transformer."""

from typing import Any

import torch
from torch import Tensor

from perfkit.chips import Family
from perfkit.core.rules import Arguments
from perfkit.kernels.vendor import call_transformer
from perfkit.operators.attention.vendor import AttentionCoreLimit
from perfkit.operators.batch.quant import LATENT_DIM
from perfkit.operators.compressed_attention.contract import COMPRESSED_ATTENTION
from perfkit.operators.compressed_attention.reference import CompressedCall

_OP = COMPRESSED_ATTENTION.name
# The two functions have different defaults, so both must get all of these.
_SHARED_PREFIXES = ("cu_seqlens_", "seqused_", "layout_", "ori_win_")
_SHARED_NAMES = ("cmp_residual_kv", "cmp_ratio", "ori_mask_mode", "cmp_mask_mode")


class CompressedCoreLimit(AttentionCoreLimit):
    @classmethod
    def group_size(cls, arguments: Arguments, family: Family) -> int:
        return super().group_size({"query": arguments["q"]}, family)


def make_metadata(**arguments: Any) -> dict[str, Tensor]:
    """Return the split of the work among cores, as a keyword of `vendor`. It reads the lengths."""
    if arguments.get("metadata") is not None:
        return {}
    call = CompressedCall(COMPRESSED_ATTENTION.completed(arguments))
    shared = {
        name: value
        for name, value in call.arguments.items()
        if name.startswith(_SHARED_PREFIXES) or name in _SHARED_NAMES
    }
    compressed = call.compressed.batch.requests if call.compressed else []
    metadata = call_transformer(
        _OP,
        f"{_OP}_metadata",
        call.heads,
        1,
        LATENT_DIM,
        batch_size=len(call.requests),
        max_seqlen_q=max(len(request.rows) for request in call.requests),
        max_seqlen_ori_kv=max(request.kv_len for request in call.requests),
        max_seqlen_cmp_kv=max((request.kv_len for request in compressed), default=0),
        cmp_topk=call.indices.shape[1] if call.mode == "csa" else 0,
        has_cmp_kv=call.mode != "swa",
        **shared,
    )
    return {"metadata": metadata}


def vendor(**arguments: Any) -> tuple[Tensor, Tensor]:
    arguments |= make_metadata(**arguments)
    out, lse = call_transformer(_OP, _OP, arguments.pop("q"), **arguments)
    # Upstream's documents give both [] and [1] as the shape of the placeholder.
    return out, lse if arguments.get("return_softmax_lse") else out.new_empty(0, dtype=torch.float32)
