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
from perfkit.errors import Refused, is_integer, is_real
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
    """Rows that were sampled in the same rounds. It is one line of a store.

    `keys` has a digest of all that each row depends on, and `places` has its position in the call's table.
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
    with _open_locked(path, "rb", "load") as file:
        records = _read(file, "load")
    # A reused run is written a second time if it ends a call, so keep only its last copy.
    runs = {(record.rows[0].get("run", id(record)), *record.keys): record for record in records}
    return table_of(list(runs.values()) if history else _latest(list(runs.values())))


def table_of(records: Sequence[Record]) -> pd.DataFrame:
    """Return the rows as a table. The newest call is last, and each call's rows keep their order."""
    calls = {record.call: number for number, record in enumerate(records)}
    numbered = [
        ((calls[record.call], position), row)
        for record in records
        for position, row in zip(record.places, record.rows, strict=True)
    ]
    return results_table(_with_added_fields([row for _, row in sorted(numbered, key=lambda pair: pair[0])]))


def _with_added_fields(rows: Sequence[Row]) -> list[Row]:
    """Give older rows the fields that their operator has gained since, if newer rows show the defaults."""
    defaults: dict[str, Row] = defaultdict(dict)
    for text, case_json in {(str(row["case"]), str(row.get("case_json"))) for row in rows}:
        fields = json_object(case_json).get("fields")
        if isinstance(fields, dict):
            # A case's text leaves out only the fields that are at their defaults.
            defaults[text.partition("(")[0]] |= {
                name: fields[name] for name in fields if f"{name}=" not in text
            }
    # The order of a row's own columns must stay, and so must their values.
    return [row | defaults[str(row["case"]).partition("(")[0]] | row for row in rows]


class Store:
    """A store to write to. Its file is created at once, so that a wrong path fails before any measuring."""

    def __init__(self, path: StorePath, op: str) -> None:
        self.path = checked_path(path, op, "store")
        self._op = op
        with _open_locked(self.path, "a+b", op) as file:
            self.records = _read(file, op)
        """The records that the file had when it was opened."""

    def append(self, record: Record) -> None:
        """Add a line, with private names masked."""
        rows = [_masked_row(row) for row in record.rows]
        files = [{masked(path): digest for path, digest in digests.items()} for digests in record.files]
        fields = {"format": FORMAT, "version": VERSION, **vars(record), "rows": rows, "files": files}
        line = json.dumps(fields, allow_nan=False).encode() + b"\n"
        with _open_locked(self.path, "a+b", self._op) as file:
            end = _repair_last_line(file)
            try:
                while line:
                    line = line[file.write(line) :]
                os.fsync(file.fileno())
            except OSError as error:
                file.truncate(end)
                raise OSError(error.errno, error.strerror, str(self.path)) from None


def _masked_row(row: Row) -> Row:
    """Return a row as it is stored: masked, and without its NaN values."""
    stored = {name: plain(value, masked) for name, value in row.items() if value == value}
    if "case_json" in stored:
        # Masking the JSON text itself could miss a path beside an escape, or break the escape.
        stored["case_json"] = json.dumps(plain(json_object(row["case_json"]), masked), ensure_ascii=False)
    return stored


@contextmanager
def _open_locked(path: Path, mode: str, op: str) -> Iterator[FileIO]:
    """Open and lock a file, so that nobody sees half a line. The lock ends if its process dies."""
    try:
        if mode != "rb":
            path.parent.mkdir(parents=True, exist_ok=True)
        file = FileIO(path, mode)
    except OSError as error:
        raise Refused(op, f"cannot open the store {path}: {error.strerror}") from None
    with file:
        fcntl.flock(file, fcntl.LOCK_SH if mode == "rb" else fcntl.LOCK_EX)
        yield file


def _read(file: FileIO, op: str) -> list[Record]:
    records: list[Record] = []
    damaged: list[int] = []
    is_foreign = False
    file.seek(0)
    with open(file.fileno(), encoding="utf-8", errors="replace", closefd=False) as lines:
        for number, line in enumerate(lines, 1):
            if not (line := line.strip("\ufeff \t\n")):
                continue
            fields = json_object(line)
            version = fields.get("version", 0) if fields.get("format") == FORMAT else 0
            if is_integer(version) and version > VERSION:
                reason = f"line {number} has format version {version}, newer than {VERSION}: upgrade perfkit"
                raise Refused(op, f"{file.name}: {reason}")
            try:
                records.append(_record(fields))
            except (KeyError, TypeError, ValueError, AttributeError):
                damaged.append(number)
                is_foreign = is_foreign or not _is_cut_short(line.encode())
            if is_foreign and not records and len(damaged) > _NAMED_LINES:
                break
    if is_foreign and not records:
        reason = "a store is UTF-8 text with a run on each line, and this file has no run"
        raise Refused(op, f"{file.name} is not a perfkit store: {reason}")
    if damaged:
        numbers = ", ".join(map(str, damaged[:_NAMED_LINES]))
        if len(damaged) > _NAMED_LINES:
            numbers += ", ..."
        warnings.warn(f"{file.name}: line {numbers} is torn or damaged, and was left out", stacklevel=3)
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
    files = [{path: str(digest) for path, digest in digests.items()} for digests in fields.get("files", ())]
    keys = list(map(str, fields["keys"]))
    places = list(map(int, fields["places"]))
    is_complete = rows and all(
        Status(row["status"]) and row.keys() >= {"case", "variant", "device", "samples_us"} for row in rows
    )
    if not (
        is_complete
        and fields["version"] in range(1, VERSION + 1)
        and len(files) in (0, len(rows))
        and is_real(fields["spent_s"])
        and len(keys) == len(places) == len(rows)
    ):
        raise ValueError
    ends_call = fields.get("ends_call") is not False
    return Record(str(fields["call"]), fields["spent_s"], keys, places, rows, files, ends_call)


def _is_cut_short(line: bytes) -> bool:
    # A crash of the machine can leave zeros where the data had not yet been written.
    return _OPENING.startswith(line.rstrip(b"\0")[: len(_OPENING)]) and not json_object(line)


def _repair_last_line(file: FileIO) -> int:
    """Remove a half-written last line, or add its missing line break. Return the file's size in bytes."""
    start = size = file.seek(0, os.SEEK_END)
    tail = b""
    while start and b"\n" not in tail:
        start = max(0, start - _BLOCK_BYTES - len(tail))
        tail = os.pread(file.fileno(), size - start, start)
    if not (tail := tail.rpartition(b"\n")[2]):
        return size
    return file.truncate(size - len(tail)) if _is_cut_short(tail) else size + file.write(b"\n")


def _latest(records: Sequence[Record]) -> list[Record]:
    """Return the records without those whose rows were all repeated in one later run."""
    later_runs: dict[object, list[set[object]]] = defaultdict(list)
    latest = []
    for record in reversed(records):
        # A run replaces an earlier one of the same call on any device, or of any call on the same device.
        id_sets = [_row_ids(record, scope) for scope in (record.call, record.rows[0]["device"])]
        is_repeated = any(ids <= later for ids in id_sets for later in later_runs[next(iter(ids))])
        # A tuning times the same tilings again on purpose, so none of its runs replaces another.
        if not is_repeated or "stage" in record.rows[0]:
            latest.append(record)
            for ids in id_sets:
                for row_id in ids:
                    later_runs[row_id].append(ids)
    return latest[::-1]


def _row_ids(record: Record, scope: str) -> set[object]:
    files = record.files or [{}] * len(record.keys)
    return {
        (str(scope), key, *sorted(digests.items())) for key, digests in zip(record.keys, files, strict=True)
    }
