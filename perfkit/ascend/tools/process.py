"""Running Ascend's tools as child processes."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from perfkit.devices.logs import cause
from perfkit.errors import CaptureError

_APP_FAILED = "An exception has occurred in process"


def run_logged(
    command: Sequence[str], log_file: Path, timeout_s: float, **options: Any
) -> tuple[int | None, str]:
    """Run a program. Return its exit status, or None after a timeout, and all that the program printed."""
    with log_file.open("wb") as sink:
        # Its own session, so that stopping it also stops its children, such as one that holds the device.
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, start_new_session=True, **options
        )
        try:
            status = process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return status, log_file.read_text(errors="replace")


def run_msprof(
    options: Sequence[str],
    app: Sequence[str],
    folder: Path,
    timeout_s: float,
    variables: Mapping[str, str] | None = None,
) -> str:
    """Run msprof, and return its log. Exit status 0 proves nothing, so the caller checks the files."""
    if not (msprof := shutil.which("msprof")):
        raise CaptureError("msprof is not on PATH: source CANN's set_env.sh before starting Python")
    status_file = folder / "app.status"
    command = [msprof, *options, *_wrapped(app, folder / "app.sh", status_file)]
    status, log = run_logged(command, folder / "msprof.log", timeout_s, umask=0o027, env=variables)
    if status is None:
        raise CaptureError(f"msprof was stopped at the timeout of {timeout_s:g} s. {cause(log)}")
    if status:
        raise CaptureError(f"msprof exited with status {status}. {cause(log)}")
    if _APP_FAILED in log or (status_file.exists() and status_file.read_text().strip() != "0"):
        raise CaptureError(f"the program failed under msprof. {cause(log)}")
    return log


def _wrapped(app: Sequence[str], script: Path, status_file: Path) -> Sequence[str]:
    """Return a command that runs the program inside a script, to record the exit status that msprof hides.

    msprof joins the arguments and splits them again, so if any needs quotes they all go in the script.
    """
    are_plain = all(shlex.quote(argument) == argument for argument in app)
    command = '"$@"' if are_plain else shlex.join(app)
    script.write_text(
        f"#!/bin/sh\n{command}\nstatus=$?\necho $status > {shlex.quote(str(status_file))}\nexit $status\n"
    )
    script.chmod(0o700)
    return [str(script), *app] if are_plain else [str(script)]
