"""The checks that the contracts of built-in operators are written with."""

import importlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from perfkit.chips import Family, family_of
from perfkit.errors import ContractError, format_choices, is_among, require_among

Arguments = Mapping[str, Any]

UNLIMITED = 2**63 - 1


class Rules:
    """Checks one call against every chip family at once.

    When the call breaks a rule that only some families have, those families are dropped. The call fails when
    none is left, so it passes only if one family accepts all of it.
    """

    def __init__(self, op: str, arguments: Arguments, families: Collection[Family], contents: bool) -> None:
        self.op, self.arguments, self._contents = op, arguments, contents
        self.has_read_contents = False
        self._families = list(families)
        self._ruled_out_by: dict[Family, str] = {}
        self._device: torch.device | None = None

    @property
    def check_contents(self) -> bool:
        """Whether to check the tensors' values. A rule must ask this before it lets a value decide."""
        self.has_read_contents = self._contents
        return self._contents

    def fail(self, argument: str, value: Any, reason: str) -> NoReturn:
        raise ContractError(self.op, argument, value, reason)

    def rule_out(self, argument: str, value: Any, reasons: Mapping[Family, str]) -> None:
        """Drop each family that has a reason to refuse `argument`."""
        refusing = {family: reasons[family] for family in self._families if family in reasons}
        if len(refusing) < len(self._families):
            self._families = [family for family in self._families if family not in refusing]
            self._ruled_out_by |= dict.fromkeys(refusing, f"{argument} ({value!r})")
            return
        if len(reasons) == len(Family) and len(set(reasons.values())) == 1:
            self.fail(argument, value, reasons[self._families[0]])
        parts = [f"on {family}, {reason}" for family, reason in refusing.items()]
        parts += [f"{family} is ruled out by {cause}" for family, cause in self._ruled_out_by.items()]
        self.fail(argument, value, "; ".join(parts))

    def stage(self, operator: "Operator", arguments: Arguments) -> None:
        """Check one stage of a chain of operators, which must all run on the same family."""
        stage = Rules(operator.name, operator.completed(arguments), self._families, self.check_contents)
        stage._ruled_out_by = self._ruled_out_by
        operator.contract(stage)
        self._families = stage._families

    def attribute(self, name: str, choices: Collection[Any], on_950: Collection[Any] | None = None) -> None:
        value = self.arguments[name]
        self._choose(name, value, value, "", choices, on_950)

    def dtype(
        self, name: str, choices: Collection[torch.dtype], on_950: Collection[torch.dtype] | None = None
    ) -> None:
        dtype = self.tensor(name).dtype
        self._choose(name, dtype, dtype, "dtype ", choices, on_950)

    def size(
        self, name: str, axis: int, what: str, choices: Collection[int], on_950: Collection[int] | None = None
    ) -> None:
        shape = self.shape_of(name)
        self._choose(name, shape, shape[axis], f"{what} ", choices, on_950)

    def rank(self, name: str, choices: Collection[int]) -> None:
        shape = self.shape_of(name)
        self._choose(name, shape, len(shape), "rank ", choices, None)

    def shape(self, name: str, expected: Sequence[int]) -> None:
        shape = self.shape_of(name)
        if shape != tuple(expected):
            self.fail(name, shape, f"expected shape {tuple(expected)}, got {shape}")

    def not_empty(self, name: str) -> None:
        shape = self.shape_of(name)
        if 0 in shape:
            self.fail(name, shape, f"expected no dimension of size 0, got shape {shape}")

    def present(self, name: str, why: str) -> None:
        if self.arguments[name] is None:
            self.fail(name, None, f"expected a tensor {why}, got None")

    def absent(self, name: str, why: str) -> None:
        if self.arguments[name] is not None:
            shape = self.shape_of(name)
            self.fail(name, shape, f"expected None {why}, got a tensor of shape {shape}")

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self.tensor(name).shape)

    def tensor(self, name: str) -> Tensor:
        """Return the argument, which must be a tensor on the same device as the first one seen."""
        value = self.arguments[name]
        if not isinstance(value, Tensor):
            shown = getattr(value, "shape", value)
            self.fail(name, shown, f"expected a torch.Tensor, got {type(value).__name__}")
        self._device = self._device or value.device
        if value.device != self._device:
            self.fail(name, value.device, f"expected a tensor on {self._device}, got one on {value.device}")
        return value

    def _choose(
        self,
        name: str,
        value: Any,
        actual: Any,
        what: str,
        choices: Collection[Any],
        on_950: Collection[Any] | None,
    ) -> None:
        if is_among(actual, choices) and (not on_950 or is_among(actual, on_950)):
            return
        allowed = {Family.A2_A3: choices, Family.ASCEND_950: on_950 or choices}
        reasons = {
            family: f"expected {what}{format_choices(options)}, got {actual!r}"
            for family, options in allowed.items()
            if not is_among(actual, options)
        }
        self.rule_out(name, value, reasons)


@dataclass(frozen=True, eq=False)
class Operator:
    """An operator's public name, its arguments and the rules that they must meet."""

    name: str
    required: tuple[str, ...]
    defaults: Arguments
    contract: Callable[[Rules], None]
    ignored: tuple[str, ...] = ()
    """Arguments that only the contract looks at. Kernels do not get them."""
    other_kernel_types: tuple[str, ...] = ()
    """More types in a profile that go to the operator's reader, which may say why one gives no case."""

    @property
    def kernel_type(self) -> str:
        """The type of the vendor's kernel in a profile."""
        return self.name.title().replace("_", "")

    def completed(self, arguments: Arguments) -> Arguments:
        """Return the arguments with the defaults filled in."""
        known = (*self.required, *self.defaults)
        for name, value in arguments.items():
            if name not in known:
                shown = getattr(value, "shape", value)
                raise ContractError(
                    self.name, name, shown, f"expected one of the arguments {format_choices(known)}"
                )
        return {**dict.fromkeys(self.required), **self.defaults, **arguments}

    def check(self, arguments: Arguments, soc: str | None = None, contents: bool = True) -> dict[str, Any]:
        """Raise `ContractError` on the first broken rule. Returns the arguments as kernels take them."""
        return self.for_kernel(self.passed_rules(arguments, soc, contents).arguments)

    def passed_rules(self, arguments: Arguments, soc: str | None, contents: bool) -> Rules:
        """Run the contract, and return the `Rules` that it used."""
        require_among(self.name, "check_contents", contents, (True, False))
        complete = self.completed(arguments)
        soc = soc_holding(complete[self.required[0]]) if soc is None else soc
        families = list(Family) if soc is None else [family_of(soc, self.name)]
        rules = Rules(self.name, complete, families, contents)
        self.contract(rules)
        return rules

    def for_kernel(self, complete: Arguments) -> dict[str, Any]:
        # A kernel need not name the arguments that are None or False.
        return {
            name: value
            for name, value in complete.items()
            if value is not None and value is not False and name not in self.ignored
        }


def soc_holding(tensor: object) -> str | None:
    """Return the name of the chip that a tensor is on, or None if it is not on an NPU."""
    if isinstance(tensor, Tensor) and tensor.device.type == "npu":
        return str(importlib.import_module("torch_npu").npu.get_device_name(tensor.device))
    return None
