"""What a plan holds, and the arithmetic that all of upstream's tilings share."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perfkit.ascend.model import display
from perfkit.chips import Chip
from perfkit.core.case import Case
from perfkit.core.sizes import ceil_div
from perfkit.core.tiling import build_tiling
from perfkit.core.variant import Variant
from perfkit.errors import ContractError, Unavailable, is_among

Counts = NDArray[np.int64]


CORE_COUNTS = range(1, 2**15)
SIZES = range(1, 2**31)
ALIGNED_SIZES = range(16, 2**31, 16)
SWITCH = (True, False)
OTHER_BUILD = {"simt": "simd", "simd": "simt"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Plan:
    """How the vendor's kernel splits a case over a chip. It is computed, and nothing ran.

    `fields` has upstream's tiling data, and `tiling` the fields that a variant may override, as used.
    `vendors_tiling` is the dataclass of those fields before any override.
    `cores` has a row for each core of the chip, idle ones too, whose work is in the column `work_column`.
    `buffers` has the bytes that a tile needs and those that the chip has.
    """

    case: Case
    variant: Variant
    chip: Chip
    build: str | None = None
    block_dim: int
    tiling_key: int | tuple[int, ...] | None
    workspace_bytes: int
    fields: dict[str, Any]
    tiling: dict[str, Any]
    vendors_tiling: Any = None
    cores: pd.DataFrame
    work_column: str
    buffers: dict[str, tuple[int, int]] = field(default_factory=dict)
    tiling_bytes: bytes | None = None
    notes: tuple[str, ...] = ()

    @property
    def kernel(self) -> str:
        return f"{self.case.op} ({self.build})" if self.build else self.case.op

    @property
    def is_what_if(self) -> bool:
        return any(value != getattr(self.vendors_tiling, name) for name, value in self.tiling.items())

    @property
    def idle_cores(self) -> int:
        return int((self.cores["units"] == 0).sum())

    @property
    def balance(self) -> float:
        """The mean core's work as a share of the busiest core's."""
        work = self.cores[self.work_column]
        return float(work.mean() / work.max()) if work.any() else 1.0

    def neighbours(self) -> list[Variant]:
        """One step away: each switch flipped, sizes halved and doubled, half the cores, polar's other build.

        Each value is one that its field takes. Whether the chip has room for it is for its plan to say.
        """
        changes: list[dict[str, Any]] = []
        for knob in dataclasses.fields(self.vendors_tiling) if self.tiling else ():
            value, choices = self.tiling[knob.name], knob.metadata["choices"]
            if isinstance(value, bool):
                changes.append({knob.name: not value})
                continue
            sizes = [value // 2] if knob.name == "cores" else [value // 2, 2 * value]
            aligned = (size - size % choices.step for size in sizes)
            changes += [{knob.name: size} for size in aligned if size in choices]
        found = [Variant("vendor", build=self.variant.build, **self.variant.tiling | own) for own in changes]
        return found + (
            [Variant("vendor", build=OTHER_BUILD[self.build])] if self.build in OTHER_BUILD else []
        )

    def table(self) -> pd.Series:
        """Everything but the work of each core."""
        launch = ("block_dim", "tiling_key", "workspace_bytes", "idle_cores")
        rows = {name: getattr(self, name) for name in launch} | {"balance": f"{self.balance:.0%}"}
        buffers = {name: f"{used:,} of {size:,} bytes" for name, (used, size) in self.buffers.items()}
        return pd.Series(rows | self.tiling | self.fields | buffers, dtype=object, name=self.kernel)

    def __bytes__(self) -> bytes:
        if self.tiling_bytes is None:
            reason = "its struct's layout is known only for polar's SIMT build and one-axis SIMD schedule"
            raise Unavailable("plan", "case", self.case, reason)
        return self.tiling_bytes

    def __repr__(self) -> str:
        return display.as_text(self._heading(), self.table(), self.notes)

    def _repr_html_(self) -> str:
        return display.as_html(self._heading(), self.table(), self.notes, self.cores[self.work_column])

    def _heading(self) -> str:
        kind = "What-if plan" if self.is_what_if else "Plan"
        return f"{kind} of {self.variant.label} for {self.case!r} on {self.chip.label} (computed, not run)"


def round_up(count: Any, multiple: int) -> Any:
    return ceil_div(count, multiple) * multiple


def overridden(vendors: Any, variant: Variant, op: str, chip: Chip, cores: int) -> Any:
    """The vendor's tiling with the variant's what-if values, on a chip with this many cores."""
    # The vendor's own value stands, even one that the field would refuse, as a tile cut to the cache is.
    own = dataclasses.asdict(vendors)
    changed = {
        name: value
        for name, value in variant.tiling.items()
        if not (name in own and is_among(value, [own[name]]))
    }
    build_tiling(type(vendors), Variant(variant.name, **changed), op)
    tiling = dataclasses.replace(vendors, **changed)
    if tiling.cores > cores:
        raise ContractError(op, "cores", tiling.cores, f"expected at most the {cores} of {chip.label}")
    return tiling


def fitted_buffers(
    needs: Mapping[str, int], sized_by: tuple[str, ...], variant: Variant, chip: Chip, op: str
) -> dict[str, tuple[int, int]]:
    """Bytes needed and available in each buffer. One that overflows is blamed on what was overridden."""
    buffers = {name: (need, getattr(chip, f"{name.lower()}_bytes")) for name, need in needs.items()}
    over = [
        f"{need} bytes of {name}, and {size} are available"
        for name, (need, size) in buffers.items()
        if need > size
    ]
    if over:
        blamed = {name: value for name, value in variant.tiling.items() if name in sized_by}
        argument, value = next(iter(blamed.items()), ("soc", chip.label))
        others = f"with {', '.join(f'{name}={size}' for name, size in blamed.items())}, " * (len(blamed) > 1)
        raise ContractError(op, argument, value, f"{others}a tile on {chip.label} needs {'; '.join(over)}")
    return buffers


def even_bounds(units: int, cores: int) -> Counts:
    """Where each core's units start, and where the last one's end. The first cores take one more."""
    places = np.arange(cores + 1)
    return places * (units // cores) + np.minimum(places, units % cores)


def greedy_bounds(units: int, cores: int, each: int) -> Counts:
    """The same where each core takes `each` units until none is left."""
    return np.minimum(np.arange(cores + 1) * each, units)


class Shares:
    """Rows that consist of consecutive units, dealt out to cores at `bounds`. No unit is ever listed."""

    def __init__(self, units_in_row: Counts, bounds: Counts) -> None:
        starts = np.append(0, units_in_row.cumsum())
        self._row = np.searchsorted(starts, bounds, "right") - 1
        self._units_into_row = bounds - starts[self._row]

    def of(self, in_row: Counts, in_unit: Counts | int) -> Counts:
        """Each core's part of an amount, of which a row's units take `in_unit` until it runs out."""
        before = np.append(0, in_row.cumsum())[self._row]
        whole, step = (np.append(np.broadcast_to(each, in_row.shape), 0) for each in (in_row, in_unit))
        return np.diff(before + np.minimum(self._units_into_row * step[self._row], whole[self._row]))


def core_table(count: int, **columns: Counts) -> pd.DataFrame:
    """A row for each of the chip's cores. Those beyond the columns' length have no work."""
    padded = {name: np.append(own, np.zeros(count - len(own), np.int64)) for name, own in columns.items()}
    return pd.DataFrame({"core": np.arange(count), **padded})
