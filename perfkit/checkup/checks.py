"""A list of checks, as text for a terminal or a bug report."""

import textwrap
from typing import NamedTuple

from perfkit.software import without_home

OK, MISSING, SKIPPED, FAILED = "ok", "missing", "skipped", "FAILED"


class Check(NamedTuple):
    state: str
    subject: str
    found: str
    fix: str = ""


class Summary(NamedTuple):
    checks: list[Check]
    conclusion: str

    @property
    def ok(self) -> bool:
        return all(check.state != FAILED for check in self.checks)

    def __str__(self) -> str:
        width, lines = max(len(check.subject) for check in self.checks), []
        for state, subject, found, fix in self.checks:
            text = textwrap.indent(found + (fix and f"\nFix: {fix}"), " " * (width + 11))
            lines.append(f"{state:<9}{subject:<{width + 2}}{text.lstrip()}")
        return without_home("\n".join([*lines, "", self.conclusion]))
