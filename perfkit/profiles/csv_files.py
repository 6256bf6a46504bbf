"""Reading one of the profilers' tables, as it was written or as a spreadsheet saved it."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from perfkit.core.table_files import ENCODINGS_NOTE, Table, find_tables, only_table
from perfkit.errors import Refused
from perfkit.profiles import unreadable
from perfkit.profiles.columns import MISSING, REWRITTEN, TEXT, canonical, remapped, tidied
from perfkit.profiles.csv_cells import MEMORY_POOL, parse

# The columns that identify each kind of table. A chip with one kind of core has no block columns.
_KINDS = (
    ("kernels", {"name", "start_us", "duration_us"}),
    ("launch", {"name", "type", "duration_us", "rated_clock_mhz"}),
    ("cores", {"block_id", "sub_block_id"}),
    ("instructions", {"instr", "pipe", "cycles"}),
    ("source_lines", {"code", "cycles"}),
)
# An older msprof op writes no clocks. A kernel table that has lost its start times has these columns too.
_OLD_LAUNCH = {"name", "type", "duration_us", "block_dim"}
# The profilers' tables that list no launches with their operators, each with its columns and what it holds.
_OTHER_TABLES = (
    ("op_statistic", {"type", "count", "total_time_us"}, "totals for each operator type"),
    ("api_statistic", {"api_name", "count"}, "totals of the host's calls"),
    ("step_trace_time", {"computing", "free"}, "totals for each step"),
    ("task_time", {"kernel_name", "task_time_us"}, "tasks without their operators, shapes or counters"),
    ("operator_details", {"name", "host_self_duration_us"}, "the framework's operators"),
    ("aicore_intermediate", {"full_op_name", "execution_time"}, "MindSpore's average times"),
)
_MAX_TITLE_LINES = 100
_MICROSECONDS = pa.decimal128(25, 9)


def kind_of(path: Path) -> str:
    """Return which kind of table a file holds, judged by its columns."""
    return _kind(_find_tables(path)[0].header.names)


def read_csv(path: Path, kind: str) -> pd.DataFrame:
    """Return the file's rows, with perfkit's column names and an exact `start_ns`."""
    file = only_table(_find_tables(path))
    if (actual_kind := _kind(file.header.names)) != kind:
        raise unreadable(path, f"its name says that it is a table of {kind}, but it is one of {actual_kind}")
    names = [canonical(name) or f"_{index}" for index, name in enumerate(file.header.names)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise unreadable(path, f"the header names the column {repeated[0]!r} twice")
    table = parse(file, names).select([name for name in names if not name.startswith("_")])
    text = pd.api.types.pandas_dtype(TEXT)
    types = {pa.int64(): pd.Int64Dtype(), pa.large_string(): text, pa.string(): text}
    with ThreadPoolExecutor(1) as pool:
        starts_ns = pool.submit(_exact_ns, table["start_us"], path) if "start_us" in names else None
        other_columns = table.select([name for name in table.column_names if name != "start_us"])
        rows = other_columns.to_pandas(memory_pool=MEMORY_POOL, types_mapper=types.get)
    if starts_ns:
        rows["start_ns"] = starts_ns.result().to_pandas(types_mapper=types.get)
    del table, other_columns
    rows = remapped(
        rows, {name: tidied for name in rows.select_dtypes(exclude="number") if name not in REWRITTEN}
    )
    if all(rows[name].hasnans for name in rows):
        rows = rows.dropna(how="all", ignore_index=True)
    if "start_ns" in rows and rows["start_ns"].hasnans:
        is_note = rows.filter(["start_ns", "type", "core", "stream", "task"]).isna().all(axis=1)
        if is_note.any():
            raise unreadable(
                path, "a row has no start time, type or core. Remove any total or note in the table"
            )
    if len(rows) and _is_total(rows.iloc[-1]):
        raise unreadable(path, "the last row is a total, which would be counted again. Remove it")
    return rows


def _is_total(row: pd.Series) -> bool:
    texts = [cell.lower() for cell in row if isinstance(cell, str)]
    return len(texts) == 1 and texts[0] in ("total", "合计", "总计")


def _kind(header_names: list[str]) -> str:
    names = set(map(canonical, header_names))
    for kind, needed in _KINDS:
        if needed <= names:
            return kind
    if names >= _OLD_LAUNCH and names.isdisjoint({"core", "input_shapes", "wait_us"}):
        return "launch"
    has_counters = any(name.startswith("aic_") for name in names)
    return (
        "cores" if has_counters and names.isdisjoint({"name", "block_id", "sub_block_id", "start_us"}) else ""
    )


def refuse_other_table(path: Path) -> None:
    """Raise an error that names the table, if the file is one of a profiler's tables that cannot be used."""
    for name, columns, contents in _OTHER_TABLES:
        if _has_columns(path, columns):
            raise unreadable(
                path,
                f"this is the profiler's {name} table, which has only {contents}. Pass kernel_details.csv or "
                "op_summary*.csv, which the profiler writes beside it, or the capture's whole folder",
            )


