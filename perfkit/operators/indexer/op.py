"""The two indexers of `pk.ops`."""

from torch import Tensor

from perfkit.core.rules import UNLIMITED
from perfkit.core.variant import Variant
from perfkit.operators.call import call_operator
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.indexer.contract import INDEXER, QUANT_INDEXER


def lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    return_value: bool = False,
    cmp_ratio: int | None = None,
    cmp_residual_k: Tensor | None = None,
    variant: str | Variant | None = None,
    soc: str | None = None,
    check_contents: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return each query's best key positions, padded with -1, and their scores (empty unless requested).

    A key's score is the sum over heads of `weights[h] * relu(query[h] · key)`.

    Args:
        query, key: `[..., heads, 128]` and `[..., 1, 128]`, both in float16 or both in bfloat16.
        weights: `[..., heads]`, in the query's dtype. A2 and A3 also take float32.
        layout_query, layout_key: `"BSND"` or `"TND"`. Keys have the query's layout, or `"PA_BSND"`.
        actual_seq_lengths_query, actual_seq_lengths_key: int32, one length for each request. TND takes prefix
            sums with no leading zero. With BSND, None means that there is no padding.
        block_table: Each request's pages, as int32. Only for paged keys, `"PA_BSND"`.
        sparse_count: The positions to select: 1 to 2048, or a multiple of 1024 up to 8192.
        sparse_mode: 3 is causal, and the last query sees all keys. 0 has no mask.
        pre_tokens, next_tokens: Keep the defaults.
        return_value: Also return the scores. Not with `"PA_BSND"`.
        cmp_ratio: The tokens that one compressed key stands for, up to 128. Key lengths still count keys.
        cmp_residual_k: int32, each request's tokens modulo `cmp_ratio`. Only a causal mask with a ratio
            above 1 takes it, and needs it.
        variant, soc, check_contents: The kernel, the chip whose rules apply, and whether to check lengths
            and pages. See `pk.ops`.
    """
    return call_operator(Indexer, INDEXER, **locals())


def quant_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    query_quant_mode: int,
    key_quant_mode: int,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    query_dtype: str | int | None = None,
    key_dtype: str | int | None = None,
    cmp_ratio: int | None = None,
    cmp_residual_k: Tensor | None = None,
    variant: str | Variant | None = None,
    soc: str | None = None,
    check_contents: bool = True,
) -> Tensor:
    """Return each query's best key positions, padded with -1, from 8-bit queries and keys.

    Args:
        query, key: `[..., heads, 128]` and `[..., 1, 128]` in one 8-bit format, as from `pk.quantise`.
        query_dequant_scale, key_dequant_scale: One scale for each vector. They are float16 if `weights` is
            float16, and otherwise float32.
        weights: `[..., heads]`. float16 for int8, bfloat16 for hifloat8, and either for fp8. With a
            ratio, fp8 and hifloat8 take float32.
        query_quant_mode, key_quant_mode: Pass 0 for both.
        query_dtype, key_dtype: `"hifloat8"` or `torch_npu.hifloat8` for uint8 tensors, otherwise None.
        sparse_count: The positions to select: 1 to 2048. hifloat8 needs 2048. With a ratio, a 950 takes
            1 to 8192.
        cmp_ratio, cmp_residual_k: As in `lightning_indexer`.
        layout_query, layout_key, sparse_mode, pre_tokens, next_tokens: As in `lightning_indexer`.
        actual_seq_lengths_query, actual_seq_lengths_key, block_table: As in `lightning_indexer`.
        variant, soc, check_contents: The kernel, the chip whose rules apply, and whether to check lengths
            and pages. See `pk.ops`.
    """
    return call_operator(Indexer, QUANT_INDEXER, **locals())
