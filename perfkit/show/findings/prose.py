"""The text type of every finding, and the words that findings share."""

import html

from perfkit.display import without_maths

NOTHING = "Nothing was timed."
WORDING = {"faster": "faster", "slower": "slower", "same": "the same", "unclear": "unclear"}
_STYLE = "border-left: 3px solid #0072B2; padding-left: 1em; overflow-wrap: anywhere"


class Finding(str):
    """Text that a notebook shows as prose, one paragraph to a line."""

    def _repr_html_(self) -> str:
        paragraphs = "".join(f"<p>{html.escape(line)}</p>" for line in self.splitlines())
        return without_maths(paragraphs, _STYLE)


def together(*findings: str) -> Finding:
    """Join several findings into one.

    Args:
        findings: Findings or other text. Each starts a new paragraph.
    """
    return Finding("\n".join(findings))


def two_digits(number: float) -> float:
    return float(f"{number:.2g}")
