"""SparseFlashMla, from torchapi_sparse_flash_mla_en.md in hicann/ops-transformer `14d022b1`.

As documented, metadata that was made for other arguments gives a wrong result, and no error.
"""

from functools import partial

import torch
from torch_npu.kernels import _remembered, _write
from torch_npu.tensors import on_device, submit, task_of, tensors_in, vendor_launch
from torch_npu.timeline import on_the_board

from cann_ops_transformer.metadata import digest_of, launch_metadata
from tests.checking.compressed_kernels import compressed, lengths_of

_LENGTHS = (
    *("cu_seqlens_q", "cu_seqlens_ori_kv", "cu_seqlens_cmp_kv"),
    *("seqused_q", "seqused_ori_kv", "seqused_cmp_kv", "cmp_residual_kv"),
)
_SETTINGS = (
    *("cmp_ratio", "ori_mask_mode", "cmp_mask_mode", "ori_win_left", "ori_win_right"),
    *("layout_q", "layout_kv"),
)
_SIZES = (
    *("num_heads_q", "num_heads_kv", "head_dim", "batch_size"),
    *("max_seqlen_q", "max_seqlen_ori_kv", "max_seqlen_cmp_kv", "ori_topk", "cmp_topk"),
    *("has_ori_kv", "has_cmp_kv"),
)


# fmt: off
def sparse_flash_mla_metadata(
    num_heads_q, num_heads_kv, head_dim, *,
    cu_seqlens_q=None, cu_seqlens_ori_kv=None, cu_seqlens_cmp_kv=None,
    seqused_q=None, seqused_ori_kv=None, seqused_cmp_kv=None, cmp_residual_kv=None,
    ori_topk_length=None, cmp_topk_length=None,
    batch_size=0, max_seqlen_q=0, max_seqlen_ori_kv=0, max_seqlen_cmp_kv=0,
    ori_topk=0, cmp_topk=0, cmp_ratio=1, ori_mask_mode=0, cmp_mask_mode=0,
    ori_win_left=-1, ori_win_right=-1, layout_q="BSND", layout_kv="BSND",
    has_ori_kv=True, has_cmp_kv=True,
):
    return launch_metadata("sparse_flash_mla_metadata", locals(), _digest)


def sparse_flash_mla(
    q, *, ori_kv=None, cmp_kv=None,
    ori_sparse_indices=None, cmp_sparse_indices=None, ori_block_table=None, cmp_block_table=None,
    cu_seqlens_q=None, cu_seqlens_ori_kv=None, cu_seqlens_cmp_kv=None,
    seqused_q=None, seqused_ori_kv=None, seqused_cmp_kv=None, cmp_residual_kv=None,
    ori_topk_length=None, cmp_topk_length=None, sinks=None, metadata=None,
    softmax_scale=1.0, cmp_ratio=1, ori_mask_mode=4, cmp_mask_mode=3,
    ori_win_left=-1, ori_win_right=-1, layout_q="BSND", layout_kv="BSND",
    topk_value_mode=1, return_softmax_lse=False,
):
    return _attention(locals())
# fmt: on


_digest = partial(digest_of, lengths=_LENGTHS, settings=_SETTINGS + _SIZES)


def _computed(cores, **arguments):
    lengths = {side: lengths_of(arguments, side) for side in ("q", "ori_kv", "cmp_kv")}
    sizes = {f"max_seqlen_{side}": max(values, default=0) for side, values in lengths.items()}
    sizes |= {"num_heads_q": arguments["q"].shape[-2], "num_heads_kv": 1, "head_dim": 512}
    sizes |= {"batch_size": len(lengths["q"]), "has_ori_kv": True, "has_cmp_kv": "cmp_kv" in arguments}
    sizes |= {"ori_topk": 0, "cmp_topk": arguments.get("cmp_sparse_indices", torch.empty(0)).shape[-1]}
    out, lse = compressed(style="vendor", **arguments)
    return out if arguments["metadata"][0] == _digest(arguments | sizes, cores) else -out, lse


@on_the_board
def _attention(arguments):
    name = "sparse_flash_mla"
    arguments = {name: value for name, value in arguments.items() if value is not None}
    if not {"metadata", "sinks"} <= arguments.keys():
        raise RuntimeError("call aclnnSparseFlashMla failed: metadata and sinks are required")
    launch = vendor_launch(name, arguments["q"])
    arguments["cores"] = launch["blocks"]
    outputs = [on_device(torch.zeros_like(value)) for value in _remembered(_computed, arguments)]
    task = task_of(name, tensors_in(arguments), outputs, kind="MIX_AIC", **launch)
    submit([task], partial(_write, _computed, arguments, outputs), outputs)
    return tuple(outputs)
