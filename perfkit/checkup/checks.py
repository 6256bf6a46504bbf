"""One check's outcome, as text for a terminal or a bug report."""

import textwrap
from typing import NamedTuple

from perfkit.privacy import masked

OK, MISSING, SKIPPED, FAILED = "ok", "missing", "skipped", "FAILED"
_MARGIN = 46


class Check(NamedTuple):
    state: str
    subject: str
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        heading = f"{self.state:<9}{self.subject} ".ljust(_MARGIN)
        text = f"{self.detail}\nFix: {self.fix}" if self.fix else self.detail
        return masked(heading + textwrap.indent(text, " " * _MARGIN).lstrip())
