"""The result check of every variant on every case, without times."""

import math
from collections.abc import Iterable, Sequence

import pandas as pd
import torch

from perfkit.builds.builds import TIMEOUT_S, Builds
from perfkit.core.case import Case
from perfkit.core.results import CHECKED, Row, results_table
from perfkit.core.variant import VariantLike
from perfkit.devices import INTERPRETER
from perfkit.display import progress_bar
from perfkit.errors import ContractError, as_list, require_real
from perfkit.measure.arguments import checked_cases, checked_launchers, checked_variants, variants_to_run
from perfkit.measure.rounds import Series
from perfkit.measure.rows import row_of
from perfkit.measure.scheduler import Share, share
from perfkit.measure.which_build import with_build_checked
from perfkit.snapshot.caller import Caller
from perfkit.workers.handle import Launcher
from perfkit.workers.interpreter import OP, InterpreterLauncher
from perfkit.workers.session import Job, Session, open_session
from perfkit.workers.settings import Effort, checked_settings


def check(
    cases: Case | Iterable[Case],
    variants: VariantLike | Iterable[VariantLike] | None = None,
    device: str | torch.device | Sequence[str | torch.device] | None = None,
    *,
    soc: str | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    timeout_s: float = 600,
    isolate: bool = True,
    progress: bool = True,
    build_timeout_s: float = TIMEOUT_S,
    build_workers: int | None = None,
) -> pd.DataFrame:
    """Check each variant's result on each case, as a sweep does. Return a results table without times.

    Args:
        cases: What to compute.
        variants: Functions, registered names or `Variant`s. Unset, every registered one that the device has.
        device: As in `pk.sweep`, or `"interpreter"`, which runs Triton kernels on the CPU.
        soc: The chip whose contract applies. In the interpreter, perfkit's kernels are also tiled for it.
        seed: Sets the inputs.
        tolerance: The largest scaled error that the result check allows, in place of the default limits.
        timeout_s: A variant that gives no answer on a case for this long fails.
        isolate: False runs variants in this process and not in workers, for a debugger.
        progress: Show a progress bar.
        build_timeout_s, build_workers: As in `pk.sweep`, for kernels that have a builder.
    """
    effort = Effort(budget_s=math.inf, timeout_s=require_real(OP, "timeout_s", timeout_s, 0.001))
    settings = checked_settings(OP, "warm", None, None, effort, seed, soc, tolerance)
    cases = checked_cases(cases, OP)
    launchers = _launchers(device, isolate, soc)
    chosen = [] if variants is None else checked_variants(variants, cases, OP)
    builds = Builds(OP, build_timeout_s, build_workers, isolate, progress)
    kinds = {launcher.kind for launcher in launchers}
    to_run = {kind: variants_to_run(cases, chosen, kind, builds, OP) for kind in kinds}
    caller = Caller()
    rows: dict[Case, list[Row]] = {}

    def serve(launcher: Launcher, shared_cases: Share[Case]) -> None:
        every = [variant for listed in to_run[launcher.kind].values() for variant in listed]
        with open_session(launcher, settings, caller, every, False, shared_cases.has_work) as session:
            for case in shared_cases:
                jobs = [(case, variant) for variant in to_run[session.kind][type(case)]]
                rows[case] = [_checked_row(launcher, session, job) for job in jobs]
                session.drop_cases()
                bar.update()

    with progress_bar(progress, total=len(cases), desc=OP, unit="case") as bar:
        share(cases, launchers, serve)
    return results_table(row for case in cases for row in rows[case])


def _launchers(device: object, isolate: bool, soc: str | None) -> list[Launcher]:
    if [str(name).lower() for name in as_list(device)] != [INTERPRETER]:
        return checked_launchers(device, isolate, OP)
    if isolate is not True:
        raise ContractError(OP, "isolate", isolate, "expected True, since the interpreter needs a worker")
    return [InterpreterLauncher(soc)]


def _checked_row(launcher: Launcher, session: Session, job: Job) -> Row:
    outcome, columns = session.prepare(job, warm=False), session.description(job[1]).columns
    if isinstance(launcher, InterpreterLauncher):
        columns = columns | {"device": INTERPRETER, "chip": launcher.chip.name}
    else:
        outcome = with_build_checked(session, job, outcome)
    row = row_of(*job, outcome, Series()) | columns
    return row | {"origin": CHECKED, "timer": "", "cache": "", "tolerance": session.settings.tolerance}
