"""A case says what is computed. It makes inputs, checks a result, and counts the work."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import pandas as pd
import torch

from perfkit.display import as_html
from perfkit.errors import ContractError, require_among, require_integer
from perfkit.specs.accuracy import Checker, checked_tolerance
from perfkit.specs.rules import Arguments, Operator
from perfkit.specs.tensors import checksum, copied, held_bytes, replaced

# Beyond this, a size in bytes could overflow torch's int64.
MAX_ELEMENTS = 2**56

CASE_TYPES: dict[str, type["Case"]] = {}
"""The case class of each operator name."""

CHOICES: dict[tuple[type["Case"], str], tuple[Any, ...]] = {}
"""For a form's menus: what a case class allows in a field. Making a case fills it."""


@dataclass(frozen=True)
class Given:
    """A host copy of a user's own arguments. Two are equal when their checksums are."""

    checksum: int
    arguments: Arguments = field(compare=False, repr=False)


@dataclass(frozen=True, kw_only=True, repr=False)
class Case(ABC):
    operators: ClassVar[tuple[Operator, ...]] = ()
    derived: ClassVar[tuple[str, ...]] = ()
    """Properties that a results table shows beside the fields."""
    free_fields: ClassVar[tuple[str, ...]] = ("name",)
    """Fields that do not describe the inputs, so that a case from `from_inputs` may change them."""

    name: str = ""
    given: Given | None = None

    def __init_subclass__(cls) -> None:
        CASE_TYPES.update({operator.name: cls for operator in vars(cls).get("operators", ())})

    @staticmethod
    def from_inputs(op: str | Callable[..., Any], *, name: str = "", **arguments: Any) -> "Case":
        """A case that runs on a copy of these arguments. `op` is a `pk.ops` function or its name."""
        op = str(getattr(op, "__name__", op)).removeprefix("npu_")
        require_among("Case.from_inputs", "op", op, CASE_TYPES)
        operator = next(operator for operator in CASE_TYPES[op].operators if operator.name == op)
        own = copied(operator.check(arguments), "cpu")
        return dataclasses.replace(CASE_TYPES[op].describing(own), name=name, given=Given(checksum(own), own))

    @classmethod
    @abstractmethod
    def describing(cls, arguments: Arguments) -> Self:
        """The case with the sizes and settings of these checked arguments."""

    @property
    def operator(self) -> Operator:
        return self.operators[0]

    @property
    def op(self) -> str:
        return self.operator.name

    @property
    @abstractmethod
    def flops(self) -> int:
        """The floating-point operations that the result needs."""

    @property
    @abstractmethod
    def bytes(self) -> int:
        """The bytes that one call has to read and write."""

    @property
    @abstractmethod
    def memory_bytes(self) -> int:
        """Roughly the memory that making the inputs, holding a result and checking it take."""

    def inputs(self, device: str | torch.device = "cpu", seed: int = 0) -> dict[str, Any]:
        """Keyword arguments for the matching `pk.ops` function. A seed gives the same values everywhere."""
        seed = require_integer(self.op, "seed", seed, 0)
        if self.given:
            for name, value in self.describing(self.given.arguments).fields().items():
                if name not in self.free_fields and getattr(self, name) != value:
                    reason = f"expected {value!r}, as in the tensors it was made from; given=None drops them"
                    raise ContractError(self.op, name, getattr(self, name), reason)
            return copied(self.given.arguments, device)
        arguments = self._generate(torch.Generator().manual_seed(seed))
        return arguments if str(device) == "cpu" else copied(arguments, device)

    def hard_inputs(self, inputs: Arguments, seed: int = 0) -> dict[str, Any]:
        """Return the check's second set of inputs: `inputs`, on the CPU, with other values in the tensors."""
        seed = require_integer(self.op, "seed", seed, 0)
        # With the seed itself, a case that draws its inputs again would draw the same values.
        generator = torch.Generator().manual_seed(seed ^ 0x5BD1E995)
        return replaced(inputs, self._hard_values(inputs, generator))

    def _hard_values(self, inputs: Arguments, generator: torch.Generator) -> dict[str, Any]:
        """Return new values for the tensors in `inputs`, by name. The default is another random draw."""
        values = self._generate(generator)
        for name, tensor in inputs.items():
            if isinstance(tensor, torch.Tensor) and name in values and values[name].shape != tensor.shape:
                reason = f"expected the same shape for every seed, got {tuple(tensor.shape)} too"
                raise ContractError(self.op, name, tuple(values[name].shape), reason)
        return {name: value for name, value in values.items() if name in inputs}

    def _stored_bytes(self, input_bytes: int) -> int:
        """Return the memory of the inputs, their saved copy and the hard set."""
        # A user's cache may be far larger than the part that the case reads.
        return 3 * max(input_bytes, held_bytes(self.given.arguments) if self.given else 0)

    def outline(self) -> dict[str, Any]:
        """The inputs as meta tensors, which have shapes and dtypes and take no memory."""
        return copied(self.given.arguments, "meta") if self.given else self._outline()

    @abstractmethod
    def _outline(self) -> dict[str, Any]: ...

    def _blank(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        if math.prod(max(1, size) for size in shape) > MAX_ELEMENTS:
            raise ContractError(
                self.op, "case", shape, f"expected tensors of at most {MAX_ELEMENTS} elements"
            )
        return torch.empty(shape, dtype=dtype, device="meta")

    @abstractmethod
    def _generate(self, generator: torch.Generator) -> dict[str, Any]: ...

    @abstractmethod
    def checker(self, inputs: Arguments) -> Checker:
        """What judges results for these inputs, which are on the CPU."""

    def check(
        self, inputs: Arguments, result: Any, *, tolerance: float | None = None, seed: int = 0
    ) -> float:
        """Return the largest scaled error in `result`. Raises `Mismatch` if the result is wrong.

        Args:
            inputs: The arguments that gave `result`.
            result: What the kernel returned.
            tolerance: The largest scaled error to accept, in place of the default limits.
            seed: Chooses the rows to compare, where there are too many to compare all.
        """
        tolerance, seed = checked_tolerance(self.op, tolerance), require_integer(self.op, "seed", seed, 0)
        return self.checker(copied(self.operator.check(inputs), "cpu")).using(seed, tolerance)(result)

    def fields(self) -> dict[str, Any]:
        return {
            spec.name: getattr(self, spec.name) for spec in dataclasses.fields(self) if spec.name != "given"
        }

    def columns(self) -> dict[str, Any]:
        """What the case adds to a results table."""
        return self.fields() | {name: getattr(self, name) for name in self.derived}

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise ContractError(type(self).__name__, "name", self.name, "expected text")

    def __repr__(self) -> str:
        defaults = {spec.name: spec.default for spec in dataclasses.fields(self)}
        shown = [f"{name}={value!r}" for name, value in self.fields().items() if value != defaults[name]]
        if self.given:
            shown.append(f"inputs=<{self.given.checksum:08x}>")
        return f"{type(self).__name__}({', '.join(shown)})"

    def _repr_html_(self) -> str:
        work = f"One call needs {self.flops:,} FLOPs, and reads and writes {self.bytes:,} bytes."
        shown = pd.Series(
            {name: value for name, value in self.columns().items() if value != ""}, dtype=object
        )
        return as_html(f"{self.op}: {self!r}", shown, [work])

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
