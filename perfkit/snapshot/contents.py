"""What a snapshot holds."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from perfkit.snapshot import torch_operators
from perfkit.snapshot.survey import Place


class Fingerprint(NamedTuple):
    """A digest of all the code and settings in a snapshot, and whether any of the code is the user's."""

    digest: str
    has_users_code: bool


@dataclass
class Snapshot:
    """What `restore.Copy` needs. `pickled` has the value, the globals, the patches and torch's settings."""

    pickled: bytes = b""
    namespaces: list[str] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    """The user's modules that are copied whole."""
    files: dict[str, str] = field(default_factory=dict)
    """Of every module of the user's that the caller has loaded."""
    imports: list[str] = field(default_factory=list)
    must_be_equal: dict[Place, tuple[str, str]] = field(default_factory=dict)
    """For each global that comes from an import: the caller's digest of it, and what to say if it differs."""
    with_caches: bool = True
    code_digests: dict[Place, str] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    variables: dict[str, str] = field(default_factory=dict)
    module_values: dict[str, dict[str, Any]] = field(default_factory=dict)
    library_values: dict[str, dict[str, Any]] = field(default_factory=dict)
    uses_libraries: bool = False
    replaced_libraries: list[str] = field(default_factory=list)
    operators: torch_operators.Operators = field(default_factory=torch_operators.Operators)
    named_files: list[str] = field(default_factory=list)
    assigned_names: set[str] = field(default_factory=set)
    assigns_globals: bool = False
