"""The versions of installed software, read without importing it. A missing one gives empty text."""

import importlib
import os
import re
from importlib import metadata
from pathlib import Path

from perfkit.errors import ContractError


def version_of(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return ""


def triton_version() -> str:
    """Return the version with the distribution's name, since several install as the package `triton`."""
    names = "triton-ascend", "triton", "pytorch-triton"
    return " and ".join(f"{name} {version}" for name in names if (version := version_of(name)))


def cann_version() -> str:
    """Return the version of the toolkit whose set_env.sh was sourced."""
    home = os.environ.get("ASCEND_HOME_PATH")
    if not home:
        return ""
    for pattern in ("ascend_*_install.info", "*/ascend_*_install.info"):
        for record in sorted(Path(home).glob(pattern), key=lambda path: "toolkit" not in path.name):
            if match := re.search(r"^version=(.+)", record.read_text(errors="replace"), re.MULTILINE):
                return match[1].strip()
    return ""


def custom_op_path() -> str:
    """Return the packages that replace CANN's operators, in the order in which torch_npu searches them."""
    exported = os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":")
    return ":".join(dict.fromkeys(filter(None, [*exported, *_packages_installed_into_cann()])))


def _packages_installed_into_cann() -> list[str]:
    if not (opp := os.environ.get("ASCEND_OPP_PATH")):
        return []
    vendors = Path(opp, "vendors")
    try:
        config = (vendors / "config.ini").read_text(errors="replace")
    except OSError:
        return []
    priority = re.search(r"^load_priority=(.*)", config, re.MULTILINE)
    names = [name.strip() for name in priority[1].split(",")] if priority else []
    return [str(vendors / name) for name in names if name and os.path.isdir(vendors / name)]  # noqa: PTH112


def import_torch_npu(op: str, device: object) -> None:
    try:
        importlib.import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        reason = (
            f"the NPU needs torch_npu, which failed to load ({error}). "
            "Install it and source CANN's set_env.sh, or pass device='cpu'"
        )
        raise ContractError(op, "device", device, reason) from error


def has_trusted_owner(path: Path) -> bool:
    """Return whether torch_npu accepts the owner of a library or a program: root, or the current user."""
    return path.stat().st_uid in (0, os.getuid())
