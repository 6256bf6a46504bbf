"""Refusing, before anything is allocated, a call that is too large for the memory or the time budget."""

from functools import cache
from typing import Any

import torch

from perfkit.devices import Device, find_device
from perfkit.devices.sampling import copy_call
from perfkit.kernels import Kernel
from perfkit.kernels.products import dot_rows
from perfkit.specs import Case
from perfkit.specs.tensors import held_bytes

TOO_SLOW = "over the time budget"
_PROBE_SIDE = 1024
_PROBE_BYTES = 2**26


def why_too_large(
    case: Case, kernel: Kernel, tiling: Any, device: Device, budget_s: float, is_loaded: bool
) -> str:
    """The reason to skip this call, with the estimate; empty if there is none."""
    needed = kernel.scratch_bytes(case, tiling)
    if not is_loaded:
        # A user's own cache may be far larger than the part that the case reads.
        needed += case.memory_bytes + (held_bytes(case.given.arguments) if case.given else 0)
    # Inputs are made and results are checked on the host, so it needs the room too.
    for holder in {device, find_device("cpu")}:
        if needed > (free := holder.free_bytes()):
            has = f"{holder.name} has {free / 1e9:,.1f} GB free"
            return f"needs about {needed / 1e9:,.1f} GB of memory, and {has}"
    flops_per_s, bytes_per_s = _rates(device)
    flops = kernel.flops(case)
    call_s = max(flops / flops_per_s, case.bytes / bytes_per_s)
    if call_s > budget_s:
        return (
            f"one call ({flops / 1e9:,.1f} GFLOP, {case.bytes / 1e9:,.2f} GB) would take about "
            f"{call_s:,.3g} s on {device.name}, {TOO_SLOW} of {budget_s:g} s"
        )
    return ""


def why_too_slow(call_us: float, budget_s: float) -> str:
    """The same for a call that has been timed."""
    is_over = call_us > budget_s * 1e6
    return f"one call took {call_us / 1e6:.3g} s, {TOO_SLOW} of {budget_s:g} s" if is_over else ""


@cache
def _rates(device: Device) -> tuple[float, float]:
    """The device's float32 product and copy rates. The best of a few tries, so that noise skips nothing."""
    matrix = torch.ones(_PROBE_SIDE, _PROBE_SIDE, dtype=torch.float32, device=device.name)
    calls = lambda: dot_rows(matrix, matrix), copy_call(_PROBE_BYTES, device)
    product_us, copy_us = (min(device.time_us(call) for _ in range(5)) for call in calls)
    return 2 * _PROBE_SIDE**3 / product_us * 1e6, _PROBE_BYTES / copy_us * 1e6
