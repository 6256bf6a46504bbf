"""The steps of a design review, which keeps measured, compiled and predicted evidence apart."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from perfkit.ascend.model.predict import predictions
from perfkit.ascend.tools.compile_check import CAVEAT, NO_SIZE_VERDICT, compile_check
from perfkit.chips import chip
from perfkit.core.case import Case
from perfkit.core.case_data import case_columns, case_data_of
from perfkit.core.registry import is_users, kernels_of
from perfkit.core.variant import BUILDS, Variant, VariantLike, as_variant, function_path
from perfkit.errors import ContractError, Refused, ToolchainError, format_choices
from perfkit.show.findings import Finding, together
from perfkit.show.plot import speedup_map
from perfkit.show.report import advice, recorded, reproduce
from perfkit.show.report.parts import Code, count
from perfkit.show.report.privacy import Mask
from perfkit.show.report.recommending import (
    basis,
    by_shape,
    conclusion_on,
    deciding_cases,
    deciding_runs,
    gain_of_change,
    predicted_contests,
    recommendation,
    recorded_variants,
)
from perfkit.show.report.runs import two_runs
from perfkit.show.report.sources import parts_of
from perfkit.stats.runs import compare_runs
from perfkit.store.file import StorePath, load

__all__ = [
    "affordable",
    "answer",
    "basis",
    "by_shape",
    "compiled",
    "deciding_cases",
    "deciding_runs",
    "draw",
    "finding",
    "gain_of_change",
    "predicted",
    "recommendation",
    "rivals",
    "settling_run",
    "stored_runs",
]


def rivals(*variants: VariantLike | Mapping[str, Any]) -> list[Variant]:
    """Return the variants to compare.

    Args:
        variants: Names, functions, `Variant`s, or dicts of `Variant`'s arguments. A notebook's parameters
            can hold a dict.
    """
    return [
        Variant(**given) if isinstance(given, Mapping) else as_variant(given, "review") for given in variants
    ]


def affordable(cases: Sequence[Case], most_bytes: float, most_cases: int) -> list[Case]:
    """Return the largest cases within the limits, in their first order. If none is within, the smallest.

    Args:
        cases: The cases to choose from. No inputs are made. So if an operator has no formula for `bytes`,
            its first cases are chosen, whatever their size.
        most_bytes: The most that one call may read and write.
        most_cases: How many to return at most.
    """
    unsized = [case for case in cases if math.isnan(case.stated_bytes)]
    ordered = sorted((case for case in cases if case.stated_bytes >= 0), key=lambda case: case.stated_bytes)
    largest_first = [case for case in reversed(ordered) if case.stated_bytes <= most_bytes]
    chosen = set([*largest_first, *unsized][:most_cases] or ordered[:1])
    return [case for case in cases if case in chosen]


def stored_runs(before: StorePath, after: StorePath) -> tuple[pd.DataFrame, list[Case], list[Variant]]:
    """Return the comparison of two stores, and the later one's cases and variants.

    A store holds no code, so a variant that was a function comes back with only its name and tiling.

    Args:
        before: The store of the earlier run.
        after: The store of the later run. Define your operators first, or their cases are left out.
    """
    changes = compare_runs(before, after)
    rows = load(after)
    cases = []
    left_out = set()
    for case in filter(None, recorded.cases_in(rows)):
        try:
            cases.append(case.build("review"))
        except ContractError:
            left_out.add(case.type_name)
    if left_out:
        names = ", ".join(sorted(left_out))
        warnings.warn(f"Cases of {names} cannot be rebuilt and are left out. Are they defined?", stacklevel=2)
    # The comparison gets a device or chip only if both runs had the same one.
    both = pd.concat([load(before), rows])[["origin", "device", "chip"]]
    shared = {name: values.iloc[0] for name, values in both.items() if values.nunique() == 1}
    changes = changes.drop(columns=list(both), errors="ignore").assign(**shared)
    return changes, list(dict.fromkeys(cases)), recorded_variants(rows)


def finding(table: pd.DataFrame) -> Finding:
    """Return the finding that a report of this table starts with.

    Args:
        table: A results table, or that of `pk.compare` or `pk.compare_runs`.
    """
    return together(*(line for part in parts_of([table], None, Mask()) for line in part.finding))


def draw(table: pd.DataFrame) -> None:
    """Draw a report's last figure for each operator. It shows speed-ups if there are any.

    A comparison of two variants becomes a map of patterns and sizes, if each case has a cell of its own.

    Args:
        table: A results table, or that of `pk.compare` or `pk.compare_runs`.
    """
    rows = advice.contests(table) if "baseline" in table else predicted_contests(table)
    if _fits_a_map(rows):
        unit = rows["unit"].iloc[0]
        speedup_map(rows.assign(**{unit: rows["size"]}), rows["variant"].iloc[0], x=unit, y="pattern")
        return
    for part in parts_of([table], None, Mask()):
        if part.figures:
            part.figures[-1].draw()


def _fits_a_map(rows: pd.DataFrame) -> bool:
    if rows.empty or rows["variant"].nunique() > 1 or rows["size"].nunique() == 1:
        return False
    return bool(rows["pattern"].ne("").all() and not rows.duplicated(["pattern", "size"]).any())


def compiled(cases: Sequence[Case], variants: Sequence[Variant], soc: str) -> Finding:
    """Say whether each variant compiles for the chip and fits in its buffers.

    Args:
        cases: The cases under review.
        variants: The variants under review.
        soc: The chip's name.
    """
    lines = []
    for variant in variants:
        try:
            checks = [check for case in cases if (check := _checked(case, variant, soc)) is not None]
        except ToolchainError as error:
            return Finding(f"The compiled evidence is missing. {error}. Then run this notebook again.")
        except ContractError as error:
            lines.append(f"{variant.label} was not compiled: {error.reason}.")
            continue
        if not checks:
            lines.append(f"{variant.label} launches no Triton kernel in these cases, so it was not compiled.")
            continue
        passed = [check for check in checks if check.ok]
        kernels = [kernel for check in passed for kernel in check.kernels]
        size_checked = all(check.size_checked for check in passed)
        verdict = "compiles and fits" if passed and size_checked else "compiles"
        line = f"{variant.label} {verdict} on {soc} in {len(passed)} of {len(checks)} cases"
        if used := [kernel.ub_bytes for kernel in kernels if kernel.ub_bytes is not None]:
            line += f", using up to {max(used):,} bytes of unified buffer"
        loops = sum(any(kernel.scalar_loops for kernel in check.kernels) for check in checks)
        line += f". A load or store became a scalar loop in {count(loops, 'case')}." if loops else "."
        if not size_checked:
            line += f" {NO_SIZE_VERDICT}"
        if refusal := next((check.reason for check in checks if not check), ""):
            line += f" The first refusal: {refusal}."
        lines.append(line)
    return together(*lines, CAVEAT) if lines else Finding("There is no variant to compile.")


def _checked(case: Case, variant: Variant, soc: str) -> Any:
    """Return the compile check, or None if the variant launches no Triton kernel for this case on an NPU."""
    try:
        return compile_check(case, variant, soc)
    except ContractError as error:
        if error.argument != "variant":
            raise
        return None


def _matching_builds(cases: Sequence[Case], variants: Sequence[Variant]) -> list[str]:
    """Return upstream's builds that have these variants' structures, if there are two to compare."""
    if all(is_users(type(case)) for case in cases):
        return []
    names = dict.fromkeys(variant.build or variant.name for variant in variants)
    matching = [name for name in names if name in BUILDS]
    return matching if len(matching) > 1 else []


def predicted(
    cases: Sequence[Case],
    variants: Sequence[Variant],
    soc: str,
    what_if: Mapping[str, Mapping[str, Any]] | None = None,
) -> pd.DataFrame:
    """Return predictions of the vendor's kernels: the builds that match the variants, or the one it ships.

    Args:
        cases: The cases under review.
        variants: The variants under review.
        soc: The chip's name.
        what_if: Tiling fields for some of the builds, such as `{"simd": {"prefer_multi_core": True}}`.
    """
    what_if = what_if or {}
    if not (
        isinstance(what_if, Mapping)
        and all(name in BUILDS and isinstance(tiling, Mapping) for name, tiling in what_if.items())
    ):
        reason = f"expected a dict from {format_choices(BUILDS)} to a dict of tiling fields"
        raise ContractError("review", "what_if", what_if, reason)
    builds = [
        Variant("vendor", build=name, **what_if.get(name, {})) for name in _matching_builds(cases, variants)
    ]
    return predictions(cases, builds or "vendor", soc)


def answer(measured: pd.DataFrame, fit: str, predicted: pd.DataFrame, soc: str) -> Finding:
    """Say whether the measurements answer the question, and then each kind of evidence in brief.

    Args:
        measured: The table of `pk.compare`, or the one from `stored_runs`.
        fit: What `compiled` returns.
        predicted: What `predicted` returns.
        soc: The chip's name.
    """
    return together(
        conclusion_on(measured, predicted, chip(soc).name),
        *_brief("Measured", measured),
        f"Compiled: {' '.join(fit.splitlines())}",
        *_brief("Predicted", predicted),
    )


def _brief(kind: str, table: pd.DataFrame) -> list[str]:
    return [f"{kind}: {part.title}. {part.finding[0]}" for part in parts_of([table], None, Mask())]


def settling_run(cases: Sequence[Case], variants: Sequence[Variant], of_a_change: bool = False) -> Code:
    """Return the script that times the same cases and variants on an NPU.

    Args:
        cases: The cases under review.
        variants: The variants under review.
        of_a_change: Time them before and after a change, and not against each other.
    """
    case_data = [case_data_of(case_columns(case), "review") for case in cases]
    for case, data in zip(cases, case_data, strict=True):
        if not reproduce.case_code(data):
            raise Refused("review", f"a script can hold only literals and dtypes, so it cannot make {case!r}")
    registered = {kernel.name for case_type in set(map(type, cases)) for kernel in kernels_of(case_type)}
    sources = []
    for variant in variants or [Variant("vendor")]:
        # `stored_runs` gives a function's variant by name.
        is_lost = bool(variants) and variant.function is None and variant.name not in registered
        sources.append(recorded.Recorded(variant, variant.name if is_lost else function_path(variant)))
    lines = []
    if any(variant.env for variant in variants):
        lines.append("# perfkit never prints an env's values. Write each one above, in place of its `...`.")
    if of_a_change:
        return reproduce.script(case_data, sources, [*lines, *two_runs(", device='npu'")], ["import os"])
    sweeps = ["variants"]
    if names := _matching_builds(cases, variants):
        sweeps.insert(0, "builds")
        registering = (f"pk.register_upstream({cases[0].op!r}, checkout, build={name!r})" for name in names)
        lines += ["checkout = '~/ops-math'  # with its history", reproduce.listing("builds", registering)]
    call = "pk.sweep(cases, {0}, device='npu', counters='pipe', store='{0}.jsonl')"
    lines += [reproduce.listing("results", map(call.format, sweeps)), "pk.report(results, 'review.html')"]
    return reproduce.script(case_data, sources, lines, [])
