"""Keeping the finished runs of a sweep or a tuning, and deciding which stored runs it may reuse."""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import pandas as pd
from typing_extensions import Self

from perfkit.core.results import Row, Status
from perfkit.errors import ContractError, require_among
from perfkit.measure.repeating import Interleave, RepeatColumns
from perfkit.measure.rows import RememberedTiling, job_columns, with_env_values, without_env_values
from perfkit.plain import digest, plain
from perfkit.privacy import unmasked
from perfkit.snapshot.contents import Fingerprint
from perfkit.store.file import Record, Store, StorePath, table_of
from perfkit.store.resume import StoredRuns
from perfkit.workers.handle import Launcher
from perfkit.workers.session import Job, Session

_last_records: list[Record] = []


def last_results() -> pd.DataFrame:
    """Return the finished rows of the latest sweep or tuning, also if it was interrupted."""
    return table_of(_last_records)


@contextmanager
def keeping_last_results() -> Iterator[None]:
    """Keep the sweeps of a block out of `last_results`."""
    global _last_records
    before = _last_records
    try:
        yield
    finally:
        _last_records = before


@dataclass
class Run:
    """Jobs that are to be sampled in the same rounds. `keys` is empty without a store.

    `columns` has what the recorder adds to each job's row.
    """

    session: Session
    jobs: Sequence[Job]
    places: Sequence[int]
    keys: Sequence[Fingerprint]
    columns: Sequence[Row]
    is_last: bool
    start_s: float


class Recorder:
    """`call` holds what makes two calls the same. `run_count` says after how many runs this one ends."""

    def __init__(
        self,
        op: str,
        store: StorePath | None,
        launchers: Sequence[Launcher],
        call: Any,
        tags: Any,
        reuse: bool,
        retry: bool = False,
        run_count: int | None = None,
        interleave: Interleave = False,
    ) -> None:
        require_among(op, "reuse", reuse, (True, False))
        self._devices = sorted({launcher.device for launcher in launchers})
        self._call = digest(op, call, tags, self._devices)
        self._tags, self._run_count = tags, run_count
        self._repeat_columns = RepeatColumns(interleave)
        self._reuse, self._retry = reuse, retry
        self._store = None if store is None else Store(store, op)
        self._stored = StoredRuns(self._store.records if self._store else [], self._call)
        self._is_open_in_store = self._stored.was_interrupted
        self._reused: list[Row] = []
        self._lock = threading.Lock()
        global _last_records
        self._records: list[Record] = []
        _last_records = self._records

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._store and self._reused:
            print(self._reuse_message(self._store), file=sys.stderr)
        if error and self._records:
            resume = ", and the same call resumes from the store" if self._store else ""
            # Python 3.10 has no `add_note`.
            note = f"pk.last_results() returns the rows that were finished{resume}."
            vars(error).setdefault("__notes__", []).append(note)

    def table(self) -> pd.DataFrame:
        return table_of(self._records)

    def begin(
        self,
        session: Session,
        jobs: Sequence[Job],
        places: Sequence[int],
        step: Any = "",
        is_last: bool = False,
    ) -> Run:
        """`step` tells apart runs of the same jobs that must not share their samples."""
        keys = [self._key_of(session, job, step) for job in jobs] if self._store else []
        columns = [self._repeat_columns.of(session, job) | {"tags": self._tags} for job in jobs]
        return Run(session, jobs, places, keys, columns, is_last, time.perf_counter())

    def reuse(self, run: Run) -> Record | None:
        """Take a run's rows from the store, or return None if they must be measured."""
        if not self._store:
            return None
        is_users = any(key.has_users_code for key in run.keys)
        keys = [key.digest for key in run.keys]
        stored = self._stored.latest(keys, self._devices, only_interrupted=is_users and not self._reuse)
        if not (stored and self._files_are_unchanged(run, stored) and self._is_final(run, stored.rows)):
            return None
        rows = [
            plain(row, unmasked)
            | job_columns(*job)
            | {"definition": job[1].definition, "samples_us": row["samples_us"]}
            | columns
            for job, row, columns in zip(run.jobs, stored.rows, run.columns, strict=True)
        ]
        self._reused += rows
        return self._keep(run, replace(stored, call=self._call, places=run.places, rows=rows), is_new=False)

    def add(self, run: Run, rows: Sequence[Row]) -> Record:
        spent_s = time.perf_counter() - run.start_s
        files = [
            {
                without_env_values(path, variant): file_digest
                for path, file_digest in run.session.files_read(variant).items()
            }
            if key.has_users_code
            else {}
            for (_, variant), key in zip(run.jobs, run.keys, strict=False)
        ]
        rows = [row | columns for row, columns in zip(rows, run.columns, strict=True)]
        keys = [key.digest for key in run.keys]
        return self._keep(run, Record(self._call, spent_s, keys, run.places, rows, files), is_new=True)

    def _keep(self, run: Run, record: Record, is_new: bool) -> Record:
        rows = [
            row | {"tiling": RememberedTiling(row["tiling"], (case, variant.with_build_result(None)))}
            for (case, variant), row in zip(run.jobs, record.rows, strict=True)
        ]
        with self._lock:
            self._records.append(replace(record, rows=rows))
            ends_call = run.is_last or len(self._records) == self._run_count
            if self._store and (is_new or (ends_call and self._is_open_in_store)):
                self._store.append(replace(record, ends_call=ends_call))
                self._is_open_in_store = not ends_call
        return record

    def _key_of(self, session: Session, job: Job, step: Any) -> Fingerprint:
        """Return a digest of all that a row depends on, except its files and its device's number."""
        case, variant = job
        try:
            code = session.snapshots.fingerprint(case, variant, session.kernel_of(job))
        except ContractError:
            code = Fingerprint("no such kernel", False)
        worker = session.description(variant)
        is_users = code.has_users_code or worker.has_operator_package
        where = sorted((worker.columns | {"device": session.kind}).items())
        installed = worker.installed, worker.environment if is_users else ""
        settings = asdict(replace(session.settings, timer=session.timer))
        return Fingerprint(digest(case, code.digest, installed, where, settings, self._tags, step), is_users)

    def _files_are_unchanged(self, run: Run, stored: Record) -> bool:
        for (_, variant), files in zip(run.jobs, stored.files, strict=True):
            expected = {
                with_env_values(unmasked(path), variant): file_digest for path, file_digest in files.items()
            }
            if expected and run.session.file_digests(variant, list(expected)) != expected:
                return False
        return True

    def _is_final(self, run: Run, rows: Sequence[Row]) -> bool:
        """Return whether stored rows can stay. A failed job is tried again, since the cause may be gone."""
        statuses = {row["status"] for row in rows}
        if statuses & {Status.FAILED, Status.SKIPPED} and (self._retry or Status.OK not in statuses):
            return False
        failed = [job for job, row in zip(run.jobs, rows, strict=True) if row["status"] == Status.FAILED]
        return all(run.session.prepare(job).status == Status.FAILED for job in failed)

    def _reuse_message(self, store: Store) -> str:
        rows = sum(len(record.rows) for record in self._records)
        cases = list(dict.fromkeys(row["case"] for row in self._reused))
        named = ", ".join(cases[:3]) + (f" and {len(cases) - 3} more" if len(cases) > 3 else "")
        oldest = min(row["measured_at"] for row in self._reused)
        source = f"{store.path.name}, the oldest measured at {oldest}"
        return f"perfkit reused {len(self._reused)} of {rows} rows from {source}: {named}"
