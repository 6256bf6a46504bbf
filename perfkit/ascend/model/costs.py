"""The physical model: the time that a plan needs on each pipe. `pricing.py` adds the pipes up.

Every term is a count from the plan at a published rate, times one named constant. Terms are for the busiest
core, so waves and idle cores need no separate term. An operator's terms are in `operators/<name>/costs.py`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from perfkit.ascend.model.base import Plan
from perfkit.chips import Chip, Family
from perfkit.core.built_in import built_ins
from perfkit.core.case import Case
from perfkit.core.rules import Arguments
from perfkit.core.variant import Variant

FIXED = "fixed"
PIPES = ("cube", "vector", "transfer", "hbm")
TIMERS = ("kernel", "graph", "event")


class Prior(NamedTuple):
    """A constant's value before any fit, the factor that is one standard deviation, and its limits."""

    value: float
    factor: float
    least: float = 0
    most: float = math.inf


# The constants describe a chip family, and all operators share them.
# A slowdown is the time taken, divided by the time at the published rate. Only the rates of the cube and HBM
# are peaks. The other pipes use assumed counts, which may be too high.
PRIORS = {
    "launch_us": Prior(13, 1.2),
    "event_us": Prior(5, 3),
    "host_us_per_tensor": Prior(10, 1.5),
    "exposed": Prior(0.25, 2, most=1),
    "cube_slowdown": Prior(1.1, 1.1, least=1),
    "vector_slowdown": Prior(1.5, 1.5),
    "merge_slowdown": Prior(1.5, 2),
    "transfer_slowdown": Prior(1, 1.5),
    "hbm_slowdown": Prior(1.25, 1.15, least=1),
    "gather_cycles": Prior(100, 2),
    "step_cycles": Prior(4000, 2),
    "vector_launch_us": Prior(2.2, 2),
    "trig_cycles": Prior(0.6, 3),
    # Only a 950 uses the rest. `benchmarks/fit_vector_kernels.py` fits these to timings of simple kernels.
    "block_launch_us": Prior(0.0147, 1.53),
    "vector_hbm_slowdown": Prior(0.997, 1.25, least=0.95),
    "l2_us_per_mb": Prior(0.17, 1.9),
    "thread_wait_cycles": Prior(296, 1.85),
    "thread_access_cycles": Prior(0.103, 1.54),
    "thread_trig_cycles": Prior(0.33, 1.94),
    # Assumed: one axis of 64-bit offsets costs four of the 32-bit divisions in that fit, and at least one.
    "thread_cycles": Prior(1.02, 2.2, least=0.254),
    # Assumed: a tile's copies take between the times of the vendor's models for few cores and for many.
    "tile_slowdown": Prior(1.4, 1.5),
}
# A family's own priors, for those constants of `PRIORS` that other evidence says more about.
FAMILY_PRIORS: dict[str, dict[str, Prior]] = {
    Family.ASCEND_950: {
        # Fitted to the same simple kernels.
        "vector_launch_us": Prior(1.79, 1.34),
        # Assumed: about 30 instructions for 64 elements (hicann/asc-devkit 38f45a4), at 0.9 a cycle. The
        # limit is 2 a cycle. Triton's sine, a different routine, takes 1.49 cycles.
        "trig_cycles": Prior(0.55, 1.7, least=0.24),
    }
}


def priors_of(family: str) -> dict[str, Prior]:
    return PRIORS | FAMILY_PRIORS.get(family, {})


class Rates(NamedTuple):
    """What one core does in a cycle (Ascend/mskpp 065b75c; hicann/runtime 681ef7610)."""

    lanes: int
    read_bytes: int
    start_cycles: int
    """The cost of starting a transfer, whatever its size."""


RATES = {Family.A2_A3: Rates(32, 110, 175), Family.ASCEND_950: Rates(64, 100, 140)}
CUBE_FLOPS = 2 * 16**3


class Term(NamedTuple):
    pipe: str
    name: str
    constant: str
    us: float
    """The time if the constant were 1."""


