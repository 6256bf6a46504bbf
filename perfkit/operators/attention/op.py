"""The two attention operators of `pk.ops`."""

from torch import Tensor

from perfkit.core.rules import UNLIMITED
from perfkit.core.variant import Variant
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.attention.contract import ATTENTION, QUANT_ATTENTION
from perfkit.operators.call import call_operator


def sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    attention_mode: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    variant: str | Variant | None = None,
    soc: str | None = None,
    check_contents: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return attention over the selected keys, and the softmax max and sum (empty unless requested).

    Args:
        query, query_rope: `[..., heads, 512]` and `[..., heads, 64]`, in float16 or bfloat16.
        key, key_rope: `[..., 1, 512]` and `[..., 1, 64]`, in the query's dtype. For attention with no rope
            part, leave out both rope tensors.
        value: Pass `key`, since absorbed MLA takes its values from the keys.
        sparse_indices: int32 `[..., 1, topk]`, by position in the request. A row is read up to its first -1.
        sparse_block_size: The keys that one entry of `sparse_indices` selects.
        scale_value: Multiplies the logits.
        layout_query, layout_kv: `"BSND"` or `"TND"`. Keys have the query's layout, or are paged: `"PA_BSND"`.
        actual_seq_lengths_query, actual_seq_lengths_kv: int32, one length for each request. TND takes prefix
            sums with no leading zero. With BSND, None means that there is no padding.
        block_table: Each request's pages, as int32. Only for `"PA_BSND"`.
        sparse_mode: 3 is causal, and the last query sees all keys. 0 has no mask.
        pre_tokens, next_tokens: Keep the defaults.
        attention_mode: Pass 2, for absorbed MLA. The default is the vendor's, and is refused.
        return_softmax_lse: Also return each head's largest logit and sum of weights.
        sinks: One float32 logit for each head, with no value. Only on Ascend 950.
        variant, soc, check_contents: The kernel, the chip whose rules apply, and whether to check lengths,
            pages and indices. See `pk.ops`.
    """
    return call_operator(SparseAttention, ATTENTION, **locals())


def kv_quant_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    key_quant_mode: int,
    value_quant_mode: int,
    *,
    key_dequant_scale: Tensor | None = None,
    value_dequant_scale: Tensor | None = None,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    attention_mode: int = 0,
    quant_scale_repo_mode: int = 1,
    tile_size: int = 128,
    rope_head_dim: int = 64,
    key_dtype: str | int | None = None,
    value_dtype: str | int | None = None,
    sinks: Tensor | None = None,
    return_softmax_lse: bool = False,
    variant: str | Variant | None = None,
    soc: str | None = None,
    check_contents: bool = True,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Return attention over the selected keys of an 8-bit cache.

    Args:
        query: `[..., heads, 576]`, the latent and rope parts side by side, in float16 or bfloat16.
        key, value: Pass the `[..., 1, 656]` rows from `pk.pack_kv` for both.
        key_quant_mode, value_quant_mode, attention_mode: Pass 2 for each.
        key_dtype, value_dtype: `"hifloat8"` or `torch_npu.hifloat8` for a uint8 cache, otherwise None.
        return_softmax_lse: Return the output, each head's largest logit and its sum of weights.
        key_dequant_scale, value_dequant_scale: Must be None, since the scales are in the rows.
        quant_scale_repo_mode, tile_size, rope_head_dim, pre_tokens, next_tokens: Keep the defaults.
        sparse_indices, sparse_block_size, scale_value, sinks: As in `sparse_flash_attention`.
        layout_query, layout_kv, sparse_mode, block_table: As in `sparse_flash_attention`.
        actual_seq_lengths_query, actual_seq_lengths_kv: As in `sparse_flash_attention`.
        variant, soc, check_contents: The kernel, the chip whose rules apply, and whether to check lengths,
            pages and indices. See `pk.ops`.
    """
    return call_operator(SparseAttention, QUANT_ATTENTION, **locals())