def _has_columns(path: Path, columns: set[str]) -> bool:
    try:
        return bool(
            find_tables(
                path, "read_profile", lambda names: columns <= set(map(canonical, names)), _MAX_TITLE_LINES
            )
        )
    except Refused:
        return False


def _find_tables(path: Path) -> list[Table]:
    tables = find_tables(path, "read_profile", lambda names: bool(_kind(names)), _MAX_TITLE_LINES)
    if not tables:
        # A byte order mark and an empty line take up to 6 bytes.
        if path.stat().st_size <= 6:
            raise unreadable(path, "the file is empty, so its export or copy was cut short")
        refuse_other_table(path)
        raise unreadable(
            path,
            "there is no header with a kernel's name, start time and duration, or of an msprof op table. "
            f"Pass the capture's folder, or check that the file is not truncated. {ENCODINGS_NOTE}",
        )
    if not tables[0].header.has_line_end:
        raise unreadable(path, "the file is truncated within its header. Copy or export it again")
    return tables


def _exact_ns(cells: pa.ChunkedArray, path: Path) -> pa.ChunkedArray:
    """Convert start times from µs to ns. They need 19 digits, so a float64, with 16, is not used."""
    starts = pc.utf8_trim_whitespace(cells)
    # Matching a pattern on every cell is slow, so it is skipped if the column has only digits and points.
    if pc.max(pc.binary_length(pc.ascii_ltrim(starts, "0123456789."))).as_py():
        starts = _checked_starts(starts, path)
    try:
        microseconds = starts.cast(_MICROSECONDS)
    except pa.ArrowInvalid:
        microseconds = _checked_starts(starts, path).cast(_MICROSECONDS)
    first_starts = starts[:1000]
    # Excel keeps 15 digits of a number.
    if (
        len(first_starts) >= 10
        and pc.all(pc.match_substring_regex(first_starts, r"^\d{15}0(\.0*)?$")).as_py()
    ):
        warnings.warn(f"{path.name}: a spreadsheet seems to have rounded start times to 10 µs", stacklevel=1)
    return pc.multiply(microseconds, pa.scalar(1000, pa.int16())).cast(pa.int64(), safe=False)


def _checked_starts(starts: pa.ChunkedArray, path: Path) -> pa.ChunkedArray:
    starts = pc.replace_substring(starts, ",", ".")
    # Scientific notation is exact only if it shows every digit down to the microsecond.
    is_exact = pc.match_substring_regex(starts, r"^(\d{1,16}(\.\d{0,9})?|\d\.\d{15,24}[eE]\+?15)$")
    for cell in starts.filter(pc.invert(is_exact)).unique().to_pylist():
        if cell not in MISSING:
            cause = "it is no plain number"
            if "e+" in cell.lower():
                cause = "a spreadsheet has rounded it. Use the original file"
            raise unreadable(path, f"expected an exact start time, got {cell!r}: {cause}")
    return pc.if_else(is_exact, starts, None)
