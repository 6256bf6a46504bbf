"""The fields that a variant may override: those of a tiling class, or the keyword arguments of a function."""

import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any

from perfkit.core.variant import Variant
from perfkit.errors import ContractError, require_among


class OuterTiling(ABC):
    """A tiling that is set around the call. The function does not get it, and it has no default values."""

    @abstractmethod
    def around(
        self, function: Callable[..., Any], op: str, arguments: Mapping[str, Any]
    ) -> Callable[..., Any]:
        """Return a function that calls `function` with this tiling in effect. Raises if it cannot be set."""


def knob(choices: Collection[Any], default: Any = None, *, search: Collection[Any] | None = None) -> Any:
    """Return a field for a tiling dataclass.

    Args:
        choices: The values that the field takes.
        default: Its value when a variant does not set it.
        search: The values that `pk.tune` tries. Unset, they come from `choices`.
    """
    for value in search or ():
        require_among("knob", "search", value, choices)
    return dataclasses.field(default=default, metadata={"choices": choices, "search": search})


def refused_knob(reason: str) -> Any:
    """Return a field that users may ask for, but that cannot be set."""
    return dataclasses.field(default=None, repr=False, metadata={"choices": (), "refusal": reason})


def is_refused(field: dataclasses.Field[Any]) -> bool:
    return "refusal" in field.metadata


def keyword_fields(
    function: Callable[..., Any], wanted: Collection[str] = ()
) -> list[dataclasses.Field[Any]]:
    """Return a field for each parameter that can be passed by name. With `**kwargs`, also for `wanted`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        # A compiled function may have no signature.
        parameters = [inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD)]
    defaults: dict[str, Any] = {}
    for parameter in parameters:
        if parameter.kind is parameter.VAR_KEYWORD:
            defaults = dict.fromkeys(wanted) | defaults
        elif parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            defaults[parameter.name] = (
                dataclasses.MISSING if parameter.default is parameter.empty else parameter.default
            )
    fields = []
    for name, default in defaults.items():
        fields.append(dataclasses.field(default=default))
        fields[-1].name = name
    return fields


def has_default(field: dataclasses.Field[Any]) -> bool:
    return not (field.default is field.default_factory is dataclasses.MISSING)


def require_fields(fields: Collection[dataclasses.Field[Any]], variant: Variant, op: str) -> None:
    """Raise unless each of the variant's overrides is one of `fields`."""
    refusals = {field.name: field.metadata["refusal"] for field in filter(is_refused, fields)}
    fields = [field for field in fields if field.name not in refusals]
    known = dict.fromkeys(field.name for field in fields)
    for name, value in variant.tiling.items():
        if name in refusals:
            raise ContractError(op, name, value, f"{variant.name!r} cannot set it: {refusals[name]}")
        if name not in known:
            # The parameters of a function that have no default are usually the case's inputs.
            optional = dict.fromkeys(field.name for field in fields if has_default(field)) or known
            choices = f"its fields are {', '.join(optional)}" if known else "it has none"
            raise ContractError(op, name, value, f"{variant.name!r} has no tiling field {name!r}: {choices}")


def build_tiling(tiling_type: type, variant: Variant, op: str) -> Any:
    """Check the variant's overrides, and return an instance of the tiling class that has them."""
    require_fields(dataclasses.fields(tiling_type), variant, op)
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
