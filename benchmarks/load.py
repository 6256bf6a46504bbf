"""Other processes that compete for the cores, as on a shared server."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_IN_BURSTS = """
import random, time
while True:
    end = time.time() + random.uniform(0.05, 0.5)
    while time.time() < end:
        pass
    time.sleep(random.uniform(0.05, 0.5))
"""
_PROGRAMS = {
    "idle": [],
    "bursts": [_IN_BURSTS],
    "steady": ["while True: pass"] * len(os.sched_getaffinity(0)),
}


@contextmanager
def under_load(load: str) -> Iterator[None]:
    """Run other processes. `bursts` is one that is busy and idle in turn, `steady` a busy one per core."""
    with ExitStack() as stack:
        for program in _PROGRAMS[load]:
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", program]))
            stack.callback(process.kill)
        yield
