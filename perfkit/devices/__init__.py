"""Where a variant runs: `cpu`, `cuda` or `npu`."""

import importlib
import re
from functools import cache
from pathlib import Path

import torch

from perfkit.devices.accelerator import Accelerator
from perfkit.devices.base import Device
from perfkit.devices.cpu import Cpu
from perfkit.devices.npu import Npu
from perfkit.errors import ContractError

__all__ = ["Device", "find_device", "has_npu"]

_DEVICE_NODES = Path("/dev")


def find_device(device: str | torch.device | None = None, op: str = "sweep") -> Device:
    """Unnamed, the order of preference is NPU, CUDA, CPU. An NPU that will not load is never passed over."""
    name = _best_kind() if device is None else str(device)
    match = re.fullmatch(r"(cpu|cuda|npu)(?::(\d+))?", name.lower())
    if not match:
        reason = f"expected 'cpu', 'cuda' or 'npu', with an optional index as in 'npu:0', got {name!r}"
        raise ContractError(op, "device", device, reason)
    kind, index = match[1], int(match[2] or 0)
    if kind == "npu":
        try:
            importlib.import_module("torch_npu")
        except (ImportError, OSError, RuntimeError) as error:
            reason = (
                f"the NPU needs torch_npu, which failed to load ({error}). "
                "Install it and source CANN's set_env.sh, or pass device='cpu'"
            )
            raise ContractError(op, "device", name, reason) from error
    count = getattr(torch, kind).device_count()
    if index >= count:
        raise ContractError(
            op, "device", name, f"torch sees {count} {kind} device(s), so there is no {kind}:{index}"
        )
    return _device(kind, index)


def has_npu() -> bool:
    """Whether the driver shows one, usable or not."""
    return any(_DEVICE_NODES.glob("davinci[0-9]*"))


def _best_kind() -> str:
    if has_npu():
        return "npu"
    return "cuda" if torch.cuda.is_available() else "cpu"


@cache
def _device(kind: str, index: int) -> Device:
    return Cpu() if kind == "cpu" else (Npu if kind == "npu" else Accelerator)(kind, index)
