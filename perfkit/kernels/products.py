"""The fastest matrix product that torch has on a device."""

import torch
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available()


def dot_rows(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`, for float32 matrices."""
    # torch.mm uses MKL, which runs at half of oneDNN's rate on AMD processors. torch.compile also calls
    # this oneDNN function. No other oneDNN function takes ordinary tensors without a copy.
    if _HAS_ONEDNN and left.is_cpu:
        # With gaps between its rows, `right` would make oneDNN a thousand times slower.
        right = right if right.T.is_contiguous() else right.contiguous()
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return left @ right.T
