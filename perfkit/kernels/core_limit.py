"""Running the vendor's operator on fewer cores, under torch_npu's limit on a stream."""

import importlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from perfkit.chips import Family, family_of
from perfkit.core.case import Case
from perfkit.core.registry import kernel_for
from perfkit.core.rules import Arguments
from perfkit.core.tensors import tensors_in
from perfkit.core.tiling import OuterTiling, knob
from perfkit.core.variant import Variant
from perfkit.errors import ContractError, Unavailable, format_choices, is_real

VECTOR_CORES_PER_CUBE = 2
_PRIVATE_FORMATS = "ALLOW_INTERNAL_FORMAT"
# torch_npu does not allow two threads to set one stream's limit.
_setting_a_limit = threading.RLock()


@dataclass(frozen=True)
class CoreLimit(OuterTiling):
    """`cores` counts cube cores, as in the operator's plan. Each comes with its two vector cores."""

    cores: int = knob(range(1, 2**15))
    core_kind: ClassVar[str] = "cube"

    @classmethod
    def group_size(cls, arguments: Arguments, family: Family) -> int:
        """Return how many cores the kernel uses together. A limit must be a multiple of it."""
        return 1

    @classmethod
    def valid_counts(cls, arguments: Arguments, chip_name: str, cube_cores: int, vector_cores: int) -> range:
        step = cls.group_size(arguments, family_of(chip_name))
        return range(step, (cube_cores if cls.core_kind == "cube" else vector_cores) + 1, step)

    @property
    def counts(self) -> dict[str, int]:
        """The keywords of `set_stream_limit`."""
        if self.core_kind == "vector":
            return {"vector_num": self.cores}
        # An indexer sizes its workspace by the cube count, and its launch by both. Given only the cube count,
        # it launches more blocks than its workspace has room for.
        return {"cube_num": self.cores, "vector_num": VECTOR_CORES_PER_CUBE * self.cores}

    def around(self, function: Callable[..., Any], op: str, arguments: Arguments) -> Callable[..., Any]:
        torch_npu = importlib.import_module("torch_npu")
        if not hasattr(torch_npu.npu, "set_stream_limit"):
            reason = (
                f"torch_npu {torch_npu.__version__} has no set_stream_limit; 2.7.1.post2 and 2.9.0 have it"
            )
            raise Unavailable(op, "cores", self.cores, reason)
        device = next(iter(tensors_in(arguments).values())).device
        chip = torch_npu.npu.get_device_properties(device)
        valid = self.valid_counts(arguments, chip.name, chip.cube_core_num, chip.vector_core_num)
        if self.cores not in valid:
            reason = f"expected {format_choices(valid)}, in {self.core_kind} cores of {chip.name}"
            raise ContractError(op, "cores", self.cores, reason)

        def limited(**inputs: Any) -> Any:
            with _setting_a_limit, _without_private_formats(), _stream_limit(device, self.counts):
                return function(**inputs)

        return limited

    def why_exceeded(self, kernels: Iterable[Mapping[Any, Any]]) -> str:
        """Return how these captured kernels show that the limit had no effect, or empty text."""
        for kernel in filter(has_block_count, kernels):
            is_on_vector_cores = re.search("VECTOR|AIV", str(kernel["core"]))
            most = self.counts["vector_num"] if is_on_vector_cores else self.cores
            if kernel["block_dim"] > most:
                return (
                    f"the core limit did not take effect: {kernel['name']} ran {kernel['block_dim']:.0f} "
                    f"blocks, and cores={self.cores} allows {most}"
                )
        return ""


@dataclass(frozen=True)
class VectorCoreLimit(CoreLimit):
    """For an operator that uses no cube core. `cores` counts vector cores."""

    core_kind = "vector"


def core_limit_of(case: Case, variant: Variant, device_kind: str) -> CoreLimit | None:
    """Return the limit that a variant runs under, or None."""
    if not variant.tiling or device_kind != "npu":
        return None
    kernel = kernel_for(case, variant, device_kind, case.op)
    is_limit = kernel.tiling and issubclass(kernel.tiling, CoreLimit)
    return kernel.checked_tiling(variant, case.op) if is_limit else None


def has_block_count(kernel: Mapping[Any, Any]) -> bool:
    return is_real(kernel["block_dim"]) and kernel["block_dim"] > 0


@contextmanager
def _stream_limit(device: torch.device, counts: Mapping[str, int]) -> Iterator[None]:
    npu = importlib.import_module("torch_npu").npu
    with npu.device(device):
        # It is read for each call, because a graph is captured on a stream of its own.
        stream = npu.current_stream()
        before = npu.get_stream_limit(stream)
        try:
            npu.set_stream_limit(stream, **counts)
            yield
        finally:
            # This first waits for torch_npu's task queue, so the call has been tiled under the limit.
            npu.reset_stream_limit(stream)
            # A stream that had no limit must not get one, since that would outrank a later device limit.
            if npu.get_stream_limit(stream) != before:
                npu.set_stream_limit(stream, before["cube_core_num"], before["vector_core_num"])


@contextmanager
def _without_private_formats() -> Iterator[None]:
    """torch_npu's manual requires this under a limit. `npu.config` can set the option, but cannot read it."""
    options = importlib.import_module("torch_npu")._C
    before = options._npu_getOption(_PRIVATE_FORMATS) or b""
    options._npu_setOption({_PRIVATE_FORMATS: "disable"})
    try:
        yield
    finally:
        options._npu_setOption({_PRIVATE_FORMATS: before.decode()})
