"""The fork server. It imports torch and perfkit once, and forks a clean worker for each request.

It never opens a device or starts a thread pool, since neither survives a fork.
"""

import contextlib
import gc
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def main(descriptor: int) -> None:
    _import_everything()
    requests = socket.socket(fileno=descriptor)
    # The system then removes each monitor that has ended.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if os.fork() == 0:
            requests.close()
            _monitor(*descriptors)
        for received in descriptors:
            os.close(received)


def _import_everything() -> None:
    # torch would load torch_npu, and that must wait until after the fork.
    autoload, os.environ[AUTOLOAD] = os.environ.get(AUTOLOAD), "0"
    from numba.core.registry import cpu_target

    from perfkit.core.registry import load_built_ins
    from perfkit.workers import dependencies, handle  # noqa: F401

    load_built_ins()

    del os.environ[AUTOLOAD]
    if autoload is not None:
        os.environ[AUTOLOAD] = autoload
    cpu_target.target_context.refresh()
    dependencies.perfkit_digest()
    gc.freeze()


def _monitor(connection: int, output: int, monitor_socket: int) -> NoReturn:
    """Fork the worker, report its exit status, and kill it and its children when the caller is done.

    The monitor's socket closes however the caller dies. A thread in the worker could not watch it, because a
    kernel that hangs may hold the interpreter's lock.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if (pid := os.fork()) == 0:
        os.close(monitor_socket)
        _work(connection, output)
    try:
        os.close(connection)
        os.close(output)
        os.setpgid(pid, pid)

        def kill() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)

        def kill_when_let_go() -> None:
            with contextlib.suppress(OSError):
                os.read(monitor_socket, 1)
            kill()

        threading.Thread(target=kill_when_let_go, daemon=True).start()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        kill()
        os.write(monitor_socket, str(status).encode())
    finally:
        os._exit(0)


def _work(connection: int, output: int) -> NoReturn:
    import torch

    from perfkit.workers.handle import RequestFailed, answer

    try:
        os.setpgid(0, 0)
        os.set_inheritable(connection, False)
        for stream in (1, 2):
            os.dup2(output, stream)
        os.close(output)
        caller, worker = Connection(connection), None
        folder, sys.path[:] = caller.recv()
        os.chdir(folder)
        sys.path_importer_cache.clear()
        if torch._is_device_backend_autoload_enabled():
            torch._import_device_backends()
        while True:
            sent, *request = pickle.loads(caller.recv_bytes())
            worker = sent or worker
            try:
                caller.send(answer(worker, *request))
            except RequestFailed as failure:
                caller.send(failure)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
