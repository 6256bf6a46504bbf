"""Reading one kernel launch of `msprof op`, and the simulator's tables."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from perfkit.profiles import unreadable
from perfkit.profiles.columns import PIPE_RATIOS, PIPES, counter_names, from_ascend, npu_names
from perfkit.profiles.csv_files import kind_of, read_csv

_CORES = {"cube": "AI_CORE", "vector": "AI_VECTOR_CORE", "mix": "MIX_AIC"}
_CORE_KEYS = ["block_id", "sub_block_id"]


def read_launch(files: Sequence[Path]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a kernel table with the launch, if its OpBasicInfo is there, and a row for each core."""
    basic = [path for path in files if kind_of(path) == "launch"]
    launch = read_csv(basic[0], "launch") if basic else pd.DataFrame()
    if len(launch) > 1:
        raise unreadable(basic[0], f"a folder must hold one kernel launch, and this file has {len(launch)}")
    cores = _cores([path for path in files if path not in basic])
    if launch.empty:
        # With several kernels the folders are <kernel name>/<launch index>.
        folder = files[0].resolve().parent
        name = folder.parent.name if folder.name.isdigit() else None
        return from_ascend(launch), _ratios_of_core_time(cores, None).assign(name=name, device="npu")

    # What this file calls the type is the kind of core.
    kind = str(launch.pop("type").iloc[0]).lower()
    name = launch["name"].iloc[0]
    core = "MIX_AIV" if str(name).endswith("_mix_aiv") else _CORES.get(kind)
    cores = _ratios_of_core_time(cores, launch["duration_us"].iloc[0] if kind == "mix" else None)
    kernels = from_ascend(
        launch.drop(columns="pid", errors="ignore").assign(core=core, **slowest_cores(cores))
    )
    return kernels, cores.assign(name=name, device=npu_names(launch).iloc[0])


def slowest_cores(cores: pd.DataFrame) -> dict[str, float]:
    """Return the counters of the slowest cube core and the slowest vector core. A mean hides the limit."""
    counters: dict[str, float] = {}
    for side in PIPES:
        if (times_us := cores.get(f"{side}_time_us")) is not None and times_us.notna().any():
            names = [
                name for name in counter_names(cores) if name.startswith(side) or cores["unit"].nunique() == 1
            ]
            counters |= cores.loc[times_us.idxmax(), names].dropna().to_dict()
    return counters


def read_simulated(files: Sequence[Path], kind: str) -> pd.DataFrame:
    tables = [
        read_csv(path, kind).assign(core=re.sub(r"_?(instr|code)_exe.*", "", path.stem) or path.parent.name)
        for path in files
    ]
    table = pd.concat(tables, ignore_index=True).replace(math.inf, math.nan)
    table = table.astype(dict.fromkeys(table.filter(["call_count", "cycles"]), "Int64"))
    return table[["core", *table.columns.drop("core")]].assign(origin="simulated")


def _cores(files: Sequence[Path]) -> pd.DataFrame:
    tables = []
    sizes = {}
    # Each file is from a separate replay. PipeUtilization is first, so core times and pipe times match.
    for path in sorted(files, key=lambda path: not path.name.lower().startswith("pipe")):
        table = read_csv(path, "cores")
        if "block_id" not in table:
            table = table.assign(block_id=range(len(table)), sub_block_id="core0")
        table["sub_block_id"] = table["sub_block_id"].str.lower()
        if table.duplicated(_CORE_KEYS).any() or table[_CORE_KEYS].isna().any(axis=None):
            raise unreadable(path, "there must be one row for each core, with its block_id and sub_block_id")
        tables.append(table.astype({"block_id": "Int64"}).set_index(_CORE_KEYS))
        sizes[path] = len(table)
    if not tables:
        return pd.DataFrame()
    shortest = min(sizes, key=sizes.__getitem__)
    if sizes[shortest] < max(sizes.values()):
        reason = f"it has {sizes[shortest]} cores, and the tables beside it {max(sizes.values())}"
        raise unreadable(shortest, f"the file is truncated: {reason}")
    cores = pd.concat(tables, axis=1)
    cores = cores.loc[:, ~cores.columns.duplicated()].copy().reset_index()
    cores = cores.rename(columns={"block_id": "block", "sub_block_id": "core"})
    cores.insert(2, "unit", cores["core"].str.rstrip("0123456789"))
    cores.insert(3, "time_us", cores.filter(regex=r"^ai[cv]_time_us$").max(axis=1))
    return cores.assign(origin="profile")


def _ratios_of_core_time(cores: pd.DataFrame, mix_duration_us: float | None) -> pd.DataFrame:
    """Make each ratio a share of its core's time. A mix kernel's files use its duration in whole µs."""
    for name in cores.filter(regex=r"^ai[cv]_.*_ratio$"):
        core_us = cores["time_us"].where(cores["time_us"] > 0)
        pipe_time = name.replace("_ratio", "_time_us")
        if name in PIPE_RATIOS and pipe_time in cores:
            cores[name] = cores[pipe_time] / core_us
        elif mix_duration_us and mix_duration_us >= 1:
            cores[name] *= math.floor(mix_duration_us) / core_us
    return cores
