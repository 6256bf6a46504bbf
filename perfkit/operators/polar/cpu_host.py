"""What both CPU polar kernels do before they call Numba."""

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.kernels.cpu.cores import default_cores
from perfkit.operators.polar.broadcast import write_polar
from perfkit.operators.polar.contract import broadcast_shape


def cores_for(arguments: Arguments, elements_per_core: int) -> int:
    """Return how many cores get at least `elements_per_core`. With less, starting a core takes too long."""
    elements = math.prod(broadcast_shape(arguments["abs"].shape, arguments["angle"].shape))
    return max(1, min(default_cores(), elements // elements_per_core))


def run_flat(
    kernel: Callable[[np.ndarray, np.ndarray, np.ndarray], None],
    abs: Tensor,
    angle: Tensor,
    out: Tensor | None,
) -> Tensor:
    """Call `kernel` on flat float32 arrays."""

    def on_arrays(*tensors: Tensor) -> None:
        kernel(*(tensor.numpy(force=True).reshape(-1).view(np.float32) for tensor in tensors))

    return write_polar(on_arrays, abs, angle, out)
