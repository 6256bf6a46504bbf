"""Mask users, hosts and home folders in the data, before any sentence or figure is made from it."""

import os
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import pandas as pd

from perfkit.privacy import fully_masked

# A `repr`, such as the text of a case, has these in place of no-break and full-width spaces.
_ESCAPED_SPACE = re.compile(r"(?<!\\)\\(xa0|u202f|u3000)")


class Mask:
    """Masks private names. Texts that differ stay different, so two variants never get the same label."""

    def __init__(self) -> None:
        self._masked: dict[str, str] = {}
        self._unescaped: dict[str, str] = {}

    def text(self, text: str) -> str:
        if text not in self._masked:
            plain = stem = fully_masked(text)
            copies = 1
            while _printable(plain) in self._unescaped:
                copies += 1
                plain = f"{stem} #{copies}"
            self._masked[text] = _printable(plain)
            self._unescaped[_printable(plain)] = plain
        return self._masked[text]

    def value(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self.value(name): self.value(item) for name, item in value.items()}
        if isinstance(value, tuple | list):
            return tuple(map(self.value, value))
        if isinstance(value, str | os.PathLike):
            return self.text(str(value))
        return value if pd.api.types.is_scalar(value) else self.text(str(value))

    def table(self, table: pd.DataFrame) -> pd.DataFrame:
        table = table.reset_index(drop=True)
        for name, column in table.items():
            if isinstance(column.dtype, pd.StringDtype):
                # A profile has few names in a million rows.
                masked = {text: self.text(text) for text in column.dropna().unique()}
                table[name] = column.map(masked).astype(column.dtype)
            elif column.dtype.kind == "O" and name not in ("samples_us", "draws_us"):
                table[name] = pd.Series(map(self.value, column), dtype=object)
        return table

    def for_script(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return a masked table without its escapes. A script needs none, since it writes a `repr`."""

        def unescaped(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: unescaped(item) for name, item in value.items()}
            return self._unescaped.get(value, value) if isinstance(value, str) else value

        return table.map(unescaped)


def _printable(text: str) -> str:
    # As an escape, a line break or a control character cannot end a cell or reorder a sentence.
    # A full-width or no-break space can do neither.
    text = _ESCAPED_SPACE.sub(lambda escape: chr(int(escape[1][1:], 16)), text)
    return "".join(
        char if char.isprintable() or unicodedata.category(char) == "Zs" else ascii(char)[1:-1]
        for char in text
    )
