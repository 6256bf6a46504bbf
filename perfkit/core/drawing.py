"""How a user's function makes inputs: its seeds, its empty tensors, and its second set of values."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from perfkit.core.tensors import bytes_of

# In every dtype this is a finite number that is not 0.
_JUNK_BYTE = 0x47
_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator, NumPy's and Python's, and give them their state back afterwards."""
    with _ONE_AT_A_TIME:
        states = torch.get_rng_state(), np.random.get_state(), random.getstate()  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        random.seed(seed)
        try:
            yield
        finally:
            torch.set_rng_state(states[0])
            np.random.set_state(states[1])  # noqa: NPY002
            random.setstate(states[2])


class JunkInEmptyTensors(TorchFunctionMode):
    """Fills what `torch.empty` returns. New memory is often zero, and would hide a kernel that adds to it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        is_empty = func in (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty)
        if is_empty and result.dtype != torch.bool:
            bytes_of(result).fill_(_JUNK_BYTE)
        return result


def is_unwritten(tensor: Tensor) -> bool:
    """Return whether a tensor came from `torch.empty`, and has not been given values."""
    memory = bytes_of(tensor.resolve_conj().resolve_neg())
    return len(memory) > 0 and bool(memory[0] == _JUNK_BYTE) and bool((memory == _JUNK_BYTE).all())


class UnevenNoise(TorchFunctionMode):
    """Gives each row of `torch.randn` its own scale and mean, and makes the values grow along the row.

    Plain noise is normalised already, so it would hide a mistake in a norm. Changing the noise, and not the
    finished inputs, keeps true whatever the user's function ensures, such as symmetry or a sum of 1.
    """

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.randn, torch.randn_like) and result.dim() > 0 and result.is_cpu:
            row_shape = (*result.shape[:-1], 1)
            # No scale is near 1, and none is large enough to overflow float16.
            scales = self._chosen([0.25, 0.5, 1.5, 2.0], row_shape)
            means = self._chosen([-0.25, 0.25], row_shape)
            result.detach().add_(means).mul_(scales).mul_(torch.linspace(0.5, 1.25, result.shape[-1]))
        return result

    def _chosen(self, values: list[float], shape: tuple[int, ...]) -> Tensor:
        return torch.tensor(values)[torch.randint(len(values), shape, generator=self._generator)]
