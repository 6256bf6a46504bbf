"""Finding the header of a table that a person or a spreadsheet has saved."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import NamedTuple

SEPARATORS = ",;\t|"


class Header(NamedTuple):
    """The header's line number, counted from 1, and the `plain_name` of each column."""

    line: int
    separator: str
    names: list[str]
    has_line_end: bool

    def is_repeated_in(self, cells: list[str]) -> bool:
        return [plain_name(cell) for cell in cells] == self.names


def find_header(lines: Iterable[str], is_header: Callable[[list[str]], bool]) -> Header | None:
    """Return the first line that `is_header` accepts. Each line is split at its most common separator."""
    for number, line in enumerate(lines, 1):
        has_line_end = line.endswith("\n")
        # Before Python 3.11, the csv module raises on a NUL.
        line = line[: csv.field_size_limit()].removeprefix("\ufeff").replace("\0", " ")
        separator = max(SEPARATORS, key=line.count)
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        names = [plain_name(cell) for cell in cells]
        if is_header(names):
            return Header(number, separator, names, has_line_end)
    return None


def plain_name(cell: str) -> str:
    """Return a column's name in one spelling: `Task Duration(us)` becomes `task_duration_us`."""
    # A Chinese input method may type full-width letters.
    cell = unicodedata.normalize("NFKC", cell)
    return re.sub(r"[\W_]+", "_", cell.lower().replace("%", "percent")).strip("_")
