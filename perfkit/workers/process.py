"""Workers in child processes. Each sweep gets clean ones from a fork server, which is kept.

multiprocessing and loky cannot give a fork server its own variables, or kill a worker that hangs together
with the compiler that it started.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path

from perfkit.core.results import ReasonCode
from perfkit.devices.sharing import SERVER_MODULE
from perfkit.workers.handle import Channel, Env, Launcher, WorkerLost
from perfkit.workers.operator_packages import variables_with
from perfkit.workers.outcome import Outcome
from perfkit.workers.output import Output
from perfkit.workers.turns import FOLDER_VARIABLE, POLL_S, Cancelled, turn

KEPT_SERVERS = 4
BUILD_FOLDER_VARIABLE = "PERFKIT_BUILD_DIR"
_EXIT_WAIT_S = 10
# The path is an argument and not PYTHONPATH, which would reach every program that a kernel starts.
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {SERVER_MODULE} import main; main(int(sys.argv[1]))"
# No worker needs these, and each change would cost a new server. pytest sets the first for each test.
_IGNORED_VARIABLES = ("PYTEST_CURRENT_TEST", FOLDER_VARIABLE, BUILD_FOLDER_VARIABLE)

_servers: dict[Env, "_Server"] = {}
_servers_lock = threading.Lock()
_device_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
_processes: "weakref.WeakSet[WorkerProcess]" = weakref.WeakSet()


class LocalLauncher(Launcher):
    def __init__(self, device: str, lock: "threading.Lock | None" = None) -> None:
        self.device, self._lock = device, lock or _device_locks[device]
        self._is_wanted: Callable[[], bool] = lambda: True

    @contextlib.contextmanager
    def claim(self, is_wanted: Callable[[], bool]) -> Iterator[None]:
        while not self._lock.acquire(timeout=POLL_S):
            if not is_wanted():
                raise Cancelled
        try:
            self._is_wanted = is_wanted
            with turn(self.device, is_wanted):
                yield
        finally:
            self._lock.release()

    def launch(self, env: Env) -> "WorkerProcess":
        return WorkerProcess(env, self._is_wanted)


class WorkerProcess(Channel):
    def __init__(self, env: Env, is_wanted: Callable[[], bool]) -> None:
        self._is_wanted, self._has_answered = is_wanted, False
        variables, path = variables_with(dict(env)), search_path(env)
        for name in _IGNORED_VARIABLES:
            variables.pop(name, None)
        self._connection, their_connection = Pipe()
        self._monitor_socket, their_monitor_socket = socket.socketpair()
        self._output = Output()
        with their_connection, their_monitor_socket, self._output.writer() as their_output, _servers_lock:
            self._server = _server_for(variables, path)
            self._server.fork([their_connection.fileno(), their_output, their_monitor_socket.fileno()])
        self._first_message: tuple[Path, list[str]] | None = Path.cwd(), path
        _processes.add(self)

    def exchange(self, message: bytes, timeout_s: float) -> bytes:
        try:
            return self._exchange(message, timeout_s)
        except BaseException:
            # After Ctrl-C too: its late reply would be taken for the next request's.
            self.stop()
            raise

    def stop(self) -> None:
        if not self._connection.closed:
            self._monitor_socket.shutdown(socket.SHUT_WR)
            if self._has_answered:
                # Until it has ended, it holds its memory and its device.
                self._exit_status()
            self.close()

    def close(self) -> None:
        self._monitor_socket.close()
        self._connection.close()
        self._output.close()

    def _exchange(self, message: bytes, timeout_s: float) -> bytes:
        deadline_s = time.monotonic() + timeout_s
        try:
            if self._first_message:
                self._connection.send(self._first_message)
                self._first_message = None
            self._connection.send_bytes(message)
            while self._connection not in (ready := wait([self._connection, self._output.fileno()], POLL_S)):
                if ready:
                    self._output.read()
                if not self._is_wanted():
                    raise Cancelled
                if time.monotonic() > deadline_s:
                    reason = f"it timed out: no answer in {timeout_s:g} s, so its worker was stopped"
                    raise WorkerLost(Outcome(ReasonCode.TIMED_OUT, reason))
            reply = self._connection.recv_bytes()
        except (EOFError, ConnectionError):
            raise WorkerLost(Outcome(ReasonCode.CRASHED, self._why_it_ended())) from None
        finally:
            self._output.show()
        self._has_answered = True
        return reply

    def _exit_status(self) -> int | None:
        # A process that is stuck in a device's driver cannot even be killed.
        with contextlib.suppress(ConnectionError):
            if wait([self._monitor_socket], _EXIT_WAIT_S) and (text := self._monitor_socket.recv(16)):
                return int(text)
        return None

    def _why_it_ended(self) -> str:
        status, printed = self._exit_status(), self._output.last()
        if status is None and not self._has_answered:
            status, printed = self._server.failure()
        if status is None or status >= 0:
            cause = f"its worker exited with status {status}"
        elif -status == signal.SIGKILL:
            cause = "its worker was killed by SIGKILL, as happens when memory runs out"
        else:
            name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
            cause = f"its worker crashed with {name} ({signal.strsignal(-status)})"
        last_lines = " ".join(printed.strip().splitlines()[-3:])[-400:]
        return f"{cause}, after printing: {last_lines}" if last_lines else cause


def search_path(env: Env) -> list[str]:
    """Return the caller's `sys.path`, after the variant's own PYTHONPATH."""
    first = filter(None, dict(env).get("PYTHONPATH", "").split(os.pathsep))
    return [str(Path(entry).absolute()) for entry in (*first, *sys.path)]


class _Server:
    def __init__(self, variables: dict[str, str], path: list[str]) -> None:
        self._requests, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-uc", _START, str(theirs.fileno()), *path],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def fork(self, descriptors: list[int]) -> None:
        # If the server has died, the worker's first request reports why.
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self._requests, [b"w"], descriptors)

    def failure(self) -> tuple[int | None, str]:
        """Return the server's exit status and what it printed."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_WAIT_S)
        self._log.seek(0)
        return self.process.returncode, self._log.read().decode(errors="replace")

    def stop(self) -> None:
        """Let the server end, once it has forked the workers that were asked for. Those keep running."""
        self._requests.close()
        threading.Thread(target=self.process.wait, daemon=True).start()


def _server_for(variables: dict[str, str], path: list[str]) -> _Server:
    key = tuple(sorted(variables.items()))
    server = _servers.pop(key, None)
    # Putting it last keeps the servers in order of use.
    _servers[key] = server if server and server.process.poll() is None else _Server(variables, path)
    for unused in list(_servers)[:-KEPT_SERVERS]:
        _servers.pop(unused).stop()
    return _servers[key]


def stop_workers() -> None:
    """End the idle processes that workers are forked from, which frees their memory.

    The next sweep starts a new one, which takes a few seconds.
    """
    with _servers_lock:
        while _servers:
            _servers.popitem()[1].stop()


def _forget_after_fork() -> None:
    """A forked copy of the caller must neither talk to its workers nor keep them alive."""
    for process in list(_processes):
        process.close()
    for server in _servers.values():
        server._requests.close()
    _servers.clear()
    _device_locks.clear()


os.register_at_fork(after_in_child=_forget_after_fork)
