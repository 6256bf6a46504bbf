"""A plan or a prediction as text, and as a notebook's table with a picture of the work of each core."""

import base64
import html
import textwrap
from collections.abc import Sequence
from typing import Any

import pandas as pd

from perfkit.errors import is_integer

_WIDTH, _HEIGHT, _MARGIN = 440, 150, 22
_LONGEST_HEADING = 300
_BUSY, _IDLE = "#0072B2", "#D55E00"


def as_text(heading: str, table: pd.Series, notes: Sequence[str]) -> str:
    width = max(map(len, table.index))
    rows = (f"  {name:<{width}}  {_cell(value)}" for name, value in table.items())
    return "\n".join([_short(heading), *rows, *notes])


def as_html(heading: str, table: pd.Series, notes: Sequence[str], work: pd.Series | None = None) -> str:
    rows = "".join(
        f"<tr><th>{html.escape(name)}</th><td>{html.escape(_cell(value))}</td></tr>"
        for name, value in table.items()
    )
    picture = "" if work is None else _picture(work)
    remarks = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
    # The classes keep MathJax from reading a label's dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(_short(heading))}</b></p>'
        '<div style="display: flex; flex-wrap: wrap; gap: 2em; align-items: flex-start">'
        f'<table style="margin: 0">{rows}</table>'
        f'<div style="max-width: {_WIDTH}px">{picture}{remarks}</div></div></div>'
    )


def _short(heading: str) -> str:
    """A ragged batch spells out every length, so a long heading loses its middle."""
    if len(heading) <= _LONGEST_HEADING:
        return heading
    return f"{textwrap.shorten(heading, _LONGEST_HEADING // 2)} {heading[-_LONGEST_HEADING // 2 :]}"


def _cell(value: Any) -> str:
    return f"{value:,}" if is_integer(value) else str(value)


def _picture(work: pd.Series) -> str:
    """An image, since notebooks strip inline SVG from outputs that they do not trust."""
    step, floor, most = (_WIDTH - 8) / len(work), _HEIGHT - _MARGIN, int(work.max())
    caption = f"{str(work.name).replace('_', ' ')} per core: at most {most:,}"
    shapes = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for core, amount in enumerate(work):
        height = max(2, (floor - _MARGIN) * (amount / most)) if amount else 2
        shapes.append(
            f'<rect x="{4 + core * step:.1f}" y="{floor - height:.1f}" width="{0.8 * step:.2f}" '
            f'height="{height:.1f}" fill="{_BUSY if amount else _IDLE}"/>'
        )
    shapes += [
        f'<text x="4" y="14">{caption}</text><text x="4" y="{_HEIGHT - 6}">core 0</text>',
        f'<text x="{_WIDTH - 4}" y="{_HEIGHT - 6}" text-anchor="end">core {len(work) - 1}</text>',
    ]
    if idle := int((work == 0).sum()):
        place = f'x="{_WIDTH / 2}" y="{_HEIGHT - 6}" text-anchor="middle"'
        shapes.append(f'<text {place} fill="{_IDLE}">{idle} without work</text>')
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'font-family="sans-serif" font-size="12">{"".join(shapes)}</svg>'
    )
    return f'<img alt="{caption}" src="data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}">'
