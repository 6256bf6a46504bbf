"""Custom operator packages, which torch_npu finds through an environment variable."""

import os
from collections.abc import Mapping
from pathlib import Path

from perfkit.errors import ContractError
from perfkit.software import has_trusted_owner

PATH_VARIABLE = "ASCEND_CUSTOM_OPP_PATH"
_LIBRARIES = "op_api/lib"


def variables_with(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of a process for a variant with this `env`."""
    variables = {**os.environ, **env}
    if folders := _library_folders(env):
        variables["LD_LIBRARY_PATH"] = ":".join(filter(None, [*folders, variables.get("LD_LIBRARY_PATH")]))
    return variables


def _library_folders(env: Mapping[str, str]) -> list[str]:
    """Return the library folders of a variant's packages. torch_npu would silently ignore a wrong path."""
    if PATH_VARIABLE not in env:
        return []
    entries = packages_in(env)
    for entry in entries or [""]:
        if not (entry and any(Path(entry, _LIBRARIES).glob("*.so"))):
            reason = (
                f"expected {PATH_VARIABLE} to name operator packages, which have a library in {_LIBRARIES}, "
                "as in <folder>/vendors/<name>_math. With this path the built-in operator would run"
            )
            raise ContractError("Variant", "env", entry, reason)
        _require_trusted_owner(entry, "Variant", "env")
    return [str(Path(entry, _LIBRARIES)) for entry in entries]


def require_exported_packages() -> None:
    """Check the shell's path. It may also serve other programs, whose packages may have no library."""
    for entry in packages_in(os.environ):
        if not any(
            any(Path(entry).glob(pattern)) for pattern in (f"{_LIBRARIES}/*.so", "op_impl", "op_proto")
        ):
            reason = (
                "expected an operator package, as in <folder>/vendors/<name>_math. With this path the "
                "built-in operator would run: correct the variable, or unset it"
            )
            raise ContractError("sweep", PATH_VARIABLE, entry, reason)
        _require_trusted_owner(entry, "sweep", PATH_VARIABLE)


def _require_trusted_owner(package: str, op: str, argument: str) -> None:
    library = Path(package, _LIBRARIES, "libcust_opapi.so")
    if library.exists() and not has_trusted_owner(library):
        reason = (
            f"expected {library.name} to belong to you or to root. torch_npu skips another user's library, "
            "also when run as root, so the built-in operator would run: copy the package, or use chown"
        )
        raise ContractError(op, argument, package, reason)


def package_files() -> list[Path]:
    """Return every file of the packages that are named in the variable or installed into CANN."""
    folders = [Path(entry) for entry in packages_in(os.environ)]
    folders += [Path(opp, "vendors")] if (opp := os.environ.get("ASCEND_OPP_PATH")) else []
    return [
        file
        for folder in folders
        for file in sorted(folder.rglob("*"))
        if file.is_file() and file.suffix != ".pyc" and os.access(file, os.R_OK)
    ]


def packages_in(env: Mapping[str, str]) -> list[str]:
    return [entry for entry in env.get(PATH_VARIABLE, "").split(":") if entry]
