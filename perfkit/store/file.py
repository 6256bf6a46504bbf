"""Results on disk: JSON Lines, with one finished run on each line. docs/store.md has the format."""

import fcntl
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any

import pandas as pd

from perfkit.core.results import Row, Status, results_table, with_reason_code
from perfkit.errors import ContractError, is_integer, is_real
from perfkit.files import checked_path
from perfkit.plain import json_object, plain
from perfkit.privacy import masked

FORMAT, VERSION = "perfkit-results", 2
StorePath = str | os.PathLike[str]

_OPENING = json.dumps({"format": FORMAT})[:-1].encode()
_BLOCK_BYTES = 2**16
_NAMED_LINES = 10


@dataclass(frozen=True)
class Record:
    """Rows that were sampled in the same rounds. Each has a key, and a place in the call's table.

    `files` has, for each row of the user's code, a digest of each file that its worker read.
    """

    call: str
    spent_s: float
    keys: Sequence[str]
    places: Sequence[int]
    rows: Sequence[Row]
    files: Sequence[dict[str, str]] = ()
    ends_call: bool = False


def load(path: StorePath, *, history: bool = False) -> pd.DataFrame:
    """Read a store as a results table.

    Args:
        path: The store's file.
        history: Also keep each run that was later repeated with the same code, files, settings and tags.
    """
    path = checked_path(path, "load", "path")
    with _opened(path, "rb", "load", "path") as file:
        records = _read(file, "load", "path")
    # A run is written again if reusing it ends a call.
    runs = {(record.rows[0].get("run", id(record)), *record.keys): record for record in records}
    return table_of(list(runs.values()) if history else _latest(list(runs.values())))


def table_of(records: Sequence[Record]) -> pd.DataFrame:
    """The newest call comes last, and each call's rows are in the order that it returned them."""
    calls = {record.call: number for number, record in enumerate(records)}
    placed = [
        ((calls[record.call], place), row)
        for record in records
        for place, row in zip(record.places, record.rows, strict=True)
    ]
    return results_table(row for _, row in sorted(placed, key=lambda pair: pair[0]))


class Store:
    """Opening one creates its file, so that a wrong path shows before anything is measured."""

    def __init__(self, path: StorePath, op: str) -> None:
        self.path, self._op = checked_path(path, op, "store"), op
        with _opened(self.path, "a+b", op, "store") as file:
            self.records = _read(file, op, "store")
        """What the file held when it was opened."""

    def append(self, record: Record) -> None:
        """Add a line. This is the one place where a store's text is masked."""
        rows = [
            {name: plain(value, masked) for name, value in row.items() if value == value}
            for row in record.rows
        ]
        files = [{masked(path): made for path, made in read.items()} for read in record.files]
        fields = {"format": FORMAT, "version": VERSION, **vars(record), "rows": rows, "files": files}
        line = json.dumps(fields, allow_nan=False).encode() + b"\n"
        with _opened(self.path, "a+b", self._op, "store") as file:
            end = _mend(file)
            try:
                while line:
                    line = line[file.write(line) :]
                os.fsync(file.fileno())
            except OSError as error:
                file.truncate(end)
                raise OSError(error.errno, error.strerror, str(self.path)) from None


@contextmanager
def _opened(path: Path, mode: str, op: str, argument: str) -> Iterator[FileIO]:
    """Locked, so that no reader or other writer sees half a line. The lock dies with its process."""
    try:
        if mode != "rb":
            path.parent.mkdir(parents=True, exist_ok=True)
        file = FileIO(path, mode)
    except OSError as error:
        raise ContractError(op, argument, str(path), f"expected a file to open: {error.strerror}") from None
    with file:
        fcntl.flock(file, fcntl.LOCK_SH if mode == "rb" else fcntl.LOCK_EX)
        yield file


