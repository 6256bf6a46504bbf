"""The `perfkit` command. Each command imports what it needs, so that `--help` does not wait for torch."""

import os
import sys
from typing import Annotated

import typer

from perfkit.errors import CaptureError, ContractError, ToolchainError

app = typer.Typer(
    help="Explore the performance of Huawei Ascend NPU operators.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
toolchain_app = typer.Typer(help="Huawei's compiler, for pk.compile_check.", no_args_is_help=True)
app.add_typer(toolchain_app, name="toolchain")


@app.command()
def doctor() -> None:
    """List the devices, versions and operators found, with the fix for each thing missing."""
    from perfkit.checkup.doctor import examine

    print(examine())


@app.command()
def selftest(
    device: Annotated[str | None, typer.Option(help="npu, cuda or cpu, or one such as npu:1.")] = None,
) -> None:
    """Check every variant's results, the timers and a profiler capture. Exits with 1 if one fails."""
    from perfkit.checkup.selftest import self_test

    summary = self_test(device)
    print(summary)
    raise typer.Exit(0 if summary.ok else 1)


@toolchain_app.command()
def install() -> None:
    """Fetch the compiler (700 MB unpacked) into your cache folder, leaving your environment alone."""
    from perfkit.ascend import toolchain

    print(f"Huawei's compiler is in {toolchain.install()}")


def main() -> None:
    # Without CANN, torch_npu's autoload breaks `import torch`. perfkit imports it itself.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    try:
        app()
    except (ContractError, CaptureError, ToolchainError) as error:
        sys.exit(f"error: {error}")
