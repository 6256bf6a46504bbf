"""The built-in operators, as drop-in replacements for functions of torch, torch_npu and CANN.

Each checks its contract, picks a kernel for the tensors' device, and calls it. All take three more
arguments:

- `variant`: which implementation runs. The default is the vendor's on an NPU, and perfkit's elsewhere.
  `Variant("vendor", cores=n)` limits the vendor's operator to n cores of an NPU.
  A variant with an `env` is refused, since it needs a new process.
- `soc`: the chip whose rules apply. The default is the tensors' NPU. On other devices, a call then has to
  meet the rules of at least one chip family.
- `check_contents`: also check lengths, block tables and indices, which synchronises a device.

They are for inference: results carry no gradient.
"""

from perfkit.operators.attention.op import kv_quant_sparse_flash_attention, sparse_flash_attention
from perfkit.operators.compressed_attention.op import sparse_flash_mla
from perfkit.operators.dense_attention.op import fused_infer_attention_score_v2
from perfkit.operators.indexer.op import lightning_indexer, quant_lightning_indexer
from perfkit.operators.polar.op import polar

__all__ = [
    "fused_infer_attention_score_v2",
    "kv_quant_sparse_flash_attention",
    "lightning_indexer",
    "polar",
    "quant_lightning_indexer",
    "sparse_flash_attention",
    "sparse_flash_mla",
]
