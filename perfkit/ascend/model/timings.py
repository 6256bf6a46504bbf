"""The vendor's timings in a results table or a profile, as rows that the model can be fitted to."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from statistics import median
from typing import Any

import pandas as pd

from perfkit import chips
from perfkit.ascend.model.costs import TIMERS, VendorModel, vendor_models, why_no_model
from perfkit.ascend.model.fitting import Timing
from perfkit.ascend.model.plan import plan, vendor_variant
from perfkit.chips import Chip
from perfkit.core.built_in import built_ins
from perfkit.core.case import Case
from perfkit.core.case_data import case_data_of
from perfkit.core.results import Status, provenance, require_columns
from perfkit.core.variant import BUILDS, Variant
from perfkit.errors import ContractError, Refused, as_list, is_real, require_among
from perfkit.profiles.cases import GivenLengths, GivenRatio, built_in_launches
from perfkit.profiles.profile import Profile
from perfkit.profiles.summary import launches

OP = "calibrate"
# The default label of a vendor variant.
_VENDOR_LABEL = (
    rf"vendor(\((build='(?P<build>{'|'.join(BUILDS)})')?(, )?"
    r"(cores=(?P<cores>\d+))?(, )?(?P<env>env=<\w+>)?\))?"
)


def timings_of_results(
    results: pd.DataFrame, soc: str | Chip | None, variants: Iterable[Variant] | None
) -> list[Timing]:
    """Return the median time of each case, vendor variant, chip and timer in a results table."""
    require_columns(
        OP, results, ("case", "variant", "status", "time_us", "origin", "device", "chip", "timer")
    )
    rows = _modelled_rows(results[results["status"] == Status.OK])
    by_label = {variant.label: variant for variant in variants or _vendor_variants(rows["variant"].unique())}
    rows = rows[rows["variant"].isin(by_label)]
    if rows.empty:
        reason = "expected timed rows of the variant 'vendor'; if you gave it another label, use variants="
        raise ContractError(OP, "measurements", list(results["variant"].unique()), reason)
    off_chip = rows[(rows["origin"] == "predicted") | ~rows["device"].astype(str).str.startswith("npu")]
    if len(off_chip):
        reason = "expected times measured on an NPU, since other times say nothing about the chip"
        raise ContractError(OP, "measurements", provenance(off_chip[["origin", "device"]]), reason)
    given_chip = None if soc is None else _checked_chip(soc, rows["chip"])
    times_us = defaultdict(list)
    for row in rows.to_dict("records"):
        require_among(OP, "timer", row["timer"], TIMERS)
        # The text keeps apart two cases that have equal sizes and were made from different tensors.
        key = row["case"], case_data_of(row, OP).build(OP), row["variant"], row["chip"], _timer_of(row)
        times_us[key].append(_checked_time(row["time_us"]))
    timings = []
    for (_, case, label, chip, timer), repeats_us in times_us.items():
        variant, soc = by_label[label], given_chip or chip
        # A plan without a tiling cannot follow a core limit.
        if not variant.tiling or plan(case, variant.with_tiling(cores=None), soc).tiling:
            timings.append(Timing(plan(case, variant, soc), timer, median(repeats_us)))
    return timings


def _timer_of(row: Mapping[Any, Any]) -> str:
    """Return the model's timer for a row.

    A sweep's events leave out the launch, as a graph's do. Those of the versions that recorded no
    `end_to_end_us` included it.
    """
    return "graph" if row["timer"] == "event" and pd.notna(row.get("end_to_end_us")) else str(row["timer"])


def timings_of_profile(
    profile: Profile,
    soc: str | Chip | None,
    variants: Iterable[Variant] | None,
    kv_len: GivenLengths,
    q_len: GivenLengths,
    ratio: GivenRatio,
) -> list[Timing]:
    """Return the median time of each modelled kernel and shape in a profile."""
    if soc is None:
        raise ContractError(OP, "soc", soc, "expected the chip's full name, which a profile does not record")
    given_variant, *others = variants or [Variant("vendor")]
    if others:
        raise ContractError(OP, "variants", others, "expected one variant, the build that the profile ran")
    kernels = launches(profile.kernels)
    if (kernels["origin"] != "profile").any():
        raise ContractError(OP, "measurements", profile, "expected a real capture, not a synthetic example")
    models = _fitted_models()
    timings = []
    for case, assumed, rows in built_in_launches(kernels[kernels["duration_us"] > 0], kv_len, q_len, ratio):
        if type(case) not in models:
            continue
        if assumed:
            reason = f"expected the real lengths of {case.name}, since a profile has only the padded shapes"
            raise ContractError(OP, assumed[0], None, reason)
        variant = given_variant if models[type(case)].builds else Variant("vendor", **given_variant.tiling)
        timings.append(Timing(plan(case, variant, soc), "kernel", float(rows["duration_us"].median())))
    if not timings:
        readable = [built_in.case_type for built_in in built_ins() if built_in.read_launch]
        types = [operator.kernel_type for kind in models if kind in readable for operator in kind.operators]
        reason = f"expected launches with their shapes (Level1), of any of {', '.join(types)}"
        raise ContractError(OP, "measurements", profile, reason)
    return timings


def runnable_variants(variants: Any) -> list[Variant] | None:
    """Return `calibrate`'s argument as a list of vendor variants that can be run, or None."""
    if variants is None:
        return None
    variants = [vendor_variant(variant, OP) for variant in as_list(variants)]
    for variant in variants:
        if variant.tiling.keys() - {"cores"}:
            reason = (
                "expected no tiling fields but cores, since the vendor's kernel cannot be run with others"
            )
            raise ContractError(OP, "variants", variant, reason)
    return variants


