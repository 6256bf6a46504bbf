"""One check's outcome, as text for a terminal or a bug report."""

import textwrap
from typing import NamedTuple

from perfkit.privacy import masked

OK, MISSING, SKIPPED, FAILED = "ok", "missing", "skipped", "FAILED"
_MARGIN = 46


class Check(NamedTuple):
    state: str
    subject: str
    found: str
    fix: str = ""

    def __str__(self) -> str:
        heading = f"{self.state:<9}{self.subject} ".ljust(_MARGIN)
        text = textwrap.indent(self.found + (self.fix and f"\nFix: {self.fix}"), " " * _MARGIN)
        return masked(heading + text.lstrip())
