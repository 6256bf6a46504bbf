"""Opening a table that a person or a spreadsheet has saved, as text or as an Excel workbook."""

import csv
import io
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import charset_normalizer

from perfkit.errors import Refused
from perfkit.files import checked_path
from perfkit.headers import Header, find_header

WORKBOOK_SUFFIX = ".xlsx"
OTHER_WORKBOOK_SUFFIXES = (".xls", ".xlsb", ".xlsm", ".ods", ".et")
ENCODINGS_NOTE = "Text must be in UTF-8, GBK or UTF-16"

# GB18030 includes GBK. `utf_16` is with a byte order mark, and the last two are without.
_ENCODINGS = ["ascii", "utf_8", "gb18030", "utf_16", "utf_16_le", "utf_16_be"]
_BLOCK_BYTES = 2**16


@dataclass(frozen=True)
class Table:
    """A table in a text file, or on one sheet of a workbook. `op` is the reader's name, for errors."""

    op: str
    path: Path
    header: Header
    encoding: str = "utf_8"
    sheet: str | None = None

    def text(self) -> str:
        """Return the whole file or sheet as CSV text."""
        if self.sheet is None:
            return self.path.read_text(self.encoding)
        with _open_workbook(self.path, self.op) as workbook:
            return "".join(_csv_lines(workbook[self.sheet], len(self.header.names)))

    def rows(self) -> list[tuple[int, list[str]]]:
        """Return the line number and the cells of each row. Empty rows and repeated headers are left out."""
        if self.sheet is not None:
            self._require_calculated(self.sheet)
        lines = io.StringIO(self.text()).readlines()[self.header.line :]
        # Without `strict`, an unclosed quote would put all later rows into one cell.
        reader = csv.reader(lines, delimiter=self.header.separator, skipinitialspace=True, strict=True)
        try:
            rows = [(self.header.line + reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            line = self.header.line + reader.line_num
            reason = f"there is a stray or unclosed quote at or before line {line} ({error})"
            raise Refused(self.op, f"{self.path}: {reason}") from error
        return [(line, cells) for line, cells in rows if any(cells) and not self.header.is_repeated_in(cells)]

    def _require_calculated(self, sheet: str) -> None:
        """A formula that a program wrote has no value until Excel saves it, and would read as empty."""
        with (
            _open_workbook(self.path, self.op) as values,
            _open_workbook(self.path, self.op, values_only=False) as formulas,
        ):
            rows = zip(values[sheet].iter_rows(), formulas[sheet].iter_rows(), strict=True)
            empty = [
                formula.coordinate
                for value_row, formula_row in rows
                for value, formula in zip(value_row, formula_row, strict=True)
                if formula.data_type == "f" and value.value is None and value.data_type == "n"
            ]
        if empty:
            reason = f"the formula in {empty[0]} has no value. Open the file in Excel and save it"
            raise Refused(self.op, f"{self.path}: {reason}")


def find_tables(
    path: object, op: str, is_header: Callable[[list[str]], bool], max_lines: int | None = None
) -> list[Table]:
    """Return the tables whose header `is_header` accepts. Only a workbook can have more than one.

    Args:
        path: A text file or an .xlsx file.
        op: The reader's name, for errors.
        is_header: Gets the `plain_name` of each cell of a line.
        max_lines: How many lines to search. Unset, all.
    """
    path = checked_path(path, op, "path")
    if path.suffix.lower() in OTHER_WORKBOOK_SUFFIXES:
        raise Refused(op, f"{path}: {path.suffix} files cannot be read. Save it as .xlsx or as CSV")
    tables = []
    try:
        if path.suffix.lower() == WORKBOOK_SUFFIX:
            with _open_workbook(path, op) as workbook:
                for sheet in workbook.worksheets:
                    if header := find_header(itertools.islice(_csv_lines(sheet), max_lines), is_header):
                        tables.append(Table(op, path, header, sheet=sheet.title))
        else:
            status = path.stat()
            encoding = _encoding_of(path, op, (status.st_size, status.st_ctime_ns))
            with path.open(encoding=encoding) as file:
                if header := find_header(itertools.islice(file, max_lines), is_header):
                    tables.append(Table(op, path, header, encoding))
    except OSError as error:
        raise Refused(op, f"{path}: {error.strerror or error}") from error
    return tables


def only_table(tables: list[Table]) -> Table:
    """Return the table, or raise if several sheets have one."""
    if len(tables) > 1:
        sheets = ", ".join(repr(table.sheet) for table in tables)
        reason = f"several sheets have the header: {sheets}. Save the sheet that you want as a separate file"
        raise Refused(tables[0].op, f"{tables[0].path}: {reason}")
    return tables[0]


def workbook_bytes(rows: Iterable[list[str]]) -> bytes:
    """Return an .xlsx file with one sheet, whose cells are all text."""
    import openpyxl

    workbook = openpyxl.Workbook()
    sheet = workbook.worksheets[0]
    for row in rows:
        sheet.append(row)
    for cell in itertools.chain.from_iterable(sheet.iter_rows()):
        cell.data_type = "s"
    content = io.BytesIO()
    workbook.save(content)
    return content.getvalue()


@lru_cache(maxsize=8)
def _encoding_of(path: Path, op: str, _version: tuple[int, int]) -> str:
    """It is cached, because it reads the whole file, and a profile is opened once more to learn its kind."""
    # Each encoding must decode all of the bytes. Among those that do, only the start of the file is scored,
    # since rows of numbers score badly in the right encoding too. The default threshold rejects short files.
    matches = charset_normalizer.from_bytes(
        _without_ascii_blocks(path),
        cp_isolation=_ENCODINGS,
        steps=1,
        threshold=10,
        preemptive_behaviour=False,
    )
    if (best := matches.best()) is None:
        raise Refused(op, f"{path}: the file is not text, or is damaged. {ENCODINGS_NOTE}")
    # Short UTF-8 text can score better in another encoding, but other text is very seldom valid UTF-8.
    # UTF-16 is the exception, and shows by its zero bytes.
    is_utf_8 = any(match.encoding == "utf_8" and "\0" not in str(match) for match in matches)
    return "utf_8" if is_utf_8 or best.encoding == "ascii" else best.encoding


def _without_ascii_blocks(path: Path) -> bytes:
    """Return the file's start and its blocks that are not ASCII, so that a large file is not held twice."""
    blocks = []
    is_needed = True
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            if is_needed or not block.isascii():
                blocks.append(block)
            # A character may continue in the next block.
            is_needed = not block.isascii()
    return b"".join(blocks)


@contextmanager
def _open_workbook(path: Path, op: str, values_only: bool = True) -> Iterator[Any]:
    import openpyxl  # It is slow to import, and most files are text.

    with path.open("rb") as file, warnings.catch_warnings():
        # Its warnings are about styles and other features that do not affect the values.
        warnings.filterwarnings("ignore", module="openpyxl")
        try:
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=values_only)) as workbook:
                yield workbook
        except Exception as error:  # openpyxl has no error class for a damaged file.
            reason = f"the workbook is damaged, has a password, or is not an .xlsx file ({error})"
            raise Refused(op, f"{path}: {reason}") from error


def _csv_lines(sheet: Any, columns: int | None = None) -> Iterator[str]:
    """Yield one line of CSV for each row of a sheet, so that line numbers are row numbers."""
    # Some programs record a wrong size, which would hide rows.
    sheet.reset_dimensions()
    for values in sheet.iter_rows(max_col=columns, values_only=True):
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(map(_cell_text, values))
        yield line.getvalue()


def _cell_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return " ".join(str(value).splitlines())
