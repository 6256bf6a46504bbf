"""Which evidence decides a design review, and what it recommends. `advice.py` has the sentences."""

import pandas as pd

from perfkit.ascend.model.predict import Prediction, predict
from perfkit.chips import chip
from perfkit.core.case import Case
from perfkit.core.case_data import case_data_of
from perfkit.core.results import Status
from perfkit.core.variant import BUILDS, Variant
from perfkit.show.findings import Finding, together, wins
from perfkit.show.findings.winners import factor
from perfkit.show.report import advice, recorded
from perfkit.show.report.parts import count
from perfkit.show.series import is_predicted, origin_of
from perfkit.stats.verdicts import compare

NOT_SETTLED = "Not settled"


def predicted_contests(table: pd.DataFrame) -> pd.DataFrame:
    """Return the comparisons in a table of predictions of two builds. Any other table has none."""
    if not (is_predicted(table).all() and len(_builds_in(table)) == table["variant"].nunique() == 2):
        return pd.DataFrame()
    return advice.contests(table if "verdict" in table else compare(table))


def deciding_cases(predicted: pd.DataFrame) -> list[Case]:
    """Return the few cases whose timings would test the predicted verdicts on two builds, if there are any.

    Args:
        predicted: What `predicted` returns.
    """
    rows = predicted_contests(predicted)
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
    is_open = conclusion_on(measured, predicted, chip_name).startswith(NOT_SETTLED)
    return predicted if is_open and len(predicted_contests(predicted)) else measured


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
    conclusion = conclusion_on(measured, predicted, chip_name)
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
        rows = predicted_contests(predicted)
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
    builds = recorded_variants(predicted)
    return [[predict(case, build, soc) for build in builds] for case in deciding_cases(predicted)]


def gain_of_change(predicted: pd.DataFrame, changed: pd.DataFrame) -> Finding:
    """Say what a change to a build would gain.

    Args:
        predicted: What `predicted` returns.
        changed: What `predicted` returns with `what_if`.
    """
    rows, builds = predicted_contests(predicted), recorded_variants(predicted)
    changes = [
        f"{name}={value} in the {variant.build} build"
        for variant in recorded_variants(changed)
        for name, value in variant.tiling.items()
        if variant not in builds
    ]
    if rows.empty or not changes:
        return Finding("No what-if applies to these variants.")
    changed_rows = predicted_contests(changed)
    if changed_rows.empty:
        refusal = changed.loc[changed["status"] != Status.OK, "reason"].iloc[0]
        return Finding(f"The what-if has no prediction: {refusal}.")
    return Finding(advice.with_change(rows, changed_rows, " and ".join(changes)))


def recorded_variants(rows: pd.DataFrame) -> list[Variant]:
    return [known.variant for known in filter(None, recorded.variants_in(rows).values())]


def conclusion_on(measured: pd.DataFrame, predicted: pd.DataFrame, chip_name: str) -> str:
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
