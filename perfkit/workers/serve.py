"""A worker process's main loop: `python -m perfkit.workers.serve DESCRIPTOR STARTED_NS`."""

import pickle
import re
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from perfkit.results import Status
from perfkit.workers.constants import forget_unused, holds_others
from perfkit.workers.operator_packages import package_files
from perfkit.workers.shipping import unpack
from perfkit.workers.sites import Host, RequestFailed
from perfkit.workers.worker import Outcome, outcome_of

_MAPS = Path("/proc/self/maps")


def is_current(started_ns: int) -> bool:
    """Whether each module, library and operator package that this process holds is as it is on disk."""
    modules = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    libraries = set(re.findall(r" (/.+\.so)\b", _MAPS.read_text(errors="replace"))) if _MAPS.exists() else ()
    files = [Path(file) for file in (*modules, *libraries) if isinstance(file, str)] + package_files()
    return not any(file.exists() and file.stat().st_ctime_ns > started_ns for file in files)


def _answer(host: Host, message: bytes, started_ns: int) -> Any:
    try:
        method, *arguments = unpack(message)
    except Exception as error:
        reason = f"a worker could not load it ({outcome_of(error).reason}); try isolate=False"
        return RequestFailed(Outcome(Status.FAILED, reason))
    try:
        if method == "is_current":
            forget_unused()
            return is_current(started_ns) and not holds_others(*arguments)
        return host.answer(method, *arguments)
    except RequestFailed as failure:
        return failure


def main(descriptor: int, started_ns: int) -> None:
    host, caller = Host(), Connection(descriptor)
    while True:
        caller.send_bytes(pickle.dumps(_answer(host, caller.recv_bytes(), started_ns)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
