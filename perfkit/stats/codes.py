"""Why a timed row has no verdict, as a code for programs and as a sentence for people."""

import pandas as pd

from perfkit.core.results import with_remark
from perfkit.enums import StrEnum


class VerdictCode(StrEnum):
    """The values of the column `verdict_code`. It is empty if the interval explains the verdict."""

    NONE = ""
    WAITING = "waiting"
    FEW_SAMPLES = "few_samples"
    NO_BASELINE = "no_baseline"
    NO_SHARED_ROUNDS = "no_shared_rounds"
    SAME_RUN = "same_run"
    HOST_TIME = "host_time"


_REASONS: dict[str, str] = {
    VerdictCode.WAITING: "the machine was busy, and waiting for a core could explain the result",
    VerdictCode.FEW_SAMPLES: "there are too few samples for a verdict",
    VerdictCode.NO_BASELINE: "no baseline was timed for this row",
    VerdictCode.NO_SHARED_ROUNDS: (
        "it shares no rounds with its baseline: time both in one sweep, with interleave= if their cases "
        "differ, or use pk.compare_runs"
    ),
    VerdictCode.SAME_RUN: "both rows are the same measurement, which was reused and not measured again",
    VerdictCode.HOST_TIME: (
        "time on the host changes the result: see end_to_end_us, or use timer='graph' if they will run in "
        "a graph"
    ),
}


def with_verdict_reason(reason: object, code: str) -> str:
    """Return a row's `reason` with the sentence for `code`, in place of one from an earlier comparison."""
    text = reason if isinstance(reason, str) else ""
    for sentence in _REASONS.values():
        text = text.removesuffix(f"; {sentence}").removesuffix(sentence)
    return with_remark(text, _REASONS.get(code, ""))


def why_withheld(comparison: pd.DataFrame) -> list[str]:
    """Return a sentence for each code in the table, with the number of rows that have it."""
    codes = list(comparison.get("verdict_code", ()))
    return [
        f"No verdict for {codes.count(code):,}: {reason}."
        for code, reason in _REASONS.items()
        if code in codes
    ]