def _read(file: FileIO, op: str, argument: str) -> list[Record]:
    records, damaged, is_foreign, path = [], [], False, str(file.name)
    file.seek(0)
    with open(file.fileno(), encoding="utf-8", errors="replace", closefd=False) as lines:
        for number, line in enumerate(lines, 1):
            if not (line := line.strip("\ufeff \t\n")):
                continue
            fields = json_object(line)
            version = fields.get("version", 0) if fields.get("format") == FORMAT else 0
            if is_integer(version) and version > VERSION:
                reason = f"line {number} has format version {version}, newer than {VERSION}: upgrade perfkit"
                raise ContractError(op, argument, path, reason)
            try:
                records.append(_record(fields))
            except (KeyError, TypeError, ValueError, AttributeError):
                damaged.append(number)
                is_foreign = is_foreign or not _is_cut_short(line.encode())
            if is_foreign and not records and len(damaged) > _NAMED_LINES:
                break
    if is_foreign and not records:
        reason = "expected a perfkit store, which is UTF-8 text with a run on each line, and found no run"
        raise ContractError(op, argument, path, reason)
    if damaged:
        where = ", ".join(map(str, damaged[:_NAMED_LINES])) + ", ..." * (len(damaged) > _NAMED_LINES)
        warnings.warn(f"{path}: line {where} is torn or damaged, and was left out", stacklevel=3)
    return records


def _record(fields: dict[str, Any]) -> Record:
    rows: list[Row] = [
        {
            name: list(map(float, value)) if name == "samples_us" else plain(value)
            for name, value in row.items()
        }
        for row in fields["rows"]
    ]
    if fields["version"] == 1:
        rows = list(map(with_reason_code, rows))
    files = [{path: str(made) for path, made in read.items()} for read in fields.get("files", ())]
    keys, places = list(map(str, fields["keys"])), list(map(int, fields["places"]))
    is_whole = rows and all(
        Status(row["status"]) and row.keys() >= {"case", "variant", "device", "samples_us"} for row in rows
    )
    if not (
        is_whole
        and fields["version"] in range(1, VERSION + 1)
        and len(files) in (0, len(rows))
        and is_real(fields["spent_s"])
        and len(keys) == len(places) == len(rows)
    ):
        raise ValueError
    return Record(
        str(fields["call"]),
        fields["spent_s"],
        keys,
        places,
        rows,
        files,
        fields.get("ends_call") is not False,
    )


def _is_cut_short(line: bytes) -> bool:
    # A crash of the machine can leave zeros where the data had not yet been written.
    return _OPENING.startswith(line.rstrip(b"\0")[: len(_OPENING)]) and not json_object(line)


def _mend(file: FileIO) -> int:
    """End the file at a whole line: cut off what a dead writer left of one. Returns the file's size."""
    start = size = file.seek(0, os.SEEK_END)
    tail = b""
    while start and b"\n" not in tail:
        start = max(0, start - _BLOCK_BYTES - len(tail))
        tail = os.pread(file.fileno(), size - start, start)
    if not (tail := tail.rpartition(b"\n")[2]):
        return size
    return file.truncate(size - len(tail)) if _is_cut_short(tail) else size + file.write(b"\n")


def _latest(records: Sequence[Record]) -> list[Record]:
    """Without the runs whose rows were all repeated in one later run."""
    later: dict[object, list[set[object]]] = defaultdict(list)
    kept = []
    for record in reversed(records):
        # One call may give a case to any of its devices, whereas calls on two devices are both wanted.
        views = [_points(record, scope) for scope in (record.call, record.rows[0]["device"])]
        is_repeated = any(points <= other for points in views for other in later[next(iter(points))])
        # A tuning times the same tilings again on purpose, so none of its runs replaces another.
        if not is_repeated or "stage" in record.rows[0]:
            kept.append(record)
            for points in views:
                for point in points:
                    later[point].append(points)
    return kept[::-1]


def _points(record: Record, scope: str) -> set[object]:
    files = record.files or [{}] * len(record.keys)
    return {(str(scope), key, *sorted(read.items())) for key, read in zip(record.keys, files, strict=True)}