@dataclass(frozen=True, kw_only=True)
class VendorModel:
    """How to plan one operator's vendor kernel, and what a plan costs. `Any` stands for the case."""

    require_plannable: Callable[[Any], None]
    """Raises `ContractError` if the case is too large to plan."""
    plan: Callable[[Any, Variant, Chip, Arguments], Plan]
    """It also gets the checked arguments, as meta tensors."""
    terms: Callable[[Plan, Any], list[Term]]
    sizes: Callable[[Plan, Any], dict[str, Any]]
    """The quantities in which a plan can be far from the fitted ones. A bool selects another kernel."""
    settings: tuple[str, ...]
    """The case's columns that may change a real kernel's time in ways that the model does not have."""
    uses_cube_cores: bool
    builds: tuple[str, ...] = ()
    """The values that `Variant("vendor", build=...)` may have."""
    cube_speedup: Callable[[Any], int] = lambda case: 1
    """The cube's peak rate for the case's dtype, divided by its 16-bit rate."""
    aliased_inputs: tuple[str, ...] = ()
    """The inputs that share their memory with another input."""
    is_chain: bool = False
    """Whether its plans have `stages`. The stages then have the terms and sizes, and only they are fitted."""


def vendor_models() -> dict[type[Case], VendorModel]:
    """Return the model of each operator that has one."""
    return {
        built_in.case_type: built_in.vendor_model
        for built_in in built_ins()
        if not isinstance(built_in.vendor_model, str)
    }


def model_of(plan: Plan) -> VendorModel:
    return vendor_models()[type(plan.case)]


def why_no_model(type_name: str) -> str:
    """Return the message for a case class that has no model."""
    for built_in in built_ins():
        if built_in.case_type.__name__ != type_name:
            continue
        if isinstance(built_in.vendor_model, str):
            return f"{type_name} has no vendor plan: {built_in.vendor_model}"
        return f"{type_name} runs several kernels, and only the time of a single one can be fitted"
    modelled = ", ".join(f"pk.{case_type.__name__}" for case_type in vendor_models())
    return f"{type_name} has no vendor plan: perfkit models only the vendor's kernels for {modelled}"


def terms_of(plan: Plan) -> list[Term]:
    return model_of(plan).terms(plan, plan.case) if plan.block_dim else []


def roofline_us(plan: Plan, cached_bytes: int = 0) -> float:
    """Return the longer of two times: the FLOPs at the cube's peak, and the uncached bytes at HBM's peak."""
    case, chip = plan.case, plan.chip
    tflops = chip.cube_tflops * model_of(plan).cube_speedup(case)
    return max(case.flops / tflops / 1e6, (case.bytes - cached_bytes) / chip.hbm_gb_per_s / 1e3)


def sizes_of(plan: Plan) -> dict[str, Any]:
    """Return the chip's rates and the operator's `VendorModel.sizes`."""
    rates = {"hbm_gb_per_s": plan.chip.hbm_gb_per_s, "clock_mhz": plan.chip.clock_mhz}
    return rates | model_of(plan).sizes(plan, plan.case)


def settings_of(plan: Plan) -> list[str]:
    """Return each of `VendorModel.settings` as `name=value`."""
    columns = plan.case.columns()
    return [f"{name}={columns[name]!r}" for name in model_of(plan).settings]


def core_term(plan: Plan, pipe: str, name: str, cycles: Any, constant: str | None = None) -> Term:
    """Return the term of the busiest core, from each core's cycles."""
    return Term(pipe, name, constant or f"{pipe}_slowdown", float(np.max(cycles)) / plan.chip.clock_mhz)


def hbm_term(plan: Plan, size_bytes: float, pipe: str = "hbm", name: str = "memory traffic") -> Term:
    """Return the term for moving these bytes to or from HBM, which all cores share."""
    return Term(pipe, name, "hbm_slowdown", size_bytes / plan.chip.hbm_gb_per_s / 1e3)


def core_work(plan: Plan) -> dict[str, np.ndarray]:
    """Return each column of `plan.cores` as floats."""
    return dict(zip(plan.cores.columns, plan.cores.to_numpy(float).T, strict=True))
