"""CUDA and NPU devices, whose torch modules have the same interface."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from perfkit.devices.base import Device

# The largest L2 of any Ascend chip, for a torch_npu that does not report its own.
LARGEST_L2_BYTES = 192 * 2**20


class Accelerator(Device):
    timers = ("event", "kernel")

    def __init__(self, kind: str, index: int) -> None:
        self.kind, self.name = kind, f"{kind}:{index}"
        self._index, self._backend = index, getattr(torch, kind)

    @property
    def chip(self) -> str:
        return str(self._backend.get_device_name(self._index))

    @property
    def cache_bytes(self) -> int:
        return (
            getattr(self._backend.get_device_properties(self._index), "L2_cache_size", 0) or LARGEST_L2_BYTES
        )

    def free_bytes(self) -> int:
        self._backend.empty_cache()
        return int(self._backend.mem_get_info(self._index)[0])

    def synchronise(self) -> None:
        self._backend.synchronize(self._index)

    def current(self) -> AbstractContextManager[object]:
        return self._backend.device(self._index)

    def time_us(self, call: Callable[[], Any]) -> float:
        with self.current():
            start, end = self._backend.Event(enable_timing=True), self._backend.Event(enable_timing=True)
            self.synchronise()
            start.record()
            _result = call()
            end.record()
            self.synchronise()
            return float(start.elapsed_time(end)) * 1e3
