"""The host processor."""

import platform
import re
from functools import cached_property
from pathlib import Path

import psutil

from perfkit.devices.base import Device
from perfkit.software import version_of

ASSUMED_CACHE_BYTES = 64 * 2**20
_CGROUP = Path("/sys/fs/cgroup")


class Cpu(Device):
    kind = name = "cpu"
    timers = ("wall",)

    @cached_property
    def chip(self) -> str:
        model = re.search(r"^model name\s*: (.+)$", _text(Path("/proc/cpuinfo")), re.MULTILINE)
        return model[1] if model else platform.machine()

    @cached_property
    def cache_bytes(self) -> int:
        caches = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index3")
        # A server has a last-level cache for each group of cores, and a flush has to fill them all.
        sizes = {_text(cache / "shared_cpu_list"): _text(cache / "size") for cache in caches}
        return (
            sum(1024 * int(size.removesuffix("K")) for size in sizes.values() if size) or ASSUMED_CACHE_BYTES
        )

    def software(self) -> dict[str, str]:
        return super().software() | {"numba_version": version_of("numba")}

    def free_bytes(self) -> int:
        free_bytes = int(psutil.virtual_memory().available)
        # A container may allow less than the machine has.
        for limit_file in ("memory.max", "memory/memory.limit_in_bytes"):
            if (limit := _text(_CGROUP / limit_file)).isdigit():
                free_bytes = min(free_bytes, int(limit) - psutil.Process().memory_info().rss)
        return free_bytes

    def synchronise(self) -> None:
        """Calls on the CPU have finished when they return."""


def _text(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""
