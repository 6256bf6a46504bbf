"""`pk.ops.polar`."""

from torch import Tensor

from perfkit.core.variant import Variant
from perfkit.operators.call import call_operator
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
    """Return `abs * exp(i * angle)` as complex64.

    Args:
        abs, angle: float32 tensors of rank 0 to 8, which must broadcast.
        out: A complex64 tensor of the broadcast shape, to write the result into.
        variant, soc: The kernel, and the chip whose rules apply. See `pk.ops`.
        check_contents: Has no effect, since polar accepts all values.
    """
    return call_operator(Polar, POLAR, variant, soc, check_contents, abs=abs, angle=angle, out=out)
