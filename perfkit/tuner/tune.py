"""Searching for a variant's best tiling."""

import random
from collections.abc import Iterable

import torch

from perfkit.errors import ContractError, require_real
from perfkit.kernels import Variant, find_kernel
from perfkit.measure.arguments import checked_cases, checked_sites, checked_variants
from perfkit.measure.recorder import Journal
from perfkit.measure.sweep import progress_bar
from perfkit.specs import Case
from perfkit.store.file import StorePath
from perfkit.tuner.runner import NOT_TRIED, Runner
from perfkit.tuner.search import Search
from perfkit.tuner.space import SpaceArgument, own_space, users_space
from perfkit.tuner.tuning import Tuning
from perfkit.workers.settings import Effort, checked_settings
from perfkit.workers.team import team_on

__all__ = ["Tuning", "tune"]

LEAST_TIMEOUT_S = 20


def tune(
    case: Case | Iterable[Case],
    variant: str | Variant,
    device: str | torch.device | None = None,
    store: StorePath | None = None,
    *,
    space: SpaceArgument = None,
    budget_s: float = 30,
    cache: str = "cold",
    timer: str | None = None,
    call_limit_s: float = 5,
    timeout_s: float | None = None,
    soc: str | None = None,
    seed: int = 0,
    isolate: bool = True,
    progress: bool = True,
) -> Tuning:
    """The best tiling of `variant` for a case, or for several the one with the best geometric mean.

    `space` is a dict of each field's values, or a list of variants. Unset, it comes from the tiling class,
    and fields that `variant` sets stay as they are. The clock of `budget_s` starts once the default has
    been compiled and checked. With a `store`, the same call resumes, and a larger budget goes further.
    A tiling whose one call takes longer than `call_limit_s` is skipped.
    """
    cases, budget_s = checked_cases(case, "tune"), require_real("tune", "budget_s", budget_s, 0)
    if len(set(map(type, cases))) != 1:
        raise ContractError("tune", "case", case, "expected a case, or several of one class")
    default = checked_variants([variant], cases)[0].with_tiling()
    effort = Effort(require_real("tune", "call_limit_s", call_limit_s, 0), timeout_s=timeout_s)
    settings = checked_settings("tune", cache, timer, None, effort, seed, soc)
    site = checked_sites(device, isolate, "tune")[0]
    if isinstance(device, list | tuple) and len(device) > 1:
        raise ContractError("tune", "device", device, "expected one device, since candidates race on it")
    tiling_type = find_kernel(type(cases[0]), default.name, site.kind, cases[0].op).tiling
    if tiling_type is None:
        raise ContractError("tune", "variant", variant, "expected a variant that has a tiling class")
    given = None if space is None else users_space(space, default, [tiling_type])
    with (
        Journal("tune", store, [site], ("tune", cases, default.label), retry=False) as journal,
        progress_bar(
            progress, total=100, desc=f"tune {default.label}", bar_format="{l_bar}{bar}| {elapsed}"
        ) as bar,
        team_on(site, settings, [default]) as team,
    ):
        search = Search(Runner(team, journal, cases), default, budget_s)
        tilings = search.start()
        if timeout_s is None:
            # The default has borne the first compilation, and one hang must not take several budgets.
            team.timeout_s = min(team.timeout_s, max(LEAST_TIMEOUT_S, budget_s / 2))
        searched = given or own_space(tiling_type, default, tilings)
        for share in search.races(searched, tilings, random.Random(seed)):
            bar.update(int(100 * share) - bar.n)
        verdict = search.finish()
        bar.update(100 - bar.n)
    trials = journal.table()
    trials = trials[trials["reason"] != NOT_TRIED.reason].reset_index(drop=True)
    return Tuning(
        **verdict, default=default, tilings=search.table(searched), trials=trials, size=searched.size
    )
