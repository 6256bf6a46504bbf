"""Reading one of the profilers' CSV files, as written or as a spreadsheet saved it."""

import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from perfkit.headers import NOT_UTF8, Header, find_header
from perfkit.profiles import unreadable
from perfkit.profiles.columns import MISSING, REWRITTEN, TEXT, canonical, remapped, tidied
from perfkit.profiles.csv_cells import MEMORY, parse

# The columns by which each kind of table is known. A chip with one kind of core has no block columns.
_KINDS = (
    ("kernels", {"name", "start_us", "duration_us"}),
    ("launch", {"name", "type", "duration_us", "rated_clock_mhz"}),
    ("cores", {"block_id", "sub_block_id"}),
    ("instructions", {"instr", "pipe", "call_count", "cycles"}),
    ("source_lines", {"code", "call_count", "cycles"}),
)
_TITLE_LINES = 100
_MICROSECONDS = pa.decimal128(25, 9)


def kind_of(path: Path) -> str:
    """Which table a file holds, by its columns."""
    return _kind(_header(path).names)


def read_csv(path: Path, kind: str) -> pd.DataFrame:
    """The file's rows under the project's column names, with `start_ns` exact."""
    header = _header(path)
    if (found := _kind(header.names)) != kind:
        raise unreadable(path, f"expected a table of {kind}, as its name says, got one of {found}")
    names = [canonical(name) or f"_{place}" for place, name in enumerate(header.names)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise unreadable(path, f"expected each column once, got {repeated[0]!r} twice")
    table = parse(path, header, names).select([name for name in names if not name.startswith("_")])
    text = pd.api.types.pandas_dtype(TEXT)
    types = {pa.int64(): pd.Int64Dtype(), pa.large_string(): text, pa.string(): text}
    with ThreadPoolExecutor(1) as pool:
        starts_ns = pool.submit(_exact_ns, table["start_us"], path) if "start_us" in names else None
        rest = table.select([name for name in table.column_names if name != "start_us"])
        rows = rest.to_pandas(memory_pool=MEMORY, types_mapper=types.get)
    if starts_ns:
        rows["start_ns"] = starts_ns.result().to_pandas(types_mapper=types.get)
    del table, rest
    rows = remapped(
        rows, {name: tidied for name in rows.select_dtypes(exclude="number") if name not in REWRITTEN}
    )
    if all(rows[name].hasnans for name in rows):
        rows = rows.dropna(how="all", ignore_index=True)
    if "start_ns" in rows and rows["start_ns"].hasnans:
        is_bare = rows.filter(["start_ns", "type", "core", "stream", "task"]).isna().all(axis=1)
        if is_bare.any():
            raise unreadable(
                path, "a row has no start time, type or core. Remove any total or note in the table"
            )
    return rows


def _kind(names: list[str]) -> str:
    found = set(map(canonical, names))
    is_one_core = (
        any(name.startswith("aic_") for name in found)
        and not {"name", "block_id", "sub_block_id", "start_us"} & found
    )
    return next((kind for kind, needed in _KINDS if needed <= found), "cores" if is_one_core else "")


def _header(path: Path) -> Header:
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = list(itertools.islice(file, _TITLE_LINES))
    except UnicodeDecodeError as error:
        raise unreadable(path, NOT_UTF8) from error
    header = find_header(lines, lambda names: bool(_kind(names)))
    if header and not lines[header.line - 1].endswith("\n"):
        raise unreadable(path, "the file is truncated within its header. Copy or export it again")
    if header:
        return header
    if not any(line.strip() for line in lines):
        raise unreadable(path, "the file is empty, so its export or copy was cut short")
    reason = "found no header with a kernel's name, start time and duration, nor an msprof op table's"
    raise unreadable(path, f"{reason}. Pass the capture's folder, or check that the file is not truncated")


def _exact_ns(cells: pa.ChunkedArray, path: Path) -> pa.ChunkedArray:
    """A start time needs 19 digits and a float64 has 16, so it never becomes one."""
    starts = pc.utf8_trim_whitespace(cells)
    # Matching a pattern on every cell is slow, so a column of plain digits and points is spared it.
    if pc.max(pc.binary_length(pc.ascii_ltrim(starts, "0123456789."))).as_py():
        starts = _checked_starts(starts, path)
    try:
        microseconds = starts.cast(_MICROSECONDS)
    except pa.ArrowInvalid:
        microseconds = _checked_starts(starts, path).cast(_MICROSECONDS)
    first = starts[:1000]
    if len(first) >= 10 and pc.all(pc.match_substring_regex(first, r"^\d{15}0(\.0*)?$")).as_py():
        warnings.warn(f"{path.name}: a spreadsheet seems to have rounded start times to 10 µs", stacklevel=1)
    return pc.multiply(microseconds, pa.scalar(1000, pa.int16())).cast(pa.int64(), safe=False)


def _checked_starts(starts: pa.ChunkedArray, path: Path) -> pa.ChunkedArray:
    starts = pc.replace_substring(starts, ",", ".")
    # Scientific notation is exact only if it shows every digit down to the microsecond.
    is_exact = pc.match_substring_regex(starts, r"^(\d{1,16}(\.\d{0,9})?|\d\.\d{15,24}[eE]\+?15)$")
    for cell in starts.filter(pc.invert(is_exact)).unique().to_pylist():
        if cell not in MISSING:
            is_rounded = "e+" in cell.lower()
            why = (
                "a spreadsheet has rounded it. Use the original file"
                if is_rounded
                else "it is no plain number"
            )
            raise unreadable(path, f"expected an exact start time, got {cell!r}: {why}")
    return pc.if_else(is_exact, starts, None)
