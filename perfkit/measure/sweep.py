"""Measuring every variant on every case."""

from collections.abc import Iterable, Sequence
from functools import partial

import pandas as pd
import torch

from perfkit.builds.builds import TIMEOUT_S, Builds
from perfkit.core.case import Case
from perfkit.core.variant import VariantLike
from perfkit.display import progress_bar
from perfkit.measure.arguments import (
    Tags,
    checked_cases,
    checked_launchers,
    checked_tags,
    checked_variants,
    interleaved_groups,
    variants_to_run,
)
from perfkit.measure.batches import Group, batches_of, measure_some
from perfkit.measure.recorder import Recorder, Run
from perfkit.measure.scheduler import Share, share
from perfkit.profiles.passes import Counters
from perfkit.snapshot.caller import Caller
from perfkit.store.file import StorePath
from perfkit.workers.handle import Launcher
from perfkit.workers.session import Session, open_session
from perfkit.workers.settings import Effort, checked_settings


def sweep(
    cases: Case | Iterable[Case],
    variants: VariantLike | Iterable[VariantLike] | None = None,
    device: str | torch.device | Sequence[str | torch.device] | None = None,
    cache: str = "cold",
    counters: Counters = None,
    store: StorePath | None = None,
    *,
    timer: str | None = None,
    effort: Effort | None = None,
    interleave: bool | str | Sequence[str] = False,
    soc: str | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    tags: Tags = None,
    isolate: bool = True,
    reuse: bool = False,
    retry: bool = False,
    progress: bool = True,
    build_timeout_s: float = TIMEOUT_S,
    build_workers: int | None = None,
) -> pd.DataFrame:
    """Check, then time, each variant on each case. A row that cannot be timed says why, and the rest go on.

    Args:
        cases: What to compute.
        variants: Functions, registered names or `Variant`s. Unset, every registered one that the device has.
        device: Unset, the first of NPU, CUDA and CPU. A list shares the cases, and so does `"ray:npu"`.
        cache: `"cold"` empties the cache before each sample, and `"warm"` fills it with a call.
        counters: Groups of an NPU's counters for the main kernel. Each group is one more pass.
        store: A file that gets each finished case. The same call resumes from it.
        timer: `"kernel"`, `"event"` or `"graph"` on an accelerator.
        effort: When sampling stops.
        interleave: Sample all cases (True), or those that differ only in these fields, in the same rounds.
            Their inputs are then in memory together.
        soc: The chip whose contract applies.
        seed: Sets the inputs and the order of the samples.
        tolerance: The largest scaled error that the result check allows, in place of the default limits.
        tags: Your own notes for each row, such as `{"commit": "a1b2c3d"}`.
        isolate: False runs variants in this process and not in workers, for a debugger.
        reuse: Also take rows of your own code from a finished call in the store, if nothing has changed.
        retry: Measure a stored case again if it has a skipped or a failed row.
        progress: Show a progress bar.
        build_timeout_s: The time limit of each build, for kernels that have a builder.
        build_workers: How many builds run at once. Unset, one for each core.
    """
    settings = checked_settings("sweep", cache, timer, counters, effort, seed, soc, tolerance)
    cases = checked_cases(cases)
    launchers = checked_launchers(device, isolate)
    chosen = [] if variants is None else checked_variants(variants, cases)
    groups = interleaved_groups(cases, interleave)
    positions = {case: position for position, case in enumerate(cases)}
    call = cases, [variant.label for variant in chosen], settings, interleave
    recorder = Recorder(
        "sweep", store, launchers, call, checked_tags(tags, "sweep"), reuse, retry, len(groups), interleave
    )
    builds = Builds("sweep", build_timeout_s, build_workers, isolate, progress)
    # Everything is built now, since one device would otherwise be timing while another builds.
    to_run = {launcher.kind: variants_to_run(cases, chosen, launcher.kind, builds) for launcher in launchers}
    caller = Caller()

    def begin(session: Session, group: Group) -> Run:
        jobs = [(case, variant) for case in group for variant in to_run[session.kind][type(case)]]
        return recorder.begin(session, jobs, [positions[case] for case, _ in jobs])

    def serve(launcher: Launcher, batches: Share[list[Group]]) -> None:
        every = [variant for listed in to_run[launcher.kind].values() for variant in listed]
        with open_session(launcher, settings, caller, every, store is not None, batches.has_work) as session:
            for batch in batches:
                while batch:
                    finished = measure_some(session, recorder, batch, partial(begin, session))
                    bar.update(sum(map(len, finished)))

    where = ", ".join(dict.fromkeys(launcher.device for launcher in launchers))
    with recorder, progress_bar(progress, total=len(cases), desc=f"sweep on {where}", unit="case") as bar:
        share(batches_of(groups, launchers, settings), launchers, serve)
    return recorder.table()
