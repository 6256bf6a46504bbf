"""Profiling any block of code on a device."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import pandas as pd
import torch
from typing_extensions import Self

from perfkit.devices import find_device
from perfkit.devices.folders import capture_folder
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
        groups = self._device.passes(self._groups)
        return self._finish(
            merge_passes([self._device.capture(function, group, self._keep) for group in groups])
        )

    def __enter__(self) -> Self:
        if len(self._groups) > 1:
            reason = (
                "expected one group, since a block runs once; pk.profile(...).run(function) takes several"
            )
            raise ContractError("profile", "counters", self._groups, reason)
        self._profile = None
        with ExitStack() as opening:
            self._folder = opening.enter_context(capture_folder(self._keep))
            self._recording = self._device.profiling(self._folder, self._device.passes(self._groups)[0])
            self._recording.__enter__()
            self._cleanup = opening.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        with self._cleanup:
            self._recording.__exit__(*error)
            if error[0] is None:
                self._finish(self._device.read_recording(self._folder))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in {*dir(Profile), *Profile.__annotations__}:
            raise AttributeError(name)
        return getattr(self.profile, name)

    def __repr__(self) -> str:
        return f"Capture({self.device!r}, {self._profile or 'no result yet'})"

    def _repr_html_(self) -> str | None:
        return self._profile._repr_html_() if self._profile else None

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
