"""What a sweep is asked to measure, checked before anything runs."""

from collections.abc import Iterable, Sequence
from typing import Any

from perfkit.devices import find_device
from perfkit.errors import ContractError, as_list, require_among
from perfkit.kernels import Variant, kernels_of
from perfkit.kernels.variant import as_variant, require_fields
from perfkit.specs import Case
from perfkit.workers.cluster import PREFIX, cluster_sites
from perfkit.workers.processes import processes_on
from perfkit.workers.sites import InProcess, Site


def checked_sites(device: Any, isolate: bool, op: str = "sweep") -> list[Site]:
    require_among(op, "isolate", isolate, (True, False))
    sites: dict[object, Site] = {}
    for one in as_list(device):
        if isinstance(one, Site):
            sites[one] = one
        elif str(one).startswith(PREFIX):
            sites |= {(one, number): site for number, site in enumerate(cluster_sites(one, op))}
        else:
            name = find_device(one, op).name
            sites[name] = processes_on(name) if isolate else InProcess(name)
    if not sites:
        raise ContractError(op, "device", device, "expected at least one device, or None for the best")
    if not isolate and [type(site) for site in sites.values()] != [InProcess]:
        raise ContractError(op, "isolate", isolate, "expected True, since only workers can use these devices")
    return list(sites.values())


def checked_cases(cases: Case | Iterable[Case], op: str = "sweep") -> list[Case]:
    listed = as_list(cases)
    for case in listed:
        if not isinstance(case, Case):
            raise ContractError(op, "cases", case, "expected cases, such as pk.grid or pk.read_cases returns")
    return list(dict.fromkeys(listed))


def checked_variants(variants: Any, cases: Sequence[Case]) -> list[Variant]:
    """A mistyped name or field would spoil every row, so it raises before any is measured."""
    listed = [as_variant(variant, "sweep") for variant in as_list(variants)]
    if not listed:
        raise ContractError("sweep", "variants", listed, "expected at least one variant, or None for all")
    labels = [variant.label for variant in listed]
    kernels = [kernel for case_type in dict.fromkeys(map(type, cases)) for kernel in kernels_of(case_type)]
    for variant in listed if cases else ():
        if labels.count(variant.label) > 1:
            reason = "expected each label once; Variant(..., label=...) tells two apart"
            raise ContractError("sweep", "variants", variant.label, reason)
        require_among(cases[0].op, "variant", variant.name, dict.fromkeys(kernel.name for kernel in kernels))
        require_fields(
            [kernel.tiling for kernel in kernels if kernel.name == variant.name], variant, cases[0].op
        )
    return listed


def interleaved_groups(cases: Sequence[Case], interleave: bool | str | Sequence[str]) -> list[list[Case]]:
    if isinstance(interleave, bool):
        return [list(cases)] if interleave else [[case] for case in cases]
    varying, groups = as_list(interleave), dict[object, list[Case]]()
    for name in varying if cases else ():
        require_among("sweep", "interleave", name, {field: None for case in cases for field in case.fields()})
    for case in cases:
        fixed = (value for name, value in case.fields().items() if name not in varying)
        groups.setdefault((type(case), *fixed), []).append(case)
    return list(groups.values())
