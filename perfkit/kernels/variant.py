"""A variant says how a case is computed: an implementation's name and its tiling overrides."""

import dataclasses
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from perfkit.errors import ContractError, is_integer, require_among


@dataclass(frozen=True, init=False, repr=False)
class Variant:
    """`Variant("simd", tile=4096)`. A tiling field that is left out, or None, is chosen for the shape."""

    name: str
    label: str
    _overrides: tuple[tuple[str, Any], ...]

    def __init__(self, name: str, *, label: str | None = None, **tiling: Any) -> None:
        for argument, text in (("name", name), ("label", name if label is None else label)):
            if not (isinstance(text, str) and text):
                raise ContractError("Variant", argument, text, f"expected text, got {text!r}")
        for field, value in tiling.items():
            if not isinstance(value, Hashable):
                raise ContractError("Variant", field, value, "expected one value; pk.grid expands lists")
        overrides = tuple(
            (field, int(value) if is_integer(value) else value)
            for field, value in sorted(tiling.items())
            if value is not None
        )
        settings = ", ".join(f"{field}={value!r}" for field, value in overrides)
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "label", label or (f"{name}({settings})" if settings else name))
        object.__setattr__(self, "_overrides", overrides)

    @property
    def tiling(self) -> dict[str, Any]:
        return dict(self._overrides)

    def __repr__(self) -> str:
        shown = [repr(self.name), *(f"{field}={value!r}" for field, value in self._overrides)]
        if self.label != Variant(self.name, **self.tiling).label:
            shown.append(f"label={self.label!r}")
        return f"Variant({', '.join(shown)})"


def as_variant(variant: "str | Variant", op: str) -> Variant:
    if not isinstance(variant, str | Variant):
        raise ContractError(
            op, "variant", variant, f"expected a name or a Variant, got {type(variant).__name__}"
        )
    return Variant(variant) if isinstance(variant, str) else variant


def knob(choices: Collection[Any], default: Any = None) -> Any:
    """A field of a tiling dataclass that takes only `choices`."""
    return dataclasses.field(default=default, metadata={"choices": choices})


def require_fields(tiling_types: Iterable[type | None], variant: Variant, op: str) -> None:
    """Each of the variant's overrides must be a field of one of these tiling classes."""
    known = dict.fromkeys(field.name for kind in tiling_types if kind for field in dataclasses.fields(kind))
    for name, value in variant.tiling.items():
        if name not in known:
            choices = f"its fields are {', '.join(known)}" if known else "it has none"
            raise ContractError(op, name, value, f"{variant.name!r} has no tiling field {name!r}: {choices}")


def build_tiling(tiling_type: type | None, variant: Variant, op: str) -> Any:
    """An instance of the tiling class with the variant's overrides, which are checked first."""
    require_fields([tiling_type], variant, op)
    if tiling_type is None:
        return None
    overrides = variant.tiling
    for field in dataclasses.fields(tiling_type):
        if field.name in overrides and "choices" in field.metadata:
            require_among(op, field.name, overrides[field.name], field.metadata["choices"])
    try:
        return tiling_type(**overrides)
    except ContractError:
        raise
    except (TypeError, ValueError) as error:
        raise ContractError(op, "variant", variant, str(error)) from error
