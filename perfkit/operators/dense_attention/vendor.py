"""The vendor's fused attention, through torch_npu."""

from typing import Any

import torch
from torch import Tensor

from perfkit.kernels.vendor import call_vendor
from perfkit.operators.dense_attention.contract import DENSE_ATTENTION


def vendor(**arguments: Any) -> tuple[Tensor, Tensor]:
    out, _ = call_vendor(DENSE_ATTENTION, arguments)
    # The log-sum-exp is a placeholder. Its shape is [1] in torch_npu's manual, and [0] in its meta function.
    return out, out.new_empty(0, dtype=torch.float32)
