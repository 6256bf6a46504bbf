"""What the Triton tilings share: the program count, and each backend's launch options."""

from dataclasses import dataclass, replace
from typing import Any

from typing_extensions import Self

from perfkit.core.tiling import knob
from perfkit.errors import Unavailable
from perfkit.kernels.triton.target import Target

# triton-ascend's limit on a grid.
PROGRAM_COUNTS = range(1, 65536)


def powers_of_two(least: int, most: int) -> tuple[int, ...]:
    return tuple(2**exponent for exponent in range(least.bit_length() - 1, most.bit_length()))


def padded(size: int) -> int:
    """Round up to a power of two, as Triton requires for every axis of a tile."""
    return 1 << (size - 1).bit_length()


@dataclass(frozen=True)
class SimdOptions:
    """`multibuffer` is only for an NPU, and `warps` is only for a GPU."""

    cores: int = knob(PROGRAM_COUNTS)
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
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, **unset)

    def options(self, target: Target) -> dict[str, Any]:
        # The default mode and warp count differ between triton-ascend releases, so both are always passed.
        if target.is_npu:
            return {"compile_mode": "simd", "num_warps": 4, "multibuffer": self.multibuffer}
        return {"num_warps": self.warps}


@dataclass(frozen=True)
class CubeOptions(SimdOptions):
    """`stages` is only for a GPU. It is the number of key tiles in the software pipeline."""

    stages: int = knob(range(1, 9))

    def options(self, target: Target) -> dict[str, Any]:
        return super().options(target) | ({} if target.is_npu else {"num_stages": self.stages})
