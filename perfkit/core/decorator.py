"""`pk.operator`: a case class from a function that makes inputs and a reference."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, ClassVar

import torch

from perfkit.core.case import Case
from perfkit.core.default_limits import Tolerance
from perfkit.errors import ContractError, as_list, is_integer, is_real

Count = Callable[..., float] | float | None
"""A number, or a function of some of the case's fields."""


def operator(
    reference: Callable[..., Any] | None = None,
    *,
    flops: Count = None,
    bytes: Count = None,
    rtol: Tolerance = None,
    atol: Tolerance = None,
) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function that makes inputs into a case class. The function's parameters are the fields.

    The function returns the kernels' keyword arguments as a dict, with tensors on the CPU. perfkit seeds it.

    Args:
        reference: Computes the right result on the CPU. It may return several tensors, and update inputs in
            place. It is also the variant `"reference"`.
        flops: The work of one call: a number, or a function of the fields. Unset, `tflops` is left empty.
        bytes: The bytes that one call reads and writes, in the same way. Unset, those of all tensors.
        rtol, atol: Allow `atol + rtol * |expected|`, in place of the default limits. Each is one number, or
            one for each output.
    """
    if not callable(reference):
        reason = "expected a function that computes the right result, as in @pk.operator(reference=eager)"
        raise ContractError("operator", "reference", reference, reason)
    for argument, given in (("rtol", rtol), ("atol", atol)):
        if not all(value is None or _is_amount(value) for value in as_list(given)):
            raise ContractError(
                "operator", argument, given, "expected a number of at least 0, or one for each output"
            )

    def make_case_type(make_inputs: Callable[..., Any]) -> type[Case]:
        if not inspect.isfunction(make_inputs):
            reason = "expected a function that makes the inputs, under @pk.operator(reference=...)"
            raise ContractError("operator", "function", make_inputs, reason)
        fields = _fields_of(make_inputs)
        # A function that `exec` defined has no module.
        module = make_inputs.__module__ or "__main__"
        namespace: dict[str, Any] = {
            "__module__": module,
            "__qualname__": make_inputs.__qualname__,
            "__doc__": make_inputs.__doc__,
            "reference": staticmethod(reference),
            "rtol": rtol,
            "atol": atol,
            "_function": staticmethod(make_inputs),
            "_counts": {"flops": flops, "bytes": bytes},
        }
        for argument, count in (("flops", flops), ("bytes", bytes)):
            _require_count(argument, count, [name for name, _, _ in fields])
            if count is not None:
                namespace[argument] = property(methodcaller("_count", argument))
        case_type = dataclasses.make_dataclass(
            make_inputs.__name__, fields, bases=(FunctionCase,), namespace=namespace, frozen=True
        )
        # From Python 3.12, make_dataclass overwrites the module.
        case_type.__module__ = module
        return case_type

    return make_case_type


@dataclass(frozen=True, repr=False)
class FunctionCase(Case):
    """The base of the classes that `pk.operator` makes."""

    _function: ClassVar[Callable[..., Any]]
    _counts: ClassVar[dict[str, Any]]

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type in (int, "int") and isinstance(value, str | float) and not is_integer(value):
                raise ContractError(self.op, field.name, value, f"expected an integer, got {value!r}")
            if field.type in (float, "float") and isinstance(value, str):
                raise ContractError(self.op, field.name, value, f"expected a number, got {value!r}")
        # A mistake in a formula then shows now, and not after the measuring.
        for argument, count in self._counts.items():
            if count is not None:
                self._count(argument)

    def make_inputs(self, generator: torch.Generator) -> dict[str, Any]:
        fields = {name: value for name, value in self.fields().items() if name != "name"}
        return type(self)._function(**fields)

    def _count(self, argument: str) -> int:
        count = self._counts[argument]
        if callable(count):
            count = count(**_arguments_for(count, self.fields()))
        if not _is_amount(count):
            raise ContractError(self.op, argument, count, f"expected a number of at least 0 for {self!r}")
        return round(count)


def _fields_of(function: Callable[..., Any]) -> list[tuple[str, Any, Any]]:
    fields = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ContractError(
                function.__name__, "field", str(parameter), "expected a parameter that is passed by name"
            )
        if name in ("rtol", "atol"):
            raise ContractError(
                function.__name__, "field", name, f"expected another name; pk.operator takes {name}="
            )
        default = tuple(parameter.default) if isinstance(parameter.default, list) else parameter.default
        field = dataclasses.field(
            default=dataclasses.MISSING if default is parameter.empty else default,
            kw_only=parameter.kind is parameter.KEYWORD_ONLY,
        )
        fields.append((name, Any if parameter.annotation is parameter.empty else parameter.annotation, field))
    return fields


def _arguments_for(function: Callable[..., Any], fields: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {
        name: value for name, value in fields.items() if name != "name" and (takes_all or name in parameters)
    }


def _require_count(argument: str, count: Any, field_names: list[str]) -> None:
    reason = f"expected a number, or a function of some of the fields {', '.join(field_names)}"
    if callable(count):
        try:
            inspect.signature(count).bind(**_arguments_for(count, dict.fromkeys(field_names)))
        except TypeError as error:
            raise ContractError(
                "operator", argument, str(inspect.signature(count)), f"{reason}: {error}"
            ) from None
    elif not (count is None or _is_amount(count)):
        raise ContractError("operator", argument, count, reason)


def _is_amount(value: Any) -> bool:
    return is_real(value) and 0 <= value < math.inf
