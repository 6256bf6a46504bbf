"""A notebook panel that plans, predicts, measures and compiles. Only opening it needs ipywidgets."""

import importlib.util
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from perfkit import chips
from perfkit.ascend.model.plan import DEFAULT_SOC
from perfkit.core.case import Case
from perfkit.core.registry import case_types
from perfkit.core.variant import Variant
from perfkit.devices import find_device
from perfkit.errors import ContractError
from perfkit.measure.arguments import checked_variants
from perfkit.workers.settings import Effort, checked_settings

if TYPE_CHECKING:
    from perfkit.show.explorer.panel import Explorer

# Somebody is waiting at the button.
BRIEF = Effort(budget_s=2, precision=0.02, max_rounds=50)


def explore(
    case: Case | None = None,
    variants: str | Variant | Iterable[str | Variant] | None = None,
    device: str | torch.device | None = None,
    soc: str | chips.Chip | None = None,
    *,
    cache: str = "cold",
    effort: Effort = BRIEF,
) -> "Explorer":
    """A panel that opens on `case` and `soc`, with `variants` ticked. `.results` has all that it measured.

    `variants=None` ticks all that the device can run. `soc=None` takes the NPU's own chip, if there is one.
    """
    if importlib.util.find_spec("ipywidgets") is None:
        raise ImportError("pk.explore needs ipywidgets: pip install ipywidgets")
    from perfkit.show.explorer.form import first_case
    from perfkit.show.explorer.panel import Explorer

    case = first_case(case_types()["Polar"]) if case is None else case
    if not isinstance(case, Case):
        raise ContractError("explore", "case", case, "expected one case, such as pk.Indexer(kv_len=8192)")
    checked_settings("explore", cache, None, None, effort, 0, None)
    chosen = None if variants is None else checked_variants(variants, [case])
    where = find_device(device, "explore")
    own = next((chip for chip in chips.known_chips() if chip.name == where.chip), DEFAULT_SOC)
    return Explorer(case, chosen, where, chips.chip(own if soc is None else soc, "explore"), cache, effort)
