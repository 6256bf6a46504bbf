"""The `perfkit` command. Each command imports what it needs, so that `--help` does not wait for torch."""

import os
import sys
import warnings

import typer

from perfkit.cli import comparing, measuring, setting_up
from perfkit.cli.terminal import printable
from perfkit.errors import CaptureError, ContractError, ToolchainError

app = typer.Typer(
    help="Explore the performance of Huawei Ascend NPU operators.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    setting_up.init,
    setting_up.notebooks,
    measuring.read,
    measuring.check,
    measuring.sweep,
    measuring.tune,
    comparing.compare,
    measuring.report,
    setting_up.doctor,
    setting_up.selftest,
):
    app.command()(command)
toolchain = typer.Typer(help="Get Huawei's compiler, for pk.compile_check.", no_args_is_help=True)
toolchain.command()(setting_up.install)
app.add_typer(toolchain, name="toolchain")


def main() -> None:
    """Run the command. It exits with 1 for a finding, such as a regression, and with 2 for an error."""
    # Without CANN, torch_npu's autoload breaks `import torch`. perfkit imports it when it is needed.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(message)}\n"
    try:
        app(prog_name="perfkit")
    except (ContractError, CaptureError, ToolchainError, OSError) as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        sys.exit(2)
