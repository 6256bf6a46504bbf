"""The fastest float32 matrix product that torch has on a device."""

import torch
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available()


def dot_rows(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`, for float32 matrices."""
    # torch.mm goes to MKL, which runs at half of oneDNN's rate on AMD processors. This entry point is the
    # one that torch.compile emits, and the only one that takes ordinary tensors without a copy.
    if _HAS_ONEDNN and left.is_cpu:
        # With gaps between its rows, `right` would send oneDNN to a loop that is a thousand times slower.
        right = right if right.T.is_contiguous() else right.contiguous()
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return left @ right.T
