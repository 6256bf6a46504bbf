"""Mask users, hosts and home folders in the data, before any sentence or figure is made from it."""

import os
from collections.abc import Mapping
from typing import Any

import pandas as pd

from perfkit.privacy import fully_masked


class Mask:
    """Masks private names. Texts that differ stay different, so two variants never get the same label."""

    def __init__(self) -> None:
        self._masked: dict[str, str] = {}
        self._taken: set[str] = set()

    def text(self, text: str) -> str:
        if text not in self._masked:
            shown = stem = _printable(fully_masked(text))
            copies = 1
            while shown in self._taken:
                copies += 1
                shown = f"{stem} #{copies}"
            self._masked[text] = shown
            self._taken.add(shown)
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


def _printable(text: str) -> str:
    # As an escape, a line break or a control character cannot end a cell or reorder a sentence.
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
