"""`pk.ops.polar`."""

from torch import Tensor

from perfkit.core.variant import Variant
from perfkit.kernels.call import call_operator
from perfkit.operators.polar.case import Polar
from perfkit.operators.polar.contract import POLAR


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
    return call_operator(Polar, POLAR, **locals())
