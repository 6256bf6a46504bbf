"""The tilings that a tuning may try, and which to try next."""

import dataclasses
import itertools
import math
import random
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from perfkit import chips
from perfkit.core.case import Case
from perfkit.core.kernel import Kernel
from perfkit.core.tiling import has_default, require_fields
from perfkit.core.variant import OPTIONS, Variant, flat_tiling
from perfkit.errors import ContractError, is_among, is_integer, is_real
from perfkit.kernels.core_limit import CoreLimit

Point = tuple[int, ...]
"""An index into the values of each axis."""
SpaceArgument = Mapping[str, Any] | Iterable[Variant] | None

# A field with no more choices than this is searched whole. Otherwise it is searched in powers of two, this
# many on each side of its default.
FEW_CHOICES, OCTAVES = 12, 5
MAX_AXIS = 100_000
PARENTS = 3
UNSET = "unset"
"""Stands in a tuning's table for an option that is left to the backend."""


class Space:
    """Every combination of the axes' values, or only those `listed`."""

    def __init__(
        self, base: Variant, axes: Mapping[str, Iterable[Any]], listed: Sequence[Variant] = ()
    ) -> None:
        self._base = base
        self.axes = {name: ordered(values) for name, values in axes.items()}
        self._listed = dict.fromkeys(sorted(self.point_of(variant.tiling) or () for variant in listed))

    @property
    def size(self) -> int:
        return len(self._listed) or math.prod(map(len, self.axes.values()))

    def variant(self, point: Point) -> Variant:
        pairs = zip(self.axes.items(), point, strict=True)
        return self._base.with_tiling(**{name: values[index] for (name, values), index in pairs})

    def point_of(self, tiling: Mapping[str, Any]) -> Point | None:
        tiling = flat_tiling(tiling)
        if any(tiling.get(name) not in values for name, values in self.axes.items()):
            return None
        return tuple(values.index(tiling.get(name)) for name, values in self.axes.items())

    def next_points(
        self,
        ranked: Sequence[Point],
        tried: Collection[Point],
        count: int,
        exploring: int,
        rng: random.Random,
    ) -> list[Point]:
        """Return `count` new points: `exploring` from anywhere, and the rest next to the best so far."""
        costs: dict[Point, float] = {}
        for rank, parent in enumerate(ranked[:PARENTS]):
            for point, steps in self._around(parent):
                if point not in tried and (point in self._listed or not self._listed):
                    costs[point] = min(costs.get(point, math.inf), steps + rank + rng.random())
        near = sorted(costs, key=costs.__getitem__)[: count - exploring]
        far = (point for point in self._shuffled(rng) if point not in tried and point not in near)
        return near + list(itertools.islice(far, count - len(near)))

    def is_surrounded(self, point: Point, tried: Collection[Point]) -> bool:
        """Return whether all points that are one step from this one, along one axis, have been tried."""
        return all(neighbour in tried for neighbour, steps in self._around(point) if steps == 0)

    def _around(self, parent: Point) -> Iterator[tuple[Point, float]]:
        """Yield moves of 1, 2, 4... along one axis, and of 1 along two, since a product of tiles must fit."""
        sizes = [len(values) for values in self.axes.values()]
        moves = [
            ({axis: sign * 2**power}, power / 2)
            for axis, size in enumerate(sizes)
            for power in range(size.bit_length())
            for sign in (-1, 1)
        ]
        moves += [
            (dict(zip(pair, signs, strict=True)), 1)
            for pair in itertools.combinations(range(len(sizes)), 2)
            for signs in itertools.product((-1, 1), repeat=2)
        ]
        for move, steps in moves:
            point = tuple(index + move.get(axis, 0) for axis, index in enumerate(parent))
            if all(0 <= index < size for index, size in zip(point, sizes, strict=True)):
                yield point, steps

    def _shuffled(self, rng: random.Random) -> Iterator[Point]:
        if self._listed:
            yield from rng.sample(list(self._listed), self.size)
            return
        # Drawing, since a space may be too large to list.
        drawn: set[Point] = set()
        while len(drawn) < self.size:
            if (point := tuple(rng.randrange(len(values)) for values in self.axes.values())) not in drawn:
                drawn.add(point)
                yield point


