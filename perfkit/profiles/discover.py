"""Finding the captures under a folder, and the one best form of each."""

import os
import re
import shlex
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from perfkit.errors import ContractError
from perfkit.profiles import unreadable
from perfkit.profiles.csv_files import kind_of

_OP_TABLES = (
    "opbasicinfo|pipeutilization|arithmeticutilization|l2cache|memory|memoryl0|memoryub|resourceconflictratio"
)
# In order of preference, where one run is stored in several forms.
_FORMS = {
    "kernel_details": r".*kernel_details.*\.csv",
    "op_summary": r".*op_summary.*\.csv",
    "torch_db": r"ascend_pytorch_profiler.*\.db",
    "msprof_db": r"msprof([_ ].*)?\.db",
    "launch": rf"({_OP_TABLES})(_\d+)?( \(\d+\))?\.csv",
    "instructions": r".*_instr_exe(_\d+)?\.csv",
    "source_lines": r".*_code_exe(_\d+)?\.csv",
}
_READERS = {
    **dict.fromkeys(("kernel_details", "op_summary", "renamed"), "kernels"),
    "torch_db": "database",
    "msprof_db": "database",
}
_TIMESTAMP = r"_(\d{14,17})(?!\d)"
_OUTPUT_FOLDERS = ("ascend_profiler_output", "mindstudio_profiler_output")


class Source(NamedTuple):
    """Files to read together. `loose` ones lie outside the profilers' folders, and may repeat a run."""

    root: Path
    form: str
    files: list[Path]
    loose: bool = False

    @property
    def kind(self) -> str:
        return _READERS.get(self.form, self.form)

    @property
    def is_run(self) -> bool:
        """Whether it lists a run's kernels with their start times."""
        return self.form in _READERS


def discover(path: Path) -> list[Source]:
    """The sources by folder, the preferred form and the newest export first."""
    if not path.exists():
        raise FileNotFoundError(f"read_profile: invalid path ({str(path)!r}): no such file or folder")
    if path.is_file():
        return [_single(path)]
    folders: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for file in filter(Path.is_file, _walk(path)):
        if form := _form(file) or _renamed(file):
            folders[_root(file, form), form].append(file)
    sources = []
    for (root, form), files in folders.items():
        if form in _READERS:
            loose = root == files[0].parent and not root.name.startswith("PROF_")
            sources += [Source(root, form, run, loose) for run in _runs(files, loose)]
        else:
            sources.append(Source(root, form, _newest(files)))
    if not sources:
        raise unreadable(path, _why_nothing(path))
    order = [*_FORMS, "renamed"]
    return _best_forms(sorted(sources, key=lambda source: (source.root, order.index(source.form))))


def _best_forms(sources: list[Source]) -> list[Source]:
    """torch_npu's folder and the PROF folders inside it hold one run, of which one form is enough."""
    laid_out = [source for source in sources if source.is_run and not source.loose]
    roots = {source.root for source in laid_out}
    runs = defaultdict(list)
    for source in laid_out:
        is_inside = source.root.name.startswith("PROF_") and source.root.parent in roots
        runs[source.root.parent if is_inside else source.root].append(source)
    spare = {
        id(source)
        for run in runs.values()
        for source in run
        if source.form != min((other.form for other in run), key=list(_FORMS).index)
    }
    return [source for source in sources if id(source) not in spare]


def unexported(path: Path, sources: Iterable[Source] = ()) -> list[Path]:
    """Folders of raw data that none of the sources came from."""
    roots = {source.root for source in sources}
    roots |= {root.parent for root in roots if root.name.startswith("device_")}
    folders = [folder for folder in _walk(path) if folder.is_dir()]
    raw = {folder.parent for folder in folders if re.fullmatch(r"device_\d+|host", folder.name)}
    raw |= {folder for folder in folders if folder.name.startswith("PROF_")}
    return sorted(folder for folder in raw if not {folder, folder.parent} & roots)


def _walk(path: Path) -> Iterator[Path]:
    """Folders and files below `path`. A link is followed, unless it leads to a folder already seen."""
    seen = set()
    for folder, folders, files in os.walk(path, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        # Editors and archivers leave hidden copies, which would count a run twice.
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield Path(folder)
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith((".", "~$")))


