"""Remembering the results that have passed, so that a repeat costs one pass over it."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from perfkit.core.checker import Checker
from perfkit.core.tensors import bytes_of, checksum
from perfkit.workers.inputs import same_bytes

# Copying a result to the host is slow, so an accelerator keeps copies of repeated results, within limits.
MOST_COPIES, MOST_COPIED_BYTES = 8, 2**29
_PART_BYTES = 2**24


class PassedResults:
    """Judges results for one set of inputs, and skips only those whose bits have passed before."""

    def __init__(self, checker: Checker) -> None:
        self.checker, self._revision = checker, checker.revision
        self._errors: dict[tuple[object, ...], float] = {}
        self._copies: list[tuple[list[Tensor], float]] = []
        self.judged = 0
        """How many results were new, and went to the checker."""

    def error_of(self, tensors: list[Tensor], keep_copy: bool = False) -> float:
        """Return the largest scaled error in a call's outputs. Raises `Mismatch` if they are wrong."""
        self._forget_if_stricter()
        for copies, error in self._copies:
            if all(map(_same_bits, tensors, copies)):
                return error
        # The limit may depend on the device.
        key = tuple((tensor.device, *_checksums(tensor)) for tensor in tensors)
        if key not in self._errors:
            self.judged += 1
            error = self.checker.compare(tensors)
            self._forget_if_stricter()
            self._errors[key] = error
        elif keep_copy and self._has_room_for(tensors):
            self._copies.append(([_packed(tensor).clone() for tensor in tensors], self._errors[key]))
        return self._errors[key]

    def _has_room_for(self, tensors: list[Tensor]) -> bool:
        count = len(self._copies) + 1
        return count <= MOST_COPIES and count * sum(tensor.nbytes for tensor in tensors) <= MOST_COPIED_BYTES

    def _forget_if_stricter(self) -> None:
        if self._revision != self.checker.revision:
            self._revision = self.checker.revision
            self._errors.clear()
            self._copies.clear()


def _checksums(tensor: Tensor) -> list[int]:
    """One for each part of a large tensor, so that all cores can work on it."""
    if tensor.nbytes <= _PART_BYTES:
        return [checksum(tensor)]
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return list(threads.map(checksum, bytes_of(_packed(tensor)).cpu().split(_PART_BYTES)))


def _packed(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous()


def _same_bits(tensor: Tensor, copy: Tensor) -> bool:
    return tensor.device == copy.device and same_bytes(bytes_of(_packed(tensor)), bytes_of(copy))
