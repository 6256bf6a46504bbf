"""One set of column names, units and spellings for every profiler version and chip."""

import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd

Change = Callable[..., str | None]

TEXT = "string[pyarrow]"
COMMUNICATION, PLACEHOLDER = "COMMUNICATION", "PLACE_HOLDER_SQE"
MISSING = ("", "N/A", "NA", "n/a", "na", "N/a", "Na", "#N/A", "NaN", "nan")

KERNEL_TYPES = {
    **dict.fromkeys(("capture", "device", "name", "type", "core"), TEXT),
    "start_ns": "Int64",
    **dict.fromkeys(("duration_us", "wait_us"), "float64"),
    **dict.fromkeys(("block_dim", "mix_block_dim", "step", "stream", "task"), "Int64"),
    **{f"{side}_{what}": TEXT for side in ("input", "output") for what in ("shapes", "dtypes", "formats")},
    "origin": TEXT,
}
TEXT_COLUMNS = {name for name, kind in KERNEL_TYPES.items() if kind == TEXT} - {"device"} | {
    *("start_us", "op_state", "hf32_eligible", "model_name"),
    *("sub_block_id", "instr", "addr", "pipe", "detail", "code"),
}
PIPES = {
    "aic": ("mac", "mte1", "mte2", "mte3", "fixpipe", "scalar"),
    "aiv": ("vec", "mte2", "mte3", "scalar"),
}
PIPE_RATIOS = [f"{side}_{pipe}_ratio" for side, pipes in PIPES.items() for pipe in pipes]

_RENAMED = {
    **dict.fromkeys(("task_start_time_us", "start_time_us"), "start_us"),
    **dict.fromkeys(("task_wait_time_us", "wait_time_us"), "wait_us"),
    **dict.fromkeys(("task_type", "accelerator_core"), "core"),
    **{"op_name": "name", "op_type": "type", "task_duration_us": "duration_us", "device_id": "device"},
    **{"step_id": "step", "stream_id": "stream", "task_id": "task"},
    **{"block_num": "block_dim", "mix_block_num": "mix_block_dim"},
    **{"input_data_types": "input_dtypes", "output_data_types": "output_dtypes"},
    **{"aicore_time_us": "aic_time_us", "total_cycles": "aic_total_cycles"},
    **{"current_freq": "clock_mhz", "rated_freq": "rated_clock_mhz"},
}
_REWRITES = (
    (r"_exe_(?=time|ratio)", "_"),
    # Chips with one kind of core give no prefix, or `aic_` even to the vector pipe.
    (r"^(aic_)?vec_(?=(time_us|ratio)$)|^vec_", "aiv_vec_"),
    (r"^(?=(mac|scalar|mte\d|fixpipe|icache)_)", "aic_"),
    (r"^aic_cube_(?=time_us$|((fp|int)\d*_)?ratio$)", "aic_mac_"),
    # The vendor's GB is 2^30 bytes, and its KB 1024.
    (r"_gb_s$", "_gib_per_s"),
    (r"_datas_kb", "_kib"),
)
_COUNTER = r"ai[cv]_.*|cube_utilization_percent|memory_bound|.*_(kib|percent|gib_per_s)(_estimate)?"
_DTYPES = {"float": "float32", "bf16": "bfloat16", "double": "float64", "undefined": "", "hif8": "hifloat8"}


def canonical(name: str) -> str:
    """The project's name for a column, given its `plain_name`."""
    for pattern, replacement in _REWRITES:
        name = re.sub(pattern, replacement, name)
    return _RENAMED.get(name, name)


def counter_names(table: pd.DataFrame) -> list[str]:
    return [name for name in table if re.fullmatch(_COUNTER, name)]


def holds_numbers(name: str) -> bool:
    """Whether text in this column is an error, as it is not in a column that a user has added."""
    return bool(
        name in KERNEL_TYPES or name in ("block_id", "call_count", "cycles") or re.fullmatch(_COUNTER, name)
    )


def kernel_table(table: pd.DataFrame) -> pd.DataFrame:
    """The fixed columns first, with their fixed types, and then whatever else the capture has."""
    fixed = {
        name: table[name].astype(kind) if name in table else _filled(None, kind, table.index)
        for name, kind in KERNEL_TYPES.items()
    }
    return pd.concat(
        [pd.DataFrame(fixed, copy=False), table.drop(columns=list(fixed), errors="ignore")], axis=1
    )


