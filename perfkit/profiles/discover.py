"""Finding the captures under a folder, and choosing the best form of each."""

import os
import re
import shlex
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from perfkit.core.table_files import OTHER_WORKBOOK_SUFFIXES
from perfkit.errors import Refused
from perfkit.files import ARCHIVE_SUFFIXES
from perfkit.profiles import unreadable
from perfkit.profiles.csv_files import kind_of, refuse_other_table

_OP_TABLES = (
    "opbasicinfo|pipeutilization|arithmeticutilization|l2cache|memory|memoryl0|memoryub|resourceconflictratio"
)
# Excel's "Unicode text" is a .txt file.
_TABLE_SUFFIX = r"\.(csv|tsv|txt|xlsx)"
# In order of preference, where one run is stored in several forms.
_FORMS = {
    "kernel_details": rf".*kernel_details.*{_TABLE_SUFFIX}",
    "op_summary": rf".*op_summary.*{_TABLE_SUFFIX}",
    "torch_db": r"ascend_(pytorch|mindspore)_profiler.*\.db",
    "msprof_db": r"msprof([_ ].*)?\.db",
    "launch": rf"({_OP_TABLES})(_\d+)?( \(\d+\))?{_TABLE_SUFFIX}",
    "instructions": rf"(.*_)?instr_exe(_\d+)?{_TABLE_SUFFIX}",
    "source_lines": rf"(.*_)?code_exe(_\d+)?{_TABLE_SUFFIX}",
}
_RUN_KINDS = {
    "kernel_details": "kernels",
    "op_summary": "kernels",
    "renamed": "kernels",
    "torch_db": "database",
    "msprof_db": "database",
}
_TIMESTAMP = r"_(\d{14,17})(?!\d)"
_OUTPUT_FOLDERS = ("ascend_profiler_output", "mindstudio_profiler_output")


class Source(NamedTuple):
    """Files to read together. `loose` files are outside the profilers' folders, and may repeat a run."""

    root: Path
    form: str
    files: list[Path]
    loose: bool = False

    @property
    def kind(self) -> str:
        return _RUN_KINDS.get(self.form, self.form)

    @property
    def is_run(self) -> bool:
        """Whether the files list a run's kernels with their start times."""
        return self.form in _RUN_KINDS


def discover(path: Path) -> list[Source]:
    """Return the sources, sorted by folder, with the preferred form and the newest export first."""
    if not path.exists():
        raise FileNotFoundError(f"read_profile: {path}: no such file or folder")
    if path.is_file():
        return [_source_of_file(path)]
    groups: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for file in filter(Path.is_file, _walk(path)):
        if form := _form(file):
            groups[_root(file, form), form].append(file)
    sources = []
    for (root, form), files in groups.items():
        files = _without_saved_copies(files)
        if form in _RUN_KINDS:
            loose = root == files[0].parent and not root.name.startswith("PROF_")
            sources += [Source(root, form, run, loose) for run in _runs(files, loose)]
        else:
            sources.append(Source(root, form, _newest(files)))
    if not sources:
        _refuse_folder(path)
    order = [*_FORMS, "renamed"]
    return _best_forms(sorted(sources, key=lambda source: (source.root, order.index(source.form))))


def _without_saved_copies(files: list[Path]) -> list[Path]:
    """Leave out `x.xlsx` or `x.txt` if `x.csv` is there, since a spreadsheet rounds the start times."""
    originals = {file.with_suffix("") for file in files if file.suffix.lower() == ".csv"}
    return [file for file in files if file.suffix.lower() == ".csv" or file.with_suffix("") not in originals]


def _best_forms(sources: list[Source]) -> list[Source]:
    """Keep one form of each run. torch_npu's folder and the PROF folders inside it hold the same run."""
    in_profiler_folders = [source for source in sources if source.is_run and not source.loose]
    roots = {source.root for source in in_profiler_folders}
    runs = defaultdict(list)
    for source in in_profiler_folders:
        is_inside = source.root.name.startswith("PROF_") and source.root.parent in roots
        runs[source.root.parent if is_inside else source.root].append(source)
    unneeded = []
    for run in runs.values():
        best_form = min((source.form for source in run), key=list(_FORMS).index)
        unneeded += [source for source in run if source.form != best_form]
    return [source for source in sources if source not in unneeded]


def unexported(path: Path, sources: Iterable[Source] = ()) -> list[Path]:
    """Return the folders of raw data that none of the sources came from."""
    roots = {source.root for source in sources}
    roots |= {root.parent for root in roots if root.name.startswith("device_")}
    folders = [folder for folder in _walk(path) if folder.is_dir()]
    raw = {folder.parent for folder in folders if re.fullmatch(r"device_\d+|host", folder.name)}
    raw |= {folder for folder in folders if folder.name.startswith("PROF_")}
    return sorted(folder for folder in raw if not {folder, folder.parent} & roots)


def _walk(path: Path) -> Iterator[Path]:
    """Yield the folders and files below `path`. A link is followed, unless its folder was already seen."""
    seen = set()
    for folder, folders, files in os.walk(path, followlinks=True):
        if (resolved := Path(folder).resolve()) in seen:
            folders.clear()
            continue
        seen.add(resolved)
        # Editors and archivers leave hidden copies, which would count a run twice. `~$` is Excel's lock file.
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield Path(folder)
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith((".", "~$")))


