"""A variant says how a case is computed: an implementation's name and its tiling overrides."""

import copy
import dataclasses
import inspect
import math
import os
import sys
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from perfkit.errors import ContractError, is_integer, require_among
from perfkit.files import with_home

BUILDS = ("simd", "simt")
UNNAMED = "<unnamed>"
OPTIONS = "options"
"""The one tiling field that takes a dict. Its entry `x` is `options.x` in a tuning's table and in a plot."""


class BuildResult(NamedTuple):
    """What a kernel's builder made for one tiling, or why it failed."""

    folder: Path | None = None
    env: tuple[tuple[str, str], ...] = ()
    needs_own_worker: bool = False
    failure: str = ""
    contents: str = ""
    """A digest of its files and variables."""
    revision: str = ""
    remark: str = ""


class _Options(tuple[tuple[str, Any], ...]):
    """A dict's sorted items, which can be hashed and cannot be changed."""

    def __repr__(self) -> str:
        return repr(dict(self))


@dataclass(frozen=True, init=False, repr=False)
class Variant:
    """An implementation with tiling overrides: `Variant("simd", tile=4096)` or `Variant(fused, rows=16)`.

    Args:
        name: A registered name, or a function that takes the case's inputs by keyword.
        label: The variant's name in tables. Unset, it is the name with the overrides.
        build: Which of upstream's builds a `vendor` variant is.
        env: Environment variables for the process that runs it. The repr shows `...` for their values.
        tiling: Fields of the kernel's tiling class, or else keyword arguments of its function. One that is
            left out, or None, keeps its default. Only `options` may be a dict.
    """

    name: str
    label: str
    build: str | None
    function: Callable[..., Any] | None = dataclasses.field(hash=False)
    _env: tuple[tuple[str, str], ...]
    _overrides: tuple[tuple[str, Any], ...]
    build_result: BuildResult | None = None
    """It is set only on the copy that is about to run."""

    def __init__(
        self,
        /,
        name: str | Callable[..., Any],
        *,
        label: str | None = None,
        build: str | None = None,
        env: Mapping[str, str | os.PathLike[str]] | None = None,
        **tiling: Any,
    ) -> None:
        function = name if callable(name) else None
        name = _name_of(name) if callable(name) else name
        for argument, text in (("name", name), ("label", name if label is None else label)):
            if not (isinstance(text, str) and text):
                shown = _without_values(text)
                raise ContractError("Variant", argument, shown, f"expected text, got {shown!r}")
        require_among("Variant", "build", build, (None, *BUILDS))
        if build and name != "vendor":
            raise ContractError("Variant", "build", build, f"expected None, since {name!r} is not 'vendor'")
        if isinstance(tiling.get(OPTIONS), Mapping):
            tiling[OPTIONS] = _checked_options(tiling[OPTIONS])
        for field, value in tiling.items():
            try:
                hash(value)
            except TypeError:
                reason = "expected one value; pk.grid expands lists"
                raise ContractError("Variant", field, _without_values(value), reason) from None
        overrides = tuple(
            (field, _as_python(value)) for field, value in sorted(tiling.items()) if value is not None
        )
        for field, value in {
            "name": name,
            "function": function,
            "build": build,
            "_env": _checked_env(env),
        }.items():
            object.__setattr__(self, field, value)
        object.__setattr__(self, "_overrides", overrides)
        object.__setattr__(self, "label", label or self.definition)

    @property
    def tiling(self) -> dict[str, Any]:
        return {name: dict(value) if type(value) is _Options else value for name, value in self._overrides}

    @property
    def env(self) -> dict[str, str]:
        return dict(self._env) | dict(self.build_result.env if self.build_result else ())

    def with_build_result(self, result: BuildResult | None) -> "Variant":
        if result == self.build_result:
            return self
        variant = copy.copy(self)
        object.__setattr__(variant, "build_result", result)
        return variant

    def with_tiling(self, **tiling: Any) -> "Variant":
        """Return this variant with more overrides, and the default label for them.

        Args:
            tiling: The fields to set. None removes an override. `options.x` sets one entry of `options`.
        """
        for field in tiling.keys() & {"name", "label", "build", "env"}:
            reason = "expected a field of the tiling instead"
            raise ContractError("Variant", field, _without_values(tiling[field]), reason)
        tiling = self.tiling | tiling
        for field in [field for field in tiling if field.startswith(f"{OPTIONS}.")]:
            options = dict(tiling.get(OPTIONS) or {}) | {field.partition(".")[2]: tiling.pop(field)}
            tiling[OPTIONS] = {name: value for name, value in options.items() if value is not None} or None
        return Variant(
            self.name if self.function is None else self.function,
            build=self.build,
            env=dict(self._env),
            **tiling,
        )

    def __repr__(self) -> str:
        shown = [repr(self.name) if self.function is None else self.name, *self._settings()]
        if self._env:
            # A repr ends up in saved notebooks, scripts and errors, and a value may be a token.
            hidden = ", ".join(f"{name!r}: ..." for name, _ in self._env)
            shown.append(f"env={{{hidden}}}")
        shown += [f"label={self.label!r}"] if self.label != self.definition else []
        return f"Variant({', '.join(shown)})"

    def _settings(self) -> list[str]:
        build = [("build", self.build)] if self.build else []
        return [f"{field}={_as_code(value)}" for field, value in (*build, *self._overrides)]

    @property
    def definition(self) -> str:
        """The name with the overrides, whatever the label is. It is also the default label."""
        # A label is written to stores and reports, and a variable's value may be a path or a token.
        env = [f"env=<{zlib.crc32(repr(self._env).encode()):08x}>"] if self._env else []
        settings = ", ".join([*self._settings(), *env])
        return f"{self.name}({settings})" if settings else self.name


