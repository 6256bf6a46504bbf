"""Searching for a variant's best tiling."""

import math
import random
from collections.abc import Iterable

import torch

from perfkit.builds.builds import TIMEOUT_S, Builds
from perfkit.core.case import Case
from perfkit.core.registry import kernel_for
from perfkit.core.results import ReasonCode
from perfkit.core.variant import VariantLike
from perfkit.display import progress_bar
from perfkit.errors import ContractError, require_integer, require_real
from perfkit.measure.arguments import Tags, checked_cases, checked_launchers, checked_tags, checked_variants
from perfkit.measure.recorder import Recorder
from perfkit.snapshot.caller import Caller
from perfkit.store.file import StorePath
from perfkit.tuner.refusals import Refusals
from perfkit.tuner.runner import Runner
from perfkit.tuner.search import Search
from perfkit.tuner.space import (
    SpaceArgument,
    core_limit_space,
    default_space,
    option_axes,
    users_space,
    with_required_fields,
)
from perfkit.tuner.tuning import Tuning
from perfkit.workers.session import open_session
from perfkit.workers.settings import Effort, checked_settings

__all__ = ["Tuning", "tune"]

LEAST_TIMEOUT_S = 20
MAX_BUILDS = 64


def tune(
    case: Case | Iterable[Case],
    variant: VariantLike,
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
    tolerance: float | None = None,
    tags: Tags = None,
    isolate: bool = True,
    reuse: bool = False,
    progress: bool = True,
    max_builds: int = MAX_BUILDS,
    build_timeout_s: float = TIMEOUT_S,
    build_workers: int | None = None,
) -> Tuning:
    """Find the best tiling of a variant for a case, or for several the one with the best geometric mean.

    Args:
        case: A case, or several of one class.
        variant: A function, a registered name or a `Variant`. Fields that it sets stay as they are.
        device: One device. Unset, the first of NPU, CUDA and CPU.
        store: A file that gets each race. The same call resumes from it.
        space: A dict of each field's values, or a list of variants. Unset, it comes from the tiling class,
            or from the function's keyword arguments whose defaults are integers or bools.
        budget_s: The time for the search, from when the default has been compiled and checked.
        call_limit_s: A tiling whose one call takes longer is skipped.
        timeout_s: A tiling that gives no answer for this long fails.
        reuse: Also continue a finished tuning of your own kernel, for example with a larger budget.
        max_builds: The most tilings to try of a kernel that has a builder. Building is outside `budget_s`.
        cache, timer, soc, seed, tolerance, tags, isolate, progress: As in `pk.sweep`.
        build_timeout_s, build_workers: As in `pk.sweep`.
    """
    cases = checked_cases(case, "tune")
    budget_s = require_real("tune", "budget_s", budget_s, 0)
    if len(set(map(type, cases))) != 1:
        raise ContractError("tune", "case", case, "expected a case, or several of one class")
    default = checked_variants([variant], cases)[0].with_tiling()
    effort = Effort(require_real("tune", "call_limit_s", call_limit_s, 0), timeout_s=timeout_s)
    settings = checked_settings("tune", cache, timer, None, effort, seed, soc, tolerance)
    launcher = checked_launchers(device, isolate, "tune")[0]
    if isinstance(device, list | tuple) and len(device) > 1:
        raise ContractError("tune", "device", device, "expected one device, since candidates race on it")
    kernel = kernel_for(cases[0], default, launcher.kind, cases[0].op)
    if not kernel.fields(["any"]):
        raise ContractError(
            "tune", "variant", variant, "expected a variant that has tiling fields or keyword arguments"
        )
    given = None if space is None else users_space(space, default, kernel)
    if given:
        default = with_required_fields(default, kernel, given)
    max_builds = require_integer("tune", "max_builds", max_builds, 2)
    builds = Builds("tune", build_timeout_s, build_workers, isolate, progress)
    built_default = builds.of(cases[0], [default], launcher.kind)
    with (
        Recorder(
            "tune", store, [launcher], (cases, default.label, settings), checked_tags(tags, "tune"), reuse
        ) as recorder,
        progress_bar(
            progress, total=100, desc=f"tune {default.label}", bar_format="{l_bar}{bar}| {elapsed}"
        ) as bar,
        open_session(launcher, settings, Caller(), built_default, store is not None) as session,
    ):
        runner = Runner(session, recorder, cases, builds)
        search = Search(runner, default, budget_s, max_builds if kernel.builder else None)
        tilings = search.start()
        if timeout_s is None:
            # The kernel is compiled now, so use a shorter timeout. One hang must not take several budgets.
            session.timeout_s = min(session.timeout_s, max(LEAST_TIMEOUT_S, budget_s / 2))
        chip_name = session.description(built_default[0]).columns["chip"]
        searched = (
            given
            or core_limit_space(kernel, default, cases, chip_name)
            or default_space(kernel.fields(), default, tilings)
        )
        options = {}
        if not given and session.kind == "npu" and hasattr(kernel.tiling, "searched_options"):
            options = option_axes(kernel, default, session.triton_options())
        refusals = Refusals(session, cases, kernel, chip_name)
        for share in search.races(searched, options, tilings, refusals, random.Random(seed)):
            bar.update(int(100 * share) - bar.n)
        verdict = search.finish()
        bar.update(100 - bar.n)
    trials = recorder.table()
    trials = trials[trials["reason_code"] != ReasonCode.NOT_TRIED].reset_index(drop=True)
    size = searched.size * math.prod(len(values) + 1 for values in search.tried_options.values())
    return Tuning(**verdict, default=default, tilings=search.table(searched), trials=trials, size=size)
