"""Printing to a terminal."""

from typing import Any


def printable(value: object) -> str:
    """A name from someone else's file must not steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else "?" for char in str(value))


def show(*values: object) -> None:
    print(*map(printable, values), sep="\n\n", flush=True)


def as_text(table: Any, columns: list[str]) -> str:
    """Those of the columns that hold anything."""
    shown = table.reindex(columns=columns).dropna(axis="columns", how="all")
    return str(shown.to_string(index=False, na_rep="", float_format="{:,.2f}".format))
