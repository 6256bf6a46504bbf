"""What a tuning found, as an object, as code and as a file."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from perfkit.display import as_html
from perfkit.errors import ContractError, is_integer
from perfkit.files import checked_path, replace_file
from perfkit.kernels import Variant
from perfkit.plain import json_object, plain
from perfkit.results import Status, provenance
from perfkit.store.file import StorePath

FORMAT, VERSION = "perfkit-tuning", 1
_GAIN = ("speedup", "speedup_lo", "speedup_hi")


@dataclass(frozen=True, repr=False, eq=False)
class Tuning:
    """`best` is `default` unless a tiling beat it on fresh samples. `speedup` comes from those samples.

    `trials` is the results table of every stage. `tilings` has a row for each one tried, of `size` in all.
    """

    best: Variant
    default: Variant
    speedup: float
    speedup_lo: float
    speedup_hi: float
    size: int
    tilings: pd.DataFrame
    trials: pd.DataFrame

    @property
    def fields(self) -> list[str]:
        """The tiling fields that were searched."""
        return list(self.tilings.columns[1:-3])

    @property
    def code(self) -> str:
        """The winner as Python, to paste."""
        return f"pk.{self.best!r}"

    def importance(self) -> pd.Series:
        """For each field, the time at its worst value over the time at its best, other fields being equal.

        A search favours good tilings, so this is a fit of one factor for each value, and not a plain average.
        """
        timed = self.tilings.dropna(subset=["speedup"])
        columns = [pd.get_dummies(timed[name].map(str), dtype=float) for name in self.fields]
        if len(timed) < 2:
            return pd.Series(math.nan, self.fields, name="factor")
        logs = np.log(timed["speedup"].to_numpy(float))
        effects = np.linalg.lstsq(np.hstack(columns), logs - logs.mean(), rcond=None)[0]
        parts = np.split(effects, np.cumsum([own.shape[1] for own in columns])[:-1])
        factors = pd.Series([math.exp(np.ptp(part)) for part in parts], self.fields, name="factor")
        return factors.sort_values(ascending=False)

    def __repr__(self) -> str:
        if math.isnan(self.speedup):
            gain = "works where the default does not"
        elif self.best == self.default:
            gain = "is the default, and no tiling was shown to beat it"
        else:
            interval = f"{self.speedup_lo:.2f} to {self.speedup_hi:.2f}"
            gain = f"is {self.speedup:.2f}× as fast as the default ({interval})"
        dropped = self.tilings["status"][self.tilings["status"] != Status.OK].value_counts()
        counts = "".join(f", {count} {status}" for status, count in dropped.items())
        others = int((self.tilings["variant"] != self.default.label).sum())
        # This text ends up in saved notebooks, and a variable may be a token.
        hidden = ", ".join(f"{name!r}: ..." for name in self.best.env)
        code = self.code.replace(f"env={self.best.env!r}", f"env={{{hidden}}}")
        return (
            f"{code} {gain}.\nBesides the default, {others} tilings were tried{counts}, in a space of "
            f"{self.size:,}. Times were {provenance(self.trials)}."
        )

    def _repr_html_(self) -> str:
        finding, *notes = repr(self).splitlines()
        fastest = self.tilings.head(10).drop(columns="variant")
        return as_html(finding, fastest, [*notes, "The table has the fastest of .tilings."])

    def save(self, path: StorePath) -> None:
        """Write it as JSON, whole or not at all. Of an `env` it keeps the names: values may be private."""
        path = path_to_save(path)
        fields = {"format": FORMAT, "version": VERSION, "size": self.size, "env": list(self.best.env)}
        fields |= {"best": _saved(self.best), "default": _saved(self.default)}
        fields |= _without_missing({name: getattr(self, name) for name in _GAIN})
        fields |= {"tilings": _as_fields(self.tilings), "trials": _as_fields(self.trials)}
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, f"{json.dumps(fields, allow_nan=False)}\n".encode())

    @classmethod
    def load(cls, path: StorePath, env: Mapping[str, Any] | None = None) -> "Tuning":
        """A saved tuning. If its variant had an `env`, give that again."""
        path = checked_path(path, "Tuning.load", "path")
        fields = _fields_in(path)
        if fields.get("format") != FORMAT:
            raise ContractError(
                "Tuning.load", "path", str(path), "expected a whole file that Tuning.save wrote"
            )
        if is_integer(version := fields.get("version", 0)) and version > VERSION:
            reason = f"it has format version {version}, newer than {VERSION}: upgrade perfkit"
            raise ContractError("Tuning.load", "path", str(path), reason)
        if (names := fields.get("env", [])) != sorted(env or {}):
            raise ContractError("Tuning.load", "env", sorted(env or {}), f"expected values for {names}")
        try:
            best, default = (
                Variant(fields[one]["name"], env=env, **plain(fields[one]["tiling"]))
                for one in ("best", "default")
            )
            tilings, trials = (_table(**fields[name]) for name in ("tilings", "trials"))
            trials["samples_us"] = trials["samples_us"].map(list)
            speedup, lo, hi = (float(fields.get(name, math.nan)) for name in _GAIN)
            return cls(best, default, speedup, lo, hi, int(fields["size"]), tilings, trials)
        except (KeyError, TypeError, ValueError) as error:
            raise ContractError("Tuning.load", "path", str(path), f"it is damaged: {error!r}") from error


def path_to_save(path: StorePath) -> Path:
    path = checked_path(path, "Tuning.save", "path")
    if path.exists() and path.stat().st_size and _fields_in(path).get("format") != FORMAT:
        raise ContractError(
            "Tuning.save", "path", str(path), "expected a new file, or a saved tuning to replace"
        )
    return path


def _fields_in(path: Path) -> dict[str, Any]:
    try:
        return json_object(path.read_bytes())
    except OSError as error:
        raise ContractError("Tuning.load", "path", str(path), f"expected a file: {error.strerror}") from None


def _saved(variant: Variant) -> dict[str, Any]:
    for name, value in variant.tiling.items():
        if plain(value) != value:
            reason = "expected numbers, text, booleans or tuples of them, since only those load as they were"
            raise ContractError("Tuning.save", name, value, reason)
    return {"name": variant.name, "tiling": plain(variant.tiling)}


def _as_fields(table: pd.DataFrame) -> dict[str, Any]:
    return {
        "columns": list(table),
        "rows": [plain(_without_missing(row)) for row in table.to_dict("records")],
    }


def _table(columns: list[str], rows: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(map(plain, rows), columns=columns)


def _without_missing(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if value == value}
