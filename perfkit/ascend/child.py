"""The program that msprof runs to profile a case: `python -m perfkit.ascend.child FOLDER`."""

import sys
import traceback
from pathlib import Path

import torch

from perfkit.devices import find_device
from perfkit.specs.tensors import copied

JOB_FILE, REPORT_FILE = "job.pickle", "report.txt"
FINISHED = "finished"


def run(folder: Path) -> None:
    # The parent wrote this file a moment ago, in a folder that only this user can open.
    case, variant, kernel, device_name, calls = torch.load(folder / JOB_FILE, weights_only=False)
    device = find_device(device_name, "profile_kernel")
    # Inputs are made and results checked on the host, so that the case's kernels are the only ones.
    on_host = case.operator.check(case.inputs(), device.soc)
    checker, inputs = case.checker(on_host), copied(on_host, device.name)
    launch = kernel.launch(variant, case.op, inputs)
    with device.current():
        for _ in range(calls):
            result = launch.function(**inputs)
            device.synchronise()
    checker(result)


def main(folder: Path) -> None:
    """msprof hides this process's exit status, so it reports through a file."""
    report = folder / REPORT_FILE
    report.write_text("the process ended before it finished the case, so it crashed or was killed")
    try:
        run(folder)
    except Exception as error:
        report.write_text("".join(traceback.format_exception_only(error)).strip())
        raise
    report.write_text(FINISHED)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
