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
# Older releases spill the kernels' registers to memory, so their times would mislead.
MIN_CUDA_TRITON = (3, 5)
INSTALL_TRITON = {
    "cuda": "pip install 'triton>=3.5', which torch 2.9 and later come with",
    "npu": "pip uninstall triton, then install the triton-ascend release that matches your CANN",
}


class Step(NamedTuple):
    """One launch of a Triton function. `kernel` is its full name, so Triton is imported only to run it."""

    kernel: str
    programs: int
    options: dict[str, Any]
    arguments: dict[str, Any]

    def function(self) -> Any:
        module, _, name = self.kernel.rpartition(".")
        return getattr(importlib.import_module(module), name)


@dataclass(frozen=True)
class Target:
    """The device properties that tiling depends on. `run` launches a step, or records it for a check."""

    name: str
    family: Family | None
    """None for a GPU, which counts as having one cube core for each multiprocessor."""
    cube_cores: int
    vector_cores: int
    run: Callable[[Step], Any]
    shared_bytes: int = 0
    has_fp8: bool = False
    """A2, A3, triton-ascend 3.2.0 and GPUs before sm_89 have no fp8. The kernels then decode its bytes."""

    @property
    def is_npu(self) -> bool:
        return self.family is not None

    def vector_programs(self, cube_programs: int) -> int:
        """Return how many programs fill the vector cores that belong to `cube_programs` cube cores."""
        return min(self.vector_cores, cube_programs * self.vector_cores // self.cube_cores)

    @classmethod
    def of_gpu(cls, properties: Any, run: Callable[[Step], Any]) -> "Target":
        sms = properties.multi_processor_count
        shared_bytes = properties.shared_memory_per_block_optin
        has_fp8 = (properties.major, properties.minor) >= (8, 9)
        return cls(properties.name, None, sms, VECTOR_PROGRAMS_PER_SM * sms, run, shared_bytes, has_fp8)


_TARGET_OVERRIDE: ContextVar[Target | None] = ContextVar("target", default=None)


@contextmanager
def aiming_at(target: Target) -> Iterator[None]:
    """Tile and launch for this target, whatever device the tensors are on."""
    token = _TARGET_OVERRIDE.set(target)
    try:
        yield
    finally:
        _TARGET_OVERRIDE.reset(token)


def target_of(tensor: torch.Tensor) -> Target:
    return _TARGET_OVERRIDE.get() or _device_target(tensor.device.type, tensor.device.index)


def why_no_triton(device_kind: str) -> str:
    """Return why Triton cannot run on this kind of device, or "" if it can."""
    # Triton and triton-ascend both install as `triton`, so only the backend shows which is installed.
    backend = "ascend" if device_kind == "npu" else "nvidia"
    try:
        importlib.import_module(f"triton.backends.{backend}")
    except ImportError as error:
        return f"Triton's {backend} backend cannot be imported ({error})"
    if device_kind == "cuda":
        version = importlib.import_module("triton").__version__
        if tuple(map(int, version.split(".")[:2])) < MIN_CUDA_TRITON:
            return f"Triton {version} is too old for a GPU: it spills the kernels' registers to memory"
    return ""


@cache
def _device_target(kind: str, index: int) -> Target:
    if reason := why_no_triton(kind):
        reason += f". To fix it: {INSTALL_TRITON[kind]}"
        raise Unavailable("Triton kernel", "device", f"{kind}:{index}", reason)
    backend = getattr(torch, kind)
    properties = backend.get_device_properties(index)
    run = partial(_launch, backend, index)
    if kind == "cuda":
        return Target.of_gpu(properties, run)
    family, cores = family_of(properties.name), (properties.cube_core_num, properties.vector_core_num)
    has_fp8 = family == Family.ASCEND_950 and _ascend_backend_has_fp8()
    return Target(properties.name, family, *cores, run, has_fp8=has_fp8)


def _ascend_backend_has_fp8() -> bool:
    try:
        options = importlib.import_module("triton.backends.ascend.compiler").NPUOptions
    except (ImportError, AttributeError):
        # Decoding the bytes works with every release.
        return False
    return "fp8e4nv" in getattr(options, "supported_fp8_dtypes", ())


def _launch(backend: Any, index: int, step: Step) -> None:
    # Triton launches on the current device, wherever the tensors are.
    with backend.device(index):
        step.function()[(step.programs,)](**step.arguments, **step.options)
