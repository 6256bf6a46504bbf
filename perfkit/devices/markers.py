"""Finding which kernels belong to which call, when many calls share one capture.

A marker kernel runs just before and just after each call. A marker is known by its input, an int32 vector
of a reserved length, and not by its name or row. Cache flushes run outside the markers.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
import torch

from perfkit.devices import Device
from perfkit.errors import CaptureError
from perfkit.profiles.columns import counter_names
from perfkit.profiles.summary import launches

# Primes, so that reshaping or broadcasting another tensor cannot give these lengths.
OPENING, CLOSING, LEAD_IN = 7907, 7919, 7927
# A capture may lose its first one or two launches (Ascend/pytorch issue 167, pytorch/pytorch issue 192021).
LEAD_IN_LAUNCHES, LEAD_IN_PAUSE_S = 6, 0.005


class Markers:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._tensors = {
            size: torch.zeros(size, dtype=torch.int32, device=device.name)
            for size in (OPENING, CLOSING, LEAD_IN)
        }

    def lead_in(self) -> None:
        """Begin a capture with launches that belong to no call, so that losing them does no harm."""
        for _ in range(LEAD_IN_LAUNCHES):
            self._mark(LEAD_IN)
            time.sleep(LEAD_IN_PAUSE_S)

    def around(self, call: Callable[[], Any], before: Callable[[], Any]) -> Any:
        """Run `before`, then `call` between markers, which are launched even if either raises."""
        try:
            before()
        except BaseException:
            self.around(lambda: None, lambda: None)
            raise
        self._mark(OPENING)
        try:
            return call()
        finally:
            self._mark(CLOSING)

    def _mark(self, size: int) -> None:
        # Wait before and after, so that no kernel of any stream overlaps the marker.
        self._device.synchronise()
        self._tensors[size].neg_()
        self._device.synchronise()


def split_by_call(kernels: pd.DataFrame, calls: int) -> list[pd.DataFrame]:
    """Return the kernels of each call. Raises if a marker is missing."""
    kernels = launches(kernels).sort_values("start_ns", kind="stable", ignore_index=True)
    marker_of = {f"{size} int32": size for size in (OPENING, CLOSING)}
    marks = (kernels["input_shapes"] + " " + kernels["input_dtypes"]).map(marker_of).dropna()
    # One marker may be several kernels, such as the operator and a copy. Keep the one next to the call.
    marks = marks[marks != marks.shift(-1).where(marks == OPENING, marks.shift())]
    if marks.tolist() != [OPENING, CLOSING] * calls:
        counts = f"{(marks == OPENING).sum()} opening, {(marks == CLOSING).sum()} closing"
        raise CaptureError(
            f"expected marker kernels around each of {calls} calls, found {counts}: the capture is incomplete"
        )
    return [
        kernels.iloc[start + 1 : stop]
        for start, stop in zip(marks.index[::2], marks.index[1::2], strict=True)
    ]


def kernel_columns(calls: Sequence[pd.DataFrame], main_name: str | None = None) -> dict[str, Any]:
    """Return a results row's kernel columns: all names, and the main kernel's time and counters."""
    kernels = pd.concat(calls, keys=range(len(calls)), names=["call", "row"])
    if kernels.empty:
        return {"kernels": ()}
    totals_us = kernels.groupby("name")["duration_us"].sum()
    main = kernels[kernels["name"] == (main_name if main_name in totals_us else totals_us.idxmax())]
    return {
        "kernels": tuple(max(calls, key=len)["name"]),
        "main_kernel": main["name"].iloc[0],
        "main_kernel_us": main.groupby("call")["duration_us"].sum().median(),
        **main[counter_names(main)].median().dropna().to_dict(),
    }
