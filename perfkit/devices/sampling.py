"""Timing one call: its warm-up, its cache, and the sample."""

import statistics
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from perfkit.devices.accelerator import Accelerator
from perfkit.devices.base import Device
from perfkit.devices.markers import Kernels
from perfkit.devices.waiting import active_threads, has_running_threads, read_threads, wait_between

CACHE_MODES = ("cold", "warm")
WARM_UP_CALLS = 5
END_TO_END_SAMPLES, END_TO_END_S = 9, 0.1
# Warm-up goes on while calls still get this much faster than any before.
STILL_SPEEDING_UP = 0.8
# Intel's OpenMP spins for 0.2 s.
LONGEST_SPIN_S, POLL_S = 0.25, 0.0005
# A sample is disturbed if it waited for a core for more than this share of its time.
DISTURBED_SHARE = 0.01
# Repeats also end after a time, because on a busy machine every attempt of a long call is disturbed.
MAX_ATTEMPTS, MAX_REPEATING_S = 4, 0.5


class Sample(NamedTuple):
    """One call's time or why it has none, the wall time it cost in all, and its kernels if captured."""

    time_us: float
    spent_s: float
    failure: str = ""
    kernels: Kernels | None = None
    wait_us: float = 0.0
    """How much of `time_us` may have been spent waiting for a core."""


Reset = Callable[[], None]
"""Restores the inputs that a call has updated in place."""


def _nothing() -> None:
    pass


def copy_call(moved_bytes: int, device: Device) -> Callable[[], torch.Tensor]:
    """Return a copy between preallocated tensors, which reads half of `moved_bytes` and writes half."""
    source = torch.ones(moved_bytes // 8, dtype=torch.float32, device=device.name)
    target = torch.zeros_like(source)
    if device.kind == "npu":
        # There, a small `copy_` is a DMA task, which no kernel can match.
        return lambda: torch.neg(source, out=target)
    return lambda: target.copy_(source)


def let_threads_rest() -> None:
    """Wait until this process is idle. OpenMP's threads spin after their work, on cores others need."""
    deadline_s = time.perf_counter() + LONGEST_SPIN_S
    while has_running_threads() and time.perf_counter() < deadline_s:
        time.sleep(POLL_S)


def prepare_cache(device: Device, call: Callable[[], Any], cache: str, reset: Reset = _nothing) -> None:
    if cache == "cold":
        device.flush_cache()
    else:
        # The cache must be filled by this call, and not by the variant that ran before it.
        call()
        reset()


def take_device_sample(
    device: Device,
    call: Callable[[], Any],
    cache: str,
    before: Callable[[], Any] = _nothing,
    after: Callable[[Any], Any] = lambda result: None,
    reset: Reset = _nothing,
) -> Sample:
    """Time one call with an accelerator's events, or on the CPU as `take_sample` does."""
    if not isinstance(device, Accelerator):
        return take_sample(device, call, cache, before, after, reset)

    def queue_work() -> None:
        # An idle device would start the clock at once, and then time Python's launch.
        device.keep_busy()
        prepare_cache(device, call, cache, reset)

    before()
    start_s = time.perf_counter()
    time_us, result = device.event_time_us(call, queue_work)
    spent_s = time.perf_counter() - start_s
    after(result)
    return Sample(time_us, spent_s)


def end_to_end_us(device: Device, call: Callable[[], Any], cache: str, reset: Reset) -> float:
    """Return the median of a few calls by the host's clock, each with the wait for the device."""
    times_us: list[float] = []
    while len(times_us) < END_TO_END_SAMPLES and sum(times_us) < END_TO_END_S * 1e6:
        reset()
        prepare_cache(device, call, cache, reset)
        times_us.append(device.time_us(call))
    return statistics.median(times_us)


def take_sample(
    device: Device,
    call: Callable[[], Any],
    cache: str,
    before: Callable[[], Any] | None = None,
    after: Callable[[Any], Any] | None = None,
    reset: Reset = _nothing,
) -> Sample:
    """Time one call by the host's clock. If it waited for a core, repeat it, and keep the least wait.

    Args:
        device: The device that times the call.
        call: The kernel, with its inputs bound.
        cache: "cold" or "warm".
        before: Runs in every attempt, before the cache is prepared.
        after: Gets every attempt's result, once the clock has stopped. It may raise.
        reset: Runs after the call that warms the cache.

    `spent_s` counts all attempts, without `before` and `after`.
    """
    attempts: list[Sample] = []
    spent_s = 0.0
    waits_for_idle = False
    is_threaded = False
    while len(attempts) < MAX_ATTEMPTS and spent_s < MAX_REPEATING_S:
        if before:
            before()
        attempt, result, have_others_run = _attempt(device, call, cache, waits_for_idle, reset)
        if after:
            after(result)
        # Free it now, so that the next attempt can use the same memory.
        del result
        attempts.append(attempt)
        spent_s += attempt.spent_s
        if attempt.wait_us <= DISTURBED_SHARE * attempt.time_us:
            break
        # Threads that still spin after earlier work, such as the flush, wait for cores without delaying the
        # call. So a repeat lets them stop first. That is of no use once the call is seen to have threads.
        is_threaded = is_threaded or (waits_for_idle and have_others_run)
        waits_for_idle = not is_threaded
    # Choosing the shortest time would favour the variant that was repeated most.
    return min(attempts, key=lambda attempt: attempt.wait_us)._replace(spent_s=spent_s)


def _attempt(
    device: Device, call: Callable[[], Any], cache: str, waits_for_idle: bool, reset: Reset
) -> tuple[Sample, Any, bool]:
    """Prepare the cache and time one call. Returns the sample, the result, and whether other threads ran."""
    result = None

    def keep_result() -> None:
        nonlocal result
        result = call()

    start_s = time.perf_counter()
    # A warm call's threads stay awake, as they do in an attempt that does not wait.
    if waits_for_idle and cache == "warm":
        let_threads_rest()
    prepare_cache(device, call, cache, reset)
    if waits_for_idle and cache == "cold":
        let_threads_rest()
    first_reading = read_threads()
    call_start_s = time.perf_counter()
    time_us = device.time_us(keep_result)
    elapsed_us = (time.perf_counter() - call_start_s) * 1e6
    last_reading = read_threads()
    wait_us = min(time_us, wait_between(first_reading, last_reading, elapsed_us))
    sample = Sample(time_us, time.perf_counter() - start_s, wait_us=wait_us)
    others = active_threads(first_reading, last_reading).keys() - {threading.get_native_id()}
    return sample, result, bool(others)


def warm_up(device: Device, call: Callable[[], Any], budget_s: float, reset: Reset = _nothing) -> float:
    """Call until the time stops falling, since a compiler may need several calls. Returns the last, in µs."""
    reset()
    times_us = [device.time_us(call)]
    while True:
        reset()
        times_us.append(device.time_us(call))
        is_speeding_up = times_us[-1] < STILL_SPEEDING_UP * min(times_us[:-1])
        if not is_speeding_up and (len(times_us) >= WARM_UP_CALLS or sum(times_us) > budget_s * 1e6 / 2):
            return times_us[-1]
