"""Cases in a CSV file: a column `op`, and a column for each field that is not left at its default."""

import csv
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from perfkit.core.case import Case
from perfkit.core.cells import (
    NOTE_COLUMNS,
    WORDS,
    case_from_cells,
    case_to_cells,
    case_type_named,
    write_cell,
)
from perfkit.errors import ContractError, as_list
from perfkit.files import expanded
from perfkit.headers import NOT_UTF8, find_header, plain_name
from perfkit.privacy import masked, unmasked

_MASKED_COLUMN = "name_is_masked"


def read_cases(path: str | os.PathLike[str]) -> list[Case]:
    """The cases in a workload file, in order. Anything unreadable raises an error that names its line."""
    path = expanded(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ContractError("read_cases", "path", str(path), f"expected a file: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ContractError("read_cases", "path", str(path), NOT_UTF8) from error
    cases = []
    for line, cells in _records(text, path):
        try:
            if WORDS.get(cells.pop(_MASKED_COLUMN, "").lower()) and "name" in cells:
                cells["name"] = unmasked(cells["name"])
            cases.append(case_from_cells(cells))
        except ContractError as error:
            reason = f"{error.reason} (line {line} of {path.name})"
            raise ContractError("read_cases", error.argument, error.value, reason) from error
    if not cases:
        raise ContractError("read_cases", "path", str(path), "expected at least one row under the header")
    return cases


def write_cases(cases: Iterable[Case], path: str | os.PathLike[str]) -> None:
    """A new workload file. One that exists may hold hand edits, so it is never replaced."""
    rows = []
    for case in as_list(cases):
        if not isinstance(case, Case) or case.given:
            raise ContractError("write_cases", "cases", case, "expected a case that makes its own inputs")
        rows.append(case_to_cells(case))
        name = masked(case.name)
        if name != case.name and unmasked(name) == case.name:
            # The column tells a mask from a `~` that the user typed.
            rows[-1] |= {"name": write_cell(name), _MASKED_COLUMN: "yes"}
    if not rows:
        raise ContractError("write_cases", "cases", rows, "expected at least one case")
    try:
        with expanded(path).open("x", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list({name: None for row in rows for name in row}))
            writer.writeheader()
            writer.writerows(rows)
    except OSError as error:
        raise ContractError(
            "write_cases", "path", str(path), f"expected a new file: {error.strerror}"
        ) from error


def _records(text: str, path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    lines = io.StringIO(text).readlines()
    if not (found := find_header(lines, lambda names: "op" in names)):
        raise ContractError("read_cases", "path", str(path), "expected a header line with a column 'op'")
    start, separator, header = found

    def refuse(line: int, reason: str) -> ContractError:
        return ContractError("read_cases", "path", str(path), f"line {line} {reason}")

    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise refuse(start, f"names the column {repeated[0]!r} twice")
    # Strict, or one unclosed quote would swallow every row after it.
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        rows = [(start + reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise refuse(
            start + reader.line_num, f"is reached with a stray or unclosed quote ({error})"
        ) from error
    named = max(place for place, name in enumerate(header, 1) if name not in NOTE_COLUMNS)
    for line, cells in rows:
        if not any(cells):
            continue
        if cells[0].startswith("#"):
            if any(map(case_type_named, cells[1:])):
                raise refuse(line, "could be a comment or a case named with a #; delete the line or the #")
            continue
        if len(cells) < named:
            raise refuse(
                line, f"has {len(cells)} cells for the header's {named}, so it may have been cut short"
            )
        if any(cells[len(header) :]):
            raise refuse(line, f"has more cells than the header; quote a cell that holds {separator!r}")
        if [plain_name(cell) for cell in cells] != header:
            pairs = zip(header, cells, strict=False)
            yield line, {name: cell for name, cell in pairs if cell}
