"""Measuring every variant on every case."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
import torch
from tqdm.auto import tqdm

from perfkit.bench.rounds import CACHE_MODES, Effort
from perfkit.bench.run import Run, Settings
from perfkit.bench.selection import checked_cases, checked_variants, interleaved_groups
from perfkit.chips import family_of
from perfkit.devices import find_device
from perfkit.errors import ContractError, require_among, require_integer
from perfkit.kernels import Variant, kernels_of
from perfkit.profiles.passes import Counters, counter_groups
from perfkit.results import results_table
from perfkit.specs import Case


def sweep(
    cases: Case | Iterable[Case],
    variants: str | Variant | Iterable[str | Variant] | None = None,
    device: str | torch.device | None = None,
    cache: str = "cold",
    counters: Counters = None,
    *,
    timer: str | None = None,
    effort: Effort | None = None,
    interleave: bool | str | Sequence[str] = False,
    soc: str | None = None,
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """Check, then time, each variant on each case. A row that cannot be timed says why, and the rest go on.

    `variants=None` takes all that the device can run. `device=None` takes the NPU, else CUDA, else the CPU.
    `soc` names the chip whose contract applies.
    `counters` adds each call's kernels and, on an NPU, the main one's counters: one more pass for each group.

    Cases run one after another. To compare them free of drift, `interleave` puts all of them (True), or those
    that differ only in the named fields, in the same rounds, which holds their inputs in memory together.
    """
    require_among("sweep", "cache", cache, CACHE_MODES)
    seed, effort = require_integer("sweep", "seed", seed, 0), Effort() if effort is None else effort
    if not isinstance(effort, Effort):
        raise ContractError("sweep", "effort", effort, "expected a pk.Effort")
    if soc is not None:
        family_of(soc, "sweep")
    cases, where = checked_cases(cases), find_device(device)
    chosen = None if variants is None else checked_variants(variants, cases)
    timer = where.timers[0] if timer is None else timer
    require_among("sweep", "timer", timer, where.timers)
    settings = Settings(where, cache, timer, counter_groups(counters, "sweep"), effort, seed, soc)
    groups = interleaved_groups(cases, interleave)
    rows: dict[Case, list[dict[str, Any]]] = {case: [] for case in cases}
    # tqdm's notebook bar overlooks the variable that its terminal bar obeys.
    hidden = not progress or bool(os.environ.get("TQDM_DISABLE"))
    with (
        where.current(),
        tqdm(total=len(cases), desc=f"sweep on {where.name}", unit="case", disable=hidden) as bar,
    ):
        for group in groups:
            run = Run(settings)
            try:
                for case in group:
                    run.add(case, chosen or [Variant(own.name) for own in kernels_of(type(case), where.kind)])
                for case, row in run.measure():
                    rows[case].append(row)
            finally:
                run.release()
            bar.update(len(group))
    return results_table(row for own in rows.values() for row in own)
