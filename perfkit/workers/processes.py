"""Workers in child processes, which are kept from one sweep to the next."""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from perfkit.privacy import anonymous
from perfkit.results import Status
from perfkit.workers.operator_packages import library_folders
from perfkit.workers.shipping import pack, users_constants
from perfkit.workers.sites import POLL_S, Cancelled, Env, RequestFailed, Site, WorkerLost, callers_threads
from perfkit.workers.worker import Outcome, outcome_of

IDLE_WORKERS = 4
_IDLE_REPLY_S = 10
# The pipe closes however the caller dies. A thread in the worker could not do this job: a kernel that hangs
# may hold the interpreter's lock.
_GUARD = ("/bin/sh", "-c", "read _; kill -s KILL 0")
# pytest sets this for each test, and it would cost a new worker every time.
_VOLATILE = "PYTEST_CURRENT_TEST"


class Processes(Site):
    def __init__(self, device: str) -> None:
        self.device = device
        self._children: dict[Env, _Child] = {}
        self._in_use = threading.Lock()
        self._is_wanted: Callable[[], bool] = lambda: True

    def threads(self, env: Env) -> int | None:
        return callers_threads(env)

    @contextlib.contextmanager
    def claim(self, is_wanted: Callable[[], bool]) -> Iterator[None]:
        while not self._in_use.acquire(timeout=POLL_S):
            if not is_wanted():
                raise Cancelled
        try:
            self._is_wanted = is_wanted
            yield
        finally:
            for env in list(self._children)[:-IDLE_WORKERS]:
                self.stop(env)
            self._in_use.release()

    def start(self, envs: Sequence[Env]) -> None:
        for env, variables in {env: _variables(env) for env in envs}.items():
            if not self._is_reusable(env, variables):
                self.stop(env)
            # Moving it to the end keeps the workers in order of use.
            self._children[env] = self._children.pop(env) if env in self._children else _Child(variables)

    def call(self, env: Env, timeout_s: float, *request: Any) -> Any:
        return unpacked(self.exchange(env, timeout_s, packed(request, env)))

    def exchange(self, env: Env, timeout_s: float, message: bytes) -> bytes:
        if env not in self._children:
            raise WorkerLost("its worker was stopped")
        try:
            return self._children[env].exchange(message, timeout_s, self._is_wanted)
        except BaseException:
            # After Ctrl-C too: its late reply would be taken for the next request's.
            self.stop(env)
            raise

    def stop(self, env: Env) -> None:
        if child := self._children.pop(env, None):
            child.stop()

    def _is_reusable(self, env: Env, variables: dict[str, str]) -> bool:
        child = self._children.get(env)
        try:
            is_alike = child and (child.variables, child.folder) == (variables, Path.cwd())
            return bool(is_alike and self.call(env, _IDLE_REPLY_S, "is_current", users_constants(bool(env))))
        except WorkerLost:
            return False


def packed(request: Sequence[Any], env: Env) -> bytes:
    try:
        return pack(request, bool(env))
    except Exception as error:
        reason = (
            f"it cannot be sent to a worker ({outcome_of(error).reason}). "
            "Make that object inside the function or in a module, or pass isolate=False"
        )
        raise RequestFailed(Outcome(Status.FAILED, reason)) from None


def unpacked(reply: bytes) -> Any:
    if isinstance(answer := pickle.loads(reply), RequestFailed):
        raise answer
    return answer


def _variables(env: Env) -> dict[str, str]:
    own = dict(env)
    variables = {name: value for name, value in os.environ.items() if name != _VOLATILE} | own
    searched = {
        "PYTHONPATH": [own.get("PYTHONPATH"), *(str(Path(entry).absolute()) for entry in sys.path)],
        "LD_LIBRARY_PATH": [*library_folders(own), variables.get("LD_LIBRARY_PATH")],
    }
    return variables | {name: ":".join(filter(None, parts)) for name, parts in searched.items() if any(parts)}


class _Child:
    """A worker and its guard, in a process group that also takes in any compiler the worker starts."""

    def __init__(self, variables: dict[str, str]) -> None:
        self.variables, self.folder = variables, Path.cwd()
        self._output, self._shown_bytes = tempfile.TemporaryFile(), 0  # noqa: SIM115
        self._connection, theirs = Pipe()
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Pum", "perfkit.workers.serve", str(theirs.fileno()), str(time.time_ns())],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
            )

    def exchange(self, message: bytes, timeout_s: float, is_wanted: Callable[[], bool]) -> bytes:
        deadline_s = time.monotonic() + timeout_s
        try:
            self._connection.send_bytes(message)
            while not self._connection.poll(POLL_S):
                if not is_wanted():
                    raise Cancelled
                # A process that the kernel forked may keep the connection open after the worker has died.
                if self._process.poll() is not None:
                    raise EOFError
                if time.monotonic() > deadline_s:
                    raise WorkerLost(f"it timed out: no answer in {timeout_s:g} s, so its worker was stopped")
            reply = self._connection.recv_bytes()
        except (EOFError, ConnectionError):
            raise WorkerLost(self._cause_of_death()) from None
        # A notebook shows only what its own process prints.
        if printed := self._new_output():
            print(printed, end="", file=sys.stderr)
        return reply

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self.let_go()
        self._guard.wait()
        self._status()

    def let_go(self) -> None:
        streams: list[Any] = [self._guard.stdin, self._connection, self._output]
        for stream in streams:
            stream.close()

    def _status(self) -> int | None:
        # A process that is stuck in a device's driver cannot even be killed.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_IDLE_REPLY_S)
        return self._process.returncode

    def _cause_of_death(self) -> str:
        status = self._status()
        if status is None or status >= 0:
            cause = f"its worker exited with status {status}"
        elif -status == signal.SIGKILL:
            cause = "its worker was killed by SIGKILL, as happens when memory runs out"
        else:
            name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
            cause = f"its worker crashed with {name} ({signal.strsignal(-status)})"
        last_words = " ".join(self._new_output().strip().splitlines()[-3:])[-400:]
        return anonymous(f"{cause}, after printing: {last_words}" if last_words else cause)

    def _new_output(self) -> str:
        descriptor = self._output.fileno()
        printed = os.pread(descriptor, os.fstat(descriptor).st_size - self._shown_bytes, self._shown_bytes)
        self._shown_bytes += len(printed)
        return printed.decode(errors="replace")


_SITES: dict[str, Processes] = {}


def processes_on(device: str) -> Processes:
    return _SITES.setdefault(device, Processes(device))


@atexit.register
def stop_workers() -> None:
    """End the idle workers, which frees their memory and their hold on a device. A sweep starts new ones."""
    for site in _SITES.values():
        for env in list(site._children):
            site.stop(env)


def _disown() -> None:
    """A forked copy of the caller must neither talk to its workers nor keep them alive."""
    for site in _SITES.values():
        for child in site._children.values():
            child.let_go()
    _SITES.clear()


os.register_at_fork(after_in_child=_disown)
