"""The compressed attention operator of `pk.ops`."""

from torch import Tensor

from perfkit.core.variant import Variant
from perfkit.operators.call import call_operator
from perfkit.operators.compressed_attention.case import CompressedAttention
from perfkit.operators.compressed_attention.contract import COMPRESSED_ATTENTION


def sparse_flash_mla(
    q: Tensor,
    *,
    ori_kv: Tensor | None = None,
    cmp_kv: Tensor | None = None,
    ori_sparse_indices: Tensor | None = None,
    cmp_sparse_indices: Tensor | None = None,
    ori_block_table: Tensor | None = None,
    cmp_block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_ori_kv: Tensor | None = None,
    cu_seqlens_cmp_kv: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_ori_kv: Tensor | None = None,
    seqused_cmp_kv: Tensor | None = None,
    cmp_residual_kv: Tensor | None = None,
    ori_topk_length: Tensor | None = None,
    cmp_topk_length: Tensor | None = None,
    sinks: Tensor | None = None,
    metadata: Tensor | None = None,
    softmax_scale: float = 1.0,
    cmp_ratio: int = 1,
    ori_mask_mode: int = 4,
    cmp_mask_mode: int = 3,
    ori_win_left: int = -1,
    ori_win_right: int = -1,
    layout_q: str = "BSND",
    layout_kv: str = "BSND",
    topk_value_mode: int = 1,
    return_softmax_lse: bool = False,
    variant: str | Variant | None = None,
    soc: str | None = None,
    check_contents: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return attention over a window and compressed keys, and the log-sum-exp (empty unless requested).

    Args:
        q: `[..., heads, 512]`, in float16 or bfloat16.
        ori_kv: `[..., 1, 512]` in the query's dtype, with one key for each token. A key is also its value.
        cmp_kv: The same, with one key for each `cmp_ratio` tokens. With None, only the window is attended.
        cmp_sparse_indices: int32 `[..., 1, topk]`, by position among the request's compressed keys. A row is
            read up to its first -1. None selects all visible compressed keys.
        layout_q, layout_kv: `"BSND"` or `"TND"`. Caches have the query's layout, or are paged: `"PA_BBND"`.
        ori_block_table, cmp_block_table: Each request's pages, as int32. Only for `"PA_BBND"`.
        cu_seqlens_q, cu_seqlens_ori_kv, cu_seqlens_cmp_kv: int32 prefix sums that start with 0. Only for TND.
        seqused_q, seqused_ori_kv, seqused_cmp_kv: int32, one length for each request. They replace the padded
            or packed lengths. A paged cache needs them.
        cmp_ratio: The tokens in one compressed key.
        cmp_residual_kv: int32, each request's tokens modulo `cmp_ratio`. Only with mask 3 and a ratio over 1.
        sinks: One float32 logit for each head, with no value. It is required.
        softmax_scale: Multiplies the logits, but not the sinks.
        ori_mask_mode: 4 is the window. On Ascend 950, 3 is causal and 0 has no mask.
        ori_win_left, ori_win_right: The window's keys before and after the query's own, or -1 for no limit.
            A2 and A3 need 127 and 0.
        cmp_mask_mode: With 3, a key is visible from its last token on. On Ascend 950, 0 has no mask.
        metadata: The result of the vendor's `sparse_flash_mla_metadata` for the same arguments. Only `vendor`
            reads it. With None, `vendor` makes it in each call, which synchronises the device.
        return_softmax_lse: Also return each head's log-sum-exp, with the sink in it.
        ori_sparse_indices, ori_topk_length, cmp_topk_length, topk_value_mode: Keep the defaults.
        variant, soc, check_contents: The kernel, the chip whose rules apply, and whether to check lengths,
            pages and indices. See `pk.ops`.
    """
    return call_operator(CompressedAttention, COMPRESSED_ATTENTION, **locals())
