"""Reading the files under a path into a `Profile`."""

import os
import re
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from perfkit.core.table_files import WORKBOOK_SUFFIX
from perfkit.errors import ContractError
from perfkit.files import expanded
from perfkit.profiles.columns import from_ascend, labelled
from perfkit.profiles.csv_files import read_csv
from perfkit.profiles.database import read_database
from perfkit.profiles.discover import Source, discover, unexported
from perfkit.profiles.example import SYNTHETIC_MARK
from perfkit.profiles.op_tables import read_launch, read_simulated
from perfkit.profiles.profile import Profile

# Excel keeps 15 digits of a number, and a start time in µs has 16.
_ROUNDING_NS = 10_000


def read_profile(path: str | os.PathLike[str]) -> Profile:
    """Read an Ascend profile. Each run is counted once, even if several files hold it.

    Args:
        path: A profiler's table or database, or any folder above it. A table may be a CSV file in UTF-8, GBK
            or UTF-16, or an .xlsx file.
    """
    if not isinstance(path, str | os.PathLike):
        raise ContractError("read_profile", "path", path, "expected the path of a file or folder")
    path = expanded(path).absolute()
    sources = discover(path)
    parts = _without_copies([_Part(source, _read(source)) for source in sources])
    runs_by_root = Counter(part.source.root for part in parts if part.source.is_run)
    tables: dict[str, list[pd.DataFrame]] = defaultdict(list)
    for source, source_tables in parts:
        location = source.files[0] if runs_by_root[source.root] > 1 and source.is_run else source.root
        labels = {"capture": _relative_name(location, path)}
        if source.kind == "launch":
            run_folder = _run_folder(location)
            labels = {
                "capture": _relative_name(run_folder, path),
                "launch": _relative_name(location, run_folder),
            }
        if any((folder / SYNTHETIC_MARK).exists() for folder in source.files[0].parents[:3]):
            labels["origin"] = "synthetic"
        for kind, table in source_tables.items():
            tables[kind].append(labelled(table, **labels))
    for folder in unexported(path, sources):
        message = f"{folder.name} is left out: it has no kernel table. Run msprof --export=on on it"
        warnings.warn(message, stacklevel=2)
    return Profile(**{kind: _stacked(same_kind) for kind, same_kind in tables.items()})


class _Part(NamedTuple):
    """A source, and the tables that were read from it."""

    source: Source
    tables: dict[str, pd.DataFrame]

    @property
    def kernels(self) -> pd.DataFrame:
        return self.tables["kernels"]

    @property
    def starts_ns(self) -> pd.Series:
        return self.kernels["start_ns"].dropna()

    @property
    def may_be_rounded(self) -> bool:
        """Whether a spreadsheet may have rounded the start times."""
        is_workbook = self.source.files[0].suffix.lower() == WORKBOOK_SUFFIX
        return is_workbook or not (self.starts_ns[:1000] % _ROUNDING_NS).any()


def _without_copies(parts: list[_Part]) -> list[_Part]:
    """Keep one copy of each run: the longest, then one with exact times, then one in a profiler's folder."""
    kept: list[_Part] = []
    runs = [part for part in parts if part.source.is_run]
    for part in sorted(runs, key=lambda part: (-len(part.kernels), part.may_be_rounded, part.source.loose)):
        if not any(_is_copy(part, longer) for longer in kept):
            kept.append(part)
    kept_sources = [part.source for part in kept]
    return [part for part in parts if not part.source.is_run or part.source in kept_sources]


def _is_copy(part: _Part, longer: _Part) -> bool:
    """Return whether most start times of `part` are in `longer`. Two ranks' folders are never copies."""
    source, other = part.source, longer.source
    have_same_layout = source.loose == other.loose and (source.form == other.form or not source.loose)
    if have_same_layout and source.root != other.root:
        return False
    devices = set(part.kernels["device"].unique()) - {"npu"}
    other_devices = set(longer.kernels["device"].unique()) - {"npu"}
    if devices and other_devices and devices.isdisjoint(other_devices):
        return False
    shared = part.starts_ns.isin(longer.starts_ns).sum()
    if part.may_be_rounded or longer.may_be_rounded:
        # A spreadsheet may round down, or to the nearest.
        for offset_ns in (0, _ROUNDING_NS // 2):
            is_shared = _rounded_times(part, offset_ns).isin(_rounded_times(longer, offset_ns))
            shared = max(shared, is_shared.sum())
    return bool(2 * shared > len(part.starts_ns))


def _rounded_times(part: _Part, offset_ns: int) -> pd.MultiIndex:
    """Return each kernel's rounded start with its duration, since the start alone may match by chance."""
    kernels = part.kernels[["start_ns", "duration_us"]].dropna()
    starts = (kernels["start_ns"] + offset_ns) // _ROUNDING_NS
    return pd.MultiIndex.from_arrays([starts, kernels["duration_us"]])


def _run_folder(launch: Path) -> Path:
    """Return a launch's run. With several kernels, a launch is at `[device<N>/]<kernel>/<index>` in it."""
    folder = launch.parents[1] if launch.name.isdigit() and len(launch.parents) > 1 else launch
    return folder.parent if re.fullmatch(r"device\d+", folder.name) else folder


def _relative_name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix() if folder in path.parents else path.name


def _read(source: Source) -> dict[str, pd.DataFrame]:
    if source.kind == "kernels":
        return {"kernels": from_ascend(_stacked([read_csv(file, "kernels") for file in source.files]))}
    if source.kind == "database":
        kernels, collectives = read_database(source.files[0])
        return {"kernels": kernels, "database_collectives": collectives}
    if source.kind == "launch":
        kernels, cores = read_launch(source.files)
        return {"kernels": kernels, "cores": cores}
    return {source.kind: read_simulated(source.files, source.kind)}


def _stacked(tables: list[pd.DataFrame]) -> pd.DataFrame:
    filled = [table for table in tables if len(table)] or tables[:1]
    # When captures have different counters, concat gives a fragmented table. The copy repairs that.
    return (filled[0] if len(filled) == 1 else pd.concat(filled).copy()).reset_index(drop=True)
