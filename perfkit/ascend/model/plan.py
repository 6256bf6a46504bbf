"""How the vendor's kernel would split a case over a chip's cores. No chip is needed."""

import dataclasses

from perfkit import chips
from perfkit.ascend.model.base import Plan
from perfkit.ascend.model.costs import VendorModel, vendor_models, why_no_model
from perfkit.chips import Chip
from perfkit.core.case import Case
from perfkit.core.tensors import tensors_in
from perfkit.core.variant import BUILDS, Variant, as_variant
from perfkit.errors import ContractError, Unavailable, format_choices

DEFAULT_SOC = "Ascend950PR_9589"


def plan(case: Case, variant: str | Variant = "vendor", soc: str | Chip = DEFAULT_SOC) -> Plan:
    """Return upstream's tiling of a case on a chip. Raises `ContractError` if the chip would refuse the case.

    Args:
        case: One case of a built-in operator.
        variant: `"vendor"`, or a `Variant` of it. Its tiling fields are what-if values: the plan uses them,
            but the vendor's kernel can be run only with `cores`.
        soc: The chip's full name, or a `pk.Chip`.
    """
    model = checked_model(case, "plan")
    chip = chips.chip(soc, "plan")
    variant = vendor_variant(variant, "plan")
    if variant.build and variant.build not in model.builds:
        raise Unavailable(case.op, "build", variant.build, _why_no_build(model))
    if model.uses_cube_cores and chip.vector_cores != 2 * chip.cube_cores:
        reason = "expected two vector cores for each cube core, which the vendor's kernel is written for"
        raise Unavailable(case.op, "soc", chip.label, reason)
    model.require_plannable(case)
    arguments = case.check_inputs(case.outline(), chip.family, contents=False)
    result = model.plan(case, variant, chip, arguments)
    tensors = tensors_in(arguments)
    result = dataclasses.replace(result, tensors=len(tensors) + 1 if result.block_dim else 0)
    needed_bytes = result.workspace_bytes + sum(
        tensor.nbytes for path, tensor in tensors.items() if path[-1] not in model.aliased_inputs
    )
    if chip.hbm_bytes and needed_bytes > chip.hbm_bytes:
        note = f"Inputs and workspace take {needed_bytes:,} bytes, more than the chip's {chip.hbm_bytes:,}."
        return dataclasses.replace(result, notes=(*result.notes, note))
    return result


def checked_model(case: Case, op: str) -> VendorModel:
    """Return the model of a case's operator, or raise `Unavailable`. No input is made."""
    if not isinstance(case, Case):
        raise ContractError(op, "case", case, "expected one case, such as an item of what pk.grid returns")
    if model := vendor_models().get(type(case)):
        return model
    raise Unavailable(op, "case", case, why_no_model(type(case).__name__))


def vendor_variant(variant: str | Variant, op: str) -> Variant:
    """Return the argument as a `Variant`. Raises `ContractError` unless it is the vendor's kernel."""
    variant = as_variant(variant, op)
    if variant.name != "vendor" or variant.function is not None:
        reason = (
            "expected 'vendor', since perfkit models only upstream's kernels. To choose among upstream's "
            f"builds, use Variant('vendor', build=...) with {format_choices(BUILDS)}"
        )
        raise ContractError(op, "variant", variant.name if variant.function is None else variant, reason)
    return variant


def _why_no_build(model: VendorModel) -> str:
    if model.builds:
        return f"expected {format_choices([None, *model.builds])}"
    names = [case_type.operators[0].name for case_type, other in vendor_models().items() if other.builds]
    return f"expected None, since upstream has several builds of only {' and '.join(names)}"
