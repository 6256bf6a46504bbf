"""Huawei's compiler wheels, in the user's cache folder.

triton-ascend installs as the package `triton`, so it must stay out of the user's environment.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from perfkit.errors import ToolchainError
from perfkit.files import cache_folder

# triton-ascend imports pybind11 and setuptools without declaring them.
WHEELS = ("triton-ascend==3.2.0", "ascendnpu-ir==1.2.0", "pybind11==3.1.0", "setuptools==80.9.0")


def folder() -> Path:
    """Return the toolchain's folder. Each Python version has its own, since the wheels differ."""
    release = "_".join(wheel.replace("==", "-") for wheel in WHEELS[:2])
    return (cache_folder() / "perfkit" / f"{release}_{sys.implementation.cache_tag}").absolute()


def is_installed() -> bool:
    return os.access(folder() / "wheels", os.X_OK)


def install() -> Path:
    """Download the wheels if they are missing. An interrupted install does not count as installed."""
    if is_installed():
        return folder()
    try:
        folder().mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix="installing_", dir=folder()))
    except OSError as error:
        raise ToolchainError(f"cannot write the toolchain ({error}); XDG_CACHE_HOME moves it") from error
    try:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:"]
        run = subprocess.run([*pip, "--target", staging, *WHEELS], capture_output=True, text=True)
        if run.returncode:
            raise ToolchainError(
                "pip could not fetch the compiler, which needs Linux and Python 3.10 or 3.11. It said:\n"
                + "\n".join(run.stderr.splitlines()[-4:])
            )
        if not is_installed():
            staging.rename(folder() / "wheels")
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return folder()
