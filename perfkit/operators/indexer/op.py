"""The two indexers of `pk.ops`."""

from torch import Tensor

from perfkit.core.rules import UNLIMITED
from perfkit.core.variant import Variant
from perfkit.kernels.call import call_operator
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
    variant: str | Variant | None = None,
    soc: str | None = None,
    check_contents: bool = True,
) -> tuple[Tensor, Tensor]:
    """Each query's `sparse_count` best key positions, padded with -1, and their scores if asked for."""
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
    variant: str | Variant | None = None,
    soc: str | None = None,
    check_contents: bool = True,
) -> Tensor:
    """Each query's best key positions, from 8-bit queries and keys such as `pk.quantise` makes."""
    return call_operator(Indexer, QUANT_INDEXER, **locals())