def _renamed(file: Path) -> str:
    """Outside the profilers' own folders, any CSV file with a kernel table's header is one."""
    if file.suffix.lower() != ".csv" or _root(file, "renamed") != file.parent:
        return ""
    try:
        return "renamed" if kind_of(file) == "kernels" else ""
    except ContractError:
        return ""


def _form(file: Path) -> str:
    return next(
        (form for form, pattern in _FORMS.items() if re.fullmatch(pattern, file.name, re.IGNORECASE)), ""
    )


def _single(file: Path) -> Source:
    if file.suffix.lower() == ".db":
        return Source(file, "msprof_db", [file])
    if file.suffix.lower() in (".xlsx", ".xls", ".json", ".zip", ".gz", ".bin"):
        raise unreadable(
            file, f"expected a CSV file, a database or a capture's folder, got a {file.suffix} file"
        )
    kind = kind_of(file)
    if kind not in ("launch", "cores"):
        return Source(file, "renamed" if kind == "kernels" else kind, [file])
    # A launch is spread over several files. The named one stands for its kind, even if it is not the newest.
    others = [other for other in file.parent.iterdir() if _form(other) == "launch" == _form(file)]
    return Source(
        file, "launch", [file, *(other for other in _newest(others) if _stem(other) != _stem(file))]
    )


def _root(file: Path, form: str) -> Path:
    folder = file.parent
    if form in ("instructions", "source_lines"):
        return folder.parent if re.fullmatch(r"core\d+\..*", folder.name) else folder
    is_output = folder.name.lower() in _OUTPUT_FOLDERS
    is_old_output = folder.name == "summary" and folder.parent.name.startswith("device_")
    return folder.parent if form in _READERS and (is_output or is_old_output) else folder


def _stamp(file: Path) -> tuple[int, int]:
    """Later exports sort last, and an original after its `(1)` copy."""
    return max(map(int, re.findall(_TIMESTAMP, file.name)), default=0), -len(file.name)


def _stem(file: Path) -> str:
    """The name without what differs between exports, copies and slices."""
    return re.sub(rf"{_TIMESTAMP}| \(\d+\)|_slice_\d+", "", file.stem.lower())


def _slice(file: Path) -> int | None:
    return next(map(int, re.findall(r"_slice_(\d+)", file.name.lower())), None)


def _newest(files: Iterable[Path]) -> list[Path]:
    return sorted({(file.parent, _stem(file)): file for file in sorted(files, key=_stamp)}.values())


def _runs(files: list[Path], loose: bool) -> list[list[Path]]:
    """The files of each run. Those of one name are exports of one run, unless they are loose."""
    named = defaultdict(list)
    for file in sorted(files, key=_stamp, reverse=True):
        named[_stem(file)].append(file)
    runs = []
    for own in named.values():
        sliced = [file for file in own if _slice(file) is not None]
        exports = [[file] for file in own if file not in sliced] + (
            [_newest_slices(sliced)] if sliced else []
        )
        exports.sort(key=lambda export: _stamp(export[0]), reverse=True)
        runs += exports if loose else exports[:1]
    return runs


def _newest_slices(newest_first: list[Path]) -> list[Path]:
    """Timestamps differ between the slices of an export, so each goes with the nearest first slice."""
    first = min(_slice(file) or 0 for file in newest_first)
    exports = [_stamp(file)[0] for file in newest_first if _slice(file) == first]
    slices = {
        _slice(file) or 0: file
        for file in reversed(newest_first)
        if min(exports, key=lambda export: abs(export - _stamp(file)[0])) == exports[0]
    }
    folder = newest_first[0].parent
    for number in range(min(first, 1), max(slices)):
        if number not in slices:
            raise unreadable(folder, f"slice {number} of op_summary is missing, so the capture is incomplete")
    if first == 1:
        warnings.warn(f"{folder.name}: op_summary has no slice 0, so its start may be missing", stacklevel=1)
    return [slices[number] for number in sorted(slices)]


def _why_nothing(path: Path) -> str:
    if raw := unexported(path):
        command = f"msprof --export=on --output={shlex.quote(str(raw[0]))}"
        return f"it holds raw data with no kernel table. On a machine with CANN, run: {command}"
    return (
        "no profile found: expected op_summary*.csv, kernel_details.csv, msprof_*.db, "
        "ascend_pytorch_profiler*.db, or the tables of msprof op or its simulator, in this folder or below"
    )