def users_space(space: SpaceArgument, base: Variant, kernel: Kernel) -> Space:
    if isinstance(space, Mapping) and space:
        axes = {name: _first_values(values) for name, values in flat_tiling(space).items()}
        for name, values in axes.items():
            if not 0 < len(values) <= MAX_AXIS:
                reason = f"expected 1 to {MAX_AXIS:,} values, got {'more' if values else 'none'}"
                raise ContractError("tune", "space", name, reason)
            if name == OPTIONS and any(isinstance(value, Mapping) for value in values):
                reason = "expected each option's values, as in {'options': {'unit_flag': [False, True]}}"
                raise ContractError("tune", "space", name, reason)
            probe = base.with_tiling(**{str(name): 0})
            require_fields(kernel.fields(probe.tiling), probe, "tune")
            for value in values:
                base.with_tiling(**{name: value})
        return Space(base, axes)
    listed: list[Any] = list(space) if isinstance(space, Iterable) else []
    identity = base.name, base.function, base.build, base.env
    if not listed or not all(
        isinstance(variant, Variant)
        and (variant.name, variant.function, variant.build, variant.env) == identity
        for variant in listed
    ):
        reason = f"expected a dict of each field's values, or a list of variants of {base.name!r}"
        raise ContractError("tune", "space", space, reason)
    listed = [base.with_tiling(**flat_tiling(variant.tiling)) for variant in listed]
    for variant in listed:
        require_fields(kernel.fields(variant.tiling), variant, "tune")
    tilings = [flat_tiling(variant.tiling) for variant in listed]
    names = dict.fromkeys(name for tiling in tilings for name in tiling)
    return Space(base, {name: [tiling.get(name) for tiling in tilings] for name in names}, listed)


def with_required_fields(default: Variant, kernel: Kernel, space: Space) -> Variant:
    """Give each searched field that has no default the first of its values."""
    required = {
        field.name: space.axes[field.name][0]
        for field in kernel.fields()
        if field.name in space.axes and not has_default(field)
    }
    return default.with_tiling(**required | default.tiling)


def core_limit_space(kernel: Kernel, base: Variant, cases: Sequence[Case], chip_name: str) -> Space | None:
    """Return the core counts that every case can run with, or None if the kernel has no limit to search."""
    if base.tiling or not (kernel.tiling and issubclass(kernel.tiling, CoreLimit)):
        return None
    if chip_name not in {chip.name for chip in chips.known_chips()}:
        reason = (
            f"expected the counts to try, as in {{'cores': [8, 16]}}, since {chip_name} is not a known chip"
        )
        raise ContractError("tune", "space", None, reason)
    chip = chips.chip(chip_name)
    counts = [
        set(kernel.tiling.valid_counts(case.outline(), chip.name, chip.cube_cores, chip.vector_cores))
        for case in cases
    ]
    return Space(base, {"cores": set.intersection(*counts)})


def default_space(
    fields: Sequence[dataclasses.Field[Any]], base: Variant, defaults: Sequence[Mapping[str, Any]]
) -> Space:
    """Return a space around the cases' default tilings. A field that `base` sets stays as it is."""
    axes = {}
    for field in fields:
        # A field that no default tiling records is another device's.
        if any(defaults) and not any(field.name in tiling for tiling in defaults):
            continue
        used = [value for tiling in defaults if is_real(value := tiling.get(field.name))]
        # A default that ran without a field shows that this device lacks it.
        is_free = field.name not in base.tiling and all(field.name in tiling for tiling in defaults)
        if field.init and is_free and (values := _values_of(field, used)):
            axes[field.name] = values
    if not axes:
        reason = "expected an unset field to search: a pk.knob, or one with an int or a bool as its default"
        raise ContractError("tune", "variant", base, f"{reason}. Or pass space=")
    return Space(base, axes)


def option_axes(kernel: Kernel, base: Variant, installed: Collection[str]) -> dict[str, tuple[Any, ...]]:
    """Return the values to try of each backend option that suits the kernel, and that `base` leaves unset."""
    return {
        f"{OPTIONS}.{name}": values
        for name, values in getattr(kernel.tiling, "searched_options", {}).items()
        if name in installed and name not in base.tiling.get(OPTIONS, ())
    }


def _first_values(values: Any) -> list[Any]:
    """Return at most one value over the limit, since an iterator may never end."""
    is_several = isinstance(values, Iterable) and not isinstance(values, str)
    return list(itertools.islice(values, MAX_AXIS + 1)) if is_several else [values]


def _values_of(field: dataclasses.Field[Any], used: Sequence[Any]) -> list[Any]:
    choices: Any = field.metadata.get("choices")
    if field.metadata.get("search"):
        return [*field.metadata["search"], *(value for value in used if is_among(value, choices))]
    if choices is None and isinstance(field.default, bool):
        return [False, True]
    if choices is not None and (not isinstance(choices, range) or len(choices) <= FEW_CHOICES):
        return list(choices)
    defaults: list[Any] = [*used, field.default]
    centres = [value for value in defaults if is_integer(value) and value > 0]
    if choices is None and not centres:
        return []
    valid = range(1, 2**62) if choices is None else choices if choices.step > 0 else choices[::-1]
    least, most = (min(centres) >> OCTAVES, max(centres) << OCTAVES) if centres else (valid[0], valid[-1])
    wanted = [valid[0], valid[-1], *(2**power for power in range(62)), *centres]
    nearest = (
        min(max(round((value - valid[0]) / valid.step), 0), len(valid) - 1)
        for value in wanted
        if least <= value <= most
    )
    return [valid[index] for index in nearest]


def ordered(values: Iterable[Any]) -> list[Any]:
    """Sort the distinct values, so that the order in which they were given cannot change the winner."""
    return sorted(dict.fromkeys(values), key=lambda value: (0, value) if is_real(value) else (1, str(value)))
