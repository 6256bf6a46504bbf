"""Refusing, before anything is allocated, a call that is too large for the memory or the time budget."""

from functools import cache
from typing import Any

import torch

from perfkit.devices import Device, find_device
from perfkit.devices.sampling import copy_call
from perfkit.kernels import Kernel
from perfkit.kernels.products import dot_rows
from perfkit.results import ReasonCode
from perfkit.specs import Case
from perfkit.specs.tensors import held_bytes
from perfkit.workers.outcome import Outcome

TOO_SLOW = "over the time budget"
# Any device does this much, so a smaller call needs no probe of its rates.
_LEAST_FLOPS_PER_S, _LEAST_BYTES_PER_S = 2e9, 2e8
_PROBE_SIDE = 1024
_PROBE_BYTES = 2**26


def refusal_by_size(
    case: Case, kernel: Kernel, tiling: Any, device: Device, budget_s: float, is_loaded: bool
) -> Outcome | None:
    """Return why this call must be skipped, with the estimate, or None."""
    needed = kernel.scratch_bytes(case, tiling)
    if not is_loaded:
        # A user's own cache may be far larger than the part that the case reads.
        needed += case.memory_bytes + (held_bytes(case.given.arguments) if case.given else 0)
    # Inputs are made and results are checked on the host, so it needs the room too.
    for holder in {device, find_device("cpu")}:
        if needed > (free := holder.free_bytes()):
            has = f"{holder.name} has {free / 1e9:,.1f} GB free"
            return Outcome(ReasonCode.TOO_LARGE, f"needs about {needed / 1e9:,.1f} GB of memory, and {has}")
    flops = kernel.flops(case)
    if flops < budget_s * _LEAST_FLOPS_PER_S and case.bytes < budget_s * _LEAST_BYTES_PER_S:
        return None
    flops_per_s, bytes_per_s = _rates(device)
    call_s = max(flops / flops_per_s, case.bytes / bytes_per_s)
    if call_s > budget_s:
        reason = (
            f"one call ({flops / 1e9:,.1f} GFLOP, {case.bytes / 1e9:,.2f} GB) would take about "
            f"{call_s:,.3g} s on {device.name}, {TOO_SLOW} of {budget_s:g} s"
        )
        return Outcome(ReasonCode.TOO_SLOW, reason)
    return None


def why_too_slow(call_us: float, budget_s: float) -> str:
    """Return why a call that has been timed must be skipped, or empty text."""
    is_over = call_us > budget_s * 1e6
    return f"one call took {call_us / 1e6:.3g} s, {TOO_SLOW} of {budget_s:g} s" if is_over else ""


@cache
def _rates(device: Device) -> tuple[float, float]:
    """The device's float32 product and copy rates. The best of a few tries, so that noise skips nothing."""
    matrix = torch.ones(_PROBE_SIDE, _PROBE_SIDE, dtype=torch.float32, device=device.name)
    calls = lambda: dot_rows(matrix, matrix), copy_call(_PROBE_BYTES, device)
    product_us, copy_us = (min(device.time_us(call) for _ in range(5)) for call in calls)
    return 2 * _PROBE_SIDE**3 / product_us * 1e6, _PROBE_BYTES / copy_us * 1e6
