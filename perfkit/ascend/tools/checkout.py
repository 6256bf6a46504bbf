"""A user's checkout of an operator repository, and edits to a copy of it. The checkout is only read."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from perfkit.errors import ContractError, Refused
from perfkit.files import expanded

DOWNLOADS = "third_party"
# What build.sh writes into the tree.
_OUTPUTS = ("build", "build_out", DOWNLOADS)
_COMMENT_OR_TEXT = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)


class Edit(NamedTuple):
    """A change to one source file. It must match exactly once, outside comments.

    Args:
        file: The file's path in the checkout. It may have `*` and `**`.
        old: The text to replace, or a compiled regular expression. If that has a group, only the first
            group is replaced.
        new: The text to put there.
    """

    file: str
    old: str | re.Pattern[str]
    new: str

    def apply(self, tree: Path) -> None:
        pattern = re.compile(re.escape(self.old)) if isinstance(self.old, str) else self.old
        files = [file for file in sorted(tree.glob(self.file)) if file.resolve().is_relative_to(tree)]
        matches = [(file, match) for file in files for match in _matches_in_code(pattern, file)]
        if len(matches) != 1:
            shown = self.old if isinstance(self.old, str) else self.old.pattern
            where = ", ".join(str(file.relative_to(tree)) for file in files) or f"{self.file} (no such file)"
            raise Refused("builder", f"expected one match of `{shown}` in {where}, and found {len(matches)}")
        [(file, match)] = matches
        start, end = match.span(min(1, pattern.groups))
        file.write_bytes(os.fsencode(f"{match.string[:start]}{self.new}{match.string[end:]}"))


def _matches_in_code(pattern: re.Pattern[str], file: Path) -> list[re.Match[str]]:
    # This decoding gives back the same bytes, whatever the file's encoding and line ends are.
    text = os.fsdecode(file.read_bytes())
    comments = [range(*found.span()) for found in _COMMENT_OR_TEXT.finditer(text) if found[0][0] == "/"]
    return [
        match
        for match in pattern.finditer(text)
        if not any(match.start(min(1, pattern.groups)) in comment for comment in comments)
    ]


def copy_folder(source: Path, target: Path) -> None:
    """Copy what each link leads to, so that nothing that is written to the copy can reach the source."""

    def broken_links(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if not Path(folder, name).exists()]

    shutil.copytree(source, target, ignore=broken_links, dirs_exist_ok=True)


@dataclass(frozen=True)
class Checkout:
    """The files of one commit, or without one, the files as they are now."""

    path: Path
    commit: str | None

    @classmethod
    def open(cls, op: str, path: str | os.PathLike[str], revision: str | None) -> "Checkout":
        if not (isinstance(path, str | os.PathLike) and (expanded(path) / "build.sh").is_file()):
            reason = "expected the folder of a checkout of ops-math or ops-transformer, which has build.sh"
            raise ContractError(op, "checkout", path, reason)
        files = cls(expanded(path).resolve(), None)
        if revision is None:
            return files
        try:
            commit = files._git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except subprocess.CalledProcessError as error:
            reason = f"expected a commit that {path} has; a shallow clone lacks most. {error.stderr.strip()}"
            raise ContractError(op, "revision", revision, reason) from None
        return cls(files.path, commit.strip())

    @property
    def sources(self) -> list[Path]:
        """The files and folders that can still change. A commit cannot."""
        entries = [] if self.commit else sorted(filter(Path.exists, self.path.iterdir()))
        return [path for path in entries if path.name not in _OUTPUTS and not path.name.startswith(".")]

    @property
    def revision(self) -> str:
        if self.commit:
            return self.commit[:12]
        try:
            return f"files on disk, at {self._git('rev-parse', 'HEAD')[:12]}"
        except (subprocess.CalledProcessError, OSError):
            return "files on disk"

    def file_names(self, folder: str) -> set[str]:
        """Return the name of each file in or below this folder."""
        if self.commit:
            listed = self._git("ls-tree", "-r", "--name-only", self.commit, folder).splitlines()
            return {Path(file).name for file in listed}
        return {file.name for file in (self.path / folder).rglob("*")}

    def copy_to(self, tree: Path) -> None:
        """Copy the sources into a new folder."""
        tree.mkdir()
        if self.commit:
            archive = tree.with_suffix(".tar")
            self._git("archive", "-o", str(archive), self.commit)
            subprocess.run(["tar", "-xf", archive, "-C", tree], check=True)
        for source in self.sources:
            if source.is_dir():
                copy_folder(source, tree / source.name)
            else:
                shutil.copy(source, tree)

    def _git(self, *arguments: str) -> str:
        command = ["git", "-C", str(self.path), *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout
