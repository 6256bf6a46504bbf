"""The result check of an operator that has only a reference function."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from perfkit.core.checker import Checker, Mismatch, Output
from perfkit.core.default_limits import Expected, Tolerance, compare_output
from perfkit.core.drawing import is_unwritten
from perfkit.core.rules import Arguments
from perfkit.core.tensors import (
    checksum,
    copied,
    map_tensors,
    moved_bytes,
    path_name,
    shares_memory,
    span,
    tensors_in,
    walk,
    write_count,
)
from perfkit.errors import Refused


class ReferenceChecker(Checker):
    """Compares every value with what `reference` gives on the CPU, and with the inputs that it updates."""

    def __init__(
        self,
        op: str,
        reference: Callable[..., Any],
        inputs: Arguments,
        rtol: Tolerance = None,
        atol: Tolerance = None,
    ) -> None:
        self._reference, self._inputs = reference, inputs
        arguments = copied(inputs, "cpu")
        tensors = tensors_in(arguments)
        self._unwritten = [path for path, tensor in tensors.items() if is_unwritten(tensor)]
        before = {path: _state_of(tensor) for path, tensor in tensors.items()}
        returned = _call_reference(op, reference, arguments)
        self.updated = [path for path, tensor in tensors.items() if before[path] != _state_of(tensor)]
        self.scratch = [path for path in self._unwritten if path not in self.updated]
        updated = [tensors[path] for path in self.updated]
        if not (returned or updated):
            raise Refused(
                op, "the reference returns no tensor and updates no input, so nothing can be checked"
            )

        self._paths = list(returned)
        self.outputs = [
            Output(f"output {path_name(path)}" if path else "the output", tuple(tensor.shape), tensor.dtype)
            for path, tensor in returned.items()
        ]
        self._may_return_none = all(any(tensor is other for other in updated) for tensor in returned.values())
        self._may_be_view = [_is_view(tensor, tensors.values()) for tensor in returned.values()]
        self._written_bytes = moved_bytes([list(returned.values()), updated])

        names = [output.name for output in self.outputs]
        names += [f"the updated {path_name(path)}" for path in self.updated]
        # A copy, since the reference may write its next result into the same buffer.
        values = [tensor.detach().to("cpu", copy=True) for tensor in (*returned.values(), *updated)]
        rtols, atols = _for_each(names, op, "rtol", rtol), _for_each(names, op, "atol", atol)
        self._expected = list(map(Expected, names, values, rtols, atols))

    def moved_bytes(self, inputs: Arguments) -> int:
        read = [tensor for path, tensor in tensors_in(inputs).items() if path not in self._unwritten]
        return moved_bytes(read) + self._written_bytes

    def require_new_memory(self, tensors: Sequence[Tensor], inputs: Arguments) -> None:
        writable = (*self.updated, *self.scratch)
        read_only = [tensor for path, tensor in tensors_in(inputs).items() if path not in writable]
        for output, tensor, may_be_view in zip(self.outputs, tensors, self._may_be_view, strict=False):
            if not may_be_view and _is_view(tensor, read_only):
                raise Mismatch(f"{output.name} is a view, and the reference writes its values to new memory")

    def tensors_of(self, result: Any) -> list[Tensor]:
        if not self.outputs or (result is None and self._may_return_none):
            return []
        if self._paths == [()] and isinstance(result, Tensor):
            return super().tensors_of(result)
        items = dict(walk(result))
        if set(self._paths) <= items.keys() and len(tensors_in(result)) <= len(self._paths):
            return super().tensors_of([items[path] for path in self._paths])
        if isinstance(result, Mapping):
            names = ", ".join(output.name for output in self.outputs)
            raise Mismatch(f"expected {names}, got a dict with the keys {list(result)}")
        return super().tensors_of(result)

    def compare(self, tensors: Sequence[Tensor]) -> float:
        # A kernel that works in place may have returned nothing.
        first = len(self._expected) - len(tensors)
        return max(
            compare_output(tensor.cpu(), self._expected[number], self.tolerance, partial(self._exact, number))
            for number, tensor in enumerate(tensors, first)
        )

    def _exact(self, number: int) -> Tensor | None:
        return self._in_float64[number] if len(self._in_float64) == len(self._expected) else None

    @cached_property
    def _in_float64(self) -> list[Tensor]:
        """The reference's outputs for float64 inputs, or none if it does not take them."""
        arguments = map_tensors(_widest_dtype, copied(self._inputs, "cpu"))
        try:
            returned = tensors_in(self._reference(**arguments))
        except Exception:
            return []
        outputs = list(returned.values()) if self.outputs else []
        return [tensor.detach().to("cpu", copy=True) for tensor in (*outputs, *self.updated_in(arguments))]


def _call_reference(op: str, reference: Callable[..., Any], arguments: Arguments) -> dict[Any, Tensor]:
    """Return the tensors in the reference's result, by their paths."""
    try:
        result = reference(**arguments)
    except Exception as error:
        raise RuntimeError(
            f"the reference of {op} raised {type(error).__name__} on the CPU: {error}"
        ) from error
    for _, item in walk(result):
        if not isinstance(item, Tensor | Mapping | list | tuple | None):
            raise Refused(op, f"the reference must return tensors, and it returned a {type(item).__name__}")
    return tensors_in(result)


def _for_each(names: Sequence[str], op: str, argument: str, given: Tolerance) -> list[float | None]:
    if not isinstance(given, Sequence):
        return [given] * len(names)
    if len(given) != len(names):
        raise Refused(
            op, f"{argument} has {len(given)} values, and needs one for each of: {', '.join(names)}"
        )
    return list(given)


def _is_view(tensor: Tensor, inputs: Iterable[Tensor]) -> bool:
    """Return whether a tensor is expanded, or is part of an input."""
    return span(tensor).numel() < tensor.numel() or any(shares_memory(tensor, other) for other in inputs)


def _state_of(tensor: Tensor) -> tuple[int, int]:
    """Return torch's count of writes, and a checksum, which also shows a write through a raw pointer."""
    return write_count(tensor), checksum(tensor)


def _widest_dtype(tensor: Tensor) -> Tensor:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    dtype = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)
