"""The command that compares two stored runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import perfkit as pk
from perfkit.cli.terminal import show
from perfkit.errors import Refused


def compare(
    old: Annotated[Path, Argument(help="A store.")],
    new: Annotated[Path, Argument(help="A later store of the same cases.")],
    min_effect: Annotated[float, Option(help="The smallest change that counts.")] = 0.02,
    drift: Annotated[float | None, Option(help="The share by which a time may move between runs.")] = None,
) -> None:
    """Compare two stored runs. Exits with 1 on a regression, or if the new run lacks a row of the old one."""
    from perfkit.stats.codes import VerdictCode
    from perfkit.stats.runs import ABSENT, summary

    comparison = pk.compare_runs(old, new, min_effect, drift)
    show(summary(comparison))
    if replayed := (comparison["verdict_code"] == VerdictCode.SAME_RUN).sum():
        reason = f"{replayed} of its rows are the old run's own, and were not measured again"
        raise Refused("compare", f"{new}: {reason}. Measure into an empty store")
    has_failed = comparison["regression"].any() or (comparison["new_status"] == ABSENT).any()
    raise Exit(1 if has_failed else 0)
