"""Finding the header of a CSV file that a person or a spreadsheet has saved."""

import csv
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

SEPARATORS = ",;\t|"
NOT_UTF8 = "expected UTF-8 text; save it as CSV UTF-8"


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def find_header(lines: Iterable[str], fits: Callable[[list[str]], bool]) -> Header | None:
    """The first line whose names fit, split at its commonest separator. What is above it is a title."""
    for number, line in enumerate(lines, 1):
        line = line[: csv.field_size_limit()]
        separator = max(SEPARATORS, key=line.count)
        names = [
            plain_name(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        ]
        if fits(names):
            return Header(number, separator, names)
    return None


def plain_name(cell: str) -> str:
    """`Task Duration(us)` becomes `task_duration_us`."""
    return re.sub(r"[\W_]+", "_", cell.lower().replace("%", "percent")).strip("_")
