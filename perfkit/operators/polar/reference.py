"""Polar in plain PyTorch."""

import torch
from torch import Tensor


def reference(abs: Tensor, angle: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.complex(abs * angle.cos(), abs * angle.sin(), out=out)
