"""The vendor's operators, through torch and torch_npu."""

import importlib
from typing import Any

import torch
from torch import Tensor


def polar(abs: Tensor, angle: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.polar(abs, angle) if out is None else torch.polar(abs, angle, out=out)


def indexer(**arguments: Any) -> Any:
    quantised = "key_quant_mode" in arguments
    return _call("npu_quant_lightning_indexer" if quantised else "npu_lightning_indexer", arguments)


def attention(**arguments: Any) -> Any:
    quantised = "key_quant_mode" in arguments
    return _call(
        "npu_kv_quant_sparse_flash_attention" if quantised else "npu_sparse_flash_attention", arguments
    )


def _call(name: str, arguments: dict[str, Any]) -> Any:
    torch_npu = importlib.import_module("torch_npu")
    # The contract lets a `*_dtype` argument declare hifloat8 and nothing else.
    declared = {argument: torch_npu.hifloat8 for argument in arguments if argument.endswith("_dtype")}
    return getattr(torch_npu, name)(**arguments | declared)
