"""Noticing that another program uses a device."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from perfkit.devices.base import Device
from perfkit.devices.drivers import physical_name, processes_on
from perfkit.devices.waiting import BUSY_CORES, BUSY_SHARE, LOAD_WINDOW_S, read_load

# Fork servers and their workers have this in their command line.
SERVER_MODULE = "perfkit.workers.server"
_DRIVER_FILES = ("/dev/davinci", "/dev/nvidia")


class Watch:
    """Tells whether other programs use a device. It never sleeps.

    On the CPU, that is a load on this process's cores. On an accelerator, it is a process that has the device
    open, busy or not. The caller, its workers and what they started do not count. Nor does a program that
    waits for its turn.
    """

    def __init__(self, device: Device) -> None:
        self._name, self._is_cpu = device.name, device.kind == "cpu"
        self._can_tell = Path("/proc/thread-self/children").exists()
        if self._can_tell and self._is_cpu:
            self._cores = frozenset(os.sched_getaffinity(0))
            self._load, self._cpu_s = read_load(self._cores), _cpu_s_of_own_processes()
        elif self._can_tell:
            self._was_open = _is_open_in_others(self._name)

    def saw_others(self) -> bool | None:
        """Return whether another program used the device since the last call, or None if that is unknown."""
        if not self._can_tell:
            return None
        if self._is_cpu:
            return self._saw_load()
        before, self._was_open = self._was_open, _is_open_in_others(self._name)
        return before or self._was_open

    def _saw_load(self) -> bool | None:
        load_before, cpu_before_s = self._load, self._cpu_s
        self._load, self._cpu_s = read_load(self._cores), _cpu_s_of_own_processes()
        elapsed_s = self._load.at_s - load_before.at_s
        if elapsed_s < LOAD_WINDOW_S:
            return None
        idle_or_ours_s = self._load.idle_or_ours_s - load_before.idle_or_ours_s
        idle_or_ours_s += sum(cpu_s - cpu_before_s.get(pid, 0) for pid, cpu_s in self._cpu_s.items())
        if len(self._cores) - idle_or_ours_s / elapsed_s <= max(BUSY_CORES, BUSY_SHARE * len(self._cores)):
            return False
        # The load may have come from a worker that has ended since.
        return True if cpu_before_s.keys() <= self._cpu_s.keys() else None


def lock_name(device: str) -> str:
    """Return the name of the file that a program keeps open while it has this device, or waits for it."""
    return f"perfkit-{physical_name(device)}.lock"


def open_files(pid: int) -> list[str]:
    """Return the paths that a process has open. There are none for another user's process."""
    paths = []
    with suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                paths.append(str(descriptor.readlink()))
    return paths


def _is_open_in_others(device: str) -> bool | None:
    if (listed := processes_on(device)) is None:
        return None
    own = _own_processes()
    if os.getpid() in listed:
        others = set(listed) - own
        return bool(others - _waiting_for(device, others))
    # In a container the driver's ids are not ours, so only their number means something.
    if os.getpid() not in (users := _using_a_driver(own)) or not listed:
        return None
    if len(listed) == 1:
        return False
    users |= _using_a_driver(_waiting_for(device, psutil.pids()))
    return True if len(listed) > len(users) else None


def _waiting_for(device: str, pids: Collection[int]) -> set[int]:
    ending = f"/{lock_name(device)}" if pids else ""
    return {pid for pid in pids if any(path.endswith(ending) for path in open_files(pid))}


def _using_a_driver(pids: Collection[int]) -> set[int]:
    return {pid for pid in pids if any(path.startswith(_DRIVER_FILES) for path in open_files(pid))}


def _cpu_s_of_own_processes() -> dict[int, float]:
    """Return the CPU time of each, with its children that have ended. A load reading has this process's."""
    cpu_s = {}
    for pid in _own_processes():
        with suppress(psutil.Error):
            times = psutil.Process(pid).cpu_times()
            cpu_s[pid] = times.children_user + times.children_system
            if pid != os.getpid():
                cpu_s[pid] += times.user + times.system
    return cpu_s


def _own_processes() -> set[int]:
    """Return the caller, this process, the fork servers, and all that descend from the last two."""
    caller = psutil.Process()
    with suppress(psutil.Error):
        while _is_server_or_worker(caller.pid):
            caller = psutil.Process(caller.ppid())
    pids = [os.getpid(), *filter(_is_server_or_worker, _children(caller.pid))]
    own = {caller.pid}
    while pids:
        own.add(pid := pids.pop())
        pids += [child for child in _children(pid) if child not in own]
    return own


def _is_server_or_worker(pid: int) -> bool:
    with suppress(OSError):
        return f"from {SERVER_MODULE} import".encode() in Path(f"/proc/{pid}/cmdline").read_bytes()
    return False


def _children(pid: int) -> list[int]:
    # psutil would read every process of the machine.
    children: list[int] = []
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                children += map(int, (thread / "children").read_bytes().split())
    return children
