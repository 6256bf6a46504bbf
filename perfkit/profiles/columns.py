"""One set of column names, units and spellings for every profiler version and chip."""

import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd

from perfkit.profiles.roles import COMMUNICATION, ROLES, roles_of

Change = Callable[..., str | None]

TEXT = "string[pyarrow]"
PLACEHOLDER = "PLACE_HOLDER_SQE"
SUPER_KERNEL = "SuperKernel"
MISSING = ("", "N/A", "NA", "n/a", "na", "N/a", "Na", "#N/A", "NaN", "nan")

KERNEL_TYPES = {
    **dict.fromkeys(("capture", "device", "name", "type", "core"), TEXT),
    "start_ns": "Int64",
    **dict.fromkeys(("duration_us", "wait_us"), "float64"),
    **dict.fromkeys(("block_dim", "mix_block_dim", "step", "stream", "task"), "Int64"),
    **{
        f"{side}_{detail}": TEXT for side in ("input", "output") for detail in ("shapes", "dtypes", "formats")
    },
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
    """Return perfkit's name for a column, given its `plain_name`."""
    for pattern, replacement in _REWRITES:
        name = re.sub(pattern, replacement, name)
    return _RENAMED.get(name, name)


def counter_names(table: pd.DataFrame) -> list[str]:
    return [name for name in table if re.fullmatch(_COUNTER, name)]


def holds_numbers(name: str) -> bool:
    """Return whether this column must hold numbers. A column that a user has added may hold any text."""
    return bool(
        name in KERNEL_TYPES or name in ("block_id", "call_count", "cycles") or re.fullmatch(_COUNTER, name)
    )


def kernel_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table with the columns and types of `KERNEL_TYPES` first, the roles, and then the others."""
    fixed = {
        name: table[name].astype(kind) if name in table else _filled(None, kind, table.index)
        for name, kind in KERNEL_TYPES.items()
    }
    others = table.drop(columns=[*fixed, "role", "is_repeat"], errors="ignore")
    table = pd.concat([pd.DataFrame(fixed, copy=False), others], axis=1)
    role_indices, is_repeat = roles_of(table, operators(table))
    table.insert(len(fixed), "role", pd.array(ROLES, TEXT).take(role_indices))
    table.insert(len(fixed) + 1, "is_repeat", is_repeat)
    return table


def labelled(table: pd.DataFrame, **labels: str) -> pd.DataFrame:
    """Add columns that have the same text in every row."""
    return table.assign(**{name: _filled(label, TEXT, table.index) for name, label in labels.items()})


def from_ascend(table: pd.DataFrame) -> pd.DataFrame:
    """Return a kernel table, from a table that has perfkit's column names and the vendor's values."""
    table = kernel_table(
        labelled(remapped(table, REWRITTEN), origin="profile").assign(device=npu_names(table))
    )
    # At the lowest collection level the profiler writes 0 for what it did not record.
    for name in ("block_dim", "mix_block_dim"):
        table[name] = table[name].mask(table["core"].isna() & (table[name] == 0).fillna(False))
    lacks_times = _any_above_zero(table, "total_cycles") & ~_any_above_zero(table, "time_us")
    if lacks_times.any():
        times = [name for name in counter_names(table) if name.endswith("_time_us")]
        table.loc[lacks_times, times] = np.nan
    return table


def npu_names(table: pd.DataFrame) -> pd.Series:
    """Return each row's device, such as `npu:3`, or `npu` if the capture has no index."""
    indices = table.get("device", pd.Series(float("nan"), table.index))
    names = mapped(indices, lambda index: f"npu:{int(index)}")
    # An empty cell in one device's table must not make a second device.
    return names.fillna(names.dropna().iloc[0] if indices.hasnans and names.nunique() == 1 else "npu")


def operators(kernels: pd.DataFrame) -> pd.Series:
    """Return each row's operator. It is the type, unless that is missing or only says "super kernel"."""
    needs_name = kernels["type"].isna() | kernels["type"].isin([SUPER_KERNEL])
    if not needs_name.any():
        return kernels["type"]
    from_names = mapped(kernels["name"].where(needs_name), _operator_of_name)
    return from_names.fillna(kernels["type"])


def _operator_of_name(name: str) -> str:
    # A super kernel is named after the first and the last kernel in it, each followed by a hash.
    if ends := re.match(r"sk_.*?_start_{0}.*_end_{0}".format(r"(?:static_kernel_)?([^_]+)"), name):
        return f"{SUPER_KERNEL}({ends[1]} to {ends[2]})"
    # A collective's name ends in a serial number.
    return re.sub(r"^(hcom_\D+_)_\d.*", r"\1", name)


def mapped(values: pd.Series, change: Change) -> pd.Series:
    """Apply `change` once for each distinct value, since a million rows have only a few."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        changed = pd.array([change(value) for value in values.cat.categories], dtype=TEXT)
        return pd.Series(changed.take(values.cat.codes.to_numpy(), allow_fill=True), values.index)
    distinct = values.unique()
    changed = pd.array([None if pd.isna(value) else change(value) for value in distinct], dtype=TEXT)
    if values.dtype == TEXT and changed.equals(distinct):
        return values
    return pd.Series(changed.take(values.factorize(use_na_sentinel=False)[0]), values.index)


def remapped(table: pd.DataFrame, changes: Mapping[str, Change]) -> pd.DataFrame:
    """Apply `mapped` to each of these columns that the table has. Arrow releases the GIL, so threads help."""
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


def _for_each_item(change: Callable[[str], str]) -> Change:
    """Return a function that changes each item of a cell such as `"32,1024;1024"`, and drops the quotes."""
    return lambda cell: tidied(cell) and ";".join(map(change, cell.strip().strip('"').split(";")))


def _dtype(name: str) -> str:
    name = name.lower().removeprefix("dt_")
    # A Triton launch may leave any number where a dtype should be, and another in its next call.
    return "" if name.lstrip("-").isdigit() else _DTYPES.get(name, name)


def _format(name: str) -> str:
    name = name.upper().removeprefix("FORMAT_")
    return "" if name == "NULL" else name


REWRITTEN: dict[str, Change] = {
    "core": _for_each_item(lambda core: core.upper().replace("HCCL", COMMUNICATION)),
    **{
        f"{side}_{detail}": _for_each_item(change)
        for side in ("input", "output")
        for detail, change in (("shapes", str.strip), ("dtypes", _dtype), ("formats", _format))
    },
}
