"""What every function of `pk.ops` does: check the contract, choose a kernel, and call it."""

from contextlib import nullcontext
from typing import Any

import torch

from perfkit.builds.builds import Builds
from perfkit.core.case import Case
from perfkit.core.registry import kernel_for, kernels_of
from perfkit.core.rules import Operator
from perfkit.core.variant import Variant, as_variant
from perfkit.errors import ContractError


def call_operator(
    case_type: type[Case],
    operator: Operator,
    variant: str | Variant | None,
    soc: str | None,
    check_contents: bool,
    **arguments: Any,
) -> Any:
    arguments = operator.check(arguments, soc, check_contents)
    device_kind = arguments[operator.required[0]].device.type
    if variant is None:
        variant = _default_variant(case_type, device_kind)
    variant = as_variant(variant, operator.name)
    kernel = kernel_for(case_type, variant, device_kind, operator.name)
    if kernel.builder:
        variant = Builds(operator.name).one(case_type, variant, device_kind)
        if variant.build_result and variant.build_result.needs_own_worker:
            reason = "its build needs a process of its own, and pk.ops runs in this one. Use pk.sweep"
            raise ContractError(operator.name, "variant", variant, reason)
    if variant.env:
        reason = (
            "pk.ops runs in this process, so it cannot apply an env. Use pk.sweep or pk.profile_kernel, or "
            f"export the variables before Python starts and pass {variant.name!r} with no env or build"
        )
        raise ContractError(operator.name, "variant", variant, reason)
    # Autocast would run the float32 products in 16 bits. Switching it off costs time, so check first.
    is_autocast_on = torch.amp.is_autocast_available(device_kind) and torch.is_autocast_enabled(device_kind)
    with torch.no_grad(), torch.autocast(device_kind, enabled=False) if is_autocast_on else nullcontext():
        return kernel.launch(variant, operator.name, arguments).function(**arguments)


def _default_variant(case_type: type[Case], device_kind: str) -> str:
    """Return the vendor's kernel on an NPU, and elsewhere the first built-in kernel that has a tiling."""
    if device_kind == "npu":
        return "vendor"
    built_in = [kernel for kernel in kernels_of(case_type, device_kind) if kernel.built_in]
    return next((kernel.name for kernel in built_in if kernel.tiling), "reference")
