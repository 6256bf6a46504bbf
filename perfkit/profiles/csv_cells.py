"""Parsing a table's cells: in one fast pass if it is as the profiler wrote it, and otherwise with repairs."""

import csv
import re
import warnings
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from perfkit.core.table_files import Table
from perfkit.headers import plain_name
from perfkit.profiles import unreadable
from perfkit.profiles.columns import KERNEL_TYPES, MISSING, REWRITTEN, TEXT_COLUMNS, holds_numbers

# Larger than the default, since every later step takes time for each block of each column.
_BLOCK_BYTES = 2**22
# Arrow's default allocator asks for huge pages, which are slow to get in a virtual machine.
MEMORY_POOL = pa.system_memory_pool()
_NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"


def parse(table: Table, names: list[str]) -> pa.Table:
    """Return the cells as numbers, or as the kind of string that pandas takes without a copy."""
    types = {name: pa.large_string() if name in TEXT_COLUMNS else pa.float64() for name in names}
    types |= {name: pa.int64() for name in names if KERNEL_TYPES.get(name) == "Int64"}
    # These columns are rewritten later. Until then, a dictionary stores each distinct value once.
    types |= dict.fromkeys(REWRITTEN, pa.dictionary(pa.int32(), pa.string()))
    source = table.path if table.sheet is None else pa.py_buffer(table.text().encode())
    try:
        return _read_with_arrow(source, table, names, types)
    except pa.ArrowInvalid:
        return _parse_with_repairs(source, table, names)


def _read_with_arrow(
    source: Any, table: Table, names: list[str], types: dict[str, Any], on_bad_row: Any = None
) -> pa.Table:
    read_options = pyarrow.csv.ReadOptions(
        skip_rows=table.header.line,
        column_names=names,
        # Arrow reports a row's number only when it uses a single thread.
        use_threads=on_bad_row is None,
        block_size=_BLOCK_BYTES,
        encoding=table.encoding,
    )
    return pyarrow.csv.read_csv(
        source,
        read_options,
        pyarrow.csv.ParseOptions(delimiter=table.header.separator, invalid_row_handler=on_bad_row),
        pyarrow.csv.ConvertOptions(column_types=types, null_values=MISSING, strings_can_be_null=True),
        memory_pool=MEMORY_POOL,
    )


def _parse_with_repairs(source: Any, table: Table, names: list[str]) -> pa.Table:
    """Parse a table that has rows of the wrong length, repeated headers, padding or decimal commas."""
    bad_rows = []

    def skip_bad_row(row: Any) -> str:
        if row.text.strip(f' \t"{table.header.separator}'):
            bad_rows.append(row)
        return "skip"

    try:
        cells = _read_with_arrow(source, table, names, dict.fromkeys(names, pa.string()), skip_bad_row)
    except pa.ArrowInvalid as error:
        if "Empty CSV" not in str(error) and "Could not skip" not in str(error):
            raise unreadable(table.path, f"the file is damaged: {error}") from error
        cells = pa.table({name: pa.array([], pa.string()) for name in names})
    text = table.text().rstrip() if bad_rows else ""
    starts = cells["start_us"].drop_null()[:1].to_pylist() if "start_us" in names else []
    repaired = [
        _reliable_cells(row, text.endswith(row.text.rstrip()), table, names, starts) for row in bad_rows
    ]
    cells = pa.concat_tables([cells, pa.Table.from_pylist(repaired, cells.schema)])
    cells = pa.table({name: _stripped(cells[name]) for name in names})
    return _with_numbers(_without_repeated_headers(cells, table), table)


def _without_repeated_headers(cells: pa.Table, table: Table) -> pa.Table:
    index, name = next((index, name) for index, name in enumerate(table.header.names) if name)
    column = cells.column(index)
    spellings = [cell for cell in column.unique().drop_null().to_pylist() if plain_name(cell) == name]
    return cells.filter(pc.invert(pc.is_in(column, pa.array(spellings, pa.string()))))


def _reliable_cells(
    row: Any, is_last: bool, table: Table, names: list[str], other_starts: list[str]
) -> dict[str, str]:
    """Return a short row's cells up to its start time. Any later cell may be in the wrong column."""
    cells = next(csv.reader([row.text], delimiter=table.header.separator))
    width = max(number for number, name in enumerate(table.header.names, 1) if name)
    if len(cells) >= width and not any(cell.strip() for cell in cells[width:]):
        return dict(zip(names, cells, strict=False))
    problem = f"has {len(cells)} cells for the header's {width}"
    if is_last and len(cells) < width:
        raise unreadable(
            table.path, f"the file is truncated: its last row {problem}. Copy or export it again"
        )
    if "start_us" not in names or len(cells) > width:
        raise unreadable(table.path, f"row {row.number} {problem}")
    kept = dict(zip(names[: names.index("start_us") + 1], cells, strict=False))
    # A start time has far more digits than its neighbours, so it shows that no cell before it was lost.
    digits = [len(re.split(r"\D", start.strip())[0]) for start in (kept.get("start_us", ""), *other_starts)]
    is_in_place = len(digits) == 2 and digits[0] == digits[1]
    outcome = "The cells after its start time are left missing" if is_in_place else "It is left out"
    warnings.warn(f"{table.path.name}: row {row.number} {problem}. {outcome}", stacklevel=1)
    return kept if is_in_place else {}


def _with_numbers(cells: pa.Table, table: Table) -> pa.Table:
    """Convert each column that has only numbers, with a decimal point or a decimal comma."""
    numeric = {}
    for name in [name for name in cells.column_names if name not in TEXT_COLUMNS]:
        values = cells[name].unique().drop_null()
        is_number = pc.match_substring_regex(values, _NUMBER)
        if pc.all(is_number, min_count=0).as_py():
            numeric[name] = values
        elif holds_numbers(name):
            cell = values.filter(pc.invert(is_number))[0].as_py()
            reason = f"expected a plain number, with no unit or thousands mark, in {name}, got {cell!r}"
            raise unreadable(table.path, reason)
    values = pa.chunked_array(list(numeric.values()), pa.string())
    with_comma = values.filter(pc.match_substring(values, ","))
    with_point = values.filter(pc.match_substring(values, "."))
    could_be_thousands = pc.all(pc.match_substring_regex(with_comma, r"^[1-9]\d{0,2},\d{3}$")).as_py()
    if len(with_comma) and (len(with_point) or (could_be_thousands and table.header.separator == ",")):
        reason = f"the comma in {with_comma[0].as_py()!r} could be a decimal or a thousands mark"
        raise unreadable(table.path, f"{reason}. Save the file with one decimal mark and no thousands marks")
    numbers = {name: pc.replace_substring(cells[name], ",", ".").cast(pa.float64()) for name in numeric}
    return pa.table({name: numbers.get(name, cells[name]) for name in cells.column_names})


def _stripped(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(cells, pa.array(MISSING)), pa.scalar(None, pa.string()), cells)
