"""The fields of a plan, and the arithmetic that all of upstream's tilings share."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perfkit.ascend.model.display import work_picture
from perfkit.chips import Chip
from perfkit.core.case import Case
from perfkit.core.sizes import ceil_div
from perfkit.core.tiling import build_tiling
from perfkit.core.variant import Variant
from perfkit.display import as_html, as_text
from perfkit.errors import ContractError, Unavailable, is_among

Counts = NDArray[np.int64]

CORE_COUNTS = range(1, 2**15)
SIZES = range(1, 2**31)
ALIGNED_SIZES = range(16, 2**31, 16)
SWITCH = (True, False)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Plan:
    """How the vendor's kernel splits a case over a chip. It is computed, and nothing ran.

    `fields` has upstream's tiling data, and `tiling` the fields that a variant may override, as used.
    `vendors_tiling` is the dataclass of those fields before any override.
    `cores` has a row for each core of the chip, idle cores included. `work_column` names its column of work.
    `buffers` has the bytes that a tile needs and the bytes that the chip has.
    `other_builds` are upstream's other builds for this chip. `pipes_overlap` is False for a chain of kernels,
    where one kernel's arithmetic cannot hide the next kernel's memory traffic. `steps` is the busiest
    core's work, divided by the largest piece that passes through its pipes at once. `tensors` counts a
    call's inputs and its result. `stages` has the plan of each kernel, for a case that runs several operators
    in turn. `is_assumed` is True for a tiling that does not follow upstream's source.
    """

    case: Case
    variant: Variant
    chip: Chip
    build: str | None = None
    other_builds: tuple[str, ...] = ()
    is_assumed: bool = False
    pipes_overlap: bool = True
    steps: float = math.inf
    tensors: int = 0
    stages: tuple["Plan", ...] = ()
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
        """Return the variants that differ from this one by one step.

        A step flips a switch, halves or doubles a size, halves the cores, or takes another build. Each value
        is valid for its field, but may be too large for the chip. `pk.plan` checks that.
        """
        changes: list[dict[str, Any]] = []
        knobs = dataclasses.fields(self.vendors_tiling) if self.tiling else ()
        for knob in knobs:
            value, choices = self.tiling[knob.name], knob.metadata["choices"]
            if isinstance(value, bool):
                changes.append({knob.name: not value})
                continue
            sizes = [value // 2] if knob.name == "cores" else [value // 2, 2 * value]
            aligned = (size - size % choices.step for size in sizes)
            changes += [{knob.name: size} for size in aligned if size in choices]
        build, tiling = self.variant.build, self.variant.tiling
        variants = [Variant("vendor", build=build, **tiling | change) for change in changes]
        return variants + [Variant("vendor", build=other) for other in self.other_builds]

    def table(self) -> pd.Series:
        """Return everything except the work of each core."""
        launch = ("block_dim", "tiling_key", "workspace_bytes", "idle_cores")
        rows = {name: getattr(self, name) for name in launch} | {"balance": f"{self.balance:.0%}"}
        buffers = {name: f"{used:,} of {size:,} bytes" for name, (used, size) in self.buffers.items()}
        return pd.Series(rows | self.tiling | self.fields | buffers, dtype=object, name=self.kernel)

    def __bytes__(self) -> bytes:
        if self.tiling_bytes is None:
            reason = "perfkit does not know the layout of the tiling struct for this kernel and schedule"
            raise Unavailable("plan", "case", self.case, reason)
        return self.tiling_bytes

    def __repr__(self) -> str:
        return as_text(self._heading(), self.table(), self.notes)

    def _repr_html_(self) -> str:
        return as_html(self._heading(), self.table(), self.notes, work_picture(self.cores[self.work_column]))

    def _heading(self) -> str:
        kind = "What-if plan" if self.is_what_if else "Plan"
        return f"{kind} of {self.variant.label} for {self.case!r} on {self.chip.label} (computed, not run)"


def round_up(count: Any, multiple: int) -> Any:
    return ceil_div(count, multiple) * multiple


def full_steps(core_keys: pd.Series, key_tile: int, most_keys: int) -> float:
    """Return `Plan.steps`, where no unit has over `most_keys`. A short last step counts as part of one."""
    return max(1.0, float(core_keys.max()) / max(1, min(key_tile, most_keys)))


def require_at_most(case: Case, argument: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise ContractError("plan", argument, getattr(case, argument), f"expected at most {limit} {unit}")


def overridden(default: Any, variant: Variant, op: str, chip: Chip, cores: int) -> Any:
    """Return the vendor's `default` tiling with the variant's what-if values. The chip has `cores` cores."""
    # The vendor's value is always accepted. A tile that it cut to the cache's length is not in the choices.
    default_values = dataclasses.asdict(default)
    changed = {
        name: value
        for name, value in variant.tiling.items()
        if not (name in default_values and is_among(value, [default_values[name]]))
    }
    build_tiling(type(default), Variant(variant.name, **changed), op)
    tiling = dataclasses.replace(default, **changed)
    if tiling.cores > cores:
        raise ContractError(op, "cores", tiling.cores, f"expected at most the {cores} of {chip.label}")
    return tiling


def fitted_buffers(
    needs: Mapping[str, int], sized_by: tuple[str, ...], variant: Variant, chip: Chip, op: str
) -> dict[str, tuple[int, int]]:
    """Return the bytes needed and available in each buffer. An overflow's error names the override."""
    buffers = {name: (need, getattr(chip, f"{name.lower()}_bytes")) for name, need in needs.items()}
    overflows = [
        f"{need} bytes of {name}, and {size} are available"
        for name, (need, size) in buffers.items()
        if need > size
    ]
    if overflows:
        overrides = {name: value for name, value in variant.tiling.items() if name in sized_by}
        argument, value = next(iter(overrides.items()), ("soc", chip.label))
        reason = f"a tile on {chip.label} needs {'; '.join(overflows)}"
        if len(overrides) > 1:
            reason = f"with {', '.join(f'{name}={size}' for name, size in overrides.items())}, {reason}"
        raise ContractError(op, argument, value, reason)
    return buffers


