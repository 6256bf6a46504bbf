"""A notebook panel that plans, predicts, measures and compiles. ipywidgets is imported when it opens."""

import dataclasses
import importlib.util
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from perfkit import chips
from perfkit.ascend.model.plan import DEFAULT_SOC
from perfkit.core.case import Case
from perfkit.core.registry import built_in_case_types
from perfkit.core.variant import VariantLike
from perfkit.devices import find_device
from perfkit.errors import ContractError, Refused
from perfkit.measure.arguments import checked_variants
from perfkit.workers.settings import Effort, checked_settings

if TYPE_CHECKING:
    from perfkit.show.explorer.panel import Explorer

# Less than a sweep's default, because the user waits for the answer.
BRIEF = Effort(budget_s=2, precision=0.02, max_rounds=50)


def explore(
    case: Case | None = None,
    variants: VariantLike | Iterable[VariantLike] | None = None,
    device: str | torch.device | None = None,
    soc: str | chips.Chip | None = None,
    *,
    cache: str = "cold",
    effort: Effort = BRIEF,
) -> "Explorer":
    """Return a panel for a notebook. Its `.results` is a table of what it measured.

    Args:
        case: The case that it opens on. Unset, one of the built-in operator that has the fewest fields.
        variants: The functions, registered names or `Variant`s to tick. Unset, all that the device can run.
        device: Where to measure. Unset, the first of NPU, CUDA and CPU.
        soc: The chip to predict and compile for. Unset, the NPU's chip, or else Ascend950PR_9589.
        cache, effort: As in `pk.sweep`.
    """
    if importlib.util.find_spec("ipywidgets") is None:
        raise Refused("explore", "pk.explore needs ipywidgets: pip install ipywidgets")
    from perfkit.show.explorer.form import first_case
    from perfkit.show.explorer.panel import Explorer

    if case is None:
        case = first_case(min(built_in_case_types(), key=lambda kind: len(dataclasses.fields(kind))))
    if not isinstance(case, Case):
        raise ContractError("explore", "case", case, "expected one case, not a class or a list")
    checked_settings("explore", cache, None, None, effort, 0, None)
    ticked = None if variants is None else checked_variants(variants, [case])
    target = find_device(device, "explore")
    if soc is None:
        soc = next((chip for chip in chips.known_chips() if chip.name == target.chip), DEFAULT_SOC)
    return Explorer(case, ticked, target, chips.chip(soc, "explore"), cache, effort)
