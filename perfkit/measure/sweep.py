"""Measuring every variant on every case."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import pandas as pd
import torch
from tqdm.auto import tqdm

from perfkit.kernels import Variant, kernels_of
from perfkit.measure.arguments import checked_cases, checked_sites, checked_variants, interleaved_groups
from perfkit.measure.recorder import Journal
from perfkit.measure.run import measure
from perfkit.measure.scheduler import share
from perfkit.profiles.passes import Counters
from perfkit.results import Row
from perfkit.specs import Case
from perfkit.store.file import StorePath
from perfkit.workers.settings import Effort, checked_settings
from perfkit.workers.team import Job, Team, team_on


def sweep(
    cases: Case | Iterable[Case],
    variants: str | Variant | Iterable[str | Variant] | None = None,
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
    isolate: bool = True,
    retry: bool = False,
    progress: bool = True,
) -> pd.DataFrame:
    """Check, then time, each variant on each case. A row that cannot be timed says why, and the rest go on.

    Unset, `variants` is every one that the device has, and `device` is the first of NPU, CUDA and CPU.
    A list of devices shares the cases, as do a Ray cluster's with `"ray:npu"`.
    `soc` names the chip whose contract applies.
    `counters` adds each call's kernels and, on an NPU, the main one's counters: one more pass for each group.
    `store` is a file that gets each finished case, and from which the same call resumes. With `retry`, a
    stored case that has a failed or skipped row is measured again.
    Variants run in worker processes. `isolate=False` keeps them in this one, for a debugger.

    Cases run one after another. To compare them free of drift, `interleave` puts all of them (True), or those
    that differ only in the named fields, in the same rounds, which holds their inputs in memory together.
    """
    settings = checked_settings("sweep", cache, timer, counters, effort, seed, soc, tolerance)
    cases, sites = checked_cases(cases), checked_sites(device, isolate)
    chosen = [] if variants is None else checked_variants(variants, cases)
    groups, places = interleaved_groups(cases, interleave), {case: place for place, case in enumerate(cases)}

    def work(team: Team, group: Sequence[Case]) -> None:
        jobs = [
            (case, variant)
            for case in group
            for variant in chosen or [Variant(own.name) for own in kernels_of(type(case), team.kind)]
        ]
        journal.run(team, jobs, [places[case] for case, _ in jobs], partial(_measured, team, jobs))
        bar.update(len(group))

    where = ", ".join(dict.fromkeys(site.device for site in sites))
    with (
        Journal(
            "sweep", store, sites, (cases, [variant.label for variant in chosen], cache), retry
        ) as journal,
        progress_bar(progress, total=len(cases), desc=f"sweep on {where}", unit="case") as bar,
    ):
        share(groups, sites, lambda site, is_wanted: team_on(site, settings, chosen, is_wanted), work)
    return journal.table()


def _measured(team: Team, jobs: Sequence[Job]) -> list[Row]:
    rows = measure(team, {job: team.prepare(job) for job in jobs}, team.settings.effort)
    team.release()
    return rows


def progress_bar(is_shown: bool, **options: Any) -> tqdm:
    # tqdm's notebook bar overlooks the variable that its terminal bar obeys.
    return tqdm(disable=not is_shown or bool(os.environ.get("TQDM_DISABLE")), **options)