def labelled(table: pd.DataFrame, **labels: str) -> pd.DataFrame:
    """`assign` for text that is the same in every row."""
    return table.assign(**{name: _filled(label, TEXT, table.index) for name, label in labels.items()})


def from_ascend(table: pd.DataFrame) -> pd.DataFrame:
    """A kernel table from columns that have the project's names but the vendor's values."""
    table = kernel_table(
        labelled(remapped(table, REWRITTEN), origin="profile").assign(device=npu_names(table))
    )
    # At the lowest collection level the profiler writes 0 for what it did not record.
    for name in ("block_dim", "mix_block_dim"):
        table[name] = table[name].mask(table["core"].isna() & (table[name] == 0).fillna(False))
    counted = _any_above_zero(table, "total_cycles")
    untimed = counted & ~_any_above_zero(table, "time_us")
    if untimed.any():
        table.loc[untimed, [name for name in counter_names(table) if name.endswith("_time_us")]] = float(
            "nan"
        )
    return table


def npu_names(table: pd.DataFrame) -> pd.Series:
    """`npu:3`, or `npu` where the capture does not say which."""
    indices = table.get("device", pd.Series(float("nan"), table.index))
    return mapped(indices, lambda index: f"npu:{int(index)}").fillna("npu")


def operators(kernels: pd.DataFrame) -> pd.Series:
    """What to group by: the type, or else the name, less the serial number that a collective's ends in."""
    return kernels["type"].fillna(
        mapped(kernels["name"], lambda name: re.sub(r"^(hcom_\D+_)_\d.*", r"\1", name))
    )


def mapped(values: pd.Series, change: Change) -> pd.Series:
    """`change` for each distinct value, since a million rows hold only a few."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        changed = pd.array([change(value) for value in values.cat.categories], dtype=TEXT)
        return pd.Series(changed.take(values.cat.codes.to_numpy(), allow_fill=True), values.index)
    distinct = values.unique()
    changed = pd.array([None if pd.isna(value) else change(value) for value in distinct], dtype=TEXT)
    if values.dtype == TEXT and changed.equals(distinct):
        return values
    return pd.Series(changed.take(values.factorize(use_na_sentinel=False)[0]), values.index)


def remapped(table: pd.DataFrame, changes: Mapping[str, Change]) -> pd.DataFrame:
    """`mapped` on those of the columns that are there. Arrow frees the interpreter, so threads help."""
    names = [name for name in changes if name in table]
    with ThreadPoolExecutor() as pool:
        columns = pool.map(mapped, [table[name] for name in names], [changes[name] for name in names])
        return table.assign(**dict(zip(names, columns, strict=True)))


def tidied(cell: str) -> str | None:
    return None if cell.strip() in MISSING else cell.strip()


def _any_above_zero(table: pd.DataFrame, counter: str) -> np.ndarray:
    return (table.filter([f"{side}_{counter}" for side in PIPES]).to_numpy(float) > 0).any(axis=1)


def _filled(value: str | None, kind: str, index: pd.Index) -> pd.Series:
    return pd.Series(pd.array([value], kind).take(np.zeros(len(index), int)), index)


def _each(change: Callable[[str], str]) -> Change:
    """`change` on each slot of a list such as `"32,1024;1024"`, whose quotes survive CSV parsing."""
    return lambda cell: tidied(cell) and ";".join(map(change, cell.strip().strip('"').split(";")))


def _dtype(name: str) -> str:
    name = name.lower().removeprefix("dt_")
    return _DTYPES.get(name, name)


def _format(name: str) -> str:
    name = name.upper().removeprefix("FORMAT_")
    return "" if name == "NULL" else name


REWRITTEN: dict[str, Change] = {
    "core": _each(lambda core: core.upper().replace("HCCL", COMMUNICATION)),
    **{
        f"{side}_{what}": _each(change)
        for side in ("input", "output")
        for what, change in (("shapes", str.strip), ("dtypes", _dtype), ("formats", _format))
    },
}
