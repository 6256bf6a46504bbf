"""Showing perfkit's objects as text and in a notebook. Text is escaped, so it never becomes HTML."""

import html
import os
import unicodedata
from collections.abc import Sequence
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from perfkit.errors import is_integer, is_real

_LONGEST_TEXT = 300


def text(value: Any) -> str:
    """Format a value for a label: whole numbers in full, and other numbers to three digits."""
    if not is_real(value):
        return str(value)
    if is_integer(value):
        return f"{value:,}"
    number = float(value)
    return f"{number:,.0f}" if number.is_integer() or abs(number) >= 100 else f"{number:.3g}"


def as_text(heading: str, table: pd.Series, notes: Sequence[str]) -> str:
    width = max(map(len, table.index))
    rows = (f"  {name:<{width}}  {text(value)}" for name, value in table.items())
    return "\n".join([short(heading), *rows, *notes])


def as_html(heading: str, table: pd.Series | pd.DataFrame, notes: Sequence[str], picture: str = "") -> str:
    """Return a heading over a table, with notes beside or above it. Only `picture` is taken as HTML."""
    remarks = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
    return without_maths(
        f"<p><b>{html.escape(short(heading))}</b></p>"
        '<div style="display: flex; flex-wrap: wrap-reverse; gap: 0 2em; align-items: flex-end">'
        f'{_table(table)}<div style="flex: 1 1 16em">{picture}{remarks}</div></div>'
    )


def without_maths(markup: str, style: str = "") -> str:
    """Wrap HTML so that MathJax ignores the dollar signs in it."""
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{markup}</div>'


def printable(line: str) -> str:
    """Replace control characters, since a name from a file could hold terminal commands. Spaces stay."""
    return "".join(char if char.isprintable() or unicodedata.category(char) == "Zs" else "?" for char in line)


def short(words: str) -> str:
    """Remove the middle of long text, such as a case that lists the length of every request."""
    if len(words) <= _LONGEST_TEXT:
        return words
    return f"{words[: _LONGEST_TEXT // 2]} [...] {words[-_LONGEST_TEXT // 2 :]}"


def progress_bar(is_shown: bool, **options: Any) -> tqdm:
    # tqdm's notebook bar ignores this variable, which its terminal bar reads.
    return tqdm(disable=not is_shown or bool(os.environ.get("TQDM_DISABLE")), **options)


def _table(table: pd.Series | pd.DataFrame) -> str:
    def cells(tag: str, values: Any) -> str:
        return "".join(f"<{tag}>{html.escape(short(text(value)))}</{tag}>" for value in values)

    if isinstance(table, pd.Series):
        rows = [cells("th", [name]) + cells("td", [value]) for name, value in table.items()]
    else:
        known = table.dropna(axis=1, how="all").astype(object)
        rows = [cells("th", known), *(cells("td", row) for row in known.where(known.notna(), "").to_numpy())]
    return (
        f'<table style="margin: 0; table-layout: auto">{"".join(f"<tr>{row}</tr>" for row in rows)}</table>'
    )
