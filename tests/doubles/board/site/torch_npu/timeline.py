"""When each task runs, and what time it is on the host."""

import fcntl
import json
import os
import random
import threading
import time
from collections import OrderedDict
from functools import wraps
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from perfkit.chips import known_chips
from torch_npu import noise

FOLDER = Path(os.environ["STAND_IN_BOARD"])
KERNEL_START_US, COPY_START_US = 2.0, 0.6
FLOPS_PER_US, PCIE_BYTES_PER_US = 1e8, 2e4
# In real captures, queued tasks follow each other by about this much.
TASK_GAP_US = 0.05
DEFAULT_STREAM = 46

_real_clock, _real_sleep = time.perf_counter, time.sleep


class Task(NamedTuple):
    name: str
    kind: str = "AI_VECTOR_CORE"
    """As in task_time.csv."""
    inputs: tuple = ()
    outputs: tuple = ()
    """The shape and the dtype of each tensor."""
    memory: tuple = ()
    """The address of each allocation that it uses, and how many bytes."""
    flops: float = 0
    duration_us: float | None = None
    factor: float = 1.0
    is_triton: bool = False
    blocks: int | None = None
    """None keeps the count of the real row."""


def next_number(log):
    """Count an event across all processes."""
    with (FOLDER / f"{log}.log").open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        number = len(file.readlines())
        file.write(f"{os.getpid()}\n")
    return number


class _Board:
    def __init__(self):
        self.host_us = 0.0
        self.uses = 0
        self.free_at_us = {}
        self.stream = DEFAULT_STREAM
        self.stream_limits = {}
        self.recorded = None
        """The tasks of the running profiler capture."""
        self.graph = None
        """The graph that is being captured."""
        self.is_inside, self.left_at_s = False, time.thread_time()
        self.open()

    def open(self):
        self.read_settings(f"process {next_number('opened')}")
        self._cached = OrderedDict()

    def read_settings(self, salt):
        self.settings = SimpleNamespace(**json.loads((FOLDER / "settings.json").read_text()))
        self.chip = next(chip for chip in known_chips() if chip.name == self.settings.chip)
        self.random = random.Random(f"{self.settings.seed} {salt}")
        self.drift = 1.0

    def cores_of(self, stream):
        whole = {"cube_core_num": self.chip.cube_cores, "vector_core_num": self.chip.vector_cores}
        return whole | self.stream_limits.get(stream, {})

    def spend(self, host_us):
        self.host_us += host_us
        self.uses += 1

    def wait_until(self, time_us):
        self.refuse_in_graph("synchronize")
        self.spend(max(0.0, time_us - self.host_us))

    def wait_for_stream(self):
        self.wait_until(self.free_at_us.get(self.stream, 0.0))

    def refuse_in_graph(self, what):
        if self.graph is not None:
            raise RuntimeError(
                f"{what}: operation not permitted when stream is capturing, error code is 107027"
            )

    def launch(self, task, stream=None):
        """Spend the host's time for a launch, and queue the task. Returns when it will end."""
        self.spend(self.settings.launch_us)
        return self.queue(task, stream)

    def queue(self, task, stream=None):
        stream = self.stream if stream is None else stream
        start_us = max(self.host_us, self.free_at_us.get(stream, 0.0) + TASK_GAP_US)
        duration_us = self._duration_us(task)
        self.free_at_us[stream] = start_us + duration_us
        if self.recorded is not None:
            self.recorded.append((task, stream, start_us, duration_us))
        return start_us + duration_us

    def _duration_us(self, task):
        if task.kind == "EVENT_RECORD":
            return 0.02
        moving_us = self._moving_us(task)
        start_us = COPY_START_US if task.kind.endswith("_SQE") else KERNEL_START_US
        usual_us = task.duration_us or start_us + moving_us + task.flops / FLOPS_PER_US
        usual_us = self.settings.kernel_us.get(task.name, usual_us)
        scatter = noise.factor(self.settings.profiles, usual_us, self.random) - 1
        return usual_us * task.factor * self.drift * (1 + self.settings.noise * scatter)

    def _moving_us(self, task):
        if task.kind == "PCIE_DMA_SQE":
            return sum(size for _, size in task.memory) / PCIE_BYTES_PER_US
        cost_bytes = 0.0
        for address, size in task.memory:
            is_cached = self._cached.pop(address, 0) >= size
            cost_bytes += size / (self.settings.cache_speedup if is_cached else 1)
            self._cached[address] = size
            while len(self._cached) > 256 or sum(self._cached.values()) > self.chip.l2_bytes:
                self._cached.popitem(last=False)
        return cost_bytes / (self.chip.hbm_gb_per_s * 1e3)


board = _Board()
_lock = threading.RLock()


def on_the_board(function):
    """Keep the real time that a function of the stand-in takes out of the simulated time."""

    @wraps(function)
    def wrapper(*args, **kwargs):
        with _lock:
            if board.is_inside:
                return function(*args, **kwargs)
            board.is_inside = True
            if board.settings.counts_python:
                board.host_us += max(0.0, time.thread_time() - board.left_at_s) * 1e6
            try:
                return function(*args, **kwargs)
            finally:
                board.is_inside, board.left_at_s = False, time.thread_time()

    return wrapper


class _Clock:
    """Gives simulated time for a span in which the host used the board, and real time for any other."""

    def __init__(self):
        self._now_s = self._real_s = _real_clock()
        self._host_us, self._uses = board.host_us, board.uses

    @on_the_board
    def read_s(self):
        real_s = _real_clock()
        was_used = board.uses != self._uses
        self._now_s += (board.host_us - self._host_us) / 1e6 if was_used else real_s - self._real_s
        self._real_s, self._host_us, self._uses = real_s, board.host_us, board.uses
        return self._now_s


def install():
    clock = _Clock()

    @wraps(_real_clock)
    def perf_counter():
        return clock.read_s()

    @wraps(time.perf_counter_ns)
    def perf_counter_ns():
        return round(clock.read_s() * 1e9)

    @wraps(_real_sleep)
    def sleep(seconds):
        board.host_us += seconds * 1e6
        _real_sleep(seconds)

    time.perf_counter, time.perf_counter_ns, time.sleep = perf_counter, perf_counter_ns, sleep
