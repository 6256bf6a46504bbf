"""Refusing, before anything is allocated, a call that is too large for the memory or the time budget."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from perfkit.core.case import Case
from perfkit.core.kernel import Kernel
from perfkit.core.results import ReasonCode
from perfkit.devices import Device, find_device
from perfkit.devices.sampling import copy_call
from perfkit.errors import TooLarge
from perfkit.kernels.products import dot_rows
from perfkit.workers.outcome import Outcome

TOO_SLOW = "over the time budget"
# Any device does this much, so a smaller call needs no probe of its rates.
_LEAST_FLOPS_PER_S, _LEAST_BYTES_PER_S = 2e9, 2e8
_ALLOCATING: tuple[Any, ...] = (
    torch.empty,
    torch.zeros,
    torch.ones,
    torch.full,
    torch.rand,
    torch.randn,
    torch.randint,
)
# Two sets of inputs, the kernel's copy, the reference's copy, and the expected outputs of both sets.
_COPIES_OF_AN_INPUT = 6
_PROBE_SIDE = 1024
_PROBE_BYTES = 2**26


def refusal_by_size(
    case: Case, kernel: Kernel, tiling: Any, device: Device, budget_s: float, is_loaded: bool
) -> Outcome | None:
    """Return why this call must be skipped, with the estimate, or None."""
    needed = kernel.scratch_bytes(case, tiling) if kernel.scratch_bytes else 0
    if not is_loaded:
        needed += case.memory_bytes
    # Inputs are made and results are checked on the host, so it needs the room too.
    for memory in {device, find_device("cpu")}:
        if needed > (free := memory.free_bytes()):
            has = f"{memory.name} has {free / 1e9:,.1f} GB free"
            return Outcome(ReasonCode.TOO_LARGE, f"needs about {needed / 1e9:,.1f} GB of memory, and {has}")
    flops, moved_bytes = np.nan_to_num(
        [float(kernel.flops(case) if kernel.flops else case.flops), float(case.stated_bytes)]
    )
    if flops < budget_s * _LEAST_FLOPS_PER_S and moved_bytes < budget_s * _LEAST_BYTES_PER_S:
        return None
    flops_per_s, bytes_per_s = _rates(device)
    call_s = max(flops / flops_per_s, moved_bytes / bytes_per_s)
    if call_s > budget_s:
        reason = (
            f"one call ({flops / 1e9:,.1f} GFLOP, {moved_bytes / 1e9:,.2f} GB) would take about "
            f"{call_s:,.3g} s on {device.name}, {TOO_SLOW} of {budget_s:g} s"
        )
        return Outcome(ReasonCode.TOO_SLOW, reason)
    return None


def refusing_large_inputs(case: Case) -> AbstractContextManager[Any]:
    """For a case that cannot say how much memory it needs, look at each tensor before it is made."""
    return nullcontext() if case.memory_bytes else _AllocationLimit(case.op)


class _AllocationLimit(TorchFunctionMode):
    def __init__(self, op: str) -> None:
        super().__init__()
        self._op, self._free_bytes = op, find_device("cpu").free_bytes()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _ALLOCATING:
            needed = _COPIES_OF_AN_INPUT * _requested_bytes(func, args, kwargs)
            if needed > self._free_bytes:
                free = f"cpu has {self._free_bytes / 1e9:,.1f} GB free"
                raise TooLarge(self._op, f"needs about {needed / 1e9:,.1f} GB of memory, and {free}")
        return func(*args, **kwargs)


def _requested_bytes(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> int:
    """Return the size of the tensor that a call will make. A call on the meta device would import dynamo."""
    shapes = [value for value in (kwargs.get("size"), *args) if isinstance(value, tuple | list)]
    default_dtype = torch.int64 if function is torch.randint else torch.get_default_dtype()
    return (
        math.prod(map(int, shapes[0] if shapes else args)) * (kwargs.get("dtype") or default_dtype).itemsize
    )


def why_too_slow(call_us: float, budget_s: float) -> str:
    """Return why a call that has been timed must be skipped, or empty text."""
    is_over = call_us > budget_s * 1e6
    return f"one call took {call_us / 1e6:.3g} s, {TOO_SLOW} of {budget_s:g} s" if is_over else ""


@cache
def _rates(device: Device) -> tuple[float, float]:
    """Return the device's best rates of float32 products and of copies, over a few tries."""
    matrix = torch.ones(_PROBE_SIDE, _PROBE_SIDE, dtype=torch.float32, device=device.name)
    calls = lambda: dot_rows(matrix, matrix), copy_call(_PROBE_BYTES, device)
    product_us, copy_us = (min(device.time_us(call) for _ in range(5)) for call in calls)
    return 2 * _PROBE_SIDE**3 / product_us * 1e6, _PROBE_BYTES / copy_us * 1e6
