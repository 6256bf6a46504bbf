"""Sharing work among devices. Each takes the next task when it is free, and does one at a time."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Generic, TypeVar

from perfkit.workers.handle import DeviceLost
from perfkit.workers.turns import Cancelled

Task = TypeVar("Task")
Device = TypeVar("Device")

ATTEMPTS = 3


class _Queue(Generic[Task]):
    def __init__(self, tasks: Sequence[Task]) -> None:
        self.waiting = deque(tasks)
        self.unfinished = len(tasks)
        self.is_stopped = False
        self.changed = threading.Condition()


class Share(Generic[Task]):
    """One device's tasks. Asking for the next task marks the last one as finished."""

    def __init__(self, queue: _Queue[Task]) -> None:
        self._queue, self._taken = queue, list[Task]()
        self.losses: list[DeviceLost] = []
        """The times that this device was lost since it last finished a task."""

    def __iter__(self) -> Iterator[Task]:
        queue = self._queue
        while True:
            with queue.changed:
                # With nothing to take it waits, since another device may be lost and give its task back.
                queue.changed.wait_for(lambda: queue.waiting or not self.has_work())
                if not self.has_work():
                    return
                self._taken = [queue.waiting.popleft()]
            yield self._taken[0]
            with queue.changed:
                self._taken, self.losses = [], []
                queue.unfinished -= 1
                queue.changed.notify_all()

    def has_work(self) -> bool:
        return self._queue.unfinished > 0 and not self._queue.is_stopped

    def give_back(self, loss: DeviceLost) -> None:
        with self._queue.changed:
            self._queue.waiting.extendleft(self._taken)
            self._taken = []
            self.losses.append(loss)
            self._queue.changed.notify_all()


def share(
    tasks: Sequence[Task], devices: Sequence[Device], serve: Callable[[Device, Share[Task]], None]
) -> None:
    """Call `serve` for each device, and again if the device was lost, until all tasks are finished."""
    queue = _Queue(tasks)

    def keep_serving(device: Device) -> list[DeviceLost]:
        device_share = Share(queue)
        while device_share.has_work() and len(device_share.losses) < ATTEMPTS:
            try:
                serve(device, device_share)
            except Cancelled:
                break
            except DeviceLost as loss:
                device_share.give_back(loss)
        return device_share.losses

    # One device is served from the caller's own thread, where a debugger and Ctrl-C reach it directly.
    if len(devices) == 1:
        losses = keep_serving(devices[0])
    else:
        with ThreadPoolExecutor(len(devices)) as threads:
            try:
                running = [threads.submit(keep_serving, device) for device in devices]
                losses = [loss for finished in as_completed(running) for loss in finished.result()]
            finally:
                with queue.changed:
                    queue.is_stopped = True
                    queue.changed.notify_all()
    if queue.unfinished:
        raise losses[-1]
