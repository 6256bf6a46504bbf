"""Stopping an access outside a kernel's tensors. The interpreter would read or write any address."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor


class Bounds:
    """The memory of one launch's tensors. A view has the memory of its whole base."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        storages = {name: tensor.untyped_storage() for name, tensor in _tensors_in(arguments)}
        ranges = sorted((storage.data_ptr(), storage.nbytes(), name) for name, storage in storages.items())
        # The first range is empty, so that every address has a range that starts before it.
        starts, sizes_bytes, self._names = zip((0, 0, ""), *ranges, strict=True)
        self._starts = np.array(starts, np.uint64)
        self._ends = self._starts + np.array(sizes_bytes, np.uint64)
        self._is_known = True

    def checked(self, action: str, pointers_at: int, mask_at: int | None) -> Callable[..., Any]:
        """Return a replacement for a method of the interpreter, which has these arguments at these places."""

        def access(original: Callable[..., Any], builder: Any, *arguments: Any, **keywords: Any) -> Any:
            addresses = arguments[pointers_at].data
            if mask_at is not None:
                addresses = addresses[np.asarray(arguments[mask_at].data, bool)]
            if self._is_known and addresses.size:
                self._require_inside(action, addresses)
            return original(builder, *arguments, **keywords)

        return access

    def integer_to_pointer(self, original: Callable[..., Any], *arguments: Any) -> Any:
        """An address from a table may be that of a tensor which is not an argument."""
        self._is_known = False
        return original(*arguments)

    def _require_inside(self, action: str, addresses: np.ndarray) -> None:
        ranges = np.searchsorted(self._starts, addresses, side="right") - 1
        outside = addresses[addresses >= self._ends[ranges]]
        if outside.size:
            address = int(outside[0])
            distances = [
                (int(start) - address, f"before the start of {name}")
                if address < start
                else (address - int(end), f"past the end of {name}")
                for start, end, name in zip(self._starts, self._ends, self._names, strict=True)
                if name
            ]
            distance_bytes, where = min(distances)
            raise IndexError(f"{action} is out of bounds, at {distance_bytes:,} bytes {where}")


def _tensors_in(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, tuple):
            yield from _tensors_in({f"{name}[{index}]": item for index, item in enumerate(value)})
        elif hasattr(value, "base"):
            # A tensor descriptor, or the result of `triton.reinterpret`.
            yield from _tensors_in({name: value.base})
