"""The results row of one job."""

from typing import Any

from perfkit.core.case import Case
from perfkit.core.case_data import case_columns
from perfkit.core.results import Row, with_remark
from perfkit.core.variant import Variant, function_path
from perfkit.measure.rounds import Series
from perfkit.stats.host_time import is_host_bound
from perfkit.stats.intervals import estimate
from perfkit.workers.outcome import Outcome

# A very short value, such as 1, is no secret, and would match other text.
_SHORTEST_SECRET = 4


class RememberedTiling(dict[str, Any]):
    """A row's `tiling`, which also holds the job, so that `copy_floor` can repeat it.

    It goes wherever the row goes, and keeps the user's function and tensors alive no longer than the table.
    """

    def __init__(self, tiling: dict[str, Any], job: tuple[Case, Variant]) -> None:
        super().__init__(tiling)
        self.job = job

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def job_columns(case: Case, variant: Variant) -> Row:
    """Return the columns that say what was measured."""
    return case_columns(case) | {"variant": variant.label, "function": function_path(variant)}


def row_of(case: Case, variant: Variant, outcome: Outcome, series: Series) -> Row:
    moved_bytes = case.stated_bytes if outcome.moved_bytes is None else outcome.moved_bytes
    row = job_columns(case, variant) | {
        "status": outcome.status.value,
        "reason": without_env_values(outcome.reason, variant),
        "reason_code": outcome.code.value,
        "tiling": outcome.tiling,
        "definition": variant.definition,
        "flops": case.flops,
        "bytes": moved_bytes,
        "max_error": outcome.max_error,
        "samples_us": series.samples_us,
        "waits_us": tuple(series.waits_us),
    }
    if (build := variant.build_result) and build.folder:
        row |= {"build_folder": str(build.folder), "reason": with_remark(row["reason"], build.remark)}
        row |= {"build_revision": build.revision} if build.revision else {}
    if outcome.kernel_file:
        row["kernel_file"] = outcome.kernel_file
    if series.samples_us:
        time_us, lo_us, hi_us = estimate(series.samples_us)
        row |= {"time_us": time_us, "time_lo_us": lo_us, "time_hi_us": hi_us}
        row |= {"tflops": case.flops / time_us / 1e6, "gb_per_s": moved_bytes / time_us / 1e3}
        row["end_to_end_us"] = outcome.call_us or time_us
        if is_host_bound(row):
            remark = "most of its end-to-end time is on the host, and is not in time_us"
            row["reason"] = with_remark(row["reason"], remark)
    return row


def without_env_values(text: str, variant: Variant) -> str:
    """Put `$NAME` in place of each variable's value, which may be a token."""
    for name, value in sorted(variant.env.items(), key=lambda pair: -len(pair[1])):
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"${name}")
    return text


def with_env_values(text: str, variant: Variant) -> str:
    for name in sorted(variant.env, key=len, reverse=True):
        text = text.replace(f"${name}", variant.env[name])
    return text
