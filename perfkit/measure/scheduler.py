"""Sharing work among devices. Each takes the next piece when it is free, and does one at a time."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar

from perfkit.workers.sites import Cancelled, DeviceLost, Site
from perfkit.workers.team import Team

Piece = TypeVar("Piece")

ATTEMPTS = 3


def share(
    pieces: Sequence[Piece],
    sites: Sequence[Site],
    open_team: Callable[[Site, Callable[[], bool]], AbstractContextManager[Team]],
    work: Callable[[Team, Piece], None],
) -> None:
    pending, stopped, taking = deque(pieces), threading.Event(), threading.Lock()
    losses: list[DeviceLost] = []

    def lane(site: Site) -> None:
        held: list[Piece] = []

        def is_wanted() -> bool:
            return not stopped.is_set() and bool(held or pending)

        def take() -> bool:
            with taking:
                held[:] = [pending.popleft()] if pending and not stopped.is_set() else []
            return bool(held)

        fruitless = 0
        while fruitless < ATTEMPTS:
            try:
                if is_wanted():
                    with open_team(site, is_wanted) as team:
                        while take():
                            work(team, held[0])
                            fruitless = 0
                return
            except Cancelled:
                return
            except DeviceLost as loss:
                pending.extendleft(held)
                held.clear()
                losses.append(loss)
                fruitless += 1

    # One device is served from the caller's own thread, where a debugger and Ctrl-C reach it directly.
    if len(sites) == 1:
        lane(sites[0])
    else:
        _in_threads([partial(lane, site) for site in sites], stopped)
    if pending:
        raise losses[-1]


def _in_threads(lanes: Sequence[Callable[[], None]], stopped: threading.Event) -> None:
    with ThreadPoolExecutor(len(lanes)) as threads:
        try:
            for finished in as_completed([threads.submit(lane) for lane in lanes]):
                finished.result()
        finally:
            stopped.set()