def even_bounds(units: int, cores: int) -> Counts:
    """Return each core's first unit, and then the total. The first cores take one unit more than the rest."""
    indices = np.arange(cores + 1)
    return indices * (units // cores) + np.minimum(indices, units % cores)


def greedy_bounds(units: int, cores: int, units_per_core: int) -> Counts:
    """Return bounds like `even_bounds`, where each core takes `units_per_core` until no unit is left."""
    return np.minimum(np.arange(cores + 1) * units_per_core, units)


class Shares:
    """Splits rows of consecutive units over cores at `bounds`, without making a list of the units."""

    def __init__(self, units_in_row: Counts, bounds: Counts) -> None:
        starts = np.append(0, units_in_row.cumsum())
        self._row = np.searchsorted(starts, bounds, "right") - 1
        self._units_into_row = bounds - starts[self._row]

    def of(self, in_row: Counts, in_unit: Counts | int) -> Counts:
        """Return each core's part of an amount. A row has `in_row`, and each of its units up to `in_unit`."""
        before = np.append(0, in_row.cumsum())[self._row]
        whole = np.append(in_row, 0)
        step = np.append(np.broadcast_to(in_unit, in_row.shape), 0)
        return np.diff(before + np.minimum(self._units_into_row * step[self._row], whole[self._row]))


def core_table(count: int, **columns: Counts) -> pd.DataFrame:
    """Return a table with a row for each of the chip's cores. Cores beyond a column's length have no work."""
    padded = {name: np.append(work, np.zeros(count - len(work), np.int64)) for name, work in columns.items()}
    return pd.DataFrame({"core": np.arange(count), **padded})
