"""The interface that each kind of device has."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from perfkit.devices.folders import capture_folder
from perfkit.errors import CaptureError
from perfkit.profiles.traces import read_trace

_CAPTURE_LOCK = threading.Lock()


class Device(ABC):
    """Waits for work, times it, empties the cache, and records a profile."""

    kind: str
    name: str
    timers: tuple[str, ...]
    """The first is the default. `kernel` takes a call's time from a capture, and the other is `time_us`."""
    has_counters = False

    @property
    @abstractmethod
    def chip(self) -> str: ...

    @property
    def soc(self) -> str | None:
        """The Ascend chip whose operator rules apply here, if this is one."""
        return None

    @property
    @abstractmethod
    def cache_bytes(self) -> int:
        """The size of the last-level cache."""

    def software(self) -> dict[str, str]:
        """Return the software versions that times depend on, as columns of a results table."""
        return {"torch_version": str(torch.__version__)}

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def synchronise(self) -> None: ...

    @abstractmethod
    def time_us(self, call: Callable[[], Any]) -> float:
        """Return the time of one call, which includes allocating its result but not freeing it."""

    def flush_cache(self) -> None:
        # Read, do not write: dirty cache lines would be written back during the timed call.
        self._flush_buffer.sum()

    def passes(self, groups: Sequence[str]) -> Sequence[str | None]:
        """Return the counter group of each capture that is needed to record these groups."""
        return groups if groups and self.has_counters else [None]

    def capture(
        self, run: Callable[[], Any], group: str | None, keep: str | os.PathLike[str] | None = None
    ) -> pd.DataFrame:
        """Return the kernels that `run` launches."""
        with capture_folder(keep) as folder:
            with self.profiling(folder, group):
                run()
            return self.read_recording(folder)

    def current(self) -> AbstractContextManager[object]:
        """Return a context in which this is the default device for allocations and launches."""
        return nullcontext()

    @contextmanager
    def profiling(self, folder: Path, group: str | None) -> Iterator[None]:
        # Nesting crashes torch's profiler, and an NPU takes one collection at a time.
        if torch.autograd._profiler_enabled() or not _CAPTURE_LOCK.acquire(blocking=False):
            raise CaptureError("a capture is already running, and captures cannot be nested")
        try:
            # Work that is still queued would appear in the capture.
            self.synchronise()
            with self.current(), self.recording(folder, group):
                yield
        finally:
            _CAPTURE_LOCK.release()

    @contextmanager
    def recording(self, folder: Path, group: str | None) -> Iterator[None]:
        """Profile a block, and leave the profiler's output in `folder`."""
        # Without this, torch prints a line at every start and stop.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        kinds = torch.profiler.ProfilerActivity
        activities = [kinds.CPU, kinds.CUDA] if self.kind == "cuda" else [kinds.CPU]
        with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
            yield
            self.synchronise()
        profiler.export_chrome_trace(str(folder / "trace.json"))

    def read_recording(self, folder: Path) -> pd.DataFrame:
        return read_trace(folder / "trace.json", self.name)

    @cached_property
    def _flush_buffer(self) -> Tensor:
        # Twice the cache, because replacement is not strictly least recently used.
        return torch.ones(2 * self.cache_bytes // 4, dtype=torch.float32, device=self.name)
