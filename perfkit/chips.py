"""Ascend chips and their families. All chips of a family share one set of operator rules."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import tomli

from perfkit.enums import StrEnum
from perfkit.errors import ContractError, format_choices, is_integer, is_real, require_among

MAX_CORES = 4096
USER = "set by the user"


class Family(StrEnum):
    A2_A3 = "A2/A3"
    ASCEND_950 = "950"


_NAMES = {
    Family.A2_A3: r"(ascend ?)?(910b(\dc?(-1)?)?|910c|910_93(\d\d)?)|a2|a3|a2/a3",
    Family.ASCEND_950: r"(ascend ?)?(950((pr|dt)(_95\w\w)?)?|910_95(\w\w)?)|a5",
}


def family_of(soc: str, op: str = "family_of") -> Family:
    """Return the family of a SoC name such as `Ascend910B4`, or of a product name such as `A3`."""
    for family, pattern in _NAMES.items():
        if isinstance(soc, str) and re.fullmatch(pattern, soc, re.IGNORECASE):
            return family
    known = "'Ascend910B4', 'Ascend910_9391' or 'Ascend950PR_9589', or the family 'A2', 'A3' or '950'"
    raise ContractError(op, "soc", soc, f"expected a chip such as {known}, got {soc!r}")


@dataclass(frozen=True)
class Chip:
    """One chip's figures. `pk.chip` returns one.

    Args:
        name: The full SoC name.
        family: The family, whose operator rules apply.
        product: The product line, such as 910B.
        cube_cores, vector_cores: The number of each kind of core.
        clock_mhz: The clock of the cores.
        ub_bytes, l1_bytes, l0a_bytes, l0b_bytes, l0c_bytes: The buffers of one core.
        l2_bytes: The cache that the cores share.
        hbm_bytes: The device's memory, or None if it is not known.
        hbm_gb_per_s: The bandwidth of that memory.
        sources: Where each figure is from.
    """

    name: str
    family: Family
    product: str
    cube_cores: int
    vector_cores: int
    clock_mhz: float
    ub_bytes: int
    l1_bytes: int
    l0a_bytes: int
    l0b_bytes: int
    l0c_bytes: int
    l2_bytes: int
    hbm_bytes: int | None
    hbm_gb_per_s: float
    sources: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name):
            raise ContractError("chip", "name", self.name, f"expected text, got {self.name!r}")
        require_among("chip", "family", self.family, [str(family) for family in Family])
        object.__setattr__(self, "family", Family(self.family))
        for figure in FIGURES:
            value = getattr(self, figure)
            if value is None and figure == "hbm_bytes":
                continue
            is_count = figure.endswith(("_cores", "_bytes"))
            maximum = MAX_CORES if figure.endswith("_cores") else math.inf
            is_number = is_integer(value) if is_count else is_real(value)
            if not (is_number and 0 < value <= maximum and value < math.inf):
                kind = "an integer" if is_count else "a finite number"
                limit = f" and at most {maximum}" if maximum < math.inf else ""
                raise ContractError("chip", figure, value, f"expected {kind} above 0{limit}, got {value!r}")
            object.__setattr__(self, figure, int(value) if is_count else float(value))

    @property
    def cube_tflops(self) -> float:
        """The 16-bit peak: each cube core does a 16×16×16 multiply-add in a cycle. 8-bit is twice this."""
        return self.cube_cores * self.clock_mhz * 2 * 16**3 / 1e6

    @property
    def label(self) -> str:
        """The name, with every figure that differs from the table's chip of that name."""
        listed = _table().get(_key(self.name), self)
        changed = [name for name in FIGURES if getattr(self, name) != getattr(listed, name)]
        return ", ".join([self.name, *(f"{name}={getattr(self, name)}" for name in changed)])


FIGURES = tuple(figure.name for figure in dataclasses.fields(Chip))[3:-1]


def chip(soc: str | Chip, op: str = "chip", **figures: Any) -> Chip:
    """Return a chip. Every `soc=` of `plan`, `predict` and `calibrate` takes the result.

    Args:
        soc: A full SoC name such as `Ascend910B4`, or a chip.
        op: The caller's name, for errors.
        figures: Figures of `pk.Chip` to override, such as `cube_cores=20`. `name=` renames the chip.
    """
    base = soc if isinstance(soc, Chip) else _find(soc, op)
    if not figures:
        return base
    for name, value in figures.items():
        if name not in ("name", *FIGURES):
            raise ContractError(
                op, name, value, f"expected one of the figures {format_choices(('name', *FIGURES))}"
            )
    if is_integer(figures.get("cube_cores")):
        figures.setdefault("vector_cores", 2 * figures["cube_cores"])
    sources = {**base.sources, **{name: USER for name in figures if name in FIGURES}}
    return dataclasses.replace(base, **figures, sources=sources)


def known_chips() -> list[Chip]:
    """Return the chips that `pk.chip` knows by name."""
    return list(_table().values())


def _find(soc: str, op: str) -> Chip:
    key = _key(soc) if isinstance(soc, str) else None
    if key and key in _table():
        return _table()[key]
    product = {"a2": "910b", "a3": "910c", "a5": "950"}.get(key or "", key)
    names = [known.name for known in known_chips() if product and known.product.lower().startswith(product)]
    if names:
        reason = f"its chips differ in cores and memory, so name one: {format_choices(names)}"
    else:
        reason = (
            "expected a full SoC name such as 'Ascend910B4', 'Ascend910_9391' or 'Ascend950PR_9589'. "
            "Add a chip with pk.chip('Ascend950PR_9589', name=..., cube_cores=...)"
        )
    raise ContractError(op, "soc", soc, reason)


def _key(soc: str) -> str:
    return soc.strip().lower().removeprefix("ascend").strip()


@functools.cache
def _table() -> dict[str, Chip]:
    data = tomli.loads(files("perfkit").joinpath("chips.toml").read_text(encoding="utf-8"))
    chips = {}
    for product, rows in data["products"].items():
        family = family_of(product)
        common = data["families"][family]
        sources = dict.fromkeys(FIGURES, common["source"]) | common["sources"]
        for name, row in rows.items():
            figures = _in_bytes(dict(zip(data["columns"], row, strict=True)) | common["buffers"])
            chips[_key(name)] = Chip(
                name, family, product, **figures, sources=sources | data["sources"].get(name, {})
            )
    return chips


def _in_bytes(figures: dict[str, int]) -> dict[str, Any]:
    converted: dict[str, Any] = {}
    for name, value in figures.items():
        stem, _, unit = name.rpartition("_")
        shift = {"kib": 10, "mib": 20, "gib": 30}.get(unit)
        if shift:
            # 0 in the table means that the size is not known.
            converted[f"{stem}_bytes"] = (value << shift) or None
        else:
            converted[name] = value
    return converted
