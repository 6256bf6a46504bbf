"""perfkit's errors, and the argument checks that all layers share."""

from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any


class ContractError(ValueError):
    """An argument breaks a rule. It has the function's name as `op`, and `argument`, `value` and `reason`."""

    def __init__(self, op: str, argument: str, value: Any, reason: str) -> None:
        super().__init__(op, argument, value, reason)
        self.op, self.argument, self.value, self.reason = op, argument, value, reason

    def __str__(self) -> str:
        return f"{self.op}: invalid {self.argument} ({self.value!r}): {self.reason}"


class Refused(ContractError):
    """A request fails for a reason that is not the value of one argument. The message is free text."""

    def __init__(self, op: str, reason: str) -> None:
        super().__init__(op, "", None, reason)
        self.args = op, reason

    def __str__(self) -> str:
        return f"{self.op}: {self.reason}"


class TooLarge(Refused):
    """The inputs would not fit in memory. A sweep skips the case."""


class Unavailable(ContractError):
    """A valid request that this device, chip or install cannot serve. A sweep skips it."""

    def __str__(self) -> str:
        return f"{self.op}: {self.argument} ({self.value!r}) is not available: {self.reason}"


class CaptureError(RuntimeError):
    """A profiler did not give the capture that was asked for. The message has the cause."""


class ToolchainError(RuntimeError):
    """Huawei's compiler is missing or could not run, so the kernel was not checked."""


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_real(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def is_among(value: Any, choices: Collection[Any]) -> bool:
    """Return whether `value` is one of `choices`. True and 1.0 do not count as 1."""
    if is_integer(value):
        return int(value) in choices and any(map(is_integer, choices))
    if isinstance(choices, range):
        return False
    same_type = (choice for choice in choices if isinstance(value, type(choice)) and not is_integer(choice))
    return any(value == choice for choice in same_type)


def as_list(items: Any) -> list[Any]:
    """Return an argument that is one value or several as a list."""
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]


def format_choices(choices: Collection[Any]) -> str:
    """Return choices as text for a message: `1 to 64`, or `8, 16 or 32`."""
    if isinstance(choices, range) and len(choices) > 2:
        span = f"{choices[0]} to {choices[-1]}"
        return span if choices.step == 1 else f"{span} in steps of {choices.step}"
    *first, last = map(repr, choices)
    return f"{', '.join(first)} or {last}" if first else last


def require_among(op: str, argument: str, value: Any, choices: Collection[Any]) -> None:
    if not is_among(value, choices):
        raise ContractError(op, argument, value, f"expected {format_choices(choices)}, got {value!r}")


def require_integer(op: str, argument: str, value: Any, least: int) -> int:
    if not is_integer(value) or value < least:
        raise ContractError(op, argument, value, f"expected an integer of at least {least}, got {value!r}")
    return int(value)


def require_real(op: str, argument: str, value: Any, least: float) -> float:
    if not (is_real(value) and value >= least):
        raise ContractError(op, argument, value, f"expected a number of at least {least}, got {value!r}")
    return float(value)
