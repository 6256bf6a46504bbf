"""Calling a builder. This runs in a worker, so that a time limit can stop it and its compilers."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from perfkit.core.variant import Variant
from perfkit.errors import Refused
from perfkit.snapshot.contents import Snapshot
from perfkit.snapshot.restore import Context, Copy
from perfkit.workers.operator_packages import variables_with
from perfkit.workers.worker import Worker


def run_builder(_worker: Worker, source: Snapshot | Context, folder: Path, log: Path) -> dict[str, str]:
    """Build a variant into `folder`. Returns the variables that it must run with."""
    if isinstance(source, Snapshot):
        with log.open("ab") as file:
            os.dup2(file.fileno(), sys.stdout.fileno())
            os.dup2(file.fileno(), sys.stderr.fileno())
        source = Copy(source)
    variant, kernel = source.value
    with source.active():
        try:
            returned = kernel.builder(kernel.tiling_to_build(variant), folder)
        except subprocess.CalledProcessError as error:
            with log.open("ab") as file:
                # With `capture_output`, only the error has the compiler's message.
                file.writelines(map(os.fsencode, filter(None, [error.stdout, error.stderr])))
            program = Path(str(error.cmd if isinstance(error.cmd, str) else error.cmd[0]).split()[0]).name
            raise Refused("builder", f"{program} exited with status {error.returncode}") from None
    if isinstance(returned, str | list | tuple):
        raise Refused("builder", "it must return a dict of environment variables, or nothing")
    env = Variant(variant.name, env=returned).env if isinstance(returned, Mapping) else {}
    if not (env or any(folder.iterdir())):
        raise Refused("builder", "it wrote nothing into its folder")
    # This raises if a variable names an operator package that torch_npu would ignore.
    variables_with(env)
    return env
