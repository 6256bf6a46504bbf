"""How the vendor's kernel would split a case over a chip, worked out without the chip."""

import dataclasses
from collections.abc import Callable

from perfkit import chips
from perfkit.ascend.model.base import Plan
from perfkit.chips import Chip
from perfkit.core.case import Case
from perfkit.core.variant import Variant, as_variant
from perfkit.errors import ContractError, Unavailable
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.attention.plan import plan_attention
from perfkit.operators.batch.plan import host_arguments
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.indexer.plan import plan_indexer
from perfkit.operators.polar.case import Polar
from perfkit.operators.polar.plan import plan_polar

DEFAULT_SOC = "Ascend950PR_9589"
PLANNERS: dict[type[Case], Callable[..., Plan]] = {
    Polar: plan_polar,
    Indexer: plan_indexer,
    SparseAttention: plan_attention,
}


def plan(case: Case, variant: str | Variant = "vendor", soc: str | Chip = DEFAULT_SOC) -> Plan:
    """Upstream's tiling of `case` on a chip. A case that the chip would refuse raises `ContractError`.

    Tiling fields on the variant are what-if overrides, with which the vendor's kernel cannot be run.
    """
    chip, variant = chips.chip(soc, "plan"), vendor_variant(variant, "plan")
    if not isinstance(case, Case):
        raise ContractError("plan", "case", case, "expected one case, such as pk.Indexer(kv_len=8192)")
    if type(case) not in PLANNERS:
        reason = "expected a case of one operator; a pipeline's stages are its .indexer and .attention"
        raise Unavailable("plan", "case", case, reason)
    if variant.build and not isinstance(case, Polar):
        raise Unavailable(case.op, "build", variant.build, "expected None, since only polar has two builds")
    if not isinstance(case, Polar) and chip.vector_cores != 2 * chip.cube_cores:
        reason = "expected two vector cores for each cube core, which the vendor's kernel is written for"
        raise Unavailable(case.op, "soc", chip.label, reason)
    arguments = case.check_inputs(host_arguments(case), chip.family, contents=False)
    made = PLANNERS[type(case)](case, variant, chip, arguments)
    held_bytes = made.workspace_bytes + sum(
        value.nbytes for name, value in arguments.items() if hasattr(value, "nbytes") and name != "value"
    )
    if chip.hbm_bytes and held_bytes > chip.hbm_bytes:
        note = f"Inputs and workspace take {held_bytes:,} bytes, more than the chip's {chip.hbm_bytes:,}."
        return dataclasses.replace(made, notes=(*made.notes, note))
    return made


def vendor_variant(variant: str | Variant, op: str) -> Variant:
    variant = as_variant(variant, op)
    if variant.name != "vendor":
        reason = (
            "expected 'vendor', since only upstream's kernels are modelled. Its polar kernels are "
            "Variant('vendor', build='simd') and build='simt'"
        )
        raise ContractError(op, "variant", variant.name, reason)
    return variant
