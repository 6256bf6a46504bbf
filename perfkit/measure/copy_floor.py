"""The copy floor: how long the device takes just to move a case's bytes."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from perfkit.core.case import Case
from perfkit.core.case_data import case_data_of
from perfkit.core.results import Row, Status, require_columns, with_remark
from perfkit.core.text import parse_call
from perfkit.core.variant import Variant
from perfkit.devices import find_device
from perfkit.errors import ContractError, Refused
from perfkit.measure.recorder import keeping_last_results
from perfkit.measure.repeating import recorded_settings
from perfkit.measure.rows import RememberedTiling
from perfkit.measure.sweep import sweep
from perfkit.stats.judging import judge_paired
from perfkit.stats.samples import samples_in
from perfkit.workers.session import Job
from perfkit.workers.settings import Effort
from perfkit.workers.worker import plain_copy

OP = "copy_floor"
COPY = "a plain copy"


def copy_floor(results: pd.DataFrame, effort: Effort | None = None) -> pd.DataFrame:
    """Add `floor_us`, the time to copy each row's bytes, and `floor_ratio`, the row's time over that.

    Each row's variant is timed again, in the same rounds as the copy and with the row's timer and cache.

    Args:
        results: Rows that were measured on this machine.
        effort: When the sampling stops. Unset, as in the rows' sweep.
    """
    require_columns(OP, results, ("case", "variant", "device", "chip", "cache", "timer", "time_us"))
    rows = results.to_dict("records")
    jobs = {number: _job_of(row) for number, row in enumerate(rows) if not pd.isna(row["time_us"])}
    by_options: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for number in jobs:
        by_options[tuple(_options_of(rows[number]).items())].append(number)
    floors_us = np.full(len(rows), np.nan)
    reasons = [row.get("reason", "") for row in rows]
    for options, numbers in by_options.items():
        with keeping_last_results():
            given = {"effort": effort} if effort else {}
            ratios = _ratios([jobs[number] for number in numbers], dict(options) | given)
        for number in numbers:
            ratio, reason = ratios[jobs[number]]
            floors_us[number] = rows[number]["time_us"] / ratio
            reasons[number] = with_remark(reasons[number], reason)
    results = results.assign(reason=reasons)
    return results.assign(floor_us=floors_us, floor_ratio=results["time_us"].to_numpy() / floors_us)


def _job_of(row: Row) -> Job:
    """Return what a row measured. A row from a file has only names."""
    if (chip := find_device(row["device"], OP).chip) != row["chip"]:
        raise ContractError(OP, "results", row["chip"], f"expected rows measured on this {chip}")
    if isinstance(tiling := row.get("tiling"), RememberedTiling):
        return tiling.job
    case, definition = case_data_of(row, OP), str(row.get("definition", row["variant"]))
    is_function = isinstance(row.get("function"), str) and row["function"]
    if case.has_given_inputs or is_function or "env=<" in definition:
        reason = (
            f"{row['variant']} on {row['case']} cannot be timed beside a copy, since a file lacks its "
            "function, tensors or env. Pass the table that pk.sweep returns"
        )
        raise Refused(OP, reason)
    name, overrides = parse_call(definition, OP, "definition", "name(tile=256)")
    return case.build(OP), Variant(name, **overrides)


def _options_of(row: Row) -> dict[str, Any]:
    """Return the arguments with which `sweep` times this row alone, as it did before."""
    tolerance = None if pd.isna(row.get("tolerance")) else row["tolerance"]
    options = {name: row[name] for name in ("device", "cache", "timer")} | {"tolerance": tolerance}
    return options | recorded_settings(row) | {"counters": None, "interleave": False}


def _ratios(jobs: list[Job], options: dict[str, Any]) -> dict[Job, tuple[float, str]]:
    """Return each job's time over that of a copy in the same rounds, and why not if that is NaN."""
    variants_of: dict[Case, list[Variant]] = defaultdict(list)
    for case, variant in dict.fromkeys(jobs):
        variants_of[case].append(variant)
    cases_of: dict[tuple[Variant, ...], list[Case]] = defaultdict(list)
    for case, listed in variants_of.items():
        cases_of[tuple(listed)].append(case)
    ratios = {}
    for variants, cases in cases_of.items():
        # Rows of several sweeps may use one label for different variants.
        numbered = [
            Variant(old.function or old.name, label=str(number), build=old.build, env=old.env, **old.tiling)
            for number, old in enumerate(variants)
        ]
        copy = Variant(plain_copy, label=COPY, env=variants[0].env)
        rows = iter(sweep(cases, [copy, *numbered], progress=False, **options).to_dict("records"))
        for case in cases:
            copy_row = next(rows)
            for variant in variants:
                ratios[case, variant] = _ratio(next(rows), copy_row)
    return ratios


def _ratio(row: Row, copy_row: Row) -> tuple[float, str]:
    for timed in (row, copy_row):
        if timed["status"] != Status.OK:
            return math.nan, f"it could not be timed beside a copy: {timed['reason']}"
    return judge_paired(samples_in(row), samples_in(copy_row), margin=1).speedup, ""
