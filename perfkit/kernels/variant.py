"""A variant says how a case is computed: an implementation's name and its tiling overrides."""

import dataclasses
import os
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from perfkit.errors import ContractError, is_integer, require_among

BUILDS = ("simd", "simt")


@dataclass(frozen=True, init=False, repr=False)
class Variant:
    """`Variant("simd", tile=4096)`. A tiling field that is left out, or None, is chosen for the shape.

    `build` says which of upstream's builds a `vendor` variant is. `env` holds the environment variables of
    the process that runs it. The repr shows `...` in place of their values.
    """

    name: str
    label: str
    build: str | None
    _env: tuple[tuple[str, str], ...]
    _overrides: tuple[tuple[str, Any], ...]

    def __init__(
        self,
        /,
        name: str,
        *,
        label: str | None = None,
        build: str | None = None,
        env: Mapping[str, str | os.PathLike[str]] | None = None,
        **tiling: Any,
    ) -> None:
        for argument, text in (("name", name), ("label", name if label is None else label)):
            if not (isinstance(text, str) and text):
                shown = _without_values(text)
                raise ContractError("Variant", argument, shown, f"expected text, got {shown!r}")
        require_among("Variant", "build", build, (None, *BUILDS))
        if build and name != "vendor":
            raise ContractError("Variant", "build", build, f"expected None, since {name!r} is not 'vendor'")
        for field, value in tiling.items():
            try:
                hash(value)
            except TypeError:
                reason = "expected one value; pk.grid expands lists"
                raise ContractError("Variant", field, _without_values(value), reason) from None
        overrides = tuple(
            (field, _as_python(value)) for field, value in sorted(tiling.items()) if value is not None
        )
        for field, value in {"name": name, "build": build, "_env": _checked_env(env)}.items():
            object.__setattr__(self, field, value)
        object.__setattr__(self, "_overrides", overrides)
        object.__setattr__(self, "label", label or self.definition)

    @property
    def tiling(self) -> dict[str, Any]:
        return dict(self._overrides)

    @property
    def env(self) -> dict[str, str]:
        return dict(self._env)

    def with_tiling(self, **tiling: Any) -> "Variant":
        """The same variant with these fields set too, under the label that goes with them."""
        for field in tiling.keys() & {"name", "label", "build", "env"}:
            reason = "expected a field of the tiling instead"
            raise ContractError("Variant", field, _without_values(tiling[field]), reason)
        return Variant(self.name, build=self.build, env=self.env, **self.tiling | tiling)

    def __repr__(self) -> str:
        shown = [repr(self.name), *self._settings()]
        if self._env:
            # A repr ends up in saved notebooks, scripts and errors, and a value may be a token.
            hidden = ", ".join(f"{name!r}: ..." for name in self.env)
            shown.append(f"env={{{hidden}}}")
        shown += [f"label={self.label!r}"] if self.label != self.definition else []
        return f"Variant({', '.join(shown)})"

    def _settings(self) -> list[str]:
        build = [("build", self.build)] if self.build else []
        return [f"{field}={_as_code(value)}" for field, value in (*build, *self._overrides)]

    @property
    def definition(self) -> str:
        """What runs, whatever it is called. It is also the default label."""
        # A label travels into stores and reports, where a variable's value could give away a path or a token.
        env = [f"env=<{zlib.crc32(repr(self._env).encode()):08x}>"] if self._env else []
        settings = ", ".join([*self._settings(), *env])
        return f"{self.name}({settings})" if settings else self.name


def _as_python(value: Any) -> Any:
    """NumPy's numbers print, and so would be labelled, differently from the equal built-in ones."""
    return value.item() if isinstance(value, np.generic) else int(value) if is_integer(value) else value


def _as_code(value: Any) -> str:
    return f"{type(value).__name__}.{value.name}" if isinstance(value, Enum) else repr(value)


def _without_values(value: Any) -> Any:
    """What an error may quote. A dict in the wrong place may be an `env`, so only its keys are shown."""
    return dict.fromkeys(value, ...) if isinstance(value, Mapping) else value


def _checked_env(env: Any) -> tuple[tuple[str, str], ...]:
    if not isinstance(env, Mapping | None):
        raise ContractError("Variant", "env", type(env), "expected a dict of environment variables")
    for name, value in (env or {}).items():
        if value is ...:
            reason = f"perfkit never prints a variable's value: write the value of {name} in place of `...`"
            raise ContractError("Variant", "env", name, reason)
        if not (isinstance(name, str) and name and "=" not in name and isinstance(value, str | os.PathLike)):
            reason = f"expected a variable's name with text or a path, got it with {type(value).__name__}"
            raise ContractError("Variant", "env", str(name).partition("=")[0], reason)
    return tuple(sorted((name, os.fspath(value)) for name, value in (env or {}).items()))


def as_variant(variant: "str | Variant", op: str) -> Variant:
    if not isinstance(variant, str | Variant):
        reason = f"expected a name or a Variant, got {type(variant).__name__}"
        raise ContractError(op, "variant", _without_values(variant), reason)
    return Variant(variant) if isinstance(variant, str) else variant


def knob(choices: Collection[Any], default: Any = None, *, search: Collection[Any] | None = None) -> Any:
    """A field of a tiling dataclass that takes only `choices`. `search` lists those for `pk.tune` to try."""
    for value in search or ():
        require_among("knob", "search", value, choices)
    return dataclasses.field(default=default, metadata={"choices": choices, "search": search})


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
        raise ContractError(op, "variant", variant.label, str(error)) from error
