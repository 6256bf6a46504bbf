"""One document for a review, from sweeps, tunings and profiles."""

from collections.abc import Sequence
from pathlib import Path

from perfkit.core.variant import VariantLike, as_variant
from perfkit.errors import ContractError
from perfkit.files import checked_path
from perfkit.show.report.files import require_writable, save
from perfkit.show.report.privacy import Mask
from perfkit.show.report.render import page_of
from perfkit.show.report.sources import Source, parts_of
from perfkit.store.file import StorePath

__all__ = ["report"]


def report(
    sources: Source | Sequence[Source],
    path: StorePath,
    *,
    title: str = "Performance report",
    baseline: VariantLike | None = None,
) -> Path:
    """Write the finding, figures, accuracy, untimed rows, environment and code. Return the file's path.

    Args:
        sources: One source or a list. A source is a results table, the table of `pk.compare` or
            `pk.compare_runs`, a tuning, a profile or a finished capture, or the path of a store, a saved
            tuning or a profile.
        path: A `.html` path gets one self-contained file. A `.md` path gets Markdown, with its figures and
            CSV files in a folder `<name>_files` beside it.
        title: The heading.
        baseline: As in `pk.compare`. Unset, a table from `pk.compare` keeps its verdicts.
    """
    listed = list(sources) if isinstance(sources, list | tuple) else [sources]
    if not listed:
        raise ContractError("report", "sources", sources, "expected at least one source")
    if not isinstance(title, str):
        raise ContractError("report", "title", title, "expected text")
    path = checked_path(path, "report", "path")
    mask = Mask()
    require_writable(path, listed)
    parts = parts_of(listed, None if baseline is None else as_variant(baseline, "report").label, mask)
    save(path, *page_of(mask.text(title), parts, path, mask))
    return path
