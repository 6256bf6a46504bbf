"""The files that a build is made from."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from perfkit.builds.cache import cache_root

C_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".cce", ".asc", ".h", ".hpp", ".inc")
# A folder of sources may also have the notebook and the store, which change while a sweep runs.
_NOT_A_SOURCE = re.compile(r"\..*|__pycache__|.*\.(ipynb|jsonl)")
_INCLUDE = re.compile(rb'^\s*#\s*include\s*"([^"\0]+)"', re.MULTILINE)


def source_digests(sources: Iterable[Path]) -> dict[str, str]:
    """Return a digest of each of these files, of those in these folders, and of the headers beside them."""
    digests: dict[str, str] = {}
    pending = [file for source in sources for file in _files_in(source)]
    while pending:
        file = pending.pop()
        if str(file) in digests:
            continue
        content = file.read_bytes()
        digests[str(file)] = hashlib.sha256(content).hexdigest()
        if file.suffix in C_SUFFIXES:
            headers = (file.parent / os.fsdecode(name) for name in _INCLUDE.findall(content))
            pending += [header.resolve() for header in headers if header.is_file()]
    return dict(sorted(digests.items()))


def named_sources(texts: Iterable[str]) -> list[Path]:
    """Return the C files that these texts name: in the current folder, or in a folder that they name too."""
    words = sorted({word for text in texts for word in (text, *text.split())})
    # These tests take any text, where those of `Path` may raise.
    folders = {Path(), *map(Path, filter(os.path.isdir, words))}
    folders |= {Path(word).parent for word in filter(os.path.isfile, words)}
    files = (folder / word for word in words if word.endswith(C_SUFFIXES) for folder in folders)
    return sorted({file.resolve() for file in filter(os.path.isfile, files)})


def _files_in(source: Path) -> Iterator[Path]:
    if not source.is_dir():
        yield source
        return
    for entry in source.iterdir():
        is_source = not _NOT_A_SOURCE.fullmatch(entry.name) and entry != cache_root()
        if is_source and (entry.is_file() or entry.is_dir()):
            yield from _files_in(entry)
