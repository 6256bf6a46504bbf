"""The chip that a Triton kernel is tiled for, and the launch itself."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from perfkit.chips import Family, family_of
from perfkit.errors import Unavailable

TRITON_DEVICES = ("cuda", "npu")
# A GPU hides memory latency by keeping several programs on each multiprocessor.
VECTOR_PROGRAMS_PER_SM = 8
INSTALL_TRITON = {
    "cuda": "pip install triton",
    "npu": "pip uninstall triton, then install the triton-ascend release that matches your CANN",
}


class Step(NamedTuple):
    """One launch of a Triton function. `kernel` is its full name, so only a run imports Triton."""

    kernel: str
    programs: int
    options: dict[str, Any]
    arguments: dict[str, Any]

    def function(self) -> Any:
        module, _, name = self.kernel.rpartition(".")
        return getattr(importlib.import_module(module), name)


@dataclass(frozen=True)
class Target:
    """What tiling depends on, and what becomes of a step: it runs, or the compile check records it."""

    name: str
    family: Family | None
    """None for a GPU, which counts as having one cube core for each multiprocessor."""
    cube_cores: int
    vector_cores: int
    run: Callable[[Step], Any]
    shared_bytes: int = 0
    has_fp8: bool = False
    """triton-ascend 3.2.0 and GPUs before sm_89 lack the dtype, and the kernels then decode its bytes."""

    @property
    def is_npu(self) -> bool:
        return self.family is not None

    def vector_programs(self, cube_programs: int) -> int:
        """The programs that fill the vector cores which come with so many cube cores."""
        return min(self.vector_cores, cube_programs * self.vector_cores // self.cube_cores)

    @classmethod
    def of_gpu(cls, properties: Any, run: Callable[[Step], Any]) -> "Target":
        count, shared_bytes = properties.multi_processor_count, properties.shared_memory_per_block_optin
        has_fp8 = (properties.major, properties.minor) >= (8, 9)
        return cls(properties.name, None, count, VECTOR_PROGRAMS_PER_SM * count, run, shared_bytes, has_fp8)


_AIMED_AT: ContextVar[Target | None] = ContextVar("target", default=None)


@contextmanager
def aiming_at(target: Target) -> Iterator[None]:
    """Tile and launch for this target, whatever device the tensors are on."""
    token = _AIMED_AT.set(target)
    try:
        yield
    finally:
        _AIMED_AT.reset(token)


def target_of(tensor: torch.Tensor) -> Target:
    return _AIMED_AT.get() or _attached(tensor.device.type, tensor.device.index)


def why_no_triton(device_kind: str) -> str:
    """Both distributions install as `triton`, so only a backend tells them apart."""
    backend = "ascend" if device_kind == "npu" else "nvidia"
    try:
        importlib.import_module(f"triton.backends.{backend}")
    except ImportError as error:
        return f"Triton's {backend} backend does not load ({error})"
    return ""


@cache
def _attached(kind: str, index: int) -> Target:
    if reason := why_no_triton(kind):
        raise Unavailable("Triton kernel", "device", f"{kind}:{index}", f"{reason}: {INSTALL_TRITON[kind]}")
    backend = getattr(torch, kind)
    properties, run = backend.get_device_properties(index), partial(_launch, backend, index)
    if kind == "cuda":
        return Target.of_gpu(properties, run)
    name = properties.name
    return Target(name, family_of(name), properties.cube_core_num, properties.vector_core_num, run)


def _launch(backend: Any, index: int, step: Step) -> None:
    # Triton launches on the current device, wherever the tensors are.
    with backend.device(index):
        step.function()[(step.programs,)](**step.arguments, **step.options)
