"""Text in figures: a user's labels as plain text that fits, in fonts that have Chinese characters."""

import itertools
import os
import re
import textwrap
import unicodedata
from collections.abc import Iterable

import numpy as np
import pylopdf_fonts_zh_cn
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.text import Text

from perfkit.display import text
from perfkit.privacy import masked

CHINESE_FONT = "Noto Sans SC"
font_manager.fontManager.addfont(pylopdf_fonts_zh_cn.sans_path())

# A label that is wider than this is cut. A Chinese character is two columns wide.
MOST_COLUMNS = 96
# The characters that a cut label keeps at its start, and on each side of a place where it differs.
_KEPT_AT_START = 20
_KEPT_AROUND = 10


def use_chinese_font(figure: Artist) -> None:
    """Let each text take the characters that its own fonts lack from the Chinese font."""
    for words in figure.findobj(Text):
        words.set_fontfamily(list(dict.fromkeys([*words.get_fontfamily(), CHINESE_FONT])))


def safe_text(label: str, columns: int | None = None) -> str:
    """Return text for matplotlib, wrapped at `columns`, with private names masked and no formulas."""
    # A picture cannot be masked later, when its notebook is written as a page.
    label = masked(label)
    if columns:
        lines = [textwrap.fill(_padded(line), columns, break_on_hyphens=False) for line in label.split("\n")]
        label = "\n".join(lines).replace("\0", "").rstrip("\n")
    return label.replace("$", r"\$")


def columns_of(labels: Iterable[str]) -> int:
    """Return the width of the widest line."""
    return max((len(_padded(line)) for label in labels for line in label.split("\n")), default=0)


def lines_of(labels: Iterable[str]) -> int:
    """Return the height of the tallest label."""
    return max((label.count("\n") + 1 for label in labels), default=1)


def cut(labels: Iterable[str], most_columns: int = MOST_COLUMNS) -> list[str]:
    """Shorten the long labels. Each keeps its start, its end and the places where it differs from others."""
    labels = [masked(label) for label in labels]
    places = _places_of_difference({label for label in labels if columns_of([label]) > most_columns})
    return [_only_around(label, places[label]) if label in places else label for label in labels]


def factor_text(factor: float) -> str:
    """Return a speed-up with at least two digits and no exponent: 0.0047, 1.25 or 213."""
    if factor < 0.1:
        return np.format_float_positional(factor, precision=2, fractional=False, trim="-")
    return f"{factor:.2f}" if factor < 100 else text(factor)


def _padded(line: str) -> str:
    """Put a filler after each wide character, so that the length is the number of columns."""
    return "".join(char + "\0" if unicodedata.east_asian_width(char) in "WF" else char for char in line)


def _places_of_difference(labels: set[str]) -> dict[str, list[int]]:
    """Return, for each label, the positions at which it first differs from each of the others."""
    places: dict[str, list[int]] = {label: [] for label in labels}
    groups = [sorted(labels)]
    while groups:
        group = groups.pop()
        if len(group) > 1:
            place = len(os.path.commonprefix(group))  # noqa: RUF071
            branches: dict[str, list[str]] = {}
            for label in group:
                places[label].append(place)
                branches.setdefault(label[place : place + 1], []).append(label)
            groups += branches.values()
    return places


def _only_around(label: str, places: list[int]) -> str:
    kept = set(range(_KEPT_AT_START))
    for place in [*places, len(label)]:
        kept.update(range(place - _KEPT_AROUND, place + _KEPT_AROUND))
    # A part of a number would read as another number.
    for word in re.finditer(r"[A-Za-z0-9]{2,16}", label):
        if not kept.isdisjoint(range(*word.span())):
            kept.update(range(*word.span()))
    runs = itertools.groupby(enumerate(label), lambda item: item[0] in kept)
    return "".join("".join(char for _, char in run) if is_kept else " … " for is_kept, run in runs)
