"""What each task is for. The kind of core does not tell, since vector cores also exchange tokens."""

import numpy as np
import pandas as pd

ROLES = ("compute", "communication", "scheduling")
COMMUNICATION = "COMMUNICATION"
"""The `core` of a collective."""

# Two rows are of one interval if they share this much of the longer one.
SAME_INTERVAL = 0.9

# The task that carries out a collective on the vector cores or the AI CPU.
_COLLECTIVE_TASK = (
    r"^aiv_?kernel|^(hccl|runaicpu).*(aicpu|launch|kernel)|mc2.*aicpu"
    r"|^(aiv_)?(all_?(reduce|gather|to_?all)|reduce_?scatter|broadcast|scatter|reduce|send|recv|batch\w*)"
    r"v?c?_?(aicpu|aiv)_?kernel|^aiv_(all_|reduce_scatter|broadcast)"
)
_COLLECTIVE = r"^hcom|^hccl"
_EXPERT_EXCHANGE = (
    r"moe_?(distribute|low_?latency|ep)?_?(dispatch|combine)|notify_?dispatch|distribute_?barrier"
)
_SCHEDULER = r"metadata|schedul|tiling|aicpu_exec|kernel_?server|pypto"


def roles_of(tasks: pd.DataFrame, ops: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return each task's index in `ROLES`, and whether another row already counts its time.

    Args:
        tasks: A kernel table.
        ops: Each task's operator.
    """
    # A million rows have few operators and cores, so patterns are matched on the distinct values.
    op_codes, op_names = ops.factorize(use_na_sentinel=False)
    core_codes, core_names = tasks["core"].factorize(use_na_sentinel=False)

    def has_op(pattern: str) -> np.ndarray:
        return _matches(pd.Series(op_names), pattern)[op_codes]

    def has_core(pattern: str) -> np.ndarray:
        return _matches(pd.Series(core_names), pattern)[core_codes]

    is_exchange = has_op(_EXPERT_EXCHANGE) & ~has_op(r"^superkernel")
    is_collective = has_core(COMMUNICATION) | (has_op(_COLLECTIVE) & ~has_core("."))
    is_collective_task = has_op(_COLLECTIVE_TASK) | (has_op(_COLLECTIVE) & ~is_collective)
    is_collective_task[is_collective] |= _matches(tasks["name"][is_collective], _COLLECTIVE_TASK)
    is_collective &= ~is_collective_task
    is_communication = is_collective | is_collective_task | is_exchange

    intervals = _Intervals(tasks, op_codes)
    is_repeat = np.zeros(len(tasks), bool)
    rows, _, shared_us = intervals.pairs(is_collective_task, is_collective)
    is_repeat[rows[2 * shared_us > intervals.durations_us[rows]]] = True
    # Of an exchange and its collective, the exchange is kept, because it has the shapes.
    is_repeat[intervals.twins(is_collective, is_exchange & ~is_collective)[0]] = True
    _, rows = intervals.twins(is_collective, has_core("VECTOR|MIX_AIV") & ~is_communication)
    is_repeat[intervals.usual_for_operator(rows)] = True
    is_repeat[is_collective] |= intervals.exact_copies(is_collective)
    is_communication |= is_repeat

    # At the lowest collection level there is no core, and only an AI core's task has cycles.
    cycles = tasks.filter(["aic_total_cycles", "aiv_total_cycles"]).to_numpy(float)
    on_ai_core = has_core("AI_CORE|VECTOR|MIX") | (cycles > 0).any(axis=1)
    on_ai_cpu = has_core("AI_?CPU") & ~is_communication
    may_schedule = on_ai_cpu | (~has_core(".") & ~on_ai_core & ~is_communication)
    is_scheduling = (on_ai_cpu & has_op(_SCHEDULER)) | (may_schedule & has_op("metadata$|aicpu_exec"))
    rows, kernels, shared_us = intervals.pairs(may_schedule, on_ai_core)
    is_same_launch = (op_codes[rows] == op_codes[kernels]) & ~on_ai_cpu[rows] & (shared_us > 0)
    is_scheduling[rows[is_same_launch]] = True
    is_scheduling[intervals.usual_for_operator(intervals.twins(on_ai_cpu, on_ai_core)[0])] = True
    return np.select([is_communication, is_scheduling], [1, 2], 0), is_repeat


def _matches(texts: pd.Series, pattern: str) -> np.ndarray:
    return texts.str.contains(pattern.replace("(", "(?:"), case=False, na=False).to_numpy(bool)


class _Intervals:
    """Finds the tasks that run at the same time on one device. Rows are given by their positions."""

    def __init__(self, tasks: pd.DataFrame, op_codes: np.ndarray) -> None:
        self.durations_us = tasks["duration_us"].to_numpy(float)
        self._starts_ns = tasks["start_ns"].to_numpy(np.int64, na_value=0)
        self._has_times = tasks["start_ns"].notna().to_numpy() & (self.durations_us > 0)
        self._devices = tasks["device"].factorize()[0]
        self._op_codes = op_codes

    def pairs(self, is_task: np.ndarray, is_other: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return tasks, the neighbour among the others that overlaps each one most, and the µs shared."""
        is_task, is_other = is_task & self._has_times, is_other & self._has_times
        found = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
        for device in np.unique(self._devices[is_task]):
            rows = np.flatnonzero(is_task & (self._devices == device))
            others = np.flatnonzero(is_other & (self._devices == device))
            if not len(others):
                continue
            others = others[np.argsort(self._starts_ns[others], kind="stable")]
            after = np.searchsorted(self._starts_ns[others], self._starts_ns[rows])
            neighbours = others[np.clip([after - 1, after, after + 1], 0, len(others) - 1)]
            delays_us = (self._starts_ns[neighbours] - self._starts_ns[rows]) / 1e3
            ends_us = np.minimum(delays_us + self.durations_us[neighbours], self.durations_us[rows])
            shared_us = ends_us - delays_us.clip(min=0)
            best = shared_us.argmax(axis=0), np.arange(len(rows))
            found.append((rows, neighbours[best], shared_us[best]))
        rows, others, shared_us = map(np.concatenate, zip(*found, strict=True))
        return rows, others, shared_us

    def twins(self, is_task: np.ndarray, is_other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the tasks that have the same interval as one of the others, and those others."""
        rows, others, shared_us = self.pairs(is_task, is_other)
        is_same = shared_us >= SAME_INTERVAL * np.maximum(self.durations_us[rows], self.durations_us[others])
        return rows[is_same], others[is_same]

    def usual_for_operator(self, rows: np.ndarray) -> np.ndarray:
        """Keep the rows that are over half of their operator's launches. A few may match by chance."""
        ops = self._op_codes[rows]
        return rows[2 * np.bincount(ops)[ops] > np.bincount(self._op_codes)[ops]]

    def exact_copies(self, is_task: np.ndarray) -> np.ndarray:
        """Return, for each of these tasks, whether an earlier one has exactly its interval."""
        columns = (self._devices, self._starts_ns, self.durations_us)
        times = pd.DataFrame({number: column[is_task] for number, column in enumerate(columns)})
        return times.duplicated().to_numpy() & self._has_times[is_task]
