"""Finding which kernels belong to which call, when many calls share one capture.

A marker kernel runs just before and just after each call. Cache flushes run outside the markers. Each capture
begins with a pair of markers around nothing, which shows how this profiler records a marker.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from perfkit.devices.base import Device
from perfkit.errors import CaptureError
from perfkit.profiles.columns import counter_names
from perfkit.profiles.summary import launches

Kernels = list[dict[str, Any]]
"""One call's kernels in the order of their start, each with its name, times, blocks and counters."""

# A marker is `neg_` on an int32 vector of a reserved length, and is known by that shape. Where that fails,
# the markers are sinh and cosh, and are known by their names.
BY_SHAPE, BY_NAME = "shape", "name"
# Primes, so that reshaping or broadcasting another tensor cannot give these lengths.
OPENING, CLOSING, LEAD_IN = 7907, 7919, 7927
# A capture may lose its first one or two launches (Ascend/pytorch issue 167, pytorch/pytorch issue 192021).
LEAD_IN_LAUNCHES, LEAD_IN_PAUSE_S = 6, 0.005


class Markers:
    """Make it before the capture: filling a marker's tensor is itself a kernel, and would read as a mark."""

    def __init__(self, device: Device) -> None:
        self.method = BY_SHAPE
        self.calls = 0
        """How many calls have been marked since `begin`."""
        self._device = device
        opening, closing, self._lead_in = (
            torch.zeros(size, dtype=torch.int32, device=device.name) for size in (OPENING, CLOSING, LEAD_IN)
        )
        values = torch.zeros(8, dtype=torch.float32, device=device.name)
        self._launches: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
            BY_SHAPE: (opening.neg_, closing.neg_),
            BY_NAME: (partial(torch.sinh, values), partial(torch.cosh, values)),
        }

    def lead_in(self) -> None:
        """Launch kernels that belong to no call, so that losing them does no harm."""
        for _ in range(LEAD_IN_LAUNCHES):
            self._mark(self._lead_in.neg_)
            time.sleep(LEAD_IN_PAUSE_S)

    def begin(self) -> None:
        self.lead_in()
        self.around(lambda: None)
        self.calls = 0

    def around(self, call: Callable[[], Any]) -> Any:
        """Run a call between markers, which are launched even if it raises."""
        opening, closing = self._launches[self.method]
        self.calls += 1
        self._mark(opening)
        try:
            return call()
        finally:
            self._mark(closing)

    def split(self, kernels: pd.DataFrame) -> list[Kernels]:
        """Return each call's kernels. Raises if a marker is missing, and may then change `method`."""
        kernels = launches(kernels).sort_values("start_ns", kind="stable", ignore_index=True)
        openings, closings = self._positions(kernels)
        # One marker may be several rows, such as the operator and a copy.
        opening_rows = max(1, int((openings < closings[:1].sum()).sum()))
        next_opening = openings[opening_rows] if len(openings) > opening_rows else len(kernels)
        closing_rows = max(1, int((closings < next_opening).sum()))
        starts, stops = openings[opening_rows - 1 :: opening_rows] + 1, closings[::closing_rows]
        pairs = self.calls + 1
        is_complete = (len(openings), len(closings)) == (opening_rows * pairs, closing_rows * pairs)
        if not (is_complete and (starts <= stops).all() and (stops[:-1] < starts[1:]).all()):
            reason = (
                f"expected {pairs} pairs of marker kernels, and found {len(starts)} opening and {len(stops)} "
                f"closing by their {self.method}. The profiler lost some, or a call launches kernels "
                "like them. timer='event' needs no markers"
            )
            # A lost launch makes a few markers too few. None or too many means that the method is at fault.
            if not all(0 < len(found) <= pairs for found in (starts, stops)):
                self.method = BY_NAME if self.method == BY_SHAPE else BY_SHAPE
            raise CaptureError(reason)
        markers_own_rows = stops[0] - starts[0]
        counters = [name for name in counter_names(kernels) if kernels[name].notna().any()]
        rows = kernels[["name", "start_ns", "duration_us", "core", "block_dim", *counters]].to_dict("records")
        return [rows[start + markers_own_rows : stop] for start, stop in zip(starts, stops, strict=True)][1:]

    def _positions(self, kernels: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers of the rows of opening markers, and of closing ones."""
        if self.method == BY_SHAPE:
            matches = [_has_shape(kernels, size) for size in (OPENING, CLOSING)]
        else:
            matches = [_has_name(kernels, name) for name in ("sinh", "cosh")]
        return np.flatnonzero(matches[0]), np.flatnonzero(matches[1])

    def _mark(self, launch: Callable[[], Any]) -> None:
        # Wait before and after, so that no kernel of any stream overlaps the marker.
        self._device.synchronise()
        launch()
        self._device.synchronise()


def without_lead_in(kernels: pd.DataFrame) -> pd.DataFrame:
    """Return the kernels that started after `Markers.lead_in`."""
    kernels = kernels.sort_values("start_ns", kind="stable", ignore_index=True)
    is_lead_in = _has_shape(kernels, LEAD_IN)
    if not is_lead_in.any():
        may_be_lead_in = _has_name(kernels, "neg") & kernels["input_shapes"].isna().to_numpy()
        is_lead_in = np.logical_and.accumulate(may_be_lead_in[:LEAD_IN_LAUNCHES])
    return kernels.iloc[np.flatnonzero(is_lead_in).max(initial=-1) + 1 :].reset_index(drop=True)


def _has_shape(kernels: pd.DataFrame, size: int) -> np.ndarray:
    return (kernels["input_shapes"] + " " + kernels["input_dtypes"]).isin([f"{size} int32"]).to_numpy()


def _has_name(kernels: pd.DataFrame, name: str) -> np.ndarray:
    return kernels["name"].str.contains(name, case=False, na=False).to_numpy(bool)


def kernel_columns(calls: Sequence[Kernels], main_name: str | None = None) -> dict[str, Any]:
    """Return a results row's kernel columns: all names, and the main kernel's time and counters."""
    kernels = pd.DataFrame(
        [kernel | {"call": number} for number, call in enumerate(calls) for kernel in call]
    )
    if kernels.empty:
        return {"kernels": ()}
    totals_us = kernels.groupby("name")["duration_us"].sum()
    main = kernels[kernels["name"] == (main_name if main_name in totals_us else totals_us.idxmax())]
    return {
        "kernels": tuple(kernel["name"] for kernel in max(calls, key=len)),
        "main_kernel": main["name"].iloc[0],
        "main_kernel_us": main.groupby("call")["duration_us"].sum().median(),
        **main[counter_names(main)].median().dropna().to_dict(),
    }
