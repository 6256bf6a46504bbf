"""What a sweep is asked to measure, checked before anything runs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from perfkit.builds.builds import Builds
from perfkit.core.case import Case
from perfkit.core.registry import kernel_for, kernels_of
from perfkit.core.tiling import require_fields
from perfkit.core.variant import Variant, as_variant
from perfkit.devices import find_device
from perfkit.errors import ContractError, as_list, format_choices, require_among
from perfkit.plain import plain
from perfkit.workers.cluster import PREFIX, cluster_launchers
from perfkit.workers.handle import InProcess, Launcher
from perfkit.workers.process import LocalLauncher

Tags = Mapping[str, Any] | Sequence[str] | None


def checked_launchers(device: Any, isolate: bool, op: str = "sweep") -> list[Launcher]:
    require_among(op, "isolate", isolate, (True, False))
    launchers: dict[object, Launcher] = {}
    for given in as_list(device):
        if isinstance(given, Launcher):
            launchers[given] = given
        elif str(given).startswith(PREFIX):
            launchers |= {
                (given, number): remote for number, remote in enumerate(cluster_launchers(given, op))
            }
        else:
            name = find_device(given, op).name
            launchers[name] = LocalLauncher(name) if isolate else InProcess(name)
    if not launchers:
        raise ContractError(op, "device", device, "expected at least one device, or None for the best")
    if not isolate and [type(launcher) for launcher in launchers.values()] != [InProcess]:
        raise ContractError(op, "isolate", isolate, "isolate=False supports one local device only")
    return list(launchers.values())


def checked_tags(tags: Any, op: str) -> Any:
    """Return tags as a row holds them: a dict, text, or a tuple of texts."""
    if tags is None:
        return {}
    if isinstance(tags, Mapping):
        is_valid = all(
            isinstance(name, str) and isinstance(plain(value), str | int | float)
            for name, value in tags.items()
        )
    else:
        is_valid = isinstance(tags, str | list | tuple) and all(isinstance(tag, str) for tag in tags)
    if not is_valid:
        raise ContractError(
            op, "tags", tags, "expected text, or a dict of text and numbers such as {'commit': 'a1b2c3d'}"
        )
    return plain(tags)


def checked_cases(cases: Case | Iterable[Case], op: str = "sweep") -> list[Case]:
    listed = as_list(cases)
    for case in listed:
        if not isinstance(case, Case):
            reason = "expected cases, such as pk.grid or pk.read_cases returns"
            if isinstance(case, type) and issubclass(case, Case):
                reason = f"expected a case, and this is its class: call it, as in {case.__name__}(...)"
            raise ContractError(op, "cases", case, reason)
    return list(dict.fromkeys(listed))


def checked_variants(variants: Any, cases: Sequence[Case], op: str = "sweep") -> list[Variant]:
    """Return the variants. A mistyped name or field raises now, before anything is measured."""
    listed = [
        as_variant(variant, op) for variant in ([variants] if callable(variants) else as_list(variants))
    ]
    if not listed:
        raise ContractError(op, "variants", listed, "expected at least one variant, or None for all")
    labels = [variant.label for variant in listed]
    examples = list({type(case): case for case in cases}.values())
    registered = [kernel for case in examples for kernel in kernels_of(case)]
    for variant in listed if cases else ():
        if labels.count(variant.label) > 1:
            reason = "expected each label once; pk.Variant(name_or_function, label=...) tells two apart"
            raise ContractError(op, "variants", variant.label, reason)
        if variant.function is None:
            kernels = [kernel for kernel in registered if kernel.name == variant.name]
        else:
            kernels = [kernel_for(case, variant, "cpu", case.op) for case in examples]
        if not kernels:
            names = dict.fromkeys(kernel.name for kernel in registered)
            choices = f"{format_choices(names)}, or " if names else ""
            reason = f"expected {choices}the function itself, got {variant.name!r}"
            raise ContractError(cases[0].op, "variant", variant.name, reason)
        fields = [field for kernel in kernels for field in kernel.fields(variant.tiling)]
        require_fields(fields, variant, cases[0].op)
    return listed


def interleaved_groups(cases: Sequence[Case], interleave: bool | str | Sequence[str]) -> list[list[Case]]:
    if not cases:
        return []
    if isinstance(interleave, bool):
        return [list(cases)] if interleave else [[case] for case in cases]
    varying = as_list(interleave)
    groups: dict[object, list[Case]] = {}
    for name in varying:
        require_among("sweep", "interleave", name, {field: None for case in cases for field in case.fields()})
    for case in cases:
        fixed = (value for name, value in case.fields().items() if name not in varying)
        groups.setdefault((type(case), *fixed), []).append(case)
    return list(groups.values())


def variants_to_run(
    cases: Sequence[Case], chosen: Sequence[Variant], device_kind: str, builds: Builds, op: str = "sweep"
) -> dict[type[Case], list[Variant]]:
    """Return the variants of each case class, with their builds. If none are chosen, all that it has."""
    examples = {type(case): case for case in cases}
    return {
        case_type: builds.of(case, chosen or variants_on(case, device_kind, op), device_kind)
        for case_type, case in examples.items()
    }


def variants_on(case: Case, device_kind: str, op: str = "sweep") -> list[Variant]:
    """Return every variant that the case has on this kind of device."""
    if not (kernels := kernels_of(case, device_kind)):
        reason = f"expected a case with a variant on {device_kind}; pass functions, or use pk.register"
        raise ContractError(op, "cases", case, reason)
    return [Variant(kernel.name) for kernel in kernels]
