"""Copying the notebooks and their data out of the package."""

from pathlib import Path

from perfkit.files import expanded

_PACKAGED = Path(__file__).parent
_FILES = ("notebooks/*.ipynb", "data/*/*.csv", "data/*/*.md")


def copy_suite(folder: Path) -> tuple[list[Path], list[Path]]:
    """Copy the notebooks and data into `folder`. Returns the new files, and those left as they were."""
    copied, kept = [], []
    for source in sorted(path for pattern in _FILES for path in _PACKAGED.glob(pattern)):
        target = expanded(folder) / source.relative_to(_PACKAGED)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            file = target.open("xb")
        except FileExistsError:
            kept.append(target)
            continue
        try:
            with file:
                file.write(source.read_bytes())
        except BaseException:
            # The next run would not overwrite a half-written file.
            target.unlink()
            raise
        copied.append(target)
    return copied, kept
