"""Commands that set up a folder or a machine, and check it."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from perfkit.cli.terminal import show
from perfkit.errors import ContractError, Refused, ToolchainError, require_among

Device = Annotated[
    str | None,
    Option(help="npu, cuda or cpu, with an optional index as in npu:1. Unset, the first that is there."),
]


def init(folder: Annotated[Path, Argument(help="It is created if it does not exist.")] = Path()) -> None:
    """Copy the notebooks and their data. Nothing is overwritten."""
    from perfkit.suite.copying import copy_suite

    copied, kept = copy_suite(folder)
    show(f"Copied {len(copied)} files to {folder}, and kept {len(kept)} that were already there.")
    show(f"Next: jupyter lab {folder / 'notebooks'}, or perfkit notebooks {folder}")


def notebooks(
    folder: Annotated[Path, Argument(help="Where `perfkit init` put them.")] = Path(),
    device: Annotated[str | None, Option(help="Unset, the device that each notebook names.")] = None,
    preset: Annotated[str, Option(help="quick or full.")] = "quick",
    output: Annotated[Path | None, Option("--output", "-o", help="Unset, reports/ in the folder.")] = None,
    toolchain: Annotated[
        bool, Option(help="After the first page, install Huawei's compiler (700 MB) for the other notebooks.")
    ] = False,
) -> None:
    """Execute the notebooks to HTML. Exits with 1 if one fails."""
    require_among("notebooks", "preset", preset, ("quick", "full"))
    try:
        from perfkit.suite.executing import execute_suite
    except ModuleNotFoundError as error:
        command = "pip install jupyterlab ipywidgets papermill nbconvert"
        raise Refused("notebooks", f"{error.name} is not installed. Run: {command}") from error
    parameters = {"preset": preset}
    if device is not None:
        from perfkit.devices import find_device

        parameters["device"] = find_device(device, "notebooks").name
    output = output or folder / "reports"
    failures = 0
    for number, page in enumerate(execute_suite(folder, output, parameters)):
        show(f"{page.name}: {page.failure or output / f'{page.name}.html'}")
        if page.failure:
            failures += 1
        # Between two notebooks, the download neither delays the first page nor disturbs a measurement.
        if toolchain and number == 0:
            try:
                install()
            except ToolchainError as error:
                show(f"The pages will have no compiled evidence: {error}")
    show(f"Open {output / 'index.html'}")
    raise Exit(1 if failures else 0)


def doctor() -> None:
    """List devices, versions and operators, with fixes."""
    from perfkit.checkup.doctor import examine

    show("\n".join(map(str, examine())), "The CPU needs none of what is missing. Next: perfkit selftest")


def selftest(
    device: Device = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A new file. Unset, perfkit-selftest-<time>.txt here.")
    ] = None,
) -> None:
    """Check every variant, the timers and the profiler. Exits with 1 if one fails."""
    from perfkit.checkup.checks import FAILED, SKIPPED
    from perfkit.checkup.selftest import self_test
    from perfkit.devices import find_device
    from perfkit.privacy import anonymous

    name = find_device(device, "selftest").name
    output = output or Path(time.strftime("perfkit-selftest-%Y%m%d-%H%M%S.txt"))
    try:
        file = output.open("x", encoding="utf-8")
    except OSError as error:
        reason = f"expected a new file in a folder that you can write to: {error.strerror}"
        raise ContractError("selftest", "--output", str(output), reason) from error
    states = []
    with file:
        for check in self_test(name):
            show(check)
            print(anonymous(str(check)), file=file, flush=True)
            states.append(check.state)
        total = f"\n{states.count(FAILED)} failed and {states.count(SKIPPED)} skipped, of {len(states)}."
        print(total, file=file)
    show(f"{total} For a bug report, attach {output}. It has no user name, host name or folder of yours.")
    raise Exit(1 if FAILED in states else 0)


def install() -> None:
    """Put the compiler (700 MB) in your cache folder. Your Python environment is not changed."""
    from perfkit.ascend.tools import toolchain

    show(f"Huawei's compiler is in {toolchain.install()}")
