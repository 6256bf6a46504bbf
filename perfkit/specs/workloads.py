"""Cases in a CSV file: a column `op`, and a column for each field that is not left at its default."""

import csv
import dataclasses
import io
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from perfkit.errors import ContractError, as_list, spell
from perfkit.files import expanded
from perfkit.headers import NOT_UTF8, find_header, plain_name
from perfkit.privacy import masked, unmasked
from perfkit.specs import CASE_TYPES, Case

_WORDS = {"true": True, "yes": True, "false": False, "no": False, "none": None, "scalar": ()}
# A spreadsheet may add ".0" or ",00". Three digits after the mark could be a thousands group.
_INTEGER = r"\s*([+-]?\d+)(?:[.,]0{1,2})?\s*"
_FORMULA = r"['\s]*[=+@-]"
_MASKED_COLUMN = "name_is_masked"
_IGNORED_COLUMNS = ("", "note", "notes", "comment", "comments", "remarks", "description", "source")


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
            cases.append(_case(cells))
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
        rows.append({"op": type(case).__name__} | {name: _cell(own) for name, own in case.fields().items()})
        name = masked(case.name)
        if name != case.name and unmasked(name) == case.name:
            # The column tells a mask from a `~` that the user typed.
            rows[-1] |= {"name": _cell(name), _MASKED_COLUMN: "yes"}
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


def _cell(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(str, value))}]"
    # An apostrophe keeps a spreadsheet from running the text as a formula.
    return "" if value is None else re.sub(f"^(?={_FORMULA})", "'", str(value))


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
    named = max(place for place, name in enumerate(header, 1) if name not in _IGNORED_COLUMNS)
    for line, cells in rows:
        if not any(cells):
            continue
        if cells[0].startswith("#"):
            if any(map(_case_type, cells[1:])):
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
            yield line, {name: cell for name, cell in pairs if cell and name not in _IGNORED_COLUMNS}


def _case_type(cell: str) -> type[Case] | None:
    return {known.__name__.lower(): known for known in CASE_TYPES.values()}.get(
        plain_name(cell).replace("_", "")
    )


def _case(cells: dict[str, str]) -> Case:
    op = cells.pop("op", "")
    if _WORDS.get(cells.pop(_MASKED_COLUMN, "").lower()) and "name" in cells:
        cells["name"] = unmasked(cells["name"])
    if (case_type := _case_type(op)) is None:
        names = dict.fromkeys(known.__name__ for known in CASE_TYPES.values())
        raise ContractError("read_cases", "op", op, f"expected {spell(names)}, got {op!r}")
    fields = {field.name: field for field in dataclasses.fields(case_type) if field.name != "given"}
    for name, cell in cells.items():
        if name not in fields:
            raise ContractError(
                "read_cases", name, cell, f"{op} has no such field: it has {', '.join(fields)}"
            )
    for name, field in fields.items():
        if field.default is dataclasses.MISSING and name not in cells:
            raise ContractError(
                "read_cases", name, None, f"expected a value, since {op} has no default for it"
            )
    return case_type(**{name: read_cell(fields[name], cell) for name, cell in cells.items()})


def read_cell(field: dataclasses.Field[Any], cell: str) -> Any:
    """The cell as the field's kind of value. Text that fits none is left for the case to refuse."""
    if field.name == "name":
        return re.sub(f"^'(?={_FORMULA})", "", cell)
    word = cell.lower()
    if field.type is bool and word in ("0", "1"):
        return word == "1"
    if word in _WORDS:
        return _WORDS[word]
    if whole := re.fullmatch(_INTEGER, word):
        return int(whole[1])
    if field.type is float and re.fullmatch(r"\d+(\.\d+)?(e[+-]?\d+)?", word):
        return float(word)
    # A spreadsheet shows 131072 as 1.31E+05, so an exponent is accepted only if it hides no digit.
    if (short := re.fullmatch(r"(\d)[.,]?(\d*)e\+?(\d+)", word)) and len(short[2]) == int(short[3]):
        return int(short[1] + short[2])
    # A leading zero, or commas with and without a space, would betray a thousands mark.
    is_list = re.fullmatch(r"\d+(\s*[x×]\s*\d+)+|[(\[]\s*(\d+\s*[,;]\s*)*\d*\s*[)\]]", word)
    if is_list and not re.search(r"(?<!\d)0\d", word) and not (", " in word and re.search(r",\d", word)):
        return tuple(map(int, re.findall(r"\d+", word)))
    if re.fullmatch(r"[\d\s.,;'’+e()[\]x×-]+", word):
        reason = f"expected a whole number with no thousands mark, or a list like (3, 4) or 3x4, got {cell!r}"
        if field.type is float:
            reason = f"expected a number above 0 with no thousands mark, like 100 or 6.3, got {cell!r}"
        raise ContractError("read_cases", field.name, cell, reason)
    return cell.upper() if isinstance(field.default, str) and field.default.isupper() else word
