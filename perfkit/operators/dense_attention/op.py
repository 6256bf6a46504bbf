"""The dense attention operator of `pk.ops`."""

from collections.abc import Sequence

from torch import Tensor

from perfkit.core.variant import Variant
from perfkit.operators.call import call_operator
from perfkit.operators.dense_attention.case import DenseAttention
from perfkit.operators.dense_attention.contract import DENSE_ATTENTION


def fused_infer_attention_score_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    block_table: Tensor | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    return_softmax_lse: bool = False,
    variant: str | Variant | None = None,
    soc: str | None = None,
    check_contents: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return absorbed MLA over all visible keys, and an empty tensor. The vendor's other uses are refused.

    Args:
        query, query_rope: `[tokens, heads, 512]` and `[tokens, heads, 64]`, in float16 or bfloat16.
        key, key_rope: `[pages, 1, page size, 512]` and `[pages, 1, page size, 64]`, in the query's dtype.
        value: Pass `key`, since absorbed MLA takes its values from the keys.
        actual_seq_qlen: A Python list with the prefix sums of the query lengths, with no leading zero.
        actual_seq_kvlen: A Python list with each request's number of keys.
        block_table, block_size: Each request's pages, as int32, and the page size.
        num_query_heads, num_key_value_heads: Pass the query's heads, and 1.
        softmax_scale: Multiplies the logits.
        input_layout: Pass `"TND"`. The default is the vendor's, and is refused.
        sparse_mode: 3 is causal, and the last query sees all keys. 0 has no mask.
        atten_mask: For `sparse_mode=3`, an int8 `[2048, 2048]` that is 1 above the diagonal. Otherwise None.
        return_softmax_lse: Keep the default.
        variant, soc, check_contents: The kernel, the chip whose rules apply, and whether to check the pages
            and the mask. See `pk.ops`.
    """
    return call_operator(DenseAttention, DENSE_ATTENTION, **locals())
