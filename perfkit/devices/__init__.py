"""Where a variant runs: `cpu`, `cuda` or `npu`."""

import re
from functools import cache
from pathlib import Path

import torch

from perfkit.devices.accelerator import Accelerator
from perfkit.devices.base import Device
from perfkit.devices.cpu import Cpu
from perfkit.devices.npu import Npu
from perfkit.errors import ContractError
from perfkit.software import import_torch_npu

__all__ = ["INTERPRETER", "Device", "find_device", "has_npu"]

INTERPRETER = "interpreter"
_DEVICE_NODES = Path("/dev")


def find_device(device: str | torch.device | None = None, op: str = "sweep") -> Device:
    """Return the named device, or else the first of NPU, CUDA and CPU. An NPU that fails to load raises."""
    name = _best_kind() if device is None else str(device)
    if name.lower() == INTERPRETER:
        reason = "expected a real device, since the interpreter gives no times; use it alone, with pk.check"
        raise ContractError(op, "device", device, reason)
    match = re.fullmatch(r"(cpu|cuda|npu)(?::(\d+))?", name.lower())
    if not match:
        reason = f"expected 'cpu', 'cuda' or 'npu', with an optional index as in 'npu:0', got {name!r}"
        raise ContractError(op, "device", device, reason)
    kind = match[1]
    index = int(match[2] or 0)
    if kind == "npu":
        import_torch_npu(op, name)
    count = getattr(torch, kind).device_count()
    if index >= count:
        raise ContractError(
            op, "device", name, f"torch sees {count} {kind} device(s), so there is no {kind}:{index}"
        )
    return _device(kind, index)


def has_npu() -> bool:
    """Return whether the driver shows an NPU, even one that cannot be used."""
    return any(_DEVICE_NODES.glob("davinci[0-9]*"))


def _best_kind() -> str:
    if has_npu():
        return "npu"
    return "cuda" if torch.cuda.is_available() else "cpu"


@cache
def _device(kind: str, index: int) -> Device:
    if kind == "cpu":
        return Cpu()
    return Npu(kind, index) if kind == "npu" else Accelerator(kind, index)
