"""Measuring several groups of cases at once, so that they share an NPU's captures."""

import math
import time
from collections.abc import Callable, Sequence

from perfkit.core.case import Case
from perfkit.core.results import ReasonCode
from perfkit.devices.npu import EXPORT_S
from perfkit.measure.recorder import Recorder, Run
from perfkit.measure.run import Prepared, measure
from perfkit.workers.handle import Launcher
from perfkit.workers.session import Session
from perfkit.workers.settings import Settings

Group = list[Case]
"""Cases that are sampled in the same rounds."""

MOST_GROUPS = 24
# Nothing is stored until the groups have been measured, so no more are added after this long.
MOST_PREPARING_S = 60
MOST_MEMORY_SHARE = 0.25


def batches_of(
    groups: Sequence[Group], launchers: Sequence[Launcher], settings: Settings
) -> list[list[Group]]:
    """Split the groups into the tasks that a device takes. Without exports, each group is one task."""
    has_captures = settings.timer in (None, "kernel") or settings.counter_groups
    size = 1
    if groups and has_captures and all(launcher.kind == "npu" for launcher in launchers):
        count = math.ceil(len(groups) / MOST_GROUPS / len(launchers)) * len(launchers)
        size = math.ceil(len(groups) / count)
    return [list(groups[start : start + size]) for start in range(0, len(groups), size)]


def measure_some(
    session: Session, recorder: Recorder, batch: list[Group], begin: Callable[[Group], Run]
) -> list[Group]:
    """Measure as many groups as fit in memory together. Removes them from `batch`, and returns them."""
    effort, start_s, sampling_s = session.settings.effort, time.perf_counter(), 0.0
    free_at_start = session.free_bytes() if len(batch) > 1 else ()
    taken: list[Group] = []
    runs: list[tuple[Run, Prepared]] = []
    for group in list(batch):
        is_late = time.perf_counter() - start_s > MOST_PREPARING_S
        # With more calls, an export's time would grow with its kernels, and sharing it would gain little.
        if runs and (is_late or sampling_s > EXPORT_S or _is_full(session, free_at_start)):
            break
        run = begin(group)
        if recorder.reuse(run):
            batch.remove(group)
        else:
            prepared = {job: session.prepare(job) for job in run.jobs}
            if runs and _lacks_memory(prepared):
                # It may fit once the others have been freed.
                break
            runs.append((run, prepared))
            for outcome in prepared.values():
                sampling_s += min(effort.budget_s, effort.max_rounds * (outcome.call_us or 0) / 1e6)
        taken.append(group)
    if runs:
        tables = measure(session, [prepared for _, prepared in runs], effort)
        for (run, _), rows in zip(runs, tables, strict=True):
            recorder.add(run, rows)
            # If the device is lost now, the group must not be measured a second time.
            batch.pop(0)
    session.drop_cases()
    return taken


def _is_full(session: Session, free_at_start: Sequence[int]) -> bool:
    pairs = zip(session.free_bytes(), free_at_start, strict=False)
    return any(free < (1 - MOST_MEMORY_SHARE) * at_start for free, at_start in pairs)


def _lacks_memory(prepared: Prepared) -> bool:
    return any(
        outcome.code == ReasonCode.TOO_LARGE or "out of memory" in outcome.reason.lower()
        for outcome in prepared.values()
    )
