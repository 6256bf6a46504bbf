"""Building an operator package from ops-math or ops-transformer, and installing it to a private folder."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from perfkit.ascend.tools.checkout import DOWNLOADS, Checkout, Edit, copy_folder
from perfkit.chips import Family, family_of
from perfkit.errors import ContractError, Refused
from perfkit.files import expanded
from perfkit.workers.operator_packages import PATH_VARIABLE

OP = "PackageBuilder"
# The runtime looks for each part separately, and silently takes CANN's for one that is missing.
_PARTS = {
    "front end": "op_api/lib/libcust_opapi.so",
    "tiling library": "op_impl/ai_core/tbe/op_tiling/lib/linux/*/libcust_opmaster_rt2.0.so",
    "kernel": "op_impl/ai_core/tbe/kernel/**/*.o",
}


def build_target(soc: str, op: str) -> str:
    """Return build.sh's name for a chip."""
    if family_of(soc, op) is Family.ASCEND_950:
        return "ascend950"
    is_a2, is_a3 = (bool(re.search(name, soc, re.IGNORECASE)) for name in ("910b|^a2", "910c|910_93|a3$"))
    if is_a2 == is_a3:
        raise ContractError(op, "soc", soc, "expected 'A2' or 'A3', since each has its own package")
    return "ascend910b" if is_a2 else "ascend910_93"


class PackageBuilder:
    """A `builder` for `pk.register`. It edits and builds a copy of the checkout, and never changes CANN.

    Args:
        checkout: The folder of a checkout of ops-math or ops-transformer.
        operator: The name of the operator's folder, as for `--ops`.
        soc: The chip, or `"A2"`, `"A3"` or `"950"`.
        edits: Gets the tiling, and returns a list of `pk.Edit`.
        revision: A commit, tag or branch to build. Unset, the files as they are now.
        third_party: A folder that has the build's downloads. Unset, the checkout's `third_party`, if any.
        options: More arguments for build.sh, such as `["-j16"]`.
    """

    def __init__(
        self,
        checkout: str | os.PathLike[str],
        operator: str,
        soc: str,
        edits: Callable[[Any], Iterable[Edit]] | None = None,
        *,
        revision: str | None = None,
        third_party: str | os.PathLike[str] | None = None,
        options: Sequence[str] = (),
    ) -> None:
        self._checkout = Checkout.open(OP, checkout, revision)
        if not (isinstance(operator, str) and re.fullmatch(r"\w+(,\w+)*", operator)):
            raise ContractError(OP, "operator", operator, "expected the name of the operator's folder")
        if not (edits is None or callable(edits)):
            raise ContractError(OP, "edits", edits, "expected a function of the tiling that returns edits")
        if isinstance(options, str):
            raise ContractError(OP, "options", options, "expected a list, with one item for each argument")
        if third_party is not None and not expanded(third_party).is_dir():
            raise ContractError(OP, "third_party", third_party, "expected a folder that exists")
        self._edits = edits
        self._downloads = expanded(third_party or self._checkout.path / DOWNLOADS).resolve()
        target = build_target(soc, OP)
        self._arguments = ["--pkg", f"--soc={target}", "--vendor_name=perfkit", f"--ops={operator}", *options]

    @property
    def sources(self) -> list[Path]:
        return self._checkout.sources

    @property
    def revision(self) -> str:
        return self._checkout.revision

    def __call__(self, tiling: Any, folder: Path) -> dict[str, str]:
        if re.search(r"[\s:]", str(folder)):
            reason = (
                f"the installer cannot use {folder}. Set PERFKIT_BUILD_DIR to a path with no space or colon"
            )
            raise Refused("builder", reason)
        variables = {name: value for name, value in os.environ.items() if name != PATH_VARIABLE}
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            tree = Path(scratch, "tree").resolve()
            self._checkout.copy_to(tree)
            for edit in self._edits(tiling) if self._edits else ():
                Edit(*edit).apply(tree)
            if self._downloads.is_dir():
                # The build runs `git checkout` in one of these, so two builds cannot share them.
                copy_folder(self._downloads, tree / DOWNLOADS)
            subprocess.run(["bash", "build.sh", *self._arguments], cwd=tree, env=variables, check=True)
            # The path must be absolute, and follow `=`. If it is ignored, ASCEND_OPP_PATH is used.
            command = ["bash", str(_installer_in(tree)), "--quiet", f"--install-path={folder}"]
            subprocess.run(command, cwd=scratch, env=variables | {"ASCEND_OPP_PATH": scratch}, check=True)
        return {PATH_VARIABLE: str(_package_in(folder))}


def _installer_in(tree: Path) -> Path:
    # vllm-ascend's copy of ops-transformer leaves it in build/.
    installers = list(tree.glob("build_out/*.run")) or list(tree.glob("build/*.run"))
    if len(installers) != 1:
        raise Refused("builder", f"expected build.sh to write one .run file, and it wrote {len(installers)}")
    return installers[0]


def _package_in(folder: Path) -> Path:
    packages = [path for path in folder.glob("vendors/*") if path.is_dir()]
    if len(packages) != 1:
        raise Refused("builder", f"expected the installer to write one package, and it wrote {len(packages)}")
    for part, pattern in _PARTS.items():
        if not any(packages[0].glob(pattern)):
            raise Refused(
                "builder", f"the package has no {part} ({pattern}), so CANN's would run in its place"
            )
    return packages[0]
