"""What a tuning found, as an object, as code and as a file."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from perfkit.core.results import Status, provenance, with_reason_code
from perfkit.core.variant import Variant
from perfkit.display import as_html
from perfkit.enums import StrEnum
from perfkit.errors import ContractError, Refused, is_integer
from perfkit.files import checked_path, replace_file
from perfkit.plain import json_object, plain
from perfkit.privacy import masked, unmasked
from perfkit.store.file import StorePath

FORMAT, VERSION = "perfkit-tuning", 2
_GAIN = ("speedup", "speedup_lo", "speedup_hi")


class Inconclusive(StrEnum):
    """Why a tuning could not confirm which tiling is best."""

    NONE = ""
    BUDGET = "budget"
    WAITING = "waiting"
    NOISE = "noise"
    NOT_RECORDED = "not_recorded"


_REASONS: dict[str, str] = {
    Inconclusive.NONE: "",
    Inconclusive.BUDGET: "the budget was too small. Raise budget_s",
    Inconclusive.WAITING: "the machine was busy, and waiting for a core could hide a faster tiling",
    Inconclusive.NOISE: "there was too much noise in the times to tell the best tiling from the default",
    Inconclusive.NOT_RECORDED: "no gain was confirmed, and a version 1 file does not say why",
}


@dataclass(frozen=True, repr=False, eq=False)
class Tuning:
    """The result of `pk.tune`. `outcome` says whether it could tell which tiling is best.

    Attributes:
        best: A tiling that beat the default on fresh samples, or else `default`.
        default: The variant that the search started from.
        speedup: The gain in those samples, with its 95% interval in `speedup_lo` and `speedup_hi`.
        size: The number of tilings in the space.
        tilings: A row for each tiling tried.
        trials: The results table of every stage.
        reason_code: Why the tuning is inconclusive, such as "budget", "waiting" or "noise". Else empty.
    """

    best: Variant
    default: Variant
    speedup: float
    speedup_lo: float
    speedup_hi: float
    size: int
    tilings: pd.DataFrame
    trials: pd.DataFrame
    reason_code: str = ""

    @property
    def outcome(self) -> str:
        """One of "improved", "default_is_best" and "inconclusive"."""
        if self.reason_code:
            return "inconclusive"
        return "default_is_best" if self.best == self.default else "improved"

    @property
    def reason(self) -> str:
        """Why the tuning is inconclusive, in words. It is empty for the other outcomes."""
        return _REASONS[self.reason_code]

    @property
    def fields(self) -> list[str]:
        """The tiling fields that were searched."""
        return list(self.tilings.columns[1:-3])

    @property
    def code(self) -> str:
        """The winner as Python, to paste. The values of an `env` are left for you to fill in."""
        return f"pk.{self.best!r}"

    def importance(self) -> pd.Series:
        """Return, for each field, the time at its worst value over the time at its best value.

        A search favours good tilings, so this is a fit of one factor for each value, and not a plain average.
        """
        timed = self.tilings.dropna(subset=["speedup"])
        columns = [pd.get_dummies(timed[name].map(str), dtype=float) for name in self.fields]
        if len(timed) < 2:
            return pd.Series(math.nan, self.fields, name="factor")
        logs = np.log(timed["speedup"].to_numpy(float))
        effects = np.linalg.lstsq(np.hstack(columns), logs - logs.mean(), rcond=None)[0]
        parts = np.split(effects, np.cumsum([dummies.shape[1] for dummies in columns])[:-1])
        factors = pd.Series([math.exp(np.ptp(part)) for part in parts], self.fields, name="factor")
        return factors.sort_values(ascending=False)

    def __repr__(self) -> str:
        if math.isnan(self.speedup):
            gain = "works where the default does not"
        elif self.outcome == "default_is_best":
            gain = "is the default, and is the best of the tilings tried"
        elif self.best == self.default:
            gain = "is the default, and stays for now"
        else:
            interval = f"{self.speedup_lo:.2f} to {self.speedup_hi:.2f}"
            gain = f"is {self.speedup:.2f}× as fast as the default ({interval})"
        dropped = self.tilings["status"][self.tilings["status"] != Status.OK].value_counts()
        counts = "".join(f", {count} {status}" for status, count in dropped.items())
        # The tables of a loaded tuning have masked labels.
        others = int((self.tilings["variant"].map(masked) != masked(self.default.label)).sum())
        warning = ""
        if self.outcome == "inconclusive":
            leader = self.tilings["variant"].iloc[0]
            is_best = masked(leader) == masked(self.best.label)
            unconfirmed = "" if is_best else f" The search's fastest, {leader}, is not confirmed."
            warning = f"The tuning is inconclusive: {self.reason}.{unconfirmed}\n"
        return (
            f"{self.code} {gain}.\n{warning}Besides the default, {others} tilings were tried{counts}, in a "
            f"space of {self.size:,}. Times were {provenance(self.trials)}."
        )

    def _repr_html_(self) -> str:
        finding, *notes = repr(self).splitlines()
        fastest = self.tilings.head(10).drop(columns="variant")
        return as_html(finding, fastest, [*notes, "The table has the fastest of .tilings."])

    def save(self, path: StorePath) -> None:
        """Write the tuning as JSON, whole or not at all. The home folder, user and host are masked.

        Args:
            path: A new file, or a saved tuning to replace. It gets the names of an `env`, and not the values.
        """
        path = path_to_save(path)
        fields = {"format": FORMAT, "version": VERSION, "size": self.size, "env": list(self.best.env)}
        fields |= {"outcome": self.outcome, "reason_code": self.reason_code, "reason": self.reason}
        fields |= {"best": _saved(self.best), "default": _saved(self.default)}
        fields |= _without_missing({name: getattr(self, name) for name in _GAIN})
        fields |= {"tilings": _as_fields(self.tilings), "trials": _as_fields(self.trials)}
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, f"{json.dumps(fields, allow_nan=False)}\n".encode())

    @classmethod
    def load(
        cls, path: StorePath, env: Mapping[str, Any] | None = None, function: Callable[..., Any] | None = None
    ) -> "Tuning":
        """Read a saved tuning.

        Args:
            path: A file that `save` wrote.
            env: The variant's `env`, if it had one, since the file has only the names.
            function: The function that was tuned, if it was not registered, since the file has only its name.
        """
        path = checked_path(path, "Tuning.load", "path")
        fields = _fields_in(path)
        if fields.get("format") != FORMAT:
            raise Refused("Tuning.load", f"{path} is not a whole file that Tuning.save wrote")
        if is_integer(version := fields.get("version", 0)) and version > VERSION:
            reason = f"{path} has format version {version}, newer than {VERSION}: upgrade perfkit"
            raise Refused("Tuning.load", reason)
        if (names := fields.get("env", [])) != sorted(env or {}):
            raise ContractError("Tuning.load", "env", sorted(env or {}), f"expected values for {names}")
        try:
            best, default = _loaded(fields["best"], env), _loaded(fields["default"], env)
            tilings, trials = _table(**fields["tilings"]), _table(**fields["trials"])
            trials["samples_us"] = trials["samples_us"].map(list)
            if version == 1:
                trials["reason_code"] = [
                    with_reason_code(row)["reason_code"] for row in trials.to_dict("records")
                ]
                code = Inconclusive.NOT_RECORDED if best == default else Inconclusive.NONE
            else:
                code = Inconclusive(fields["reason_code"])
            speedup, lo, hi = (float(fields.get(name, math.nan)) for name in _GAIN)
            size = int(fields["size"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise Refused("Tuning.load", f"{path} is damaged: {error!r}") from error
        if function is not None:
            if Variant(function).name != best.name:
                raise ContractError("Tuning.load", "function", function, f"expected the function {best.name}")
            best, default = (Variant(function, env=env, **variant.tiling) for variant in (best, default))
        return cls(best, default, speedup, lo, hi, size, tilings, trials, code.value)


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
        raise Refused("Tuning.load", f"cannot read {path}: {error.strerror}") from None


def _saved(variant: Variant) -> dict[str, Any]:
    for name, value in variant.tiling.items():
        if plain(value) != value:
            reason = "expected numbers, text, booleans or tuples of them, since only those load as they were"
            raise ContractError("Tuning.save", name, value, reason)
    tiling = {name: _saved_value(name, value) for name, value in variant.tiling.items()}
    return {"name": _saved_value("name", variant.name), "tiling": tiling}


def _saved_value(name: str, value: Any) -> Any:
    """Mask a value. Masked text is marked, so that a `~` which the user typed loads as `~`."""
    if isinstance(value, tuple):
        return [_saved_value(name, item) for item in value]
    if isinstance(value, dict):
        return {"entries": {key: _saved_value(name, item) for key, item in value.items()}}
    if not isinstance(value, str) or masked(value) == value:
        return value
    if unmasked(masked(value)) != value:
        reason = f"it would load as {unmasked(masked(value))!r} once its private names are masked"
        raise ContractError("Tuning.save", name, value, reason)
    return {"masked": masked(value)}


def _loaded(saved: dict[str, Any], env: Mapping[str, Any] | None) -> Variant:
    tiling = {name: _loaded_value(value) for name, value in saved["tiling"].items()}
    return Variant(_loaded_value(saved["name"]), env=env, **tiling)


def _loaded_value(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(_loaded_value(item) for item in value)
    if isinstance(value, dict) and "entries" in value:
        return {key: _loaded_value(item) for key, item in value["entries"].items()}
    return unmasked(value["masked"]) if isinstance(value, dict) else value


def _as_fields(table: pd.DataFrame) -> dict[str, Any]:
    return {
        "columns": list(table),
        "rows": [plain(_without_missing(row), masked) for row in table.to_dict("records")],
    }


def _table(columns: list[str], rows: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(map(plain, rows), columns=columns)


def _without_missing(row: dict[str, Any]) -> dict[str, Any]:
    # Only NaN differs from itself.
    return {name: value for name, value in row.items() if value == value}
