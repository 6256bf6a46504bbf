"""Sharing work among devices. Each takes the next piece when it is free, and does one at a time."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Generic, TypeVar

from perfkit.workers.handle import Cancelled, DeviceLost

Piece = TypeVar("Piece")
Device = TypeVar("Device")

ATTEMPTS = 3


class _Queue(Generic[Piece]):
    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.waiting, self.unfinished, self.is_stopped = deque(pieces), len(pieces), False
        self.changed = threading.Condition()


class Share(Generic[Piece]):
    """One device's pieces. Asking for the next piece marks the last one as finished."""

    def __init__(self, queue: _Queue[Piece]) -> None:
        self._queue, self._taken = queue, list[Piece]()
        self.losses: list[DeviceLost] = []
        """Since the last piece that this device finished."""

    def __iter__(self) -> Iterator[Piece]:
        queue = self._queue
        while True:
            with queue.changed:
                # With nothing to take it waits, since another device may be lost and give its piece back.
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
    pieces: Sequence[Piece], devices: Sequence[Device], serve: Callable[[Device, Share[Piece]], None]
) -> None:
    """Call `serve` for each device, and again if the device was lost, until all pieces are finished."""
    queue = _Queue(pieces)

    def keep_serving(device: Device) -> list[DeviceLost]:
        own_share = Share(queue)
        while own_share.has_work() and len(own_share.losses) < ATTEMPTS:
            try:
                serve(device, own_share)
            except Cancelled:
                break
            except DeviceLost as loss:
                own_share.give_back(loss)
        return own_share.losses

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
