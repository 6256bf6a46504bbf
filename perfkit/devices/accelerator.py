"""CUDA and NPU devices, whose torch modules have the same interface."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch

from perfkit.devices.base import Device
from perfkit.errors import Unavailable
from perfkit.software import triton_version

# How much work is queued before a timed call. The host has this long to queue the call itself.
BUSY_US = 2000
# A smaller read would end before the host has launched the next one, and no queue would build up.
LEAST_FLUSH_BYTES = 2**28


class GraphRefused(Unavailable):
    """torch does not clean up after a failed capture, so the process should not be used again."""


class Accelerator(Device):
    timers = ("event", "kernel", "graph")
    graph_class = "CUDAGraph"

    def __init__(self, kind: str, index: int) -> None:
        self.kind = kind
        self.name = f"{kind}:{index}"
        self._index = index
        self._backend = getattr(torch, kind)

    @property
    def chip(self) -> str:
        return str(self._backend.get_device_name(self._index))

    @property
    def cache_bytes(self) -> int:
        return int(self._backend.get_device_properties(self._index).L2_cache_size)

    @property
    def flush_bytes(self) -> int:
        return max(super().flush_bytes, LEAST_FLUSH_BYTES)

    def software(self) -> dict[str, str]:
        return super().software() | {"triton_version": triton_version()}

    def free_bytes(self) -> int:
        self._backend.empty_cache()
        return int(self._backend.mem_get_info(self._index)[0])

    def synchronise(self) -> None:
        self._backend.synchronize(self._index)

    def current(self) -> AbstractContextManager[object]:
        return self._backend.device(self._index)

    def keep_busy(self) -> None:
        """Queue work that lasts about `BUSY_US` and empties the cache."""
        for _ in range(self._busy_flushes):
            self.flush_cache()

    def event_time_us(self, call: Callable[[], Any], before: Callable[[], Any]) -> tuple[float, Any]:
        """Return the time between two events around a call, and its result. `before` is not timed."""
        with self.current():
            start, end = self._events
            before()
            start.record()
            result = call()
            end.record()
            self.synchronise()
            return float(start.elapsed_time(end)) * 1e3, result

    def as_graph(self, call: Callable[[], Any]) -> Callable[..., Any]:
        """Capture a call. Returns a function that ignores its arguments, replays it and gives its result."""
        graph = getattr(self._backend, self.graph_class)()
        try:
            # After a failed capture, torch leaves its capture stream as the current one.
            with self._backend.stream(self._backend.current_stream()), self._backend.graph(graph):
                result = call()
        except RuntimeError as error:
            cause = str(error.__context__ or error).strip().partition("\n")[0]
            reason = f"the call cannot be captured in a graph: {cause}"
            raise GraphRefused("sweep", "timer", "graph", reason) from error

        def replay(**_inputs: Any) -> Any:
            graph.replay()
            return result

        return replay

    @cached_property
    def _events(self) -> tuple[Any, Any]:
        events = self._backend.Event(enable_timing=True), self._backend.Event(enable_timing=True)
        # The driver creates an event when it is first recorded.
        for event in events:
            event.record()
        return events

    @cached_property
    def _busy_flushes(self) -> int:
        self.flush_cache()
        flush_us = min(self.event_time_us(self.flush_cache, self.flush_cache)[0] for _ in range(3))
        return math.ceil(BUSY_US / flush_us)
