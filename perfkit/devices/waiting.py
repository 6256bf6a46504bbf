"""Measuring how long a call waited for a core, from Linux's scheduler statistics."""

import os
import threading
import time
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

THREADS_FOLDER = "/proc/self/task"
# Waking a thread takes up to this long on an idle machine.
WAKE_UP_US = 50
# Linux counts idle time in steps of 10 ms, so the load of other processes needs a longer window.
LOAD_WINDOW_S = 0.2
OLDEST_LOAD_READING_S = 2
# The machine is busy if other processes use more than both of these.
BUSY_CORES = 0.25
BUSY_SHARE = 0.05


class ThreadTimes(NamedTuple):
    """A thread's totals. `turns` counts how often it was given a core."""

    run_us: float = 0.0
    wait_us: float = 0.0
    turns: int = 0


class Reading(NamedTuple):
    """Each living thread's times, between two readings of the CPU time of all threads, living or not."""

    cpu_before_us: float
    threads: dict[int, ThreadTimes]
    cpu_after_us: float


class _LoadReading(NamedTuple):
    at_s: float
    cores: frozenset[int]
    idle_or_ours_s: float


_load_readings: deque[_LoadReading] = deque()


def read_threads() -> Reading:
    """Read the times of all threads of this process. There are none where the system keeps no statistics."""
    cpu_before_us = time.process_time_ns() / 1e3
    threads = {}
    for thread in _thread_ids():
        if text := _read_thread_file(thread, "schedstat"):
            run_ns, wait_ns, turns = map(int, text.split())
            threads[thread] = ThreadTimes(run_ns / 1e3, wait_ns / 1e3, turns)
    return Reading(cpu_before_us, threads, time.process_time_ns() / 1e3)


def active_threads(start: Reading, end: Reading) -> dict[int, ThreadTimes]:
    """Return what each thread added to its times between two readings, leaving out those that slept."""
    active = {}
    for thread, after in end.threads.items():
        before = start.threads.get(thread, ThreadTimes())
        if after != before:
            active[thread] = ThreadTimes(
                after.run_us - before.run_us, after.wait_us - before.wait_us, after.turns - before.turns
            )
    return active


def wait_between(start: Reading, end: Reading, elapsed_us: float) -> float:
    """Return how much of a call's time may have been lost waiting for a core, in µs.

    Args:
        start: The reading before the call.
        end: The reading after the call.
        elapsed_us: The wall time of the call.
    """
    if not end.threads or elapsed_us <= WAKE_UP_US:
        return 0.0
    active = active_threads(start, end)
    # The waits are added, because at a barrier any one thread delays all the others.
    wait_us = sum(times.wait_us for times in active.values() if times.wait_us > WAKE_UP_US * times.turns)
    # The statistics of a thread that has ended are lost, so it may have waited for the whole call.
    ended_us = end.cpu_before_us - start.cpu_after_us - sum(times.run_us for times in active.values())
    has_ended_threads = ended_us > max(2 * WAKE_UP_US, elapsed_us / 10)
    if has_ended_threads:
        wait_us = elapsed_us
    if wait_us == 0:
        return 0.0
    cores = _cores_of(active)
    # More threads than cores also wait for each other, and that is the kernel's own cost.
    if (has_ended_threads or len(active) > len(cores)) and not _is_machine_busy(cores, elapsed_us / 1e6):
        return 0.0
    return min(wait_us, elapsed_us)


def has_running_threads() -> bool:
    """Return whether another thread of this process is running or is waiting for a core."""
    others = [thread for thread in _thread_ids() if thread != threading.get_native_id()]
    # The state follows the thread's name, which is in brackets.
    return any(_read_thread_file(thread, "stat").rpartition(b") ")[2].startswith(b"R") for thread in others)


def _thread_ids() -> list[int]:
    try:
        return [int(name) for name in os.listdir(THREADS_FOLDER)]  # noqa: PTH208
    except OSError:
        return []


def _read_thread_file(thread: int, name: str) -> bytes:
    """Return the file's content, or nothing if the thread has ended."""
    # This runs between preparing the cache and the timed call, so it avoids the slower pathlib.
    try:
        descriptor = os.open(f"{THREADS_FOLDER}/{thread}/{name}", os.O_RDONLY)
        try:
            return os.read(descriptor, 256)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def _cores_of(threads: Collection[int]) -> frozenset[int]:
    """Return the cores that these threads may use. OpenMP can bind each thread to a different one."""
    cores = set(os.sched_getaffinity(0))
    for thread in threads:
        with suppress(OSError):
            cores |= os.sched_getaffinity(thread)
    return frozenset(cores)


def _is_machine_busy(cores: frozenset[int], call_s: float) -> bool:
    """Return whether other processes used these cores around the call that has just ended."""
    now = read_load(cores)
    oldest_s = now.at_s - call_s - OLDEST_LOAD_READING_S
    while _load_readings and (_load_readings[0].at_s < oldest_s or _load_readings[0].cores != cores):
        _load_readings.popleft()
    _load_readings.append(now)
    while len(_load_readings) > 1 and now.at_s - _load_readings[1].at_s >= LOAD_WINDOW_S:
        _load_readings.popleft()
    first = _load_readings[0]
    if now.at_s - first.at_s < LOAD_WINDOW_S:
        time.sleep(LOAD_WINDOW_S - (now.at_s - first.at_s))
        now = read_load(cores)
    used_by_others = len(cores) - (now.idle_or_ours_s - first.idle_or_ours_s) / (now.at_s - first.at_s)
    return used_by_others > max(BUSY_CORES, BUSY_SHARE * len(cores))


def read_load(cores: frozenset[int]) -> _LoadReading:
    names = {f"cpu{core}" for core in cores}
    idle_ticks = 0
    with suppress(OSError):
        for line in Path("/proc/stat").read_text().splitlines():
            fields = line.split()
            if fields and fields[0] in names:
                idle_ticks += int(fields[4]) + int(fields[5])  # Idle, and idle while waiting for a disk.
    idle_s = idle_ticks / os.sysconf("SC_CLK_TCK")
    return _LoadReading(time.perf_counter(), cores, idle_s + time.process_time())
