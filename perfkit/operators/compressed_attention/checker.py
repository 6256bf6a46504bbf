"""The check of a compressed attention result."""

from typing import Any

import torch
from torch import Tensor

from perfkit.operators.attention.checker import AttentionChecker


class CompressedChecker(AttentionChecker):
    def tensors_of(self, result: Any) -> list[Tensor]:
        """Also accept the vendor's placeholders for a log-sum-exp that was not requested: `[]` and `[1]`."""
        if self.outputs[1].shape == (0,) and isinstance(result, tuple | list) and len(result) == 2:
            out, lse = result
            if isinstance(lse, Tensor) and lse.shape in ((), (1,)):
                result = out, lse.new_empty(0, dtype=torch.float32)
        return super().tensors_of(result)