def _fitted_models() -> dict[type[Case], VendorModel]:
    return {case_type: model for case_type, model in vendor_models().items() if not model.is_chain}


def _modelled_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Leave out the rows of operators that have no model. Raises `Refused` if that is all of them."""
    type_names = [case_data_of(row, OP).type_name for row in rows.to_dict("records")]
    modelled_names = {case_type.__name__ for case_type in _fitted_models()}
    if type_names and modelled_names.isdisjoint(type_names):
        raise Refused(OP, f"there is nothing to fit. {why_no_model(type_names[0])}")
    return rows.loc[[name in modelled_names for name in type_names]]


def _checked_chip(soc: str | Chip, row_chips: pd.Series) -> Chip:
    """Return the chip that `soc` names, unless the rows say that they were measured on another."""
    if row_chips.nunique() > 1:
        raise ContractError(OP, "soc", soc, f"expected None for rows of {', '.join(row_chips.unique())}")
    chip = chips.chip(soc, OP)
    for other in chips.known_chips():
        if other.name != chip.name and (row_chips == other.name).any():
            reason = f"expected {other.name}, on which the rows were measured"
            raise ContractError(OP, "soc", chip.name, reason)
    return chip


def _vendor_variants(labels: Iterable[object]) -> Iterator[Variant]:
    for label in map(str, labels):
        if label in (f"upstream_{build}" for build in BUILDS):
            yield Variant("vendor", build=label.removeprefix("upstream_"), label=label)
        elif match := re.fullmatch(_VENDOR_LABEL, label):
            # An operator package may hold any build.
            if match["env"] and not match["build"]:
                reason = "expected a build for an operator package of your own; name what to fit in variants="
                raise ContractError(OP, "measurements", label, reason)
            cores = match["cores"] and int(match["cores"])
            yield Variant("vendor", build=match["build"], cores=cores, label=label)


def _checked_time(time_us: Any) -> float:
    if not (is_real(time_us) and 0 < time_us < math.inf):
        raise ContractError(OP, "time_us", time_us, "expected a time above 0 in every row whose status is ok")
    return float(time_us)
