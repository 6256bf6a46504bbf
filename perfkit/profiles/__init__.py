"""Reading and explaining profiler output. This needs pandas, and not torch."""

from pathlib import Path

from perfkit.errors import Refused


def unreadable(path: Path, reason: str) -> Refused:
    """Return the error for a file or folder that cannot be read."""
    return Refused("read_profile", f"{path}: {reason}")
