"""Printing to a terminal."""

from typing import Any

WIDEST_CELL = 44


def printable(value: object) -> str:
    """Return text without control characters, except line breaks."""
    # This loads pandas, which `perfkit --help` does not need.
    from perfkit import display

    return "\n".join(map(display.printable, str(value).split("\n")))


def show(*values: object) -> None:
    print(*filter(None, map(printable, values)), sep="\n\n", flush=True)


def as_text(table: Any, columns: list[str]) -> str:
    """Return these columns of a table as text, leaving out those that are empty."""
    shown = table.reindex(columns=columns).dropna(axis="columns", how="all")
    shown = shown.astype(object).where(shown.notna(), "")
    text = shown.to_string(index=False, float_format="{:,.2f}".format, max_colwidth=WIDEST_CELL)
    return str(text) if len(shown) else ""