def flat_tiling(tiling: Mapping[str, Any]) -> dict[str, Any]:
    """Return a tiling with a field `options.x` for each entry of its `options`."""
    if not isinstance(tiling.get(OPTIONS), Mapping):
        return dict(tiling)
    others = {name: value for name, value in tiling.items() if name != OPTIONS}
    return others | {f"{OPTIONS}.{name}": value for name, value in tiling[OPTIONS].items()}


def _checked_options(given: Mapping[Any, Any]) -> _Options | None:
    options = {name: _as_python(value) for name, value in given.items() if value is not None}
    for name, value in options.items():
        is_plain = type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
        if not (isinstance(name, str) and name.isidentifier() and is_plain):
            reason = f"expected an option's name with one number, text or bool, got {type(value).__name__}"
            raise ContractError("Variant", OPTIONS, name, reason)
    return _Options(sorted(options.items())) or None


def _as_python(value: Any) -> Any:
    """Convert NumPy's numbers, which print differently from equal Python numbers."""
    return value.item() if isinstance(value, np.generic) else int(value) if is_integer(value) else value


def _as_code(value: Any) -> str:
    return f"{type(value).__name__}.{value.name}" if isinstance(value, Enum) else repr(value)


def _without_values(value: Any) -> Any:
    """Return what an error may quote. A dict in the wrong place may be an `env`, so it shows only keys."""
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
    return tuple(sorted((name, _expanded_value(os.fspath(value))) for name, value in (env or {}).items()))


def function_path(variant: Variant) -> str:
    """Return `module.name` of a variant's function, only `name` of a local one, or "" if it has none.

    The result is `UNNAMED` if the name would mean other code, as for a `partial` or a compiled function.
    """
    if variant.function is None:
        return ""
    module = str(getattr(variant.function, "__module__", None))
    in_module = getattr(sys.modules.get(module), variant.name, None)
    if in_module is variant.function:
        return f"{module}.{variant.name}"
    is_plain = inspect.isfunction(variant.function) and not hasattr(variant.function, "__wrapped__")
    return variant.name if is_plain and in_module is None else UNNAMED


def _expanded_value(value: str) -> str:
    """Expand `~/` at the start of a value or after a colon, as a shell does."""
    return ":".join(map(with_home, value.split(":")))


def _name_of(function: Any) -> str:
    function = function.func if isinstance(function, partial) else function
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


VariantLike = str | Variant | Callable[..., Any]


def as_variant(variant: VariantLike, op: str) -> Variant:
    if not (isinstance(variant, str | Variant) or callable(variant)):
        reason = f"expected a name, a function or a Variant, got {type(variant).__name__}"
        raise ContractError(op, "variant", _without_values(variant), reason)
    return variant if isinstance(variant, Variant) else Variant(variant)
