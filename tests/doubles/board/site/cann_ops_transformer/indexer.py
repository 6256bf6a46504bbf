"""QuantLightningIndexerV2, with the signatures that hicann/ops-transformer `1b2712d2` documents.

As documented, metadata that was made for other arguments gives a wrong result, and no error.
"""

from functools import partial

import torch
from torch_npu.kernels import _remembered, _write
from torch_npu.tensors import on_device, submit, task_of, tensors_in, vendor_launch
from torch_npu.timeline import on_the_board

from cann_ops_transformer.metadata import digest_of, launch_metadata
from tests.checking.indexer_kernels import indexer

_LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "cmp_residual_k")
_SETTINGS = ("topk", "quant_mode", "layout_q", "layout_k", "mask_mode", "cmp_ratio", "max_seqlen_q")
_SIZES = ("num_heads_q", "num_heads_k", "head_dim", "batch_size", "max_seqlen_k")
_FORMATS = {2: (torch.int8, torch.float16), 1: (torch.float8_e4m3fn, torch.float32)}


# fmt: off
def quant_lightning_indexer_metadata(
    num_heads_q, num_heads_k, head_dim, topk, quant_mode, *,
    cu_seqlens_q=None, cu_seqlens_k=None, seqused_q=None, seqused_k=None, cmp_residual_k=None,
    batch_size=0, max_seqlen_q=-1, max_seqlen_k=-1,
    layout_q="BSND", layout_k="BSND", mask_mode=0, cmp_ratio=1,
):
    return launch_metadata("quant_lightning_indexer_v2_metadata", locals(), _digest)


def quant_lightning_indexer(
    q, k, w, q_descale, k_descale, /, topk, quant_mode, *,
    cu_seqlens_q=None, cu_seqlens_k=None, seqused_q=None, seqused_k=None, cmp_residual_k=None,
    block_table=None, output_idx_offset=None, metadata=None, max_seqlen_q=-1,
    layout_q="BSND", layout_k="BSND", mask_mode=0, cmp_ratio=1, return_value=0,
):
    return _indexer(locals())
# fmt: on


_digest = partial(digest_of, lengths=_LENGTHS, settings=_SETTINGS + _SIZES)


def _computed(cores, **arguments):
    ends, lengths = {}, {}
    for side in "qk":
        if arguments[f"layout_{side}"] == "TND":
            sums = arguments[f"cu_seqlens_{side}"]
            ends[side], lengths[side] = sums[1:], sums.diff()
        else:
            ends[side] = lengths[side] = arguments[f"seqused_{side}"]
    indices = indexer(
        query=arguments["q"],
        key=arguments["k"],
        weights=arguments["w"],
        query_dequant_scale=arguments["q_descale"],
        key_dequant_scale=arguments["k_descale"],
        sparse_count=arguments["topk"],
        sparse_mode=arguments["mask_mode"],
        layout_query=arguments["layout_q"],
        layout_key={"PA_BBND": "PA_BSND", "TND": "TND", "BSND": "BSND"}[arguments["layout_k"]],
        actual_seq_lengths_query=ends["q"],
        actual_seq_lengths_key=ends["k"],
        **{
            name: arguments[name]
            for name in arguments.keys() & {"block_table", "cmp_ratio", "cmp_residual_k"}
        },
    )
    sizes = {"num_heads_q": arguments["q"].shape[-2], "num_heads_k": 1, "head_dim": 128}
    sizes |= {"batch_size": len(lengths["q"]), "max_seqlen_k": int(lengths["k"].max())}
    is_right = arguments["metadata"][0] == _digest(arguments | sizes, cores)
    return indices if is_right else torch.zeros_like(indices), torch.empty(0, dtype=torch.bfloat16)


@on_the_board
def _indexer(arguments):
    name = "quant_lightning_indexer_v2"
    arguments = {name: value for name, value in arguments.items() if value is not None}
    needs_residuals = arguments["cmp_ratio"] > 1 and arguments["mask_mode"] == 3
    has_format = (arguments["k"].dtype, arguments["w"].dtype) == _FORMATS[arguments["quant_mode"]]
    if not (has_format and "metadata" in arguments and needs_residuals == ("cmp_residual_k" in arguments)):
        raise RuntimeError(
            "call aclnnQuantLightningIndexerV2 failed: wrong dtype, metadata or cmp_residual_k"
        )
    launch = vendor_launch(name, arguments["q"])
    arguments["cores"] = launch["blocks"]
    outputs = [on_device(torch.zeros_like(value)) for value in _remembered(_computed, arguments)]
    task = task_of(name, tensors_in(arguments), outputs, kind="MIX_AIC", **launch)
    submit([task], partial(_write, _computed, arguments, outputs), outputs)
    return tuple(outputs)
