"""Why rows have no time: each cause once, however many rows have it."""

import re

import pandas as pd

from perfkit.core.results import Status, scaled_errors
from perfkit.display import short

MOST_LABELS = 6
MOST_LINE_CHARACTERS = 2000

# Skipped rows come last, so that a thousand of them cannot hide one wrong result.
_ORDER = [Status.WRONG, Status.FAILED, Status.REJECTED, Status.SKIPPED]
# Sizes, values, addresses and times of day differ between the rows of one cause. An error's code does not.
_NUMBER = r"(?<!\w)[-+]?(?:0x[0-9a-f]+|\d+(?:\.\d+)?(?:e[-+]?\d+)?|nan\b|inf\b)"
_NUMBERS = re.compile(
    rf"((?:code|errno|signal|status|ret)(?: is)?[\s:=]*-?\w+)|(?:{_NUMBER},? ?)+", re.IGNORECASE
)


def causes(rows: pd.DataFrame) -> list[str]:
    """Return a sentence for each cause. It quotes one row, which for wrong results is the worst."""
    lost = rows[rows["status"].isin(_ORDER)]
    lost = lost.assign(reason=lost["reason"].fillna("").map(str), max_error=scaled_errors(lost))
    lost = lost.sort_values("status", key=lambda column: column.map(_ORDER.index), kind="stable")
    kinds = lost["reason"].map(lambda reason: _NUMBERS.sub(r"\1", _ends(reason)))
    sentences = []
    for (status, _), group in lost.groupby([lost["status"], kinds], sort=False):
        quoted = group.sort_values("max_error", ascending=False, kind="stable").iloc[0]
        where = short(quoted.get("at", quoted["case"]))
        if group["variant"].nunique() > 1:
            where = f"{quoted['variant']} at {where}"
        where = f", such as {where}" if len(group) > 1 else f", at {where}"
        sentences.append(
            f"{len(group):,} {status} ({some_labels(group)}){where}: "
            f"{_ends(quoted['reason']) or 'no reason is recorded'}"
        )
    return sentences


def some_labels(rows: pd.DataFrame) -> str:
    labels = rows["variant"].unique()
    return ", ".join(labels[:MOST_LABELS]) + (", ..." if len(labels) > MOST_LABELS else "")


def _ends(reason: str) -> str:
    """Return the first and the last line. torch_npu ends with a stamp, so then also the line before it."""
    # A masked table has each line break as an escape.
    lines = [line.strip() for line in re.split(r"(?:\\r)?\\n", reason) if line.strip()]
    kept = 2 if lines and lines[-1].startswith("[ERROR]") else 1
    first, last = lines[:-kept][:1], lines[-kept:]
    gap = " … " if len(lines) > kept + 1 else " "
    return gap.join([*map(short, first), " ".join(map(_limited, last))])


def _limited(line: str) -> str:
    half = MOST_LINE_CHARACTERS // 2
    return line if len(line) <= MOST_LINE_CHARACTERS else f"{line[:half]} … {line[-half:]}"
