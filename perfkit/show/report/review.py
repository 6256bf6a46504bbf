"""The steps of a design review, which keeps measured, compiled and predicted evidence apart."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from perfkit.ascend.model.predict import predictions
from perfkit.ascend.tools.compile_check import CAVEAT, NO_SIZE_VERDICT, TRITON_KERNELS, compile_check
from perfkit.chips import chip
from perfkit.core.case import Case
from perfkit.core.variant import BUILDS, Variant, as_variant
from perfkit.errors import ContractError, ToolchainError
from perfkit.show.findings import Finding, together
from perfkit.show.report import reproduce
from perfkit.show.report.parts import Code, count
from perfkit.show.report.privacy import Mask
from perfkit.show.report.runs import two_runs
from perfkit.show.report.sources import parts_of
from perfkit.stats.runs import compare_runs
from perfkit.store.file import StorePath, load
from perfkit.workers.operator_packages import PATH_VARIABLE


def rivals(*variants: str | Variant | Mapping[str, Any]) -> list[Variant]:
    """A dict holds the arguments of `Variant`, since a notebook's parameters are plain data."""
    return [Variant(**one) if isinstance(one, Mapping) else as_variant(one, "review") for one in variants]


def affordable(cases: Sequence[Case], most_bytes: float, most_cases: int) -> list[Case]:
    """The largest cases that move at most `most_bytes`, in their own order. If none does, the smallest."""
    ordered = sorted(cases, key=lambda case: case.bytes)
    chosen = set([case for case in ordered if case.bytes <= most_bytes][-most_cases:] or ordered[:1])
    return [case for case in cases if case in chosen]


def stored_runs(before: StorePath, after: StorePath) -> tuple[pd.DataFrame, list[Case], list[Variant]]:
    """The comparison of two stores, and the later one's cases and built-in variants."""
    changes, rows = compare_runs(before, after), load(after)
    cases = reproduce.cases_in(rows)
    # Only what both runs share can be said of the comparison.
    both = pd.concat([load(before), rows])[["origin", "device", "chip"]]
    shared = {name: values.iloc[0] for name, values in both.items() if values.nunique() == 1}
    changes = changes.drop(columns=list(both), errors="ignore").assign(**shared)
    return changes, cases, list(filter(None, reproduce.variants_in(rows, cases).values()))


def finding(table: pd.DataFrame) -> Finding:
    """What a report on this table would open with."""
    return together(*(line for part in parts_of([table], None, Mask()) for line in part.finding))


def draw(table: pd.DataFrame) -> None:
    """The last figure that a report would have for each operator, which is of speed-ups if there are any."""
    for part in parts_of([table], None, Mask()):
        for figure in part.figures[-1:]:
            figure.draw()


def compiled(cases: Sequence[Case], variants: Sequence[Variant], soc: str) -> Finding:
    """Whether each variant compiles for the chip and fits in its buffers."""
    lines = []
    for variant in variants:
        if variant.name not in TRITON_KERNELS:
            lines.append(f"{variant.label} is not one of perfkit's Triton kernels, so it was not compiled.")
            continue
        try:
            checks = [check for case in cases if (check := _checked(case, variant, soc)) is not None]
        except ToolchainError as error:
            return Finding(f"The compiled evidence is missing. {error}. Then run this notebook again.")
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
        refusal = next((check.reason for check in checks if not check), "")
        lines.append(line + f" The first refusal: {refusal}." * bool(refusal))
    return together(*lines, CAVEAT) if lines else Finding("There is no built-in variant to compile.")


def _checked(case: Case, variant: Variant, soc: str) -> Any:
    """None where the operator has no such variant, as in a store of several, or the case is empty."""
    try:
        return compile_check(case, variant, soc)
    except ContractError as error:
        if error.argument != "variant":
            raise
        return None


