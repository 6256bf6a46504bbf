"""A kernel is one implementation of an operator. With a variant, it becomes a function to call."""

import dataclasses
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from perfkit.core.rules import Arguments
from perfkit.core.tiling import OuterTiling, build_tiling, keyword_fields, require_fields
from perfkit.core.variant import Variant
from perfkit.errors import ContractError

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
    built_in: bool = False

    def fields(self, wanted: Collection[str] = ()) -> list[dataclasses.Field[Any]]:
        """Return the fields that a variant may set. A function with `**kwargs` also takes those `wanted`."""
        if self.tiling:
            return list(dataclasses.fields(self.tiling))
        return [] if self.built_in else keyword_fields(self.function, wanted)

    def checked_tiling(self, variant: Variant, op: str) -> Any:
        """Check the variant's overrides. Return an instance of the tiling class, or the keywords."""
        if self.tiling:
            return build_tiling(self.tiling, variant, op)
        require_fields(self.fields(variant.tiling), variant, op)
        return variant.tiling

    def launch(self, variant: Variant, op: str, arguments: Arguments) -> Launch:
        if variant.build:
            if self.require_build is None:
                raise ContractError(
                    op, "build", variant.build, "expected None, since this operator has one build"
                )
            self.require_build(variant, arguments)
        if self.tiling and issubclass(self.tiling, OuterTiling) and not variant.tiling:
            return Launch(self.function, {})
        tiling = self.checked_tiling(variant, op)
        if not self.tiling:
            return self._launch_with_keywords(tiling, op, arguments)
        if isinstance(tiling, OuterTiling):
            return Launch(tiling.around(self.function, op, arguments), variant.tiling)
        if hasattr(tiling, "resolved"):
            tiling = tiling.resolved(arguments)
        # A built-in field that is still unset is one that this device does not have.
        values = dataclasses.asdict(tiling).items()
        used = {name: value for name, value in values if value is not None or not self.built_in}
        return Launch(partial(self.function, tiling=tiling), used)

    def at_default_tiling(self, **arguments: Any) -> Any:
        return self.launch(Variant(self.name), self.name, arguments).function(**arguments)

    def _launch_with_keywords(self, keywords: dict[str, Any], op: str, arguments: Arguments) -> Launch:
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
        return Launch(partial(self.function, **keywords) if keywords else self.function, defaults | keywords)
