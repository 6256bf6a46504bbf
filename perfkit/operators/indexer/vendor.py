"""The vendor's indexer: torch_npu's, or cann_ops_transformer's if the keys are compressed."""

from typing import Any

import torch

from perfkit.core.rules import Arguments
from perfkit.errors import Unavailable
from perfkit.kernels.vendor import TRANSFORMER_OPS, call_transformer, call_vendor
from perfkit.operators.batch.layout import Batch
from perfkit.operators.indexer.cann_names import QUANT_MODES, TENSORS, shared_keywords
from perfkit.operators.indexer.contract import (
    HEAD_DIM,
    NAMES,
    QUANT_INDEXER,
    indexer_of,
    needs_transformer_ops,
)

_OP = QUANT_INDEXER.name


def prepare(**arguments: Any) -> dict[str, Any]:
    """Return the keywords that a call with a ratio needs, as `prepared`. It reads the lengths on the host."""
    if not needs_transformer_ops(arguments):
        return {}
    quant_mode = _quant_mode(arguments)
    requests = Batch(arguments, NAMES).requests
    shared = shared_keywords(arguments) | {"max_seqlen_q": max(len(request.rows) for request in requests)}
    sizes = arguments["query"].shape[-2], 1, HEAD_DIM, arguments["sparse_count"], quant_mode
    max_keys = max(request.kv_len for request in requests)
    metadata = call_transformer(
        _OP, f"{_OP}_metadata", *sizes, batch_size=len(requests), max_seqlen_k=max_keys, **shared
    )
    return {"prepared": shared | {"metadata": metadata}}


def vendor(prepared: Arguments | None = None, **arguments: Any) -> Any:
    if not needs_transformer_ops(arguments):
        arguments.pop(NAMES.ratio, None)
        return call_vendor(indexer_of(arguments), arguments)
    keywords = prepared or prepare(**arguments)["prepared"]
    # Upstream's document and its examples name the five tensors differently, so they go by position.
    tensors = [arguments[name] for name in TENSORS.values()]
    sizes = arguments["sparse_count"], _quant_mode(arguments)
    table = arguments.get("block_table")
    return call_transformer(_OP, _OP, *tensors, *sizes, block_table=table, **keywords)[0]


def _quant_mode(arguments: Arguments) -> int:
    dtype = arguments["key"].dtype
    if dtype in QUANT_MODES:
        return QUANT_MODES[dtype]
    lacks = "hifloat8 scale for each key" if dtype == torch.uint8 else "16-bit form"
    reason = f"only {TRANSFORMER_OPS}'s indexer takes a ratio, and it has no {lacks}; use int8 or fp8"
    raise Unavailable(indexer_of(arguments).name, "key", dtype, reason)
