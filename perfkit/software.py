"""The versions of installed software, read without importing it. A missing one gives empty text."""

import os
import re
from importlib import metadata
from pathlib import Path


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
    return os.environ.get("ASCEND_CUSTOM_OPP_PATH", "")
