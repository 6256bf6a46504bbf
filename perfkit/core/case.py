"""A case says what is computed. It makes inputs, checks a result, and counts the work."""

import dataclasses
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from typing_extensions import Self

from perfkit.chips import Family
from perfkit.core import registry
from perfkit.core.checker import Checker, checked_tolerance
from perfkit.core.default_limits import Tolerance
from perfkit.core.drawing import JunkInEmptyTensors, UnevenNoise, is_unwritten, seeded
from perfkit.core.reference_checker import ReferenceChecker
from perfkit.core.results import RESERVED_COLUMNS
from perfkit.core.rules import Arguments, Operator
from perfkit.core.tensors import (
    checksum,
    copied,
    map_tensors,
    path_name,
    replaced,
    stored_bytes,
    tensors_in,
    walk,
)
from perfkit.display import as_html
from perfkit.errors import ContractError, Refused, require_among, require_integer
from perfkit.software import import_torch_npu

# Beyond this, a size in bytes could overflow torch's int64.
MAX_ELEMENTS = 2**56

CHOICES: dict[tuple[type["Case"], str], tuple[Any, ...]] = {}
"""The values that a case class allows in a field, for the panel's menus. Making a case fills it."""


class Automatic(int):
    """A field's default that depends on other fields. A case that is given one chooses its own again."""


@dataclass(frozen=True)
class Given:
    """A CPU copy of a user's arguments. Two are equal when their checksums are."""

    checksum: int
    arguments: Arguments = field(compare=False, repr=False)