def _form(file: Path) -> str:
    """Return the form of a file that was found in a folder, or "" if it is not part of a profile."""
    if form := _form_by_name(file):
        # The profilers write only .csv and .db. Another file, such as op_summary.txt, may be someone's notes.
        return form if file.suffix.lower() in (".csv", ".db") or _kind_if_readable(file) else ""
    # Outside the profilers' folders, a kernel table may have any name.
    if re.fullmatch(_TABLE_SUFFIX, file.suffix.lower()) and _root(file, "renamed") == file.parent:
        kind = _kind_if_readable(file)
        return "renamed" if kind == "kernels" else kind if kind in ("instructions", "source_lines") else ""
    return ""


def _form_by_name(file: Path) -> str:
    for form, pattern in _FORMS.items():
        if re.fullmatch(pattern, file.name, re.IGNORECASE):
            return form
    return ""


def _kind_if_readable(file: Path) -> str:
    try:
        return kind_of(file)
    except Refused:
        return ""


def _source_of_file(file: Path) -> Source:
    if file.suffix.lower() == ".db":
        return Source(file, "msprof_db", [file])
    if file.suffix.lower() in (".json", ".bin"):
        reason = "Pass a CSV or .xlsx file, a database, or the capture's folder"
        raise unreadable(file, f"{file.suffix} files cannot be read. {reason}")
    kind = kind_of(file)
    if kind not in ("launch", "cores"):
        return Source(file, "renamed" if kind == "kernels" else kind, [file])
    if _form_by_name(file) != "launch":
        return Source(file, "launch", [file])
    # A launch has several files. The given file is used even if there is a newer export of it.
    others = [other for other in file.parent.iterdir() if _form_by_name(other) == "launch" and _form(other)]
    others = [other for other in _newest(_without_saved_copies(others)) if _stem(other) != _stem(file)]
    return Source(file, "launch", [file, *others])


def _root(file: Path, form: str) -> Path:
    """Return the folder of the capture that a file belongs to."""
    folder = file.parent
    if form in ("instructions", "source_lines"):
        return folder.parent if re.fullmatch(r"core\d+\..*", folder.name) else folder
    is_output = folder.name.lower() in _OUTPUT_FOLDERS
    is_old_output = folder.name == "summary" and folder.parent.name.startswith("device_")
    return folder.parent if form in _RUN_KINDS and (is_output or is_old_output) else folder


def _export_order(file: Path) -> tuple[int, int]:
    """Return a key that sorts later exports last, and an original after its `(1)` copy."""
    return max(map(int, re.findall(_TIMESTAMP, file.name)), default=0), -len(file.name)


def _stem(file: Path) -> str:
    """Return the name without the parts that differ between exports, copies and slices."""
    return re.sub(rf"{_TIMESTAMP}| \(\d+\)|_slice_\d+", "", file.stem.lower())


def _slice_number(file: Path) -> int | None:
    return next(map(int, re.findall(r"_slice_(\d+)", file.name.lower())), None)


def _newest(files: Iterable[Path]) -> list[Path]:
    """Return the newest export of each table."""
    return sorted({(file.parent, _stem(file)): file for file in sorted(files, key=_export_order)}.values())


def _runs(files: list[Path], loose: bool) -> list[list[Path]]:
    """Return the files of each run. Files with one stem are exports of one run, unless they are loose."""
    by_stem = defaultdict(list)
    for file in sorted(files, key=_export_order, reverse=True):
        by_stem[_stem(file)].append(file)
    runs = []
    for same_stem in by_stem.values():
        exports = [[file] for file in same_stem if _slice_number(file) is None]
        if slices := [file for file in same_stem if _slice_number(file) is not None]:
            exports.append(_newest_slices(slices))
        exports.sort(key=lambda export: _export_order(export[0]), reverse=True)
        runs += exports if loose else exports[:1]
    return runs


def _newest_slices(newest_first: list[Path]) -> list[Path]:
    """Return the slices of the newest export, in order.

    The slices of an export have different timestamps. Each belongs to the first slice nearest in time.
    """
    first = min(_slice_number(file) or 0 for file in newest_first)
    exports = [_export_order(file)[0] for file in newest_first if _slice_number(file) == first]
    slices = {
        _slice_number(file) or 0: file
        for file in reversed(newest_first)
        if min(exports, key=lambda export: abs(export - _export_order(file)[0])) == exports[0]
    }
    folder = newest_first[0].parent
    for number in range(min(first, 1), max(slices)):
        if number not in slices:
            raise unreadable(folder, f"slice {number} of op_summary is missing, so the capture is incomplete")
    if first == 1:
        warnings.warn(f"{folder.name}: op_summary has no slice 0, so its start may be missing", stacklevel=1)
    return [slices[number] for number in sorted(slices)]


def _refuse_folder(path: Path) -> NoReturn:
    """Raise an error that says why a folder has no profile."""
    if raw := unexported(path):
        command = f"msprof --export=on --output={shlex.quote(str(raw[0]))}"
        raise unreadable(
            path, f"it holds raw data with no kernel table. On a machine with CANN, run: {command}"
        )
    for file in filter(Path.is_file, _walk(path)):
        if _form_by_name(file) or file.suffix.lower() in (*ARCHIVE_SUFFIXES, *OTHER_WORKBOOK_SUFFIXES):
            kind_of(file)  # This raises with the reason that the file cannot be read.
    for file in filter(Path.is_file, _walk(path)):
        if re.fullmatch(_TABLE_SUFFIX, file.suffix.lower()):
            refuse_other_table(file)
    raise unreadable(
        path,
        "no profile found. This folder, or one below it, must have op_summary*.csv, kernel_details.csv, "
        "msprof_*.db, ascend_*_profiler*.db, or the tables of msprof op or its simulator",
    )
