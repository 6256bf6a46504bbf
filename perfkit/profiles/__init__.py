"""Reading and explaining profiler output. This needs pandas, and not torch."""

from pathlib import Path

from perfkit.errors import ContractError


def unreadable(path: Path, reason: str) -> ContractError:
    return ContractError("read_profile", "path", str(path), reason)
