"""What is installed, found without importing it. A version is empty where there is none."""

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
    """With the distribution's name, since several install as the package `triton`."""
    names = "triton-ascend", "triton", "pytorch-triton"
    return " and ".join(f"{name} {version}" for name in names if (version := version_of(name)))


def cann_version() -> str:
    """That of the toolkit whose set_env.sh was sourced."""
    home = os.environ.get("ASCEND_HOME_PATH")
    for pattern in ("ascend_*_install.info", "*/ascend_*_install.info") if home else ():
        for record in sorted(Path(str(home)).glob(pattern), key=lambda path: "toolkit" not in path.name):
            if found := re.search(r"^version=(.+)", record.read_text(errors="replace"), re.MULTILINE):
                return found[1].strip()
    return ""


def custom_op_path() -> str:
    return os.environ.get("ASCEND_CUSTOM_OPP_PATH", "")