@dataclass(frozen=True, kw_only=True, repr=False)
class Case:
    """One operator at one shape. `pk.operator` makes a subclass from two functions.

    A subclass is a frozen dataclass that defines `make_inputs` and `reference`. It may also set `rtol` and
    `atol`, and override `flops`, `bytes`, `check_inputs`, `hard_values` and `checker`.

    Args:
        name: The case's name in tables.
        given: The tensors of a case from `from_inputs`. None makes seeded inputs.
    """

    rtol: ClassVar[Tolerance] = None
    atol: ClassVar[Tolerance] = None
    operators: ClassVar[tuple[Operator, ...]] = ()
    """The vendor's operators that a built-in case calls, with their contracts."""
    composite_kernels: ClassVar[Mapping[Family, tuple[str, ...]]] = {}
    """For chips that have no kernel for the vendor's operator, the kernels that run in its place."""
    derived: ClassVar[tuple[str, ...]] = ()
    """Properties that a results table shows beside the fields."""
    free_fields: ClassVar[tuple[str, ...]] = ("name",)
    """Fields that do not describe the inputs, so that a case from `from_inputs` may change them."""

    name: str = ""
    given: Given | None = None

    def __init_subclass__(cls) -> None:
        for name, annotation in inspect.get_annotations(cls).items():
            is_taken = name in RESERVED_COLUMNS or (hasattr(Case, name) and name not in ("rtol", "atol"))
            if is_taken and "ClassVar" not in str(annotation):
                reason = f"expected another name, since perfkit uses {name!r} for something else"
                raise ContractError(cls.__name__, "field", name, reason)
        # `@dataclass` would write a repr of its own, unless the class has one.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]
        if cls.make_inputs is not Case.make_inputs:
            registry.add_case_type(cls)

    def make_inputs(self, generator: torch.Generator) -> dict[str, Any]:
        """Return the kernel's keyword arguments, with tensors on the CPU.

        Args:
            generator: The seeded source of random values.
        """
        raise Refused(self.op, "the case class must define make_inputs(self, generator)")

    def reference(self, *arguments: Any, **inputs: Any) -> Any:
        """Compute the right result in plain PyTorch. It must run on the CPU.

        Args:
            arguments, inputs: A subclass names the inputs of `make_inputs` as its parameters.
        """
        raise Refused(self.op, "the case class must define reference(self, ...) or checker(self, inputs)")

    def check_inputs(
        self, inputs: Arguments, soc: str | None = None, contents: bool = True
    ) -> dict[str, Any]:
        """Return the inputs as kernels take them. Raises `ContractError` if they break the operator's rules.

        Args:
            inputs: The keyword arguments of one call.
            soc: The chip whose rules apply, or None for any.
            contents: False if the tensors have only shapes and dtypes.
        """
        return self.operator.check(inputs, soc, contents) if self.operators else dict(inputs)

    def checker(self, inputs: Arguments) -> Checker:
        """Return the object that judges results.

        Args:
            inputs: The keyword arguments of one call, on the CPU. The checker must not change them.
        """
        return ReferenceChecker(self.op, self.reference, inputs, self.rtol, self.atol)

    def hard_values(self, inputs: Arguments, generator: torch.Generator) -> dict[str, Any]:
        """Return other values for the tensors, by name. The default is another, less even draw.

        Args:
            inputs: The first set of inputs. The new values must have the same shapes.
            generator: The seeded source of random values.
        """
        with UnevenNoise(generator):
            values = self._drawn(generator)
        if _outline_of(values) == _outline_of(inputs) and _checksums(values) != _checksums(inputs):
            return values
        # The inputs are fixed, or their sizes are random. Scaling keeps signs, zeros and order as they are.
        return map_tensors(_scaled, inputs)

    def more_hard_values(self, hard: Arguments, generator: torch.Generator) -> dict[str, dict[str, Any]]:
        """Return further hard sets, each as changes to the first one, under words that complete "with ...".

        Args:
            hard: The first hard set. Unlike that set, these may change the values of lengths.
            generator: The seeded source of random values.
        """
        return {}

    @property
    def flops(self) -> float:
        """The floating-point operations that the result needs, or NaN if they are not known."""
        return math.nan

    @property
    def bytes(self) -> int:
        """The bytes that one call has to read and write. The default makes the inputs to count them."""
        inputs = self.inputs()
        return self.bytes_for(inputs, self.checker(inputs))

    @property
    def stated_bytes(self) -> float:
        """`bytes` if the class has a formula for them, and otherwise NaN. This allocates nothing."""
        return math.nan if type(self).bytes is Case.bytes else self.bytes

    def bytes_for(self, inputs: Arguments, checker: Checker) -> int:
        """Return `bytes`, from inputs and a checker that have been made already."""
        return checker.moved_bytes(inputs) if math.isnan(self.stated_bytes) else self.bytes

    @property
    def memory_bytes(self) -> int:
        """Roughly the memory that the inputs, a result and its check take, or 0 if it is not known."""
        return 0

    @property
    def operator(self) -> Operator:
        return self.operators[0]

    @property
    def op(self) -> str:
        return self.operator.name if self.operators else type(self).__name__

    @staticmethod
    def from_inputs(op: str | Callable[..., Any], *, name: str = "", **arguments: Any) -> "Case":
        """Return a case of a built-in operator that runs on a copy of your tensors.

        Args:
            op: A function of `pk.ops`, or its name.
            name: The case's name in tables.
            arguments: The keyword arguments of one call.
        """
        op = str(getattr(op, "__name__", op)).removeprefix("npu_")
        known = {
            operator.name: (case_type, operator)
            for case_type in registry.built_in_case_types()
            for operator in case_type.operators
        }
        require_among("Case.from_inputs", "op", op, known)
        case_type, operator = known[op]
        on_host = copied(map_tensors(torch.Tensor.detach, operator.check(arguments)), "cpu")
        return dataclasses.replace(
            case_type.describing(on_host), name=name, given=Given(checksum(on_host), on_host)
        )

    @classmethod
    def describing(cls, arguments: Arguments) -> Self:
        """Return the case with the sizes and settings of these checked arguments. `from_inputs` needs it."""
        raise NotImplementedError

    def inputs(self, device: str | torch.device = "cpu", seed: int = 0) -> dict[str, Any]:
        """Return the keyword arguments of one call.

        Args:
            device: Where the tensors go.
            seed: The same seed gives the same values on every device.
        """
        seed = require_integer(self.op, "seed", seed, 0)
        if str(device) != "cpu":
            _require_usable(self.op, device)
        if self.given:
            for name, value in self.describing(self.given.arguments).fields().items():
                if name not in self.free_fields and getattr(self, name) != value:
                    reason = f"expected {value!r}, as in the tensors it was made from; given=None drops them"
                    raise ContractError(self.op, name, getattr(self, name), reason)
            return copied(self.given.arguments, device)
        arguments = self._drawn(torch.Generator().manual_seed(seed))
        return arguments if str(device) == "cpu" else copied(arguments, device)

    def hard_inputs(self, inputs: Arguments, seed: int = 0) -> dict[str, Any]:
        """Return the check's second set of inputs: `inputs`, on the CPU, with other values in the tensors.

        Args:
            inputs: The first set.
            seed: The seed of the first set.
        """
        seed = require_integer(self.op, "seed", seed, 0)
        # With the seed itself, a case that draws its inputs again would draw the same values.
        generator = torch.Generator().manual_seed(seed ^ 0x5BD1E995)
        return replaced(inputs, self.hard_values(inputs, generator))

    def hard_sets(self, inputs: Arguments, seed: int = 0) -> dict[str, dict[str, Any]]:
        """Return `hard_inputs` and any further sets, under the names that a row's `reason` uses.

        Args:
            inputs: The first set.
            seed: The seed of the first set.
        """
        hard = self.hard_inputs(inputs, seed)
        more = self.more_hard_values(hard, torch.Generator().manual_seed(int(seed) ^ 0x1B873593))
        return {"hard inputs": hard} | {
            f"hard inputs with {words}": replaced(hard, values) for words, values in more.items()
        }

    def outline(self) -> dict[str, Any]:
        """Return the inputs as meta tensors, which have shapes and dtypes and take no memory."""
        return copied(self.given.arguments, "meta") if self.given else self._outline()

    def check(
        self,
        inputs: Arguments,
        result: Any,
        *,
        updated: Arguments | None = None,
        tolerance: float | None = None,
        seed: int = 0,
    ) -> float:
        """Return the largest scaled error in `result`. Raises `Mismatch` if the result is wrong.

        Args:
            inputs: The arguments that gave `result`, as they were before the call.
            result: What the kernel returned.
            updated: For an operator that works in place, the arguments as the call left them.
            tolerance: The largest scaled error to accept, in place of the default limits.
            seed: Chooses the rows to compare, where there are too many to compare all.
        """
        tolerance, seed = checked_tolerance(self.op, tolerance), require_integer(self.op, "seed", seed, 0)
        inputs = self.check_inputs(inputs)
        if self.operators:
            # The built-in operators are for inference.
            inputs = map_tensors(torch.Tensor.detach, inputs)
        checker = self.checker(copied(inputs, "cpu")).using(seed, tolerance)
        if checker.updated and updated is None:
            names = ", ".join(map(path_name, checker.updated))
            reason = f"expected the arguments after the call, since the operator updates {names} in place"
            raise ContractError(self.op, "updated", updated, reason)
        return checker(result, updated)

    def fields(self) -> dict[str, Any]:
        values = {spec.name: getattr(self, spec.name) for spec in dataclasses.fields(self)}
        del values["given"]
        return {name: int(value) if type(value) is Automatic else value for name, value in values.items()}

    def columns(self) -> dict[str, Any]:
        """Return the columns that the case adds to a results table."""
        return self.fields() | {name: getattr(self, name) for name in self.derived}

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise ContractError(type(self).__name__, "name", self.name, "expected text")
        # A built-in case checks each of its fields itself.
        if not self.operators:
            for name, value in self.fields().items():
                self._set(name, _as_field(type(self).__name__, name, value))

    def __repr__(self) -> str:
        # A user may edit a default, so only a built-in case leaves its defaults out.
        defaults = {spec.name: spec.default for spec in dataclasses.fields(self if self.operators else Case)}
        shown = [
            f"{name}={field_text(value)}"
            for name, value in self.fields().items()
            if name not in defaults or value != defaults[name]
        ]
        if self.given:
            shown.append(f"inputs=<{self.given.checksum:08x}>")
        return f"{type(self).__name__}({', '.join(shown)})"

    def _repr_html_(self) -> str:
        notes = [] if math.isnan(self.flops) else [f"One call needs {self.flops:,} FLOPs."]
        if not math.isnan(self.stated_bytes):
            notes.append(f"It reads and writes {self.bytes:,} bytes.")
        shown = {name: value for name, value in self.columns().items() if value != ""}
        return as_html(f"{self.op}: {self!r}", pd.Series(shown, dtype=object), notes)

    def _drawn(self, generator: torch.Generator) -> dict[str, Any]:
        """Call `make_inputs`, also seed the global generators that it may use, and check what it returns."""
        with seeded(generator.initial_seed() + 1), nullcontext() if self.operators else JunkInEmptyTensors():
            inputs = self.make_inputs(generator)
        if not (isinstance(inputs, Mapping) and all(isinstance(name, str) for name in inputs)):
            reason = "the inputs must be a dict of keyword arguments, such as {'x': x}"
            raise Refused(self.op, f"{reason}, and are a {type(inputs).__name__}")
        for path, value in walk(inputs):
            if isinstance(value, torch.nn.Module):
                reason = (
                    f"the input {path_name(path)} is a module; pass its weights, as dict(module.state_dict())"
                )
                raise Refused(self.op, reason)
            if isinstance(value, np.ndarray):
                raise Refused(self.op, f"the input {path_name(path)} is a NumPy array; use torch.from_numpy")
            if isinstance(value, torch.Tensor) and not (value.is_cpu and value.layout == torch.strided):
                reason = (
                    f"the input {path_name(path)} must be a dense CPU tensor; perfkit copies it to the device"
                )
                raise Refused(self.op, reason)
        return dict(inputs)

    def _outline(self) -> dict[str, Any]:
        return copied(self.inputs(), "meta")

    def _stored_bytes(self, input_bytes: int) -> int:
        """Return the memory of the inputs, their saved copy and the hard set."""
        # A user's cache may be far larger than the part that the case reads.
        return 3 * max(input_bytes, stored_bytes(self.given.arguments) if self.given else 0)

    def _blank(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        if math.prod(max(1, size) for size in shape) > MAX_ELEMENTS:
            raise ContractError(
                self.op, "case", shape, f"expected tensors of at most {MAX_ELEMENTS} elements"
            )
        return torch.empty(shape, dtype=dtype, device="meta")

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _among(self, name: str, choices: tuple[Any, ...]) -> None:
        CHOICES[type(self), name] = choices
        require_among(type(self).__name__, name, getattr(self, name), choices)

    def _integers(self, name: str, least: int) -> None:
        """Normalise a field that is an integer or a sequence of them, so that equal cases hash equally."""
        value, owner = getattr(self, name), type(self).__name__
        if isinstance(value, tuple | list):
            self._set(name, tuple(require_integer(owner, name, item, least) for item in value))
        else:
            self._set(name, require_integer(owner, name, value, least))

    def _integer(self, name: str, least: int) -> None:
        self._set(name, require_integer(type(self).__name__, name, getattr(self, name), least))


def _require_usable(op: str, device: str | torch.device) -> None:
    if str(device).startswith("npu"):
        # With TORCH_DEVICE_BACKEND_AUTOLOAD=0, torch does not know the name until this import.
        import_torch_npu(op, device)
    try:
        torch.empty(0).to(device)
    except (AssertionError, RuntimeError, TypeError) as error:
        said = str(error).strip().partition("\n")[0]
        reason = f"expected a device that torch can use, such as 'cpu', 'cuda' or 'npu:0' ({said})"
        raise ContractError(op, "device", device, reason) from error


def _as_field(op: str, name: str, value: Any) -> Any:
    """Return a field's value in a form that can be hashed and printed."""
    if isinstance(value, list | tuple):
        return tuple(_as_field(op, name, item) for item in value)
    if isinstance(value, torch.Tensor | np.ndarray) or type(value).__hash__ is None:
        reason = "expected a number, text, a dtype or a tuple of them; make tensors inside the operator"
        raise ContractError(op, name, type(value), reason)
    return value.item() if isinstance(value, np.generic) else value


def field_text(value: Any) -> str:
    """Return a field's repr, or a function's name, because its repr differs in each run."""
    name = getattr(value, "__name__", "")
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    if callable(value) and getattr(module, name, None) is value:
        return f"{value.__module__}.{name}".removeprefix("__main__.")
    return repr(value)


def _outline_of(inputs: Arguments) -> dict[Any, Any]:
    """Return what a second set of inputs must share with the first: all but the tensors' values."""
    shapes = {path: (tensor.shape, tensor.dtype) for path, tensor in tensors_in(inputs).items()}
    return shapes | {path: value for path, value in walk(inputs) if isinstance(value, int | float | str)}


def _checksums(inputs: Arguments) -> list[int]:
    return [checksum(tensor) for tensor in tensors_in(inputs).values()]


def _scaled(tensor: torch.Tensor) -> torch.Tensor:
    if is_unwritten(tensor):
        return tensor
    if tensor.is_complex():
        return tensor * 0.75
    return (tensor.double() * 0.75).to(tensor.dtype) if tensor.is_floating_point() else tensor
