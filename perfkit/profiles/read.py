"""From a path to a `Profile`."""

import os
import re
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from perfkit.files import expanded
from perfkit.profiles.columns import from_ascend, labelled
from perfkit.profiles.csv_files import read_csv
from perfkit.profiles.database import read_database
from perfkit.profiles.discover import Source, discover, unexported
from perfkit.profiles.example import SYNTHETIC_MARK
from perfkit.profiles.op_tables import read_launch, read_simulated
from perfkit.profiles.profile import Profile


def read_profile(path: str | os.PathLike[str]) -> Profile:
    """Read an Ascend profile from a file, or from any folder above it. Each run is counted once."""
    path = expanded(path).absolute()
    sources = discover(path)
    tables: dict[str, list[pd.DataFrame]] = defaultdict(list)
    kept = _without_copies([_Read(source, _read(source)) for source in sources])
    runs_in = Counter(read.source.root for read in kept if read.source.is_run)
    for source, found in kept:
        place = source.files[0] if runs_in[source.root] > 1 and source.is_run else source.root
        labels = {"capture": _name(place, path)}
        if source.kind == "launch":
            tree = _op_tree(place)
            labels = {"capture": _name(tree, path), "launch": _name(place, tree)}
        if any((folder / SYNTHETIC_MARK).exists() for folder in source.files[0].parents[:3]):
            labels["origin"] = "synthetic"
        for kind, table in found.items():
            tables[kind].append(labelled(table, **labels))
    for folder in unexported(path, sources):
        message = f"{folder.name} is left out: it has no kernel table. Run msprof --export=on on it"
        warnings.warn(message, stacklevel=2)
    return Profile(**{kind: _stacked(own) for kind, own in tables.items()})


class _Read(NamedTuple):
    source: Source
    tables: dict[str, pd.DataFrame]

    @property
    def starts_ns(self) -> pd.Series:
        return self.tables["kernels"]["start_ns"].dropna()


def _without_copies(reads: list[_Read]) -> list[_Read]:
    """Of the files that hold one run, the fullest; in a tie, one in the profiler's own folders."""
    kept: list[_Read] = []
    runs = [read for read in reads if read.source.is_run]
    for read in sorted(runs, key=lambda read: (-len(read.tables["kernels"]), read.source.loose)):
        if not any(_is_copy(read, fuller) for fuller in kept):
            kept.append(read)
    return [read for read in reads if not read.source.is_run or any(read is own for own in kept)]


def _is_copy(read: _Read, fuller: _Read) -> bool:
    """Two runs never share most start times. Folders side by side, such as ranks, always stay apart."""
    one, other = read.source, fuller.source
    side_by_side = one.loose == other.loose and (one.form == other.form or not one.loose)
    if side_by_side and one.root != other.root:
        return False
    devices = [set(own.tables["kernels"]["device"].unique()) - {"npu"} for own in (read, fuller)]
    if all(devices) and devices[0].isdisjoint(devices[1]):
        return False
    return bool(2 * read.starts_ns.isin(fuller.starts_ns).sum() > len(read.starts_ns))


def _op_tree(launch: Path) -> Path:
    """With several kernels, a launch lies at `[device<N>/]<kernel name>/<launch index>` in its run."""
    tree = launch.parents[1] if launch.name.isdigit() and len(launch.parents) > 1 else launch
    return tree.parent if re.fullmatch(r"device\d+", tree.name) else tree


def _name(place: Path, within: Path) -> str:
    return place.relative_to(within).as_posix() if within in place.parents else place.name


def _read(source: Source) -> dict[str, pd.DataFrame]:
    if source.kind == "kernels":
        return {"kernels": from_ascend(_stacked([read_csv(file, "kernels") for file in source.files]))}
    if source.kind == "database":
        return dict(zip(("kernels", "database_collectives"), read_database(source.files[0]), strict=True))
    if source.kind == "launch":
        return dict(zip(("kernels", "cores"), read_launch(source.files), strict=True))
    return {source.kind: read_simulated(source.files, source.kind)}


def _stacked(tables: list[pd.DataFrame]) -> pd.DataFrame:
    filled = [table for table in tables if len(table)] or tables[:1]
    # The copy joins the columns that concat leaves scattered when captures have different counters.
    return (filled[0] if len(filled) == 1 else pd.concat(filled).copy()).reset_index(drop=True)
