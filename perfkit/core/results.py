"""The results table: one row for each case and variant."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any

import pandas as pd

from perfkit.enums import StrEnum
from perfkit.errors import ContractError, Refused

Row = dict[str, Any]


class Status(StrEnum):
    OK = "ok"
    WRONG = "wrong"
    REJECTED = "rejected"
    FAILED = "failed"
    SKIPPED = "skipped"


class ReasonCode(StrEnum):
    """Why a row is not `ok`, for programs. `reason` says it for people, and may be reworded."""

    NONE = ""
    WRONG_RESULT = "wrong_result"
    INVALID = "invalid"
    BUILD_FAILED = "build_failed"
    RAISED = "raised"
    CRASHED = "crashed"
    TIMED_OUT = "timed_out"
    DEVICE_FAULT = "device_fault"
    NOT_COPIED = "not_copied"
    CAPTURE_FAILED = "capture_failed"
    UNAVAILABLE = "unavailable"
    TOO_LARGE = "too_large"
    TOO_SLOW = "too_slow"
    NO_KERNEL = "no_kernel"
    NOT_TRIED = "not_tried"


LEADING_COLUMNS = ("case", "op", "variant", "status", "time_us", "time_lo_us", "time_hi_us")
TRAILING_COLUMNS = (
    *("tiling", "tflops", "gb_per_s", "max_error", "tolerance", "flops", "bytes", "reason", "reason_code"),
    *("end_to_end_us", "other_process"),
    *("samples_us", "waits_us", "device", "chip", "origin", "timer", "cache", "run", "measured_at", "tags"),
    *("case_json", "function"),
)
RESERVED_COLUMNS = (
    *LEADING_COLUMNS,
    *TRAILING_COLUMNS,
    *(
        "definition",
        "stage",
        "press",
        "torch_threads",
        "kernels",
        "attribution",
        "build_folder",
        "build_revision",
        "kernel_file",
        "at",
        "contender",
        "compared_by",
        "compared_at",
        "min_effect",
        "baseline_row",
        "regression",
    ),
    *("settings_json", "operator_digest", "kernel_digest", "env_names"),
    *("baseline", "speedup", "speedup_lo", "speedup_hi", "pairs", "q_value", "verdict", "verdict_code"),
)
"""Names that a case's field must not have."""
JOB_COLUMNS = (
    *("case", "case_json", "variant", "definition", "function"),
    *("env_names", "operator_digest", "kernel_digest"),
)
"""The columns that say what a row measured."""
CHECKED = "checked"
"""The `origin` of a row from `pk.check`, which has no time."""
NOT_AN_NPU = "These times are not evidence of how an NPU ranks the variants."
_CONDITIONS = ("origin", "device", "chip", "timer", "cache", "torch_threads", "custom_op_path")
_MEASURES = (
    *("time_us", "time_lo_us", "time_hi_us", "end_to_end_us", "tflops", "gb_per_s"),
    *("max_error", "tolerance", "flops", "bytes"),
)


