"""The `perfkit` command. Each command imports what it needs, so that `--help` does not wait for torch."""

import sys

import typer

from perfkit.errors import CaptureError, ContractError

app = typer.Typer(
    help="Explore the performance of Huawei Ascend NPU operators.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    try:
        app()
    except (ContractError, CaptureError) as error:
        sys.exit(f"error: {error}")
