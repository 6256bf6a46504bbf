"""What both CPU polar kernels do before they call Numba."""

import math
from collections.abc import Callable
from typing import Any

from perfkit.core.rules import Arguments
from perfkit.kernels.cpu.cores import default_cores, traced, using_cores
from perfkit.operators.polar.contract import broadcast_shape


def cores_for(arguments: Arguments, elements_per_core: int) -> int:
    """Return how many cores get at least `elements_per_core`. With less, starting a core takes too long."""
    elements = math.prod(broadcast_shape(arguments["abs"].shape, arguments["angle"].shape))
    return max(1, min(default_cores(), elements // elements_per_core))


def run_on_cores(
    name: str, cores: int, on_one: Callable[..., None], on_many: Callable[..., None], *arguments: Any
) -> None:
    """Call `on_one(0, *arguments)` or `on_many(*arguments)`. A single core needs no thread pool."""
    with traced(name):
        if cores == 1:
            on_one(0, *arguments)
            return
        with using_cores(cores):
            on_many(*arguments)
