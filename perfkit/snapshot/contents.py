"""The contents of a snapshot."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from perfkit.snapshot import torch_operators
from perfkit.snapshot.survey import GlobalKey


class Fingerprint(NamedTuple):
    """A digest of all the code and settings in a snapshot, and whether any of the code is the user's."""

    digest: str
    has_users_code: bool


@dataclass
class Snapshot:
    """All that `restore.Copy` needs to rebuild a value in a worker."""

    pickled: bytes
    """The value, its globals, the patches and torch's settings."""
    namespaces: list[str]
    modules: list[str]
    """The user's modules that are copied completely."""
    files: dict[str, str]
    """The file of each module of the user's that the caller has loaded."""
    imports: list[str]
    """The user's modules that the worker must import, since some of their globals are not copied."""
    must_be_equal: dict[GlobalKey, tuple[str, str]]
    """For each global that comes from an import: the caller's digest, and the error text if it differs."""
    with_caches: bool
    code_digests: dict[GlobalKey, str]
    names: set[str]
    """Every name and short text in the code."""
    variables: dict[str, str]
    """The environment variables that the code names."""
    module_values: dict[str, dict[str, Any]]
    library_values: dict[str, dict[str, Any]]
    uses_libraries: bool
    replaced_libraries: list[str]
    operators: torch_operators.Operators
    named_files: list[str]
    assigned_names: set[str]
    """The globals and attributes that the code can set."""
    assigns_globals: bool
