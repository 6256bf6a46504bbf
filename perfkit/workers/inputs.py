"""The tensors that variants are called with: writing a set of values into them, and finding changes."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.core.tensors import Path, bytes_of, path_name, same_view, tensors_in, walk, write_count

_BLOCK_BYTES = 2**20


class InputMemory:
    """Writes to the arguments' memory directly, as another kernel would.

    Addresses and `_version` counters stay as they are, so a cache that is keyed on them goes stale.
    """

    def __init__(
        self, arguments: dict[str, Any], outputs: Collection[str], updated: Collection[Path] = ()
    ) -> None:
        self._containers = [
            (path, value, value.copy())
            for path, value in walk(arguments)
            if path and isinstance(value, dict | list)
        ]
        self._tensors = tensors_in(arguments)
        # `.data` shares the memory, but has its own shape and version counter.
        self._views = {path: tensor.data for path, tensor in self._tensors.items()}
        self._updated = {path: bytes_of(self._views[path]) for path in updated}
        self._bytes: dict[Path, Tensor] = {}
        for path, view in self._views.items():
            is_repeat = any(same_view(view, self._views[earlier]) for earlier in (*self._bytes, *updated))
            if path[0] not in outputs and path not in updated and not is_repeat:
                self._bytes[path] = bytes_of(view)
        self._output_views = [self._views[name,] for name in outputs]
        self._versions = self._read_versions()
        self.nbytes = sum(memory.nbytes for memory in self._bytes.values())

    def values_in(self, arguments: Arguments) -> dict[Path, Tensor]:
        """Return the bytes of another set of arguments, as `write` and `repair` take them."""
        tensors = tensors_in(arguments)
        return {path: bytes_of(tensors[path]) for path in (*self._bytes, *self._updated)}

    def write(self, values: Mapping[Path, Tensor]) -> None:
        for path, memory in self._bytes.items():
            memory.copy_(values[path])

    def reset_updated(self, values: Mapping[Path, Tensor]) -> None:
        """Restore the inputs that each call updates in place."""
        for path, memory in self._updated.items():
            if memory.is_cpu:
                # torch's own copy would leave its threads spinning during the next timed call.
                np.copyto(memory.numpy(), values[path].numpy())
            else:
                memory.copy_(values[path])

    def updated_values(self) -> dict[Path, Tensor]:
        """Return a copy of the inputs that each call updates, as `reset_updated` takes them."""
        return {path: memory.clone() for path, memory in self._updated.items()}

    def overwrite_outputs(self, use_threads: bool = False) -> None:
        for view in self._output_views:
            fill_with_garbage(view, use_threads)

    def were_touched(self) -> bool:
        """Return whether torch has written to an input since `repair`. A raw pointer leaves no such trace."""
        return self._read_versions() != self._versions

    def repair(self, values: Mapping[Path, Tensor]) -> list[str]:
        """Restore whatever differs from `values` or has been reshaped, and return its names."""
        changed = []
        for path, container, original in self._containers:
            if _identities(container) != _identities(original):
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(original)
                changed.append(path)
        for path, tensor in self._tensors.items():
            if not same_view(tensor, self._views[path]):
                tensor.data = self._views[path]
                changed.append(path)
        for path, memory in self._bytes.items():
            if not same_bytes(memory.cpu(), values[path]):
                memory.copy_(values[path])
                changed.append(path)
        self._versions = self._read_versions()
        return [path_name(path) for path in dict.fromkeys(changed)]

    def _read_versions(self) -> list[int]:
        return [write_count(self._tensors[path]) for path in self._bytes]


def same_bytes(first: Tensor, second: Tensor) -> bool:
    """Compare two flat byte tensors of one length. On the CPU, it wakes no thread and allocates little."""
    if not first.is_cpu:
        return torch.equal(first, second)
    left, right = first.numpy(), second.numpy()
    whole = len(left) // 8 * 8
    if not np.array_equal(left[whole:], right[whole:]):
        return False
    left, right = left[:whole].view(np.int64), right[:whole].view(np.int64)
    step = _BLOCK_BYTES // 8
    return all(
        np.array_equal(left[start : start + step], right[start : start + step])
        for start in range(0, len(left), step)
    )


def fill_with_garbage(tensor: Tensor, use_threads: bool = False) -> None:
    """Fill a tensor with NaN, or with an integer that is neither a position nor -1."""
    byte = 0xFF if tensor.is_floating_point() or tensor.is_complex() else 0xFE
    if tensor.is_cpu and not use_threads:
        # torch's own fill would leave its threads spinning during the next timed call.
        bytes_of(tensor).numpy().fill(byte)
    else:
        bytes_of(tensor).fill_(byte)


def _identities(container: dict[Any, Any] | list[Any]) -> list[tuple[Any, int]]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    return [(key, id(item)) for key, item in items]
