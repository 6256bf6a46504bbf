"""The known case classes and their kernels. The built-in ones are loaded on first use."""

import dataclasses
import importlib
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perfkit.core.kernel import DEVICE_KINDS, Kernel
from perfkit.core.rules import Arguments
from perfkit.core.variant import Variant
from perfkit.errors import ContractError, Unavailable, as_list, format_choices, require_among
from perfkit.files import expanded

if TYPE_CHECKING:
    from perfkit.core.case import Case

CASE_TYPES: dict[str, "type[Case]"] = {}
"""By class name. A class that is defined again, as in a notebook, replaces the earlier one."""
KERNELS: list[tuple[str, Kernel]] = []
"""Each kernel, after the full name of its case class. It stays registered if the class is defined again."""

_OPERATORS = "perfkit.operators"
_loading = threading.RLock()
_is_loaded = False


def load_built_ins() -> None:
    """Run `register_operator()` in each folder of `operators/`, once."""
    global _is_loaded
    with _loading:
        if _is_loaded:
            return
        files = sorted((Path(__file__).parents[1] / "operators").glob("*/registration.py"))
        modules = [importlib.import_module(f"{_OPERATORS}.{file.parent.name}.registration") for file in files]
        _is_loaded = True
        for module in modules:
            module.register_operator()
        KERNELS[:] = [(owner, dataclasses.replace(kernel, built_in=True)) for owner, kernel in KERNELS]


def is_built_in(case_type: type) -> bool:
    return case_type.__module__.startswith(f"{_OPERATORS}.")


def is_users(case_type: type) -> bool:
    """Return whether a class is a user's operator, and not a built-in one or a subclass of one."""
    return not any(map(is_built_in, case_type.__mro__))


def add_case_type(case_type: "type[Case]") -> None:
    """Every subclass of `Case` comes here when it is defined."""
    if not case_type.__module__.startswith("perfkit."):
        for built_in in built_in_case_types():
            names = (built_in.__name__, *(operator.name for operator in built_in.operators))
            if simple_name(case_type.__name__) in map(simple_name, names):
                reason = (
                    f"expected a name that no built-in operator has, and this is pk.{built_in.__name__}'s"
                )
                raise ContractError("operator", "name", case_type.__name__, reason)
    elif not is_built_in(case_type):
        return
    CASE_TYPES[case_type.__name__] = case_type


def simple_name(name: str) -> str:
    return name.lower().replace("_", "")


def case_types() -> "dict[str, type[Case]]":
    """Return the built-in case classes and then the user's, by name."""
    built_in = {case_type.__name__: case_type for case_type in built_in_case_types()}
    return built_in | CASE_TYPES


def built_in_case_types() -> "list[type[Case]]":
    load_built_ins()
    return [CASE_TYPES[name] for name in sorted(CASE_TYPES) if is_built_in(CASE_TYPES[name])]


def register(
    case_type: "type[Case]",
    name: str,
    function: Callable[..., Any],
    tiling: type | None = None,
    *,
    devices: str | Iterable[str] = DEVICE_KINDS,
    scratch_bytes: Callable[[Any, Any], int] | None = None,
    flops: Callable[[Any], float] | None = None,
    require_build: Callable[[Variant, Arguments], None] | None = None,
    builder: Callable[[Any, Path], Any] | None = None,
    sources: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
    prepare: Callable[..., Arguments] | None = None,
) -> Variant:
    """Add a variant under a name, and return it. Registering the name again replaces it.

    Args:
        case_type: The case class, such as `pk.Polar` or one from `pk.operator`.
        name: The variant's name.
        function: It takes `case.inputs()` by keyword.
        tiling: A dataclass whose fields have defaults. `function` then gets an instance as `tiling=`. Unset,
            the function's other keyword arguments are the tiling.
        devices: The kinds of device that it runs on. One name may have another function on other devices.
        scratch_bytes: The memory that a call needs beside its inputs and outputs, from `(case, tiling)`. A
            sweep skips a call that would not fit.
        flops: The work that a call does, from the case, if it is more than `case.flops`. A sweep skips a call
            that would take too long.
        require_build: Gets `(variant, inputs)`, and raises unless the variant's `build` is what will run.
        builder: For a kernel that is built for each tiling. It gets `(tiling, folder)`, writes into the
            folder, and may return environment variables for the run. `function` can take `built=folder`.
        sources: The files and folders that the builder reads. If one changes, the kernel is built again.
        prepare: For work that is not timed, such as a metadata call. It takes the inputs by keyword, and
            returns more keywords for `function`. It runs once for a case, and again when the result check
            changes the lengths. It may depend only on shapes and lengths, since the other values change too.
    """
    load_built_ins()
    if not (
        isinstance(case_type, type) and hasattr(case_type, "make_inputs") and case_type.__name__ in CASE_TYPES
    ):
        reason = (
            f"expected a class from pk.operator, a subclass of pk.Case, or {format_choices(case_types())}"
        )
        raise ContractError("register", "case_type", case_type, reason)
    if not isinstance(name, str):
        raise ContractError("register", "name", name, "expected text, and then the function")
    variant, devices = Variant(name), tuple(as_list(devices))
    if not callable(function):
        raise ContractError("register", "function", function, "expected something callable")
    if prepare is not None and not callable(prepare):
        raise ContractError("register", "prepare", prepare, "expected a function of the case's inputs")
    if tiling is not None and not (isinstance(tiling, type) and dataclasses.is_dataclass(tiling)):
        raise ContractError("register", "tiling", tiling, "expected a dataclass whose fields have defaults")
    for device in devices or [None]:
        require_among("register", "devices", device, DEVICE_KINDS)
    _require_free_name("register", "name", case_type, name, function)
    paths = _checked_sources(builder, sources, tiling)
    owner = _full_name(case_type)
    KERNELS[:] = [
        (other, kernel)
        for other, kernel in KERNELS
        if (other, kernel.name) != (owner, name) or set(kernel.devices).isdisjoint(devices)
    ]
    added = Kernel(
        name, function, tiling, devices, scratch_bytes, flops, require_build, builder, paths, prepare
    )
    KERNELS.append((owner, added))
    return variant


