"""What the Triton tilings share: the program count, and each backend's launch options."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any, ClassVar

from typing_extensions import Self

from perfkit.core.tiling import knob
from perfkit.errors import ContractError, Unavailable
from perfkit.kernels.triton.target import Target

# triton-ascend's limit on a grid.
PROGRAM_COUNTS = range(1, 65536)


def powers_of_two(least: int, most: int) -> tuple[int, ...]:
    return tuple(2**exponent for exponent in range(least.bit_length() - 1, most.bit_length()))


def padded(size: int) -> int:
    """Round up to a power of two, as Triton requires for every axis of a tile."""
    return 1 << (size - 1).bit_length()


@cache
def backend_options(device_kind: str) -> tuple[str, ...]:
    """Return the names of the launch options that the installed backend has. With no backend it is empty."""
    backend, class_name = ("ascend", "NPUOptions") if device_kind == "npu" else ("nvidia", "CUDAOptions")
    try:
        compiler = importlib.import_module(f"triton.backends.{backend}.compiler")
    except ImportError:
        return ()
    return tuple(sorted(option.name for option in fields(getattr(compiler, class_name))))


@dataclass(frozen=True)
class TritonTiling:
    """`options` go to the backend as they are, in each launch."""

    cores: int = knob(PROGRAM_COUNTS)
    options: Mapping[str, Any] | None = field(default=None, hash=False)

    searched_options: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """The options that `pk.tune` tries on an NPU, with their values."""

    def check_options(self, op: str, target: Target, set_by: Mapping[str, str]) -> None:
        """Refuse an option that the backend lacks, or one in `set_by`, which gives the field that sets it."""
        if not isinstance(self.options, Mapping | None):
            raise ContractError(op, "options", self.options, "expected a dict, such as {'unit_flag': True}")
        for name in self.options or ():
            if name in set_by:
                reason = f"expected the field {set_by[name]} instead, which sets this option"
                raise ContractError(op, "options", name, reason)
            # With no backend, nothing is launched. The compile check and the interpreter check the names.
            known = backend_options("npu" if target.is_npu else "cuda")
            if known and name not in known:
                reason = f"Triton's backend for {target.name} has no such option. It has {', '.join(known)}"
                raise Unavailable(op, "options", name, reason)


@dataclass(frozen=True)
class SimdOptions(TritonTiling):
    """`multibuffer` is only for an NPU, and `warps` is only for a GPU."""

    multibuffer: bool = knob((False, True))
    warps: int = knob(powers_of_two(1, 32))

    def filled(self, op: str, target: Target, on_npu: dict[str, Any], on_gpu: dict[str, Any]) -> Self:
        """Set the unset fields to this target's defaults. Refuse a field that the target does not have."""
        defaults = on_npu if target.is_npu else on_gpu
        for name in (on_npu | on_gpu).keys() - defaults.keys():
            if (value := getattr(self, name)) is not None:
                other_kind = "CUDA" if target.is_npu else "an NPU"
                reason = f"it is only for {other_kind}, and this device is {target.name}"
                raise Unavailable(op, name, value, reason)
        set_by = {"num_warps": "warps", "num_stages": "stages"}
        if target.is_npu:
            set_by = {"multibuffer": "multibuffer", "num_stages": "multibuffer"}
        self.check_options(op, target, {option: name for option, name in set_by.items() if name in defaults})
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, **unset)

    def launch_options(self, target: Target) -> dict[str, Any]:
        if not target.is_npu:
            return {"num_warps": self.warps, **(self.options or {})}
        # The defaults differ between triton-ascend releases, so all of these are always passed. In the
        # releases for the 950, one stage turns multi-buffering off, whatever `multibuffer` says.
        buffering = {"multibuffer": self.multibuffer, "num_stages": 2 if self.multibuffer else 1}
        return {"compile_mode": "simd", "num_warps": 4, **buffering, **(self.options or {})}


@dataclass(frozen=True)
class CubeOptions(SimdOptions):
    """`stages` is only for a GPU. It is the number of key tiles in the software pipeline."""

    stages: int = knob(range(1, 9))

    # What triton-ascend's own tuner searches for a kernel that uses both cube and vector cores.
    searched_options: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "unit_flag": (False, True),
        "set_workspace_multibuffer": (2, 4),
        "tile_mix_vector_loop": (2, 4, 8),
        "tile_mix_cube_loop": (2, 4, 8),
        "enable_hivm_auto_cv_balance": (False, True),
        "enable_ubuf_saving": (False, True),
        "limit_auto_multi_buffer_only_for_local_buffer": (False, True),
        "limit_auto_multi_buffer_of_local_buffer": ("no-limit", "no-l0c"),
    }

    def launch_options(self, target: Target) -> dict[str, Any]:
        return super().launch_options(target) | ({} if target.is_npu else {"num_stages": self.stages})
