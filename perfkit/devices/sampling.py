"""Timing one call: its warm-up, its cache, and the sample."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
import torch

from perfkit.devices.base import Device

CACHE_MODES = ("cold", "warm")
WARM_UP_CALLS = 5
# Warm-up goes on while calls still get this much faster than any before.
STILL_SPEEDING_UP = 0.8
# Intel's OpenMP spins for 0.2 s.
LONGEST_SPIN_S, IDLE_SPELL_S = 0.25, 0.001


class Sample(NamedTuple):
    """One call's time or why it has none, the wall time it cost in all, and its kernels if captured."""

    time_us: float
    spent_s: float
    failure: str = ""
    kernels: pd.DataFrame | None = None
    wait_us: float = 0.0
    """How much of `time_us` may have been spent waiting for a core."""


def copy_call(moved_bytes: int, device: Device) -> Callable[[], torch.Tensor]:
    """A preallocated copy that reads half of `moved_bytes` and writes the other half."""
    source = torch.ones(moved_bytes // 8, dtype=torch.float32, device=device.name)
    target = torch.zeros_like(source)
    return lambda: target.copy_(source)


def let_threads_rest() -> None:
    """Wait until this process is idle. OpenMP's threads spin after their work, on cores others need."""
    deadline_s = time.perf_counter() + LONGEST_SPIN_S
    while time.perf_counter() < deadline_s:
        before_s = time.process_time()
        time.sleep(IDLE_SPELL_S)
        if time.process_time() - before_s < IDLE_SPELL_S / 4:
            return


def prepare_cache(device: Device, call: Callable[[], Any], cache: str) -> None:
    # Warm means warm from this call, not from whichever variant happened to run before it.
    (device.flush_cache if cache == "cold" else call)()


def take_sample(device: Device, call: Callable[[], Any], cache: str) -> Sample:
    start_s = time.perf_counter()
    prepare_cache(device, call, cache)
    return Sample(device.time_us(call), time.perf_counter() - start_s)


def warm_up(device: Device, call: Callable[[], Any], budget_s: float) -> float:
    """Call until the time stops falling, since a compiler may need several calls. Returns the last, in µs."""
    times_us = [device.time_us(call)]
    while True:
        times_us.append(device.time_us(call))
        settled = times_us[-1] > STILL_SPEEDING_UP * min(times_us[:-1])
        if settled and (len(times_us) >= WARM_UP_CALLS or sum(times_us) > budget_s * 1e6 / 2):
            return times_us[-1]