def _checked_sources(builder: object, sources: Any, tiling: type | None) -> tuple[Path, ...]:
    listed = [] if sources is None else as_list(sources)
    if (builder is not None or listed) and not callable(builder):
        raise ContractError("register", "builder", builder, "expected a function of (tiling, folder)")
    if builder and hasattr(tiling, "resolved"):
        reason = "expected a class without `resolved`, since one build serves every shape"
        raise ContractError("register", "tiling", tiling, reason)
    for source in listed:
        if not (isinstance(source, str | os.PathLike) and source and expanded(source).exists()):
            reason = f"expected a file or a folder that exists. A relative path starts at {Path.cwd()}"
            raise ContractError("register", "sources", source, reason)
    return tuple(expanded(source).absolute() for source in listed)


def kernels_of(case: "Case | type[Case]", device_kind: str | None = None) -> list[Kernel]:
    """Return the kernels of a case or its class, on one kind of device or on any."""
    load_built_ins()
    case_type = case if isinstance(case, type) else type(case)
    owners = set(map(_full_name, case_type.__mro__))
    kernels = [kernel for owner, kernel in KERNELS if owner in owners]
    if _has_reference(case_type):
        kernels = [
            Kernel("reference", case.reference),
            *(kernel for kernel in kernels if kernel.name != "reference"),
        ]
    return [kernel for kernel in kernels if device_kind in (None, *kernel.devices)]


def find_kernel(case: "Case | type[Case]", name: str, device_kind: str, op: str) -> Kernel:
    """Return the kernel that is registered under `name`."""
    available = {kernel.name: kernel for kernel in kernels_of(case, device_kind)}
    if name in available:
        return available[name]
    reason = (
        f"expected {format_choices(available) if available else 'a function'} on {device_kind}, got {name!r}"
    )
    if elsewhere := [kind for kernel in kernels_of(case) if kernel.name == name for kind in kernel.devices]:
        reason += f", which runs only on {', '.join(elsewhere)}"
    raise ContractError(op, "variant", name, reason)


def kernel_for(case: "Case | type[Case]", variant: Variant, device_kind: str, op: str) -> Kernel:
    """Return the kernel that runs a variant: its function, or else the one registered under its name."""
    if variant.function is None:
        kernel = find_kernel(case, variant.name, device_kind, op)
        if variant.tiling and kernel.built_in and not kernel.tiling:
            _refuse_other_devices_fields(case, variant, device_kind, op)
        return kernel
    _require_free_name(
        op, "variant", case if isinstance(case, type) else type(case), variant.name, variant.function
    )
    return Kernel(variant.name, variant.function)


def _refuse_other_devices_fields(
    case: "Case | type[Case]", variant: Variant, device_kind: str, op: str
) -> None:
    for kernel in kernels_of(case):
        for field in kernel.fields() if kernel.name == variant.name else ():
            if field.name in variant.tiling:
                reason = (
                    f"{variant.name!r} has it only on {', '.join(kernel.devices)}, and not on {device_kind}"
                )
                raise Unavailable(op, field.name, variant.tiling[field.name], reason)


def _require_free_name(op: str, argument: str, case_type: "type[Case]", name: str, function: object) -> None:
    """A row called `vendor` or `reference` must be of that kernel, and of no other."""
    for kernel in kernels_of(case_type):
        is_reserved = kernel.built_in or (name == "reference" and _has_reference(case_type))
        if kernel.name == name and is_reserved and (kernel.built_in or kernel.function is not function):
            raise ContractError(op, argument, name, "expected a name that no built-in variant has")


def _has_reference(case_type: type) -> bool:
    """Return whether a class overrides `Case.reference`."""
    return sum("reference" in vars(base) for base in case_type.__mro__) > 1


def _full_name(case_type: type) -> str:
    return f"{case_type.__module__}.{case_type.__qualname__}"
