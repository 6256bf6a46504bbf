"""A stand-in for CANN's cann_ops_transformer. No wheel is public, so it follows the documented signatures."""

import sys

if "torch_npu" not in sys.modules:
    raise ImportError("torch_npu must be imported first")

from cann_ops_transformer.attention import sparse_flash_mla, sparse_flash_mla_metadata
from cann_ops_transformer.indexer import quant_lightning_indexer, quant_lightning_indexer_metadata

__all__ = [
    "quant_lightning_indexer",
    "quant_lightning_indexer_metadata",
    "sparse_flash_mla",
    "sparse_flash_mla_metadata",
]
