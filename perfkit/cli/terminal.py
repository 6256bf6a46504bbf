"""Printing to a terminal."""

from typing import Any

WIDEST_CELL = 44


def printable(value: object) -> str:
    """A name from someone else's file must not steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else "?" for char in str(value))


def show(*values: object) -> None:
    print(*filter(None, map(printable, values)), sep="\n\n", flush=True)


def as_text(table: Any, columns: list[str]) -> str:
    """Those of the columns that hold anything."""
    shown = table.reindex(columns=columns).dropna(axis="columns", how="all")
    shown = shown.astype(object).where(shown.notna(), "")
    text = shown.to_string(index=False, float_format="{:,.2f}".format, max_colwidth=WIDEST_CELL)
    return str(text) if len(shown) else ""
