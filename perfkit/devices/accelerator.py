"""CUDA and NPU devices, whose torch modules have the same interface."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from perfkit.devices.base import Device
from perfkit.software import triton_version


class Accelerator(Device):
    timers = ("event", "kernel")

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

    def software(self) -> dict[str, str]:
        return super().software() | {"triton_version": triton_version()}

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
