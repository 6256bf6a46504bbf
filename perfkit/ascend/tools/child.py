"""The program that msprof runs to profile a case: `python -m perfkit.ascend.tools.child FOLDER`."""

import pickle
import sys
import traceback
from pathlib import Path

from perfkit.core.registry import find_kernel
from perfkit.core.tensors import copied, span
from perfkit.devices import find_device
from perfkit.snapshot.placeholders import NotCopied
from perfkit.snapshot.restore import Copy

JOB_FILE, REPORT_FILE = "job.pickle", "report.txt"
FINISHED = "finished"


def run(folder: Path) -> None:
    # The parent wrote this file a moment ago, in a folder that only this user can open.
    sys.path[:], case_snapshot, variant_snapshot, device_name, calls = pickle.loads(
        (folder / JOB_FILE).read_bytes()
    )
    device = find_device(device_name, "profile_kernel")
    case_copy, variant_copy = Copy(case_snapshot), Copy(variant_snapshot)
    case, (variant, kernel) = case_copy.value, variant_copy.value
    kernel = kernel or find_kernel(type(case), variant.name, device.kind, case.op)
    with case_copy.active(), device.current():
        # Inputs are made and results checked on the host, so that the case's kernels are the only ones.
        on_host = case.check_inputs(case.inputs(), device.soc)
        checker, inputs = case.checker(on_host), copied(on_host, device.name)
        launch = variant_copy.run(kernel.launch, variant, case.op, inputs)
        for _ in range(calls):
            # A copy from the host is not a kernel, so it does not show among the case's.
            for tensor, original in zip(checker.updated_in(inputs), checker.updated_in(on_host), strict=True):
                span(tensor).copy_(span(original))
            result = variant_copy.call(launch.function, **inputs)
            device.synchronise()
        checker(result, inputs)


def main(folder: Path) -> None:
    """msprof hides this process's exit status, so it reports through a file."""
    report = folder / REPORT_FILE
    report.write_text("the process ended before it finished the case, so it crashed or was killed")
    try:
        run(folder)
    except (Exception, NotCopied) as error:
        report.write_text("".join(traceback.format_exception_only(error)).strip())
        raise
    report.write_text(FINISHED)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
