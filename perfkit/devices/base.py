"""The interface that each kind of device has."""

import gc
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from perfkit.errors import CaptureError
from perfkit.profiles.traces import read_trace

_CAPTURE_LOCK = threading.Lock()


class Device(ABC):
    """Waits for work, times it, empties the cache, and records a profile."""

    kind: str
    name: str
    timers: tuple[str, ...]
    """The first is the default. `kernel` takes a call's time from a capture, and `wall` is `time_us`."""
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

    @property
    def flush_bytes(self) -> int:
        # Twice the cache, because replacement is not strictly least recently used.
        return 2 * self.cache_bytes

    def software(self) -> dict[str, str]:
        """Return the software versions that times depend on, as columns of a results table."""
        return {"torch_version": str(torch.__version__)}

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def synchronise(self) -> None: ...

    def time_us(self, call: Callable[[], Any]) -> float:
        """Return one call's end-to-end time by the host's clock. It includes allocating the result."""
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            self.synchronise()
            start_ns = time.perf_counter_ns()
            _result = call()
            self.synchronise()
            return (time.perf_counter_ns() - start_ns) / 1e3
        finally:
            if was_collecting:
                gc.enable()

    def flush_cache(self) -> None:
        # Read, do not write: dirty cache lines would be written back during the timed call.
        self._flush_buffer.sum()

    def passes(self, groups: Sequence[str]) -> Sequence[str | None]:
        """Return the counter group of each capture that is needed to record these groups."""
        return groups if groups and self.has_counters else [None]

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
        return torch.ones(self.flush_bytes // 4, dtype=torch.float32, device=self.name)
