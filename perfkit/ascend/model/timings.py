"""The vendor's timings in a results table or a profile, as rows that the model can be fitted to."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import median
from typing import Any

import pandas as pd

from perfkit import chips
from perfkit.ascend.model.costs import TIMERS
from perfkit.ascend.model.fitting import Timing
from perfkit.ascend.model.plan import PLANNERS, plan, vendor_variant
from perfkit.chips import Chip
from perfkit.core.results import Status, provenance, require_columns
from perfkit.core.text import case_from_text
from perfkit.core.variant import Variant
from perfkit.errors import ContractError, as_list, is_real, require_among
from perfkit.operators.polar.case import Polar
from perfkit.profiles.cases import GivenLengths, cases_of
from perfkit.profiles.profile import Profile
from perfkit.profiles.summary import launches

OP = "calibrate"
_CASE_TYPES = {kind.__name__: kind for kind in PLANNERS}
_KERNEL_TYPES = [op.kernel_type.lower() for kind in PLANNERS for op in kind.operators]
# The default label of a vendor variant. A package of unknown build could be either of polar's.
_VENDOR_LABEL = r"vendor(\((build='(?P<build>simd|simt)')?(, )?(?P<env>env=<\w+>)?\))?"


def timings_of_results(
    results: pd.DataFrame, soc: str | Chip | None, variants: Iterable[Variant] | None
) -> list[Timing]:
    require_columns(
        OP, results, ("case", "variant", "status", "time_us", "origin", "device", "chip", "timer")
    )
    known = {variant.label: variant for variant in variants or _vendor_variants(results["variant"].unique())}
    is_vendors = results["variant"].isin(known)
    is_modelled = results["case"].astype(str).str.startswith(tuple(f"{name}(" for name in _CASE_TYPES))
    rows = results[is_vendors & is_modelled & (results["status"] == Status.OK)]
    if rows.empty:
        labels = list(results["variant"].unique())
        reason = (
            "expected timed rows of the variant 'vendor'; variants= names those with a label of their own"
        )
        raise ContractError(OP, "measurements", labels, reason)
    off_chip = rows[(rows["origin"] == "predicted") | ~rows["device"].astype(str).str.startswith("npu")]
    if len(off_chip):
        reason = "expected times measured on an NPU, since no others say how the chip behaves"
        raise ContractError(OP, "measurements", provenance(off_chip[["origin", "device"]]), reason)
    if soc is not None and rows["chip"].nunique() > 1:
        raise ContractError(OP, "soc", soc, f"expected None for rows of {', '.join(rows['chip'].unique())}")
    named = chips.chip(soc, OP) if soc is not None else None
    for own in chips.known_chips():
        if named and named.name != own.name and (rows["chip"] == own.name).any():
            raise ContractError(
                OP, "soc", named.name, f"expected {own.name}, on which the rows were measured"
            )
    times_us = defaultdict(list)
    for row in rows.itertuples():
        require_among(OP, "timer", row.timer, TIMERS)
        times_us[row.case, row.variant, named or row.chip, row.timer].append(_checked_time(row.time_us))
    return [
        Timing(plan(case_from_text(case, OP), known[label], chip), timer, median(own))
        for (case, label, chip, timer), own in times_us.items()
    ]


def timings_of_profile(
    profile: Profile,
    soc: str | Chip | None,
    variants: Iterable[Variant] | None,
    kv_len: GivenLengths,
    q_len: GivenLengths,
) -> list[Timing]:
    if soc is None:
        raise ContractError(OP, "soc", soc, "expected the chip's full name, which a profile does not hold")
    polar_variant, *others = variants or [Variant("vendor")]
    if others:
        raise ContractError(OP, "variants", others, "expected one variant, the build that the profile ran")
    kernels = launches(profile.kernels)
    if (kernels["origin"] != "profile").any():
        raise ContractError(OP, "measurements", profile, "expected a real capture, not a synthetic example")
    kernels = kernels[kernels["type"].str.lower().isin(_KERNEL_TYPES) & (kernels["duration_us"] > 0)]
    kernels, timings = kernels.dropna(subset=["input_shapes", "input_dtypes"]), []
    for _, alike in kernels.groupby(["type", "input_shapes", "input_dtypes", "output_shapes"], dropna=False):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A profile has no sequence lengths")
            (case,) = cases_of(alike, kv_len, q_len)
        if assumed := re.search(r"assumed (\w+)", case.name):
            reason = f"expected the real lengths of {case.name}, since a profile has only the padded shapes"
            raise ContractError(OP, assumed[1], None, reason)
        variant = polar_variant if isinstance(case, Polar) else "vendor"
        timings.append(Timing(plan(case, variant, soc), "kernel", float(alike["duration_us"].median())))
    if not timings:
        reason = "expected launches of polar, an indexer or sparse attention, with their shapes (Level1)"
        raise ContractError(OP, "measurements", profile, reason)
    return timings


def runnable_variants(variants: Any) -> list[Variant] | None:
    if variants is None:
        return None
    listed = [vendor_variant(variant, OP) for variant in as_list(variants)]
    for variant in listed:
        if variant.tiling:
            raise ContractError(OP, "variants", variant, "expected no tiling fields: no board can run them")
    return listed


def _vendor_variants(labels: Iterable[object]) -> Iterator[Variant]:
    for found in filter(None, (re.fullmatch(_VENDOR_LABEL, str(label)) for label in labels)):
        if found["env"] and not found["build"]:
            reason = "expected a build for an operator package of your own; name what to fit in variants="
            raise ContractError(OP, "measurements", found[0], reason)
        yield Variant("vendor", build=found["build"], label=found[0])


def _checked_time(time_us: Any) -> float:
    if not (is_real(time_us) and 0 < time_us < math.inf):
        raise ContractError(OP, "time_us", time_us, "expected a time above 0 in every row whose status is ok")
    return float(time_us)
