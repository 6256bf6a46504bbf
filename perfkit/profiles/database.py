"""Reading the SQLite database of msprof or of torch_npu's profiler."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd

from perfkit.headers import plain_name
from perfkit.profiles import unreadable
from perfkit.profiles.columns import (
    COMMUNICATION,
    MISSING,
    TEXT_COLUMNS,
    canonical,
    from_ascend,
    kernel_table,
)

_NO_ID = 2**32 - 1
_TASKS = """SELECT startNs, endNs, deviceId, streamId, taskId, info.*
    FROM COMPUTE_TASK_INFO info JOIN TASK USING (globalTaskId)"""
_COLLECTIVES = "SELECT opName, opType, startNs, endNs FROM COMMUNICATION_OP"
_STEPS = "SELECT CAST(id AS INTEGER), startNs, endNs FROM STEP_TIME WHERE endNs >= startNs ORDER BY startNs"
# Calls of type 10000 are those that launch an operator.
_LAUNCHES = """SELECT api.startNs AS launch_ns, TASK.startNs AS start_ns, TASK.endNs AS end_ns
    FROM TASK JOIN CANN_API api USING (connectionId) WHERE api.type = 10000"""


def read_database(path: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the kernels and the collectives. A database keeps them in separate tables."""
    # Even a read-only connection leaves files beside a database in WAL mode, unless `immutable` is set.
    has_log = path.with_name(f"{path.name}-wal").exists()
    uri = f"{path.resolve().as_uri()}?mode=ro&immutable={int(not has_log)}"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as db:
            return _read(db, path)
    except (sqlite3.DatabaseError, pd.errors.DatabaseError) as error:
        reason = f"the database is truncated or damaged ({error.__cause__ or error}). Copy or export it again"
        raise unreadable(path, reason) from error


def _read(db: sqlite3.Connection, path: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
    if "STRING_IDS" not in tables:
        reason = "the database is empty, or is not a profiler's msprof_*.db or ascend_pytorch_profiler*.db"
        raise unreadable(path, reason)
    strings = {
        key: text for key, text in db.execute("SELECT id, value FROM STRING_IDS") if text not in MISSING
    }
    kernels = collectives = pd.DataFrame()
    if {"COMPUTE_TASK_INFO", "TASK"} <= tables:
        kernels = _tasks(db, _TASKS, strings)
        kernels[["stream", "task"]] = kernels[["stream", "task"]].replace(_NO_ID, pd.NA)
        if "TASK_PMU_INFO" in tables:
            kernels = kernels.join(_counters(db, strings), on="global_task_id")
        kernels = kernels.drop(columns=["global_task_id", "attr_info"], errors="ignore")
    if "COMMUNICATION_OP" in tables:
        collectives = _tasks(db, _COLLECTIVES, strings).assign(core=COMMUNICATION)
        if "device" in kernels and kernels["device"].nunique() == 1:
            collectives["device"] = kernels["device"].iloc[0]
    if {"STEP_TIME", "CANN_API", "TASK"} <= tables:
        steps = _steps_on_device(db)
        for table in filter(len, (kernels, collectives)):
            table["step"] = _step_numbers(table["start_ns"], steps)
    kernels, collectives = from_ascend(kernels), from_ascend(collectives)
    if len(kernels) and len(collectives):
        # A collective's own task is among the kernels, so roles are found from both tables together.
        tasks = kernel_table(pd.concat([kernels, collectives], ignore_index=True))
        for name in ("role", "is_repeat"):
            kernels[name], collectives[name] = (
                tasks[name].array[: len(kernels)],
                tasks[name].array[len(kernels) :],
            )
    return kernels, collectives


def _tasks(db: sqlite3.Connection, query: str, strings: dict[int, str]) -> pd.DataFrame:
    rows = pd.read_sql(f"{query} ORDER BY startNs", db, dtype_backend="numpy_nullable")
    rows.columns = [canonical(plain_name(re.sub(r"(?=[A-Z])", "_", name))) for name in rows]
    for name in TEXT_COLUMNS.intersection(rows):
        rows[name] = rows[name].map(strings)
    rows["duration_us"] = (rows.pop("end_ns") - rows["start_ns"]).astype(float) / 1e3
    return rows


def _steps_on_device(db: sqlite3.Connection) -> list[tuple[int, int, int]]:
    """Return each step's number, start and end, by the rule that torch_npu uses for kernel_details.csv.

    The table has the host's times, and the device can lag. So a step covers the tasks launched in it.
    """
    launches = pd.read_sql(_LAUNCHES, db, dtype_backend="numpy_nullable").dropna().astype("int64")
    launches = launches.sort_values("launch_ns")
    steps = []
    for number, start_ns, end_ns in db.execute(_STEPS):
        first, last = launches["launch_ns"].searchsorted([start_ns, end_ns])
        tasks = launches.iloc[first:last]
        if len(tasks):
            steps.append((number, tasks["start_ns"].min(), max(end_ns, tasks["end_ns"].max())))
        else:
            steps.append((number, start_ns, end_ns))
    return steps


def _step_numbers(starts_ns: pd.Series, steps: list[tuple[int, int, int]]) -> pd.Series:
    """Return the first step in which each task starts, if there is one. The starts must be sorted."""
    numbers = pd.Series(pd.NA, starts_ns.index, "Int64")
    times_ns = starts_ns.to_numpy("int64", na_value=0)
    for number, start_ns, end_ns in reversed(steps):
        numbers.iloc[times_ns.searchsorted(start_ns) : times_ns.searchsorted(end_ns, "right")] = number
    return numbers


def _counters(db: sqlite3.Connection, strings: dict[int, str]) -> pd.DataFrame:
    rows = pd.read_sql("SELECT globalTaskId, name, value FROM TASK_PMU_INFO", db)
    counters = rows.groupby(["globalTaskId", "name"])["value"].mean().unstack().rename(columns=strings)
    for name in [name for name in counters if name.endswith("_time")]:
        counters[f"{name.replace('_total', '')}_us"] = counters.pop(name) / 1e3
    # A vector core has neither pipe. The database lists them as zeros, and the CSV files do not.
    counters = counters.loc[:, ~counters.columns.str.match("aiv_(mac|mte1)_")]
    return counters.rename(columns=lambda name: canonical(plain_name(name)))