def with_reason_code(row: Row) -> Row:
    """Return a row of a version 1 file with the `reason_code` that its status and its sentence imply."""
    if isinstance(row.get("reason_code"), str) and row["reason_code"]:
        return row
    # These are version 1's words. They must not follow later changes to the messages.
    by_words = (
        (Status.SKIPPED, "ran out before its turn", ReasonCode.NOT_TRIED),
        (Status.SKIPPED, "over the time budget", ReasonCode.TOO_SLOW),
        (Status.SKIPPED, "GB of memory, and", ReasonCode.TOO_LARGE),
        (Status.SKIPPED, "launched no kernel", ReasonCode.NO_KERNEL),
        (Status.SKIPPED, "no kernel is launched", ReasonCode.NO_KERNEL),
        (Status.FAILED, "it faulted the device", ReasonCode.DEVICE_FAULT),
        (Status.FAILED, "its worker exited", ReasonCode.CRASHED),
        (Status.FAILED, "its worker was killed", ReasonCode.CRASHED),
        (Status.FAILED, "its worker crashed", ReasonCode.CRASHED),
        (Status.FAILED, "it timed out: no answer", ReasonCode.TIMED_OUT),
        (Status.FAILED, "its worker was stopped", ReasonCode.CRASHED),
        (Status.FAILED, "cannot be sent to a worker", ReasonCode.NOT_COPIED),
        (Status.FAILED, "a worker could not load it", ReasonCode.NOT_COPIED),
        (Status.FAILED, "CaptureError: ", ReasonCode.CAPTURE_FAILED),
        (Status.FAILED, "the capture lacks", ReasonCode.CAPTURE_FAILED),
        (Status.SKIPPED, "", ReasonCode.UNAVAILABLE),
        (Status.FAILED, "", ReasonCode.RAISED),
        (Status.WRONG, "", ReasonCode.WRONG_RESULT),
        (Status.REJECTED, "", ReasonCode.INVALID),
    )
    for status, words, code in by_words:
        if row.get("status") == status and words in str(row.get("reason", "")):
            return row | {"reason_code": code.value}
    return row | {"reason_code": ReasonCode.NONE.value}


def scaled_errors(results: pd.DataFrame) -> pd.Series:
    """Return each row's largest scaled error. A wrong row has it only in its reason, if at all."""
    stated = results["reason"].astype(str).str.extract(r"; scaled error (\S+) is over", expand=False)
    wrong = pd.to_numeric(stated, errors="coerce").astype(float)
    return results["max_error"].mask((results["status"] == Status.WRONG).to_numpy(), wrong.to_numpy())


def with_remark(reason: object, remark: str) -> str:
    """Return a row's `reason` with a remark after it. Either may be empty."""
    return "; ".join(part for part in (reason, remark) if isinstance(part, str) and part)


def results_table(rows: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    """Return the rows as a table. Missing values are NaN.

    A row's other keys are its case's fields if they come before `status`, and a capture's columns if after.
    """
    rows = list(rows)
    fixed = (*LEADING_COLUMNS, *TRAILING_COLUMNS)
    fields = {
        name: None
        for row in rows
        for name in takewhile(lambda name: name != "status", row)
        if name not in fixed
    }
    captured = {name: None for row in rows for name in row if name not in fixed and name not in fields}
    table = pd.DataFrame(rows, columns=[*LEADING_COLUMNS, *fields, *TRAILING_COLUMNS, *captured])
    # `other_process` may be None, so its type must not depend on the rows.
    return table.astype(dict.fromkeys(_MEASURES, float) | {"other_process": object})


def require_columns(op: str, results: pd.DataFrame, names: Sequence[str], needs_times: bool = True) -> None:
    if not isinstance(results, pd.DataFrame):
        raise ContractError(op, "results", type(results), "expected a DataFrame such as pk.sweep returns")
    if needs_times and "origin" in results and results["origin"].isin([CHECKED]).any():
        raise Refused(op, "the table has rows from pk.check, which have no times; measure with pk.sweep")
    for name in names:
        if name not in results:
            reason = f"expected a column {name!r}, got {', '.join(map(str, results.columns))}"
            raise ContractError(op, "results", name, reason)


def conditions_among(columns: Iterable[Any]) -> list[str]:
    """Return the columns that say how a row was measured."""
    return [name for name in columns if name in _CONDITIONS or str(name).endswith("_version")]


def provenance(results: pd.DataFrame) -> str:
    """Return where the numbers came from, such as `measured on cpu (AMD EPYC), cold cache`."""
    sources = results.reindex(columns=["origin", "device", "chip", "cache"], fill_value="").drop_duplicates()
    descriptions = []
    for origin, device, chip, cache in sources.itertuples(index=False):
        description = f"{origin} on {device} ({chip})" if chip else f"{origin} on {device}"
        descriptions.append(f"{description}, {cache} cache" if cache else description)
    return "; ".join(descriptions)
