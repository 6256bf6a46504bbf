"""A kernel is one implementation of an operator. With a variant, it becomes a function to call."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from perfkit.core.rules import Arguments
from perfkit.core.tiling import (
    OuterTiling,
    build_tiling,
    has_default,
    is_refused,
    keyword_fields,
    require_fields,
)
from perfkit.core.variant import Variant
from perfkit.errors import ContractError, Unavailable

DEVICE_KINDS = ("cpu", "cuda", "npu")


class Launch(NamedTuple):
    """A function of a case's inputs, and the tiling that it runs with."""

    function: Callable[..., Any]
    tiling: dict[str, Any]


@dataclass(frozen=True)
class Kernel:
    """`pk.register` describes the fields. A worker has the built-in kernels, and is sent the others."""

    name: str
    function: Callable[..., Any] = field(hash=False)
    tiling: type | None = None
    devices: tuple[str, ...] = DEVICE_KINDS
    scratch_bytes: Callable[[Any, Any], int] | None = None
    flops: Callable[[Any], float] | None = None
    require_build: Callable[[Variant, Arguments], None] | None = None
    builder: Callable[[Any, Path], Any] | None = field(default=None, hash=False)
    sources: tuple[Path, ...] = ()
    prepare: Callable[..., Arguments] | None = field(default=None, hash=False)
    built_in: bool = False

    def fields(self, wanted: Collection[str] = ()) -> list[dataclasses.Field[Any]]:
        """Return the fields that a variant may set. A function with `**kwargs` also takes those `wanted`."""
        if self.tiling:
            return list(dataclasses.fields(self.tiling))
        keywords = [] if self.built_in else keyword_fields(self.function, wanted)
        return [field for field in keywords if not (self.builder and field.name == "built")]

    def checked_tiling(self, variant: Variant, op: str) -> Any:
        """Check the variant's overrides. Return an instance of the tiling class, or the keywords."""
        if self.tiling:
            return build_tiling(self.tiling, variant, op)
        require_fields(self.fields(variant.tiling), variant, op)
        return variant.tiling

    def tiling_to_build(self, variant: Variant) -> Any:
        """Return what the builder gets: an instance of the tiling class, or all the keywords."""
        tiling = self.checked_tiling(variant, self.name)
        defaults = {field.name: field.default for field in filter(has_default, self.fields())}
        return tiling if self.tiling else defaults | tiling

    def launch(self, variant: Variant, op: str, arguments: Arguments) -> Launch:
        """Return the function to call with these arguments. Only their tensors' values may change later."""
        launch = self._with_tiling(variant, op, arguments)
        if (prepare := self.prepare) is None:
            return launch
        if variant.tiling and isinstance(tiling := self.checked_tiling(variant, op), OuterTiling):
            prepare = tiling.around(prepare, op, arguments)
        keywords = prepare(**arguments)
        if not isinstance(keywords, Mapping):
            raise ContractError(op, "prepare", type(keywords), "expected it to return a dict of keywords")
        # The call's own argument would silently replace the prepared one.
        if taken := [name for name in keywords if arguments.get(name) is not None]:
            raise ContractError(op, "prepare", taken[0], "expected a keyword that is not one of the inputs")
        return Launch(partial(launch.function, **keywords), launch.tiling)

    def _with_tiling(self, variant: Variant, op: str, arguments: Arguments) -> Launch:
        if variant.build and self.require_build is None:
            raise ContractError(
                op, "build", variant.build, "expected None, since this operator has one build"
            )
        if self.require_build and (variant.build or self.builder):
            self.require_build(variant, arguments)
        if self.tiling and issubclass(self.tiling, OuterTiling) and not variant.tiling:
            return Launch(self.function, {})
        tiling = self.checked_tiling(variant, op)
        if isinstance(tiling, OuterTiling):
            return Launch(tiling.around(self.function, op, arguments), variant.tiling)
        if self.tiling:
            tiling = tiling.resolved(arguments) if hasattr(tiling, "resolved") else tiling
            keywords, used = {"tiling": tiling}, self._values_of(tiling)
        else:
            keywords, used = tiling, self._keyword_values(tiling, op, arguments)
        if self.builder:
            keywords = self._with_folder(keywords, variant, op)
        return Launch(partial(self.function, **keywords) if keywords else self.function, used)

    def has_fixed_launch(self, variant: Variant) -> bool:
        """Return whether `launch` depends only on a call's signature and on torch's thread count.

        A tiling class with `resolved` says so with `ignores_contents = True`.
        """
        if not self.built_in or self.builder or self.prepare or variant.build:
            return False
        if self.tiling and issubclass(self.tiling, OuterTiling):
            return not variant.tiling
        return getattr(self.tiling, "ignores_contents", not hasattr(self.tiling, "resolved"))

    def at_default_tiling(self, **arguments: Any) -> Any:
        return self.launch(Variant(self.name), self.name, arguments).function(**arguments)

    def _values_of(self, tiling: Any) -> dict[str, Any]:
        refused = {field.name for field in self.fields() if is_refused(field)}
        # A built-in field that is still unset is one that this device does not have.
        return {
            name: value
            for name, value in dataclasses.asdict(tiling).items()
            if name not in refused and (value is not None or not self.built_in)
        }

    def _keyword_values(self, keywords: dict[str, Any], op: str, arguments: Arguments) -> dict[str, Any]:
        for name, value in keywords.items():
            if name in arguments:
                raise ContractError(
                    op, name, value, f"expected a tiling field, and {name!r} is one of the case's inputs"
                )
        defaults = {
            field.name: field.default
            for field in self.fields()
            if field.name not in arguments and isinstance(field.default, int | float | str)
        }
        return defaults | keywords

    def _with_folder(self, keywords: dict[str, Any], variant: Variant, op: str) -> dict[str, Any]:
        """A built kernel has its tiling in it, so it gets `tiling` and `built` only if it names them."""
        folder = variant.build_result and variant.build_result.folder
        if not (folder and folder.is_dir()):
            reason = "this machine lacks its build. For a cluster, set PERFKIT_BUILD_DIR to a shared folder"
            raise Unavailable(op, "variant", variant.label, reason)
        named = {field.name for field in keyword_fields(self.function)}
        if self.tiling and "tiling" not in named:
            keywords = {}
        return keywords | {"built": folder} if "built" in named else keywords
