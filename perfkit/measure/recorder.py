"""The finished runs of a sweep or a tuning, kept where neither an error nor Ctrl-C can lose them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import pandas as pd

from perfkit.results import Row, Status
from perfkit.store.file import Record, Store, StorePath, table_of
from perfkit.workers.identity import digest
from perfkit.workers.sites import Site
from perfkit.workers.team import Job, Team

_last_records: list[Record] = []


def last_results() -> pd.DataFrame:
    """The finished rows of the latest sweep or tuning, also if it was interrupted."""
    return table_of(_last_records)


class Journal:
    def __init__(
        self, op: str, store: StorePath | None, sites: Sequence[Site], call: Any, retry: bool
    ) -> None:
        self._store = None if store is None else Store(store, op)
        self._devices = sorted({site.device for site in sites})
        self._call, self._retry = digest(call, self._devices), retry
        global _last_records
        self._records: list[Record] = []
        _last_records = self._records

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and self._records:
            resume = ", and the same call resumes from the store" if self._store else ""
            error.add_note(f"pk.last_results() returns the rows that were finished{resume}.")

    def table(self) -> pd.DataFrame:
        return table_of(self._records)

    def run(
        self,
        team: Team,
        jobs: Sequence[Job],
        places: Sequence[int],
        measure: Callable[[], list[Row]],
        step: Any = "",
    ) -> Record:
        """These jobs' rows: from the store if it has them all, or else from `measure`.

        `step` tells apart runs of the same jobs that must each have samples of their own.
        """
        keys = [digest(team.key(job), step) for job in jobs] if self._store else []
        stored = self._store and self._store.find(keys, self._devices)
        if stored and self._is_final(stored.rows):
            record, is_new = replace(stored, call=self._call, places=places), False
        else:
            start_s, rows = time.perf_counter(), measure()
            record, is_new = Record(self._call, time.perf_counter() - start_s, keys, places, rows), True
        self._records.append(record)
        if self._store and is_new:
            self._store.append(record)
        return record

    def _is_final(self, rows: Sequence[Row]) -> bool:
        """When nothing could be timed the cause is often the machine's, and may have been put right."""
        statuses = {row["status"] for row in rows}
        return not statuses & {Status.FAILED, Status.SKIPPED} or (Status.OK in statuses and not self._retry)
