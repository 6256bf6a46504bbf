"""What every function of `pk.ops` does: check the contract, choose a kernel, and call it.

That takes longer than a small kernel, so it is remembered for the next call that has the same signature.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from perfkit.builds.builds import Builds
from perfkit.core import registry
from perfkit.core.case import Case
from perfkit.core.kernel import Kernel
from perfkit.core.registry import kernel_for, kernels_of
from perfkit.core.rules import Arguments, Operator
from perfkit.core.variant import Variant, as_variant
from perfkit.errors import ContractError

MAX_REMEMBERED = 256
_PLAIN_TYPES = frozenset((bool, int, float, str, torch.dtype))


@dataclass(frozen=True, slots=True)
class _Prepared:
    """All that follows from a call's signature. It holds no tensor."""

    function: Callable[..., Any]
    defaults: Arguments
    """The kernel's arguments that the call does not give."""
    left_out: tuple[str, ...]
    """The call's arguments that the kernel does not get."""
    checks_contents: bool
    autocast_kind: str | None
    may_record_gradients: bool
    registered: list[tuple[str, Kernel]]


_remembered: dict[Hashable, _Prepared] = {}


class _NoSignature(Exception):
    """A value may change, or differ from an equal one, in ways that a signature does not show."""


def call_operator(
    case_type: type[Case],
    operator: Operator,
    variant: str | Variant | None,
    soc: str | None,
    check_contents: bool,
    **arguments: Any,
) -> Any:
    try:
        values = _signature((variant, soc, check_contents, *arguments.values()))
        key = (case_type, operator, torch.get_num_threads(), values, *arguments)
    # A tensor that is not dense raises when it is asked for its shape or strides.
    except (_NoSignature, RuntimeError):
        key = None
    prepared = _remembered.get(key)
    if prepared is None or prepared.registered != registry.KERNELS:
        prepared = _prepare(case_type, operator, variant, soc, check_contents, arguments, key)
    elif prepared.checks_contents:
        operator.passed_rules(arguments, soc, check_contents)

    for name in prepared.left_out:
        del arguments[name]
    if prepared.defaults:
        arguments |= prepared.defaults
    # Autocast would run the float32 products in 16 bits. Switching it off costs time, so check first.
    kind = prepared.autocast_kind
    if kind and torch.is_autocast_enabled(kind):
        with torch.no_grad(), torch.autocast(kind, enabled=False):
            return prepared.function(**arguments)
    if prepared.may_record_gradients:
        with torch.no_grad():
            return prepared.function(**arguments)
    return prepared.function(**arguments)


def _signature(values: list[Any] | tuple[Any, ...]) -> tuple[Hashable, ...]:
    """Describe values without the contents of tensors. Types are included, since True equals 1."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if value is None:
            parts.append(None)
        elif kind is Tensor or kind is torch.nn.Parameter:
            parts.append((value.shape, value.stride(), value.dtype, value.device, value.requires_grad))
        elif kind in _PLAIN_TYPES:
            parts.append((kind, value))
        elif kind is list or kind is tuple:
            parts.append((kind, _signature(value)))
        elif kind is Variant and value.function is None:
            parts.append((value, _signature(tuple(value.tiling.values()))))
        else:
            raise _NoSignature
    return tuple(parts)


def _prepare(
    case_type: type[Case],
    operator: Operator,
    variant: str | Variant | None,
    soc: str | None,
    check_contents: bool,
    given: Arguments,
    key: Hashable,
) -> _Prepared:
    """Check a call and choose its kernel. Remember the result under `key`, unless that is None."""
    rules = operator.passed_rules(given, soc, check_contents)
    arguments = operator.for_kernel(rules.arguments)
    device_kind = arguments[operator.required[0]].device.type
    registry.load_built_ins()
    registered = list(registry.KERNELS)
    kernel, variant = _choose(case_type, operator, variant, device_kind)

    def launch_again(**arguments: Any) -> Any:
        return kernel.launch(variant, operator.name, arguments).function(**arguments)

    is_fixed = kernel.has_fixed_launch(variant)
    has_gradients = any(isinstance(value, Tensor) and value.requires_grad for value in arguments.values())
    prepared = _Prepared(
        function=kernel.launch(variant, operator.name, arguments).function if is_fixed else launch_again,
        defaults={name: value for name, value in arguments.items() if given.get(name) is not value},
        left_out=tuple(name for name in given if name not in arguments),
        checks_contents=rules.has_read_contents,
        autocast_kind=device_kind if torch.amp.is_autocast_available(device_kind) else None,
        # A user's kernel may have parameters of its own.
        may_record_gradients=has_gradients or not kernel.built_in,
        registered=registered,
    )
    # A builder runs again when its sources change. A renamed argument is among the defaults, with its values.
    is_renamed = any(rules.arguments.get(name) is not value for name, value in given.items())
    if key is not None and not kernel.builder and not is_renamed:
        if len(_remembered) >= MAX_REMEMBERED:
            _remembered.clear()
        _remembered[key] = prepared
    return prepared


def _choose(
    case_type: type[Case], operator: Operator, variant: str | Variant | None, device_kind: str
) -> tuple[Kernel, Variant]:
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
    return kernel, variant


def _default_variant(case_type: type[Case], device_kind: str) -> str:
    """Return the vendor's kernel on an NPU, and elsewhere the first built-in kernel that has a tiling."""
    if device_kind == "npu":
        return "vendor"
    built_in = [kernel for kernel in kernels_of(case_type, device_kind) if kernel.built_in]
    return next((kernel.name for kernel in built_in if kernel.tiling), "reference")
