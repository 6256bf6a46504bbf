"""What the Triton tilings share: the program count, and each backend's own launch options."""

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
    """The next power of two, which every axis of a Triton tile must be."""
    return 1 << (size - 1).bit_length()


@dataclass(frozen=True)
class SimdOptions:
    """An NPU has `multibuffer`, and a GPU `warps`. Each refuses the other's."""

    cores: int = knob(PROGRAM_COUNTS)
    multibuffer: bool = knob((False, True))
    warps: int = knob(powers_of_two(1, 32))

    def filled(self, op: str, target: Target, on_npu: dict[str, Any], on_gpu: dict[str, Any]) -> Self:
        """With this target's defaults for the unset fields. A field that has none there is refused."""
        defaults = on_npu if target.is_npu else on_gpu
        for name in (on_npu | on_gpu).keys() - defaults.keys():
            if (value := getattr(self, name)) is not None:
                reason = f"{target.name} cannot honour it: it is for {'CUDA' if target.is_npu else 'an NPU'}"
                raise Unavailable(op, name, value, reason)
        return replace(
            self, **{name: value for name, value in defaults.items() if getattr(self, name) is None}
        )

    def options(self, target: Target) -> dict[str, Any]:
        # The default mode and warp count differ between triton-ascend releases, so both are always passed.
        if target.is_npu:
            return {"compile_mode": "simd", "num_warps": 4, "multibuffer": self.multibuffer}
        return {"num_warps": self.warps}


@dataclass(frozen=True)
class CubeOptions(SimdOptions):
    """On a GPU, `stages` tiles of keys are in flight at once."""

    stages: int = knob(range(1, 9))

    def options(self, target: Target) -> dict[str, Any]:
        return super().options(target) | ({} if target.is_npu else {"num_stages": self.stages})