def builds(variants: Sequence[Variant]) -> list[str]:
    """Upstream's builds that have these variants' structures, if that sets two against each other."""
    named = list(
        dict.fromkeys(one.build or one.name for one in variants if (one.build or one.name) in BUILDS)
    )
    return named if len(named) > 1 else []


def predicted(cases: Sequence[Case], variants: Sequence[Variant], soc: str) -> pd.DataFrame:
    """The model prices only the vendor's kernels: the builds that match the variants, or what ships."""
    return predictions(cases, [Variant("vendor", build=name) for name in builds(variants)] or "vendor", soc)


def answer(measured: pd.DataFrame, fit: str, predicted: pd.DataFrame, soc: str) -> Finding:
    """Each kind of evidence in brief, after a sentence on whether the measurements settle the question."""
    return together(
        _standing(measured, predicted, chip(soc).name),
        *_brief("Measured", measured),
        f"Compiled: {' '.join(fit.splitlines())}",
        *_brief("Predicted", predicted),
    )


def _standing(measured: pd.DataFrame, predicted: pd.DataFrame, chip_name: str) -> str:
    timed = measured.reindex(columns=["origin", "chip", "variant", "baseline", "speedup", "verdict"])
    timed = timed[timed["speedup"].notna()]
    rows = timed[timed["variant"] != timed["baseline"]]
    if rows.empty or (rows["origin"] != "measured").any() or (rows["chip"] != chip_name).any():
        return f"Not settled: nothing here is a comparison measured on {chip_name}."
    clear = int(rows["verdict"].isin(["faster", "slower", "same"]).sum())
    if not clear:
        return f"Not settled: the variants were timed on {chip_name}, but every verdict is unclear."
    is_of_a_change = "regression" in measured
    if not is_of_a_change and len(_builds_in(predicted)) > 1 and len(_builds_in(measured)) < 2:
        return (
            f"Not settled for upstream's builds: the kernels that were timed on {chip_name} are perfkit's, "
            "and the Ascend C builds may rank differently."
        )
    standing = f"The variants were timed on {chip_name}, so the measured evidence decides"
    if clear < len(rows):
        standing += f" {clear} of {len(rows)} comparisons. The others are unclear"
    return f"{standing}."


def _builds_in(table: pd.DataFrame) -> list[str]:
    """Upstream's builds that have rows in the table."""
    definitions = table.get("definition", table["variant"]).astype(str)
    return [name for name in BUILDS if definitions.str.startswith(f"vendor(build={name!r}").any()]


def _brief(kind: str, table: pd.DataFrame) -> list[str]:
    return [f"{kind}: {part.title}. {part.finding[0]}" for part in parts_of([table], None, Mask())]


def settling_run(cases: Sequence[Case], variants: Sequence[Variant], of_a_change: bool = False) -> Code:
    """The script that times the same question on a board."""
    lines = [reproduce.listing("variants", [repr(variant) for variant in variants] or ["'vendor'"])]
    if any(variant.env for variant in variants):
        lines.insert(0, "# perfkit never prints an env's values. Write each one in place of its `...`.")
    if of_a_change:
        return reproduce.script(cases, [*lines, *two_runs(", device='npu'")], ["import os"])
    sweeps = ["variants"]
    if names := builds(variants):
        sweeps.insert(0, "builds")
        env = f"env={{{PATH_VARIABLE!r}: vendors + '/%s_math'}}"
        lines += [
            "vendors = os.environ['ASCEND_HOME_PATH'] + '/opp/vendors'",
            reproduce.listing(
                "builds",
                (
                    f"Variant('vendor', build={name!r}, label='Ascend C {name}', {env % name})"
                    for name in names
                ),
            ),
        ]
    call = "pk.sweep(cases, {0}, device='npu', counters='pipe', store='{0}.jsonl')"
    lines += [reproduce.listing("results", map(call.format, sweeps)), "pk.report(results, 'review.html')"]
    return reproduce.script(cases, lines, ["import os"] * bool(names))
