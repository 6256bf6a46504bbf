"""Cases in a CSV or .xlsx file: a column `op`, and a column for each field that is not at its default."""

import csv
import io
import os
from collections.abc import Iterable, Iterator

from perfkit.core.case import Case
from perfkit.core.cells import (
    NOTE_COLUMNS,
    WORDS,
    case_from_cells,
    case_to_cells,
    case_type_named,
    write_cell,
)
from perfkit.core.table_files import (
    ENCODINGS_NOTE,
    OTHER_WORKBOOK_SUFFIXES,
    WORKBOOK_SUFFIX,
    Table,
    find_tables,
    only_table,
    workbook_bytes,
)
from perfkit.errors import ContractError, Refused, as_list
from perfkit.files import ARCHIVE_SUFFIXES, checked_path
from perfkit.privacy import masked, unmasked

_MASKED_COLUMN = "name_is_masked"


def read_cases(path: str | os.PathLike[str]) -> list[Case]:
    """Return the cases in a workload file, in order. An error names the line that cannot be read.

    Args:
        path: A CSV file in UTF-8, GBK or UTF-16, or an .xlsx file.
    """
    if not (tables := find_tables(path, "read_cases", lambda names: "op" in names)):
        raise Refused("read_cases", f"{path}: there is no header line with a column 'op'. {ENCODINGS_NOTE}")
    table = only_table(tables)
    cases = []
    for line, cells in _records(table):
        try:
            if WORDS.get(cells.pop(_MASKED_COLUMN, "").lower()) and "name" in cells:
                cells["name"] = unmasked(cells["name"])
            cases.append(case_from_cells(cells))
        except ContractError as error:
            reason = f"{error.reason} (line {line} of {table.path.name})"
            if isinstance(error, Refused):
                raise Refused("read_cases", reason) from error
            raise ContractError("read_cases", error.argument, error.value, reason) from error
    if not cases:
        raise Refused("read_cases", f"{path}: there must be at least one row under the header")
    return cases


def write_cases(cases: Iterable[Case], path: str | os.PathLike[str]) -> None:
    """Write a new workload file. An existing file is never replaced, since it may have edits.

    Args:
        cases: Cases that make their inputs, so not those from `Case.from_inputs`.
        path: A name that ends in .xlsx gives a workbook. Otherwise the file is a CSV in UTF-8.
    """
    records = [_record_of(case) for case in as_list(cases)]
    if not records:
        raise ContractError("write_cases", "cases", records, "expected at least one case")
    path = checked_path(path, "write_cases", "path")
    columns = list(dict.fromkeys(column for record in records for column in record))
    rows = [columns, *([record.get(column, "") for column in columns] for record in records)]
    content = _file_content(rows, path.suffix.lower())
    try:
        with path.open("xb") as file:
            file.write(content)
    except OSError as error:
        raise Refused("write_cases", f"{path}: cannot write a new file: {error.strerror}") from error


def _record_of(case: Case) -> dict[str, str]:
    if not isinstance(case, Case) or case.given:
        raise ContractError("write_cases", "cases", case, "expected a case that makes its own inputs")
    record = case_to_cells(case)
    name = masked(case.name)
    if name != case.name and unmasked(name) == case.name:
        # Without this column, a masked home folder would look like a `~` that the user typed.
        record |= {"name": write_cell(name), _MASKED_COLUMN: "yes"}
    return record


def _file_content(rows: list[list[str]], suffix: str) -> bytes:
    if suffix in (*OTHER_WORKBOOK_SUFFIXES, *ARCHIVE_SUFFIXES):
        raise ContractError("write_cases", "path", suffix, "expected a name that ends in .csv or .xlsx")
    if suffix != WORKBOOK_SUFFIX:
        buffer = io.StringIO()
        csv.writer(buffer).writerows(rows)
        text = buffer.getvalue()
        # Without a byte order mark, Excel shows Chinese text wrongly.
        return text.encode("utf-8" if text.isascii() else "utf-8-sig")
    if unfit := [cell for row in rows for cell in row if any(character < " " for character in cell)]:
        reason = "expected text with no line break or control character, or a name that ends in .csv"
        raise ContractError("write_cases", "cases", unfit[0], reason)
    return workbook_bytes(rows)


def _records(table: Table) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each case's line number, and its cells that are not empty."""
    names = table.header.names

    def bad_line(line: int, reason: str) -> Refused:
        return Refused("read_cases", f"{table.path}: line {line} {reason}")

    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise bad_line(table.header.line, f"names the column {repeated[0]!r} twice")
    for line, cells in table.rows():
        if cells[0].startswith("#"):
            if any(map(case_type_named, cells[1:])):
                raise bad_line(line, "could be a comment or a case named with a #; delete the line or the #")
            continue
        record = {name: cell for name, cell in zip(names, cells, strict=False) if cell}
        # A row may stop before its notes. A column such as `source` is no note if the case has that field.
        fields = getattr(case_type_named(record.get("op", "")), "__dataclass_fields__", ())
        notes = set(NOTE_COLUMNS) - {field.lower() for field in fields}
        width = max(number for number, name in enumerate(names, 1) if name not in notes)
        if len(cells) < width:
            raise bad_line(line, f"has {len(cells)} cells for the header's {width}, so it may be cut short")
        if any(cells[len(names) :]):
            advice = f"quote a cell that holds {table.header.separator!r}"
            raise bad_line(line, f"has more cells than the header; {advice}")
        yield line, record
