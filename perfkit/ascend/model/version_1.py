"""Today's terms in the form of the first model, so that a version 1 calibration keeps its times.

Such a file has constants, but not the timings, so it cannot be fitted again. Its constants already contain
the costs that got terms of their own later.
"""

import math

from perfkit.ascend.model import costs
from perfkit.ascend.model.base import Plan, round_up
from perfkit.ascend.model.costs import Term
from perfkit.ascend.model.pricing import Work
from perfkit.chips import Family

LATER_CONSTANTS = ("step_cycles", "block_launch_us", "thread_wait_cycles")
LATER_TERMS = (
    ("cube", "loading keys", "transfer_slowdown"),
    ("vector", "SIMT tails", "thread_trig_cycles"),
    ("vector", "starting tiles", "tile_slowdown"),
)
# The earlier constant for each later one, and the earlier count as a share of today's.
EARLIER_CONSTANTS = {
    "vector_hbm_slowdown": ("hbm_slowdown", 1),
    "thread_trig_cycles": ("trig_cycles", 1),
    "thread_access_cycles": ("thread_cycles", 0.5),
    "tile_slowdown": ("transfer_slowdown", 0.58),
}
EARLIER_CLOCKS_MHZ = {"Ascend910_9362": 1500}
# Two lower limits that the first model lacked: the length of a top-k list, and a core's SIMT elements.
SHORTEST_LIST, FEWEST_ELEMENTS = 2048, 512


def terms_of(plan: Plan) -> list[Term]:
    return [_earlier(term, plan) for term in costs.terms_of(plan) if not _is_later(term)]


def work_from(work: Work, plan: Plan, timer: str | None) -> Work:
    """All steps overlapped, and a fit to events put the host's time into the other constants."""
    steps = math.inf if plan.pipes_overlap else 1
    return work._replace(steps=steps, tensors=0 if timer == "event" else work.tensors)


def _is_later(term: Term) -> bool:
    return term.constant in LATER_CONSTANTS or (term.pipe, term.name, term.constant) in LATER_TERMS


def _earlier(term: Term, plan: Plan) -> Term:
    chip = plan.chip
    constant, share = EARLIER_CONSTANTS.get(term.constant, (term.constant, 1))
    if term.name == "finishing lists":
        constant = "vector_slowdown"
    elif constant == "l2_us_per_mb":
        constant, share = "hbm_slowdown", 1e3 / chip.hbm_gb_per_s
    if term.constant == "merge_slowdown" and chip.family is Family.A2_A3:
        share = min(1, costs.sizes_of(plan).get("topk", SHORTEST_LIST) / SHORTEST_LIST)
    elif term.constant in ("thread_trig_cycles", "thread_cycles"):
        share = min(1, round_up(int(plan.cores["elements"].max()), 32) / FEWEST_ELEMENTS)
    if term.pipe != costs.FIXED and constant != "hbm_slowdown":
        share *= chip.clock_mhz / EARLIER_CLOCKS_MHZ.get(chip.label, chip.clock_mhz)
    return term._replace(constant=constant, us=term.us * share)
