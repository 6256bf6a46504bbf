"""Programs take turns on a device, through a lock on a file that all users share.

These are POSIX record locks. They end with their process, a forked child does not get them, and they can
cover part of a file. So programs on different cores do not wait for each other. `filelock` locks whole files.
"""

import fcntl
import os
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import psutil

from perfkit.devices.sharing import lock_name, open_files
from perfkit.files import expanded

FOLDER_VARIABLE = "PERFKIT_LOCK_DIR"
POLL_S = 0.2
# Byte n stands for core n, or byte 0 for an accelerator. The program that is next locks these later bytes.
_NEXT_OFFSET = 2**20
# Linux's struct flock: type, whence, start, length and pid.
_FLOCK = struct.Struct("hhqqi4x")


class Cancelled(Exception):
    """The sweep no longer wants this device."""


@dataclass
class _Lock:
    """Threads share one, since a record lock belongs to the process and closing any descriptor ends it."""

    descriptor: int
    users: int = 0
    is_held: bool = False


_locks: dict[Path, _Lock] = {}
_mutex = threading.Lock()
_in_process_turns: list[str] = []


@contextmanager
def turn(device: str, is_wanted: Callable[[], bool], runs_variants_here: bool = False) -> Iterator[None]:
    """Wait until no other program has the device, and keep it. Raises `Cancelled` if it is not wanted."""
    if _is_inside_a_turn():
        yield
        return
    # Not the temporary folder, which may differ between users.
    path = expanded(os.environ.get(FOLDER_VARIABLE) or "/tmp").absolute() / lock_name(device)
    with ExitStack() as stack:
        try:
            _wait(stack.enter_context(_opened(path)), device, is_wanted)
        except OSError as error:
            advice = f"Set {FOLDER_VARIABLE} to a folder that they all can write to"
            print(f"perfkit cannot take turns with other programs: {error}. {advice}.", file=sys.stderr)
        if runs_variants_here:
            _in_process_turns.append(device)
            stack.callback(_in_process_turns.remove, device)
        yield


def _is_inside_a_turn() -> bool:
    """Return whether a variant may have started this sweep. It would then wait for its own caller."""
    with suppress(psutil.Error):
        paths = (path for parent in psutil.Process().parents() for path in open_files(parent.pid))
        if any(fnmatch(Path(path).name, "perfkit-*.lock") for path in paths):
            return True
    return bool(_in_process_turns)


@contextmanager
def _opened(path: Path) -> Iterator[_Lock]:
    with _mutex:
        lock = _locks[path] = _locks.get(path) or _Lock(_open_for_all_users(path))
        lock.users += 1
    try:
        yield lock
    finally:
        with _mutex:
            lock.users -= 1
            if not lock.users and _locks.get(path) is lock:
                os.close(_locks.pop(path).descriptor)


def _open_for_all_users(path: Path) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    # In /tmp, Linux refuses O_CREAT on another user's file. So create and open are separate steps.
    with suppress(FileExistsError), path.open("x") as created:
        os.fchmod(created.fileno(), 0o666)
    return os.open(path, os.O_RDWR | os.O_NOFOLLOW)


def _wait(lock: _Lock, device: str, is_wanted: Callable[[], bool]) -> None:
    offsets = sorted(os.sched_getaffinity(0)) if device == "cpu" else [0]
    next_offsets = [_NEXT_OFFSET + offset for offset in offsets]
    has_said = False
    while True:
        with _mutex:
            # Without the first lock, a program that sweeps in a loop would never let another in.
            if lock.is_held or (_try_lock(lock, next_offsets) and _try_lock(lock, offsets)):
                lock.is_held = True
                _unlock(lock, next_offsets)
                return
        if not has_said:
            has_said = True
            holder = _holder(lock, offsets + next_offsets)
            print(f"perfkit is waiting for {device}, which {holder} is using.", file=sys.stderr, flush=True)
        if not is_wanted():
            raise Cancelled
        time.sleep(POLL_S)


def _try_lock(lock: _Lock, offsets: list[int]) -> bool:
    """Lock all of these bytes, or none."""
    try:
        for offset in offsets:
            fcntl.lockf(lock.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
    except (BlockingIOError, PermissionError):
        _unlock(lock, offsets)
        return False
    return True


def _unlock(lock: _Lock, offsets: list[int]) -> None:
    fcntl.lockf(lock.descriptor, fcntl.LOCK_UN, offsets[-1] - offsets[0] + 1, offsets[0])


def _holder(lock: _Lock, offsets: list[int]) -> str:
    for offset in offsets:
        wanted = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)
        # The pid is 0 if the byte is free, or if its holder is in another container.
        if (pid := _FLOCK.unpack(fcntl.fcntl(lock.descriptor, fcntl.F_GETLK, wanted))[-1]) > 0:
            return f"process {pid}"
    return "another program"


def _forget_after_fork() -> None:
    global _mutex
    _mutex = threading.Lock()
    while _locks:
        os.close(_locks.popitem()[1].descriptor)


os.register_at_fork(after_in_child=_forget_after_fork)
