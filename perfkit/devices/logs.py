"""Finding the cause of a failure in the log of a profiler or a compiler."""

import re


def cause(log: str) -> str:
    """Return the lines of a log that are most likely to say why a run failed."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    problems = [
        line
        for line in lines
        if re.search(r"error|warn|fail|exception|not found|no such", line, re.IGNORECASE)
    ]
    return "Its log says:\n" + "\n".join((problems or lines)[-8:]) if lines else "It printed nothing."
