"""The five operators, as drop-in replacements for `torch.polar` and the `torch_npu.npu_*` functions.

Each checks its contract, picks a kernel for the tensors' device, and calls it. All take three more
arguments:

- `variant`: which implementation runs. An NPU defaults to the vendor's, and other devices to perfkit's own.
  A variant with an `env` is refused, since it needs a new process.
- `soc`: the chip whose rules apply. Unset, that is the tensors' NPU; off an NPU, either family may accept.
- `check_contents`: also check lengths, block tables and indices, which synchronises a device.

They are for inference: results carry no gradient.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from perfkit.errors import ContractError
from perfkit.kernels import Variant, find_kernel, kernels_of
from perfkit.kernels.variant import as_variant
from perfkit.specs import CASE_TYPES, Case
from perfkit.specs.attention.contract import ATTENTION, QUANT_ATTENTION
from perfkit.specs.indexer.contract import INDEXER, QUANT_INDEXER
from perfkit.specs.polar import POLAR
from perfkit.specs.rules import UNLIMITED, Operator


def polar(
    abs: Tensor,
    angle: Tensor,
    *,
    out: Tensor | None = None,
    variant: str | Variant | None = None,
    soc: str | None = None,
    check_contents: bool = True,
) -> Tensor:
    """`abs * exp(i * angle)` as complex64, from float32 tensors that broadcast."""
    return _run(POLAR, **locals())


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
    return _run(INDEXER, **locals())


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
    return _run(QUANT_INDEXER, **locals())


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
    """Attention over the selected keys, and the softmax max and sum if asked for. Pass `attention_mode=2`."""
    return _run(ATTENTION, **locals())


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
    variant: str | Variant | None = None,
    soc: str | None = None,
    check_contents: bool = True,
) -> Tensor:
    """Attention over the selected keys of a cache that `pk.pack_kv` packed. Pass `attention_mode=2`."""
    return _run(QUANT_ATTENTION, **locals())


def _run(
    operator: Operator, variant: str | Variant | None, soc: str | None, check_contents: bool, **arguments: Any
) -> Any:
    arguments = operator.check(arguments, soc, check_contents)
    case_type, device_kind = CASE_TYPES[operator.name], arguments[operator.required[0]].device.type
    chosen = as_variant(_default(case_type, device_kind) if variant is None else variant, operator.name)
    if chosen.env:
        reason = (
            "pk.ops runs in this process, so it cannot apply an env. Use pk.sweep or pk.profile_kernel, or "
            f"export the variables before Python starts and pass {chosen.name!r} with no env or build"
        )
        raise ContractError(operator.name, "variant", chosen, reason)
    kernel = find_kernel(case_type, chosen.name, device_kind, operator.name)
    # Autocast would drop the kernels' float32 products to 16 bits. Leaving it costs time, so check first.
    is_casting = torch.amp.is_autocast_available(device_kind) and torch.is_autocast_enabled(device_kind)
    with torch.no_grad(), torch.autocast(device_kind, enabled=False) if is_casting else nullcontext():
        return kernel.launch(chosen, operator.name, arguments).function(**arguments)


def _default(case_type: type[Case], device_kind: str) -> str:
    available = [kernel.name for kernel in kernels_of(case_type, device_kind) if kernel.built_in]
    preferred = ("vendor",) if device_kind == "npu" else ("simd", "tiled", "vendor")
    return next((name for name in preferred if name in available), "reference")
