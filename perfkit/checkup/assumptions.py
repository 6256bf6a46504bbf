"""Checks of what perfkit assumes about an accelerator and its profiler, which only hardware can settle."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from perfkit.checkup.checks import FAILED, OK, SKIPPED, Check
from perfkit.devices import Device
from perfkit.devices.folders import capture_folder
from perfkit.devices.markers import BY_SHAPE, LEAD_IN_LAUNCHES, Kernels, Markers
from perfkit.errors import CaptureError
from perfkit.profiles.summary import busy_us

Call = Callable[[], Any]

ROUNDS = 15
LOSS_CAPTURES, LAUNCHES = 3, 10
# Two medians are equal if they are within this factor.
EQUAL = 1.1
# Events and graphs add a few microseconds to a kernel's time.
TIMERS_EQUAL, EVENTS_US = 1.25, 20


def markers(device: Device) -> Iterator[Check]:
    """Check that a call's kernels, and no others, are found between its markers."""
    values = torch.ones(2**16, device=device.name)
    calls = {"none": lambda: None, "one": values.exp, "two": lambda: values.exp().log()}
    kernels, method = _marked(device, {name: (device.flush_cache, call) for name, call in calls.items()})
    counts = [sorted({len(call) for call in kernels[name]}) for name in calls]
    detail = f"found by their {method}; calls of 0, 1 and 2 operators have {counts} kernels"
    if method != BY_SHAPE:
        detail += ". The usual marker, neg_ with its shape, is not in the profiler's table"
    yield Check(OK if counts == [[0], [1], [2]] else FAILED, "markers", detail)


def lost_launches(device: Device) -> Iterator[Check]:
    """Check that a capture loses no more launches than the lead-in has."""
    marker, values = Markers(device), torch.ones(2**16, device=device.name)
    values.exp()

    def launch() -> None:
        marker.lead_in()
        for _ in range(LAUNCHES):
            values.exp()

    names = [_captured(device, launch)["name"].str.lower() for _ in range(LOSS_CAPTURES)]
    lost_early = [max(0, LEAD_IN_LAUNCHES - int(capture.str.contains("neg").sum())) for capture in names]
    lost_later = [LAUNCHES - int(capture.str.contains("exp").sum()) for capture in names]
    detail = f"captures lost {lost_early} of {LEAD_IN_LAUNCHES} lead-in launches, and {lost_later} after them"
    yield Check(FAILED if any(lost_later) else OK, "lost launches", detail)


def cache_flush(device: Device) -> Iterator[Check]:
    """Check that a read is as slow after one flush as after a much larger one, and is faster after none."""
    values = torch.ones(device.cache_bytes // 16, device=device.name)
    larger = torch.ones(device.flush_bytes, device=device.name)
    befores: dict[str, Call] = {"warm": values.sum, "cold": device.flush_cache, "coldest": larger.sum}

    def prepare(before: Call) -> None:
        values.sum()
        before()

    kernels, _ = _marked(device, {name: (partial(prepare, run), values.sum) for name, run in befores.items()})
    warm_us, cold_us, coldest_us = (np.median([busy_us(call) for call in kernels[name]]) for name in befores)
    detail = (
        f"reading {values.nbytes / 2**20:,.0f} MiB takes {warm_us:,.1f} µs when warm, {cold_us:,.1f} after "
        f"the flush, and {coldest_us:,.1f} after one of four times the size"
    )
    if coldest_us < EQUAL * warm_us:
        yield Check(SKIPPED, "cache flush", f"{detail}, so the cache does not show")
    else:
        yield Check(FAILED if EQUAL * cold_us < coldest_us else OK, "cache flush", detail)


def copies(device: Device) -> Iterator[Check]:
    """Check that copies have a time in a capture. On an NPU, a small one is no kernel."""
    calls = {}
    for name, elements in (("4 KiB", 2**10), ("16 MiB", 2**22)):
        source = torch.ones(elements, device=device.name)
        calls[name] = device.flush_cache, partial(torch.empty_like(source).copy_, source)
    kernels, _ = _marked(device, calls)
    times_us = {name: min(map(busy_us, kernels[name])) for name in calls}
    detail = ", ".join(f"{name} in {time_us:,.1f} µs" for name, time_us in times_us.items())
    yield Check(OK if min(times_us.values()) > 0 else FAILED, "copies", detail)


def timer_agreement(times_us: Mapping[str, float]) -> Check:
    """Check that the timers give about the same time for one long kernel."""
    agree = max(times_us.values()) <= TIMERS_EQUAL * min(times_us.values()) + EVENTS_US
    detail = ", ".join(f"{timer} {time_us:,.1f} µs" for timer, time_us in times_us.items())
    return Check(OK if agree else FAILED, "timers agree", detail)


def _captured(device: Device, run: Call) -> pd.DataFrame:
    with capture_folder() as folder:
        with device.profiling(folder, None):
            run()
        return device.read_recording(folder)


def _marked(device: Device, calls: Mapping[str, tuple[Call, Call]]) -> tuple[dict[str, list[Kernels]], str]:
    """Return each call's kernels in each round, and how the markers were found. A pair is (before, call)."""
    marker = Markers(device)

    def run() -> None:
        marker.begin()
        for before, call in [*calls.values()] * ROUNDS:
            before()
            marker.around(call)

    # The first call of an operator may compile it, or allocate.
    run()
    try:
        found = marker.split(_captured(device, run))
    except CaptureError:
        found = marker.split(_captured(device, run))
    return {name: found[number :: len(calls)] for number, name in enumerate(calls)}, marker.method
