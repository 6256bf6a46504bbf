"""The steps of a design review, which keeps measured, compiled and predicted evidence apart."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from perfkit.ascend.model.predict import Prediction, predict, predictions
from perfkit.ascend.tools.compile_check import CAVEAT, NO_SIZE_VERDICT, compile_check
from perfkit.chips import chip
from perfkit.core.case import Case
from perfkit.core.case_data import case_columns, case_data_of
from perfkit.core.registry import is_users, kernels_of
from perfkit.core.results import Status
from perfkit.core.variant import BUILDS, Variant, VariantLike, as_variant, function_path
from perfkit.errors import ContractError, Refused, ToolchainError, format_choices
from perfkit.show.findings import Finding, together, wins
from perfkit.show.findings.winners import factor
from perfkit.show.plot import speedup_map
from perfkit.show.report import advice, recorded, reproduce
from perfkit.show.report.parts import Code, count
from perfkit.show.report.privacy import Mask
from perfkit.show.report.runs import two_runs
from perfkit.show.report.sources import parts_of
from perfkit.show.series import is_predicted, origin_of
from perfkit.stats.runs import compare_runs
from perfkit.stats.verdicts import compare
from perfkit.store.file import StorePath, load

NOT_SETTLED = "Not settled"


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
    return changes, list(dict.fromkeys(cases)), _variants_in(rows)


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
    rows = advice.contests(table) if "baseline" in table else _predicted_contests(table)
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


def _predicted_contests(table: pd.DataFrame) -> pd.DataFrame:
    """Return the comparisons in a table of predictions of two builds. Any other table has none."""
    if not (is_predicted(table).all() and len(_builds_in(table)) == table["variant"].nunique() == 2):
        return pd.DataFrame()
    return advice.contests(table if "verdict" in table else compare(table))


def deciding_cases(predicted: pd.DataFrame) -> list[Case]:
    """Return the few cases whose timings would test the predicted verdicts on two builds, if there are any.

    Args:
        predicted: What `predicted` returns.
    """
    rows = _predicted_contests(predicted)
    chosen = advice.deciding_rows(rows).to_dict("records") if len(rows) else []
    return [case_data_of(row, "review").build("review") for row in chosen]


def basis(measured: pd.DataFrame, predicted: pd.DataFrame, soc: str) -> pd.DataFrame:
    """Return the table that the recommendation follows.

    That is `predicted` if it compares two builds and the measurements do not decide. Else it is `measured`.

    Args:
        measured: The table of `pk.compare`, or the one from `stored_runs`.
        predicted: What `predicted` returns.
        soc: The chip's name.
    """
    chip_name = chip(soc).name
    if "regression" in measured or len(_wrong_on(measured, chip_name)):
        return measured
    is_open = _conclusion(measured, predicted, chip_name).startswith(NOT_SETTLED)
    return predicted if is_open and len(_predicted_contests(predicted)) else measured


def _wrong_on(measured: pd.DataFrame, chip_name: str) -> pd.DataFrame:
    on_chip = measured[(measured["origin"] == "measured") & (measured["chip"] == chip_name)]
    return on_chip[on_chip["status"] == Status.WRONG]


def recommendation(measured: pd.DataFrame, predicted: pd.DataFrame, soc: str) -> Finding:
    """Say which of two variants to use for which cases, how sure that is, and which runs would overturn it.

    It has at most five sentences, and follows the table that `basis` returns.

    Args:
        measured: The table of `pk.compare`, or the one from `stored_runs`.
        predicted: What `predicted` returns.
        soc: The chip's name.
    """
    chip_name = chip(soc).name
    conclusion = _conclusion(measured, predicted, chip_name)
    if "regression" in measured:
        return together(_change(measured), conclusion)
    if len(wrong := _wrong_on(measured, chip_name)):
        return together(
            *(
                f"Recommendation: do not use {advice.name_of(str(label))} until it is repaired. "
                f"It failed the result check on {chip_name} in {count(len(rows), 'case')}."
                for label, rows in wrong.groupby("variant")
            )
        )
    if basis(measured, predicted, soc) is predicted:
        rows = _predicted_contests(predicted)
        return together(
            " ".join(advice.choice(rows, origin_of(rows))),
            advice.condition(_deciding_pairs(predicted, soc)[0]),
            f"{advice.how_sure(rows, conclusion)} {advice.runs_to_make(rows)}",
        )
    if conclusion.startswith(NOT_SETTLED):
        sized = advice.with_sizes(measured)
        unit = sized["unit"].iloc[0]
        here = wins(sized.assign(**{unit: sized["size"]}), unit)
        return together(
            f"No recommendation, since no prediction compares the two variants. {conclusion}", here
        )
    choices = [
        " ".join(advice.choice(rows, f"measured on {chip_name}"))
        for _, rows in advice.contests(measured).groupby("variant", sort=False)
    ]
    return together(*choices, f"{conclusion} Only the cases that were timed are covered.")


def _change(changes: pd.DataFrame) -> str:
    """Say whether the later run is worse or better, and where most."""
    sentences = ["No row was shown to regress."]
    if len(regressed := changes[changes["regression"]].sort_values("speedup", na_position="first")):
        row = regressed.iloc[0]
        loss = f"is {factor(1 / row['speedup'])} as slow" if row["speedup"] > 0 else "no longer has a time"
        sentences = [f"The change is a regression: at worst, {row['variant']} on {row['case']} {loss}."]
    if len(faster := changes[changes["verdict"] == "faster"]):
        row = faster.loc[faster["speedup"].idxmax()]
        sentences.append(f"At best, {row['variant']} on {row['case']} is {factor(row['speedup'])} as fast.")
    return " ".join(sentences)


def by_shape(table: pd.DataFrame) -> Finding:
    """List the cases that each variant wins, and those that have no verdict.

    Args:
        table: What `basis` returns.
    """
    if "regression" in table:
        return Finding("This review is of a change, and not of two variants.")
    contests = advice.contests(table if "verdict" in table else compare(table))
    if contests.empty:
        return Finding("No case has a time for both variants.")
    groups = contests.groupby("variant", sort=False)
    return together(
        f"As {origin_of(contests)}:", *(line for _, rows in groups for line in advice.by_shape(rows))
    )


def deciding_runs(predicted: pd.DataFrame, soc: str) -> Finding:
    """Say for each of `deciding_cases` what is predicted, and which constant's value would reverse it.

    Args:
        predicted: What `predicted` returns.
        soc: The chip's name.
    """
    if not (pairs := _deciding_pairs(predicted, soc)):
        return Finding("No prediction compares the two variants.")
    notes = advice.notes([side for pair in pairs for side in pair])
    return together(*(advice.overturned_by(*pair) for pair in pairs), *notes)


def _deciding_pairs(predicted: pd.DataFrame, soc: str) -> list[list[Prediction]]:
    builds = _variants_in(predicted)
    return [[predict(case, build, soc) for build in builds] for case in deciding_cases(predicted)]


def gain_of_change(predicted: pd.DataFrame, changed: pd.DataFrame) -> Finding:
    """Say what a change to a build would gain.

    Args:
        predicted: What `predicted` returns.
        changed: What `predicted` returns with `what_if`.
    """
    rows, builds = _predicted_contests(predicted), _variants_in(predicted)
    changes = [
        f"{name}={value} in the {variant.build} build"
        for variant in _variants_in(changed)
        for name, value in variant.tiling.items()
        if variant not in builds
    ]
    if rows.empty or not changes:
        return Finding("No what-if applies to these variants.")
    changed_rows = _predicted_contests(changed)
    if changed_rows.empty:
        refusal = changed.loc[changed["status"] != Status.OK, "reason"].iloc[0]
        return Finding(f"The what-if has no prediction: {refusal}.")
    return Finding(advice.with_change(rows, changed_rows, " and ".join(changes)))


def _variants_in(rows: pd.DataFrame) -> list[Variant]:
    return [known.variant for known in filter(None, recorded.variants_in(rows).values())]


def answer(measured: pd.DataFrame, fit: str, predicted: pd.DataFrame, soc: str) -> Finding:
    """Say whether the measurements answer the question, and then each kind of evidence in brief.

    Args:
        measured: The table of `pk.compare`, or the one from `stored_runs`.
        fit: What `compiled` returns.
        predicted: What `predicted` returns.
        soc: The chip's name.
    """
    return together(
        _conclusion(measured, predicted, chip(soc).name),
        *_brief("Measured", measured),
        f"Compiled: {' '.join(fit.splitlines())}",
        *_brief("Predicted", predicted),
    )


def _conclusion(measured: pd.DataFrame, predicted: pd.DataFrame, chip_name: str) -> str:
    timed = measured.reindex(columns=["origin", "chip", "variant", "baseline", "speedup", "verdict"])
    timed = timed[timed["speedup"].notna()]
    rows = timed[timed["variant"] != timed["baseline"]]
    if rows.empty or (rows["origin"] != "measured").any() or (rows["chip"] != chip_name).any():
        return f"{NOT_SETTLED}: nothing here is a comparison measured on {chip_name}."
    clear = int(rows["verdict"].isin(["faster", "slower", "same"]).sum())
    if not clear:
        return f"{NOT_SETTLED}: the variants were timed on {chip_name}, but every verdict is unclear."
    is_of_a_change = "regression" in measured
    if not is_of_a_change and len(_builds_in(predicted)) > 1 and len(_builds_in(measured)) < 2:
        return (
            f"{NOT_SETTLED} for upstream's builds: the kernels that were timed on {chip_name} are perfkit's, "
            "and the Ascend C builds may rank differently."
        )
    conclusion = f"The variants were timed on {chip_name}, so the measured evidence decides"
    if clear < len(rows):
        conclusion += f" {clear} of {len(rows)} comparisons. The others are unclear"
    return f"{conclusion}."


def _builds_in(table: pd.DataFrame) -> list[str]:
    """Return upstream's builds that have rows in the table."""
    definitions = table.get("definition", table["variant"]).astype(str)
    return [name for name in BUILDS if definitions.str.match(rf"(vendor\(build='|upstream_){name}\b").any()]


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
