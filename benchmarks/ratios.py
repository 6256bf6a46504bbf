"""Timing checked calls in paired rounds, and printing their ratios beside targets."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import perfkit as pk
from perfkit.devices import find_device
from perfkit.measure.rounds import time_calls
from perfkit.stats.intervals import estimate

EFFORT = pk.Effort(budget_s=8, min_rounds=20)


def checked_call(case: pk.Case, variant: str, device: str = "cpu") -> Callable[[], Any]:
    """Check the result, and return a call of the `pk.ops` function, which includes the contract check."""
    inputs = case.inputs(device)
    # Checking contents would make an accelerator wait for the host.
    call = partial(getattr(pk.ops, case.op), **inputs, variant=variant, check_contents=device == "cpu")
    case.check(inputs, call())
    return call


def paired_us(
    calls: dict[str, Callable[[], Any]], device: str = "cpu", effort: pk.Effort = EFFORT
) -> dict[str, np.ndarray]:
    samples = time_calls(calls, find_device(device), "cold", effort)
    pairs = min(map(len, samples.values()))
    print("  " + ", ".join(f"{name} {np.median(times) / 1e3:.2f} ms" for name, times in samples.items()))
    return {name: np.array(times[:pairs]) for name, times in samples.items()}


def report(
    label: str, ratios: np.ndarray, at_most: float | None = None, at_least: float | None = None
) -> None:
    median, lo, hi = estimate(ratios)
    target = ""
    if at_most is not None:
        target = f"target at most {at_most}: {'met' if median <= at_most else 'MISSED'}"
    if at_least is not None:
        target = f"target at least {at_least}: {'met' if median >= at_least else 'MISSED'}"
    print(f"  {label:<44}{median:6.2f}  ({lo:.2f} to {hi:.2f})  {target}")
