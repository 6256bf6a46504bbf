"""The implementations of each case, and the step from a variant to something callable."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from perfkit.devices import DEVICE_KINDS
from perfkit.errors import ContractError, spell
from perfkit.kernels.variant import Variant, build_tiling
from perfkit.kernels.vendor import require_build
from perfkit.specs import CASE_TYPES, Case
from perfkit.specs.rules import Arguments


class Launch(NamedTuple):
    """A function of a case's inputs, and the tiling that it runs with."""

    function: Callable[..., Any]
    tiling: dict[str, Any]


@dataclass(frozen=True)
class Kernel:
    """One implementation. `flops` and `scratch_bytes` let a sweep refuse a call before making it."""

    case_type: type[Case]
    name: str
    function: Callable[..., Any]
    tiling: type | None = None
    devices: tuple[str, ...] = DEVICE_KINDS
    scratch_bytes: Callable[[Any, Any], int] = lambda case, tiling: 0
    flops: Callable[[Any], int] = lambda case: case.flops
    built_in: bool = True

    def launch(self, variant: Variant, op: str, arguments: Arguments) -> Launch:
        if variant.build:
            require_build(variant, op, arguments)
        tiling = build_tiling(self.tiling, variant, op)
        if tiling is None:
            return Launch(self.function, {})
        if hasattr(tiling, "resolved"):
            tiling = tiling.resolved(arguments)
        # A built-in field that is still unset is one that this device does not have.
        fields = dataclasses.asdict(tiling).items()
        used = {name: value for name, value in fields if value is not None or not self.built_in}
        return Launch(partial(self.function, tiling=tiling), used)

    def at_default_tiling(self, **arguments: Any) -> Any:
        return self.launch(Variant(self.name), self.name, arguments).function(**arguments)


KERNELS: list[Kernel] = []


def register(
    case_type: type[Case], name: str, function: Callable[..., Any], tiling: type | None = None
) -> Variant:
    """Add a variant. `function` takes `case.inputs()` by keyword, and `tiling=` if a dataclass is given.

    Registering a name again replaces it, so a notebook cell can be edited and run again.
    """
    if case_type not in CASE_TYPES.values():
        known = ", ".join(dict.fromkeys(f"pk.{known.__name__}" for known in CASE_TYPES.values()))
        raise ContractError("register", "case_type", case_type, f"expected one of the classes {known}")
    variant = Variant(name)
    if not callable(function):
        raise ContractError("register", "function", function, "expected something callable")
    if tiling is not None and not (isinstance(tiling, type) and dataclasses.is_dataclass(tiling)):
        raise ContractError("register", "tiling", tiling, "expected a dataclass whose fields have defaults")
    for earlier in kernels_of(case_type):
        if earlier.name == name and earlier.built_in:
            raise ContractError("register", "name", name, "expected a name that no built-in variant has")
        if earlier.name == name:
            KERNELS.remove(earlier)
    KERNELS.append(Kernel(case_type, name, function, tiling, built_in=False))
    return variant


def kernels_of(case_type: type[Case], device_kind: str | None = None) -> list[Kernel]:
    return [
        kernel
        for kernel in KERNELS
        if issubclass(case_type, kernel.case_type) and device_kind in (None, *kernel.devices)
    ]


def find_kernel(case_type: type[Case], name: str, device_kind: str, op: str) -> Kernel:
    available = {kernel.name: kernel for kernel in kernels_of(case_type, device_kind)}
    if name in available:
        return available[name]
    reason = f"expected {spell(available)} on {device_kind}, got {name!r}"
    if elsewhere := [
        kind for kernel in kernels_of(case_type) if kernel.name == name for kind in kernel.devices
    ]:
        reason += f", which runs only on {', '.join(elsewhere)}"
    raise ContractError(op, "variant", name, reason)
