"""Profiling any block of code on a device."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd
import torch
from typing_extensions import Self

from perfkit.devices import find_device
from perfkit.devices.folders import capture_folder
from perfkit.devices.markers import Markers, without_lead_in
from perfkit.errors import CaptureError, ContractError
from perfkit.profiles.passes import Counters, counter_groups, merge_passes
from perfkit.profiles.profile import Profile


class Capture:
    """Use it in a `with` block, or call `run`. Afterwards it has the tables and methods of a `Profile`."""

    def __init__(
        self, device: str | torch.device | None, counters: Counters, keep: str | os.PathLike[str] | None
    ) -> None:
        self._device = find_device(device, "profile")
        self._keep = keep
        self._groups = counter_groups(counters, "profile")
        self._profile: Profile | None = None

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def profile(self) -> Profile:
        if self._profile is None:
            raise CaptureError(
                "the capture has no result yet: read it after its block has ended without an error"
            )
        return self._profile

    def run(self, function: Callable[[], Any]) -> Profile:
        """Profile a function, calling it once for each group of counters.

        Args:
            function: It takes no arguments, and must launch the same kernels in each call.
        """
        passes: list[pd.DataFrame] = []
        for group in self._device.passes(self._groups):
            with self._recording(group, passes.append):
                function()
        return self._finish(merge_passes(passes))

    def __enter__(self) -> Self:
        if len(self._groups) > 1:
            reason = (
                "expected one group, since a block runs once; pk.profile(...).run(function) takes several"
            )
            raise ContractError("profile", "counters", self._groups, reason)
        self._profile = None
        self._block = self._recording(self._device.passes(self._groups)[0], self._finish)
        self._block.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._block.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in {*dir(Profile), *Profile.__annotations__}:
            raise AttributeError(name)
        return getattr(self.profile, name)

    def __repr__(self) -> str:
        return f"Capture({self.device!r}, {self._profile or 'no result yet'})"

    def _repr_html_(self) -> str | None:
        return self._profile._repr_html_() if self._profile else None

    @contextmanager
    def _recording(self, group: str | None, take: Callable[[pd.DataFrame], Any]) -> Iterator[None]:
        """Profile a block, and give its kernels to `take`."""
        markers = None if self._device.kind == "cpu" else Markers(self._device)
        with capture_folder(self._keep) as folder:
            with self._device.profiling(folder, group):
                if markers:
                    markers.lead_in()
                yield
            kernels = self._device.read_recording(folder)
        take(without_lead_in(kernels) if markers else kernels)

    def _finish(self, kernels: pd.DataFrame) -> Profile:
        self._profile = Profile(kernels)
        return self._profile


def profile(
    device: str | torch.device | None = None,
    counters: Counters = "pipe",
    keep: str | os.PathLike[str] | None = None,
) -> Capture:
    """Record the kernels of a block: `with pk.profile(device) as capture:`.

    Args:
        device: Unset, the first of NPU, CUDA and CPU.
        counters: A group of an NPU's counters, or None. `.run(function)` also takes several groups.
        keep: A folder in which to keep the raw output, for MindStudio Insight or Perfetto.
    """
    return Capture(device, counters, keep)
