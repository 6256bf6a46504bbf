"""Parsing a CSV file's cells: in one fast pass if it is as the profiler wrote it, else with repairs."""

import csv
import warnings
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from perfkit.headers import NOT_UTF8, Header, plain_name
from perfkit.profiles import unreadable
from perfkit.profiles.columns import KERNEL_TYPES, MISSING, REWRITTEN, TEXT_COLUMNS, holds_numbers

# Larger than the default, since every later step pays for each block of each column.
_BLOCK_BYTES = 2**22
# Arrow's own allocator asks for huge pages, which a virtual machine takes longer to provide than to fill.
MEMORY = pa.system_memory_pool()
_NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"


def parse(path: Path, header: Header, names: list[str]) -> pa.Table:
    """Numbers as numbers, and the rest as the kind of string that pandas takes without a copy."""
    types = {name: pa.large_string() if name in TEXT_COLUMNS else pa.float64() for name in names}
    types |= {name: pa.int64() for name in names if KERNEL_TYPES.get(name) == "Int64"}
    # These are all rewritten, so each distinct value is held just once until then.
    types |= dict.fromkeys(REWRITTEN, pa.dictionary(pa.int32(), pa.string()))
    try:
        return _parse(path, header, names, types)
    except pa.ArrowInvalid:
        return _parse_untidy(path, header, names)


def _parse(path: Path, header: Header, names: list[str], types: dict[str, Any], **on_misfit: Any) -> pa.Table:
    return pyarrow.csv.read_csv(
        path,
        # Only a single thread knows a row's number.
        pyarrow.csv.ReadOptions(
            skip_rows=header.line, column_names=names, use_threads=not on_misfit, block_size=_BLOCK_BYTES
        ),
        pyarrow.csv.ParseOptions(delimiter=header.separator, **on_misfit),
        pyarrow.csv.ConvertOptions(column_types=types, null_values=MISSING, strings_can_be_null=True),
        memory_pool=MEMORY,
    )


def _parse_untidy(path: Path, header: Header, names: list[str]) -> pa.Table:
    """The slower way, for rows of the wrong length, repeated headers, padding and decimal commas."""
    misfits = []

    def set_aside(row: Any) -> str:
        misfits.append(row)
        return "skip"

    try:
        table = _parse(path, header, names, dict.fromkeys(names, pa.string()), invalid_row_handler=set_aside)
    except pa.ArrowInvalid as error:
        if "Empty CSV" not in str(error) and "Could not skip" not in str(error):
            raise unreadable(
                path, NOT_UTF8 if "UTF8" in str(error) else f"the file is damaged: {error}"
            ) from error
        table = pa.table({name: pa.array([], pa.string()) for name in names})
    misfits = [row for row in misfits if row.text.strip(f' \t"{header.separator}')]
    content = path.read_bytes().rstrip() if misfits else b""
    rows = [_salvaged(row, content, path, header, names) for row in misfits]
    table = pa.concat_tables([table, pa.Table.from_pylist(rows, table.schema)])
    columns = {name: _stripped(table[name]) for name in names}
    first = next(place for place, name in enumerate(header.names) if name)
    echoes = [
        cell
        for cell in columns[names[first]].unique().drop_null().to_pylist()
        if plain_name(cell) == header.names[first]
    ]
    table = pa.table(columns).filter(
        pc.invert(pc.is_in(columns[names[first]], pa.array(echoes, pa.string())))
    )
    return _with_numbers(table, path, header)


def _salvaged(row: Any, content: bytes, path: Path, header: Header, names: list[str]) -> dict[str, str]:
    """The sure part of a row with the wrong number of cells. Any later cell may sit under the wrong name."""
    cells = next(csv.reader([row.text], delimiter=header.separator))
    named = max(place for place, name in enumerate(header.names, 1) if name)
    if len(cells) >= named and not any(cell.strip() for cell in cells[named:]):
        return dict(zip(names, cells, strict=False))
    size = f"has {len(cells)} cells for the header's {named}"
    if content.endswith(row.text.rstrip().encode()) and len(cells) < named:
        raise unreadable(path, f"the file is truncated: its last row {size}. Copy or export it again")
    sure = names.index("duration_us") + 1 if "start_us" in names else named
    if not sure <= len(cells) < named:
        raise unreadable(path, f"row {row.number} {size}")
    warnings.warn(
        f"{path.name}: row {row.number} {size}. Its duration may be another cell's, "
        "and later cells are left missing",
        stacklevel=1,
    )
    return dict(zip(names[:sure], cells, strict=False))


def _with_numbers(table: pa.Table, path: Path, header: Header) -> pa.Table:
    numeric = {}
    for name in [name for name in table.column_names if name not in TEXT_COLUMNS]:
        cells = table[name].unique().drop_null()
        fits = pc.match_substring_regex(cells, _NUMBER)
        if pc.all(fits, min_count=0).as_py():
            numeric[name] = cells
        elif holds_numbers(name):
            cell = cells.filter(pc.invert(fits))[0].as_py()
            raise unreadable(
                path, f"expected a plain number, with no unit or thousands mark, in {name}, got {cell!r}"
            )
    cells = pa.chunked_array(list(numeric.values()), pa.string())
    commas, points = (cells.filter(pc.match_substring(cells, mark)) for mark in ",.")
    could_be_thousands = pc.all(pc.match_substring_regex(commas, r"^[1-9]\d{0,2},\d{3}$")).as_py()
    if len(commas) and (len(points) or (could_be_thousands and header.separator == ",")):
        reason = f"the comma in {commas[0].as_py()!r} could be a decimal or a thousands mark"
        raise unreadable(path, f"{reason}. Save the file with one decimal mark and no thousands marks")
    numbers = {name: pc.replace_substring(table[name], ",", ".").cast(pa.float64()) for name in numeric}
    return pa.table({name: numbers.get(name, table[name]) for name in table.column_names})


def _stripped(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(cells, pa.array(MISSING)), pa.scalar(None, pa.string()), cells)
