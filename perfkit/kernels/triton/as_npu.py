"""Making a user's host code take its path for an NPU, with tensors that are somewhere else."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode

from perfkit.chips import Chip

# The keys under which a `torch.library` operator may have its code for an NPU, with the first choice first.
_LIBRARY_KEYS = ("PrivateUse1", "CompositeExplicitAutograd", "CompositeImplicitAutograd", "", "CUDA")


class _Npu(str):
    """What `tensor.device` gives. `torch.device` knows the name only with torch_npu, and takes any text."""

    type = "npu"
    index: Any = 0


class AsNpu(TorchFunctionMode):
    """Keeps all tensors on `device`, which is "meta" or "cpu", while they seem to be on the chip."""

    def __init__(self, chip: Chip, device: str) -> None:
        super().__init__()
        self.chip, self.device = chip, device

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Patch torch and Triton. All threads see the patches, so use this in a worker."""
        with ExitStack() as stack:
            for owner, name, value in [*_torch_patches(self.chip), *_triton_patches(self.chip)]:
                stack.enter_context(mock.patch.object(owner, name, value, create=True))
            if "torch_npu" not in sys.modules:
                sys.modules["torch_npu"] = ModuleType("torch_npu")
                vars(sys.modules["torch_npu"])["npu"] = vars(torch)["npu"]
                stack.callback(sys.modules.pop, "torch_npu")
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if func == Tensor.device.__get__ or (
            func is torch.device and _is_accelerator(args[0] if args else "")
        ):
            return _Npu("npu:0")
        if isinstance(func, OpOverloadPacket) and not func._qualified_op_name.startswith("aten::"):
            overload = torch._C._jit_resolve_packet(func._qualified_op_name, *args, **kwargs)
            func = getattr(func, overload or "default")
        if isinstance(func, OpOverload) and (keys := _keys_of_python_kernel(func)):
            # torch would choose the operator's fake function or its code for a CPU, which launch nothing.
            with self:
                return func.redispatch(keys, *args, **kwargs)
        if name in ("npu", "cuda"):
            return args[0].to(self.device)
        if name == "to":
            args = [self.device if _is_accelerator(argument) else argument for argument in args]
        if _is_accelerator(kwargs.get("device")):
            kwargs["device"] = self.device
        return func(*args, **kwargs)


def _is_accelerator(device: Any) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith(("npu", "cuda"))


def _keys_of_python_kernel(operator: OpOverload) -> Any:
    """Return the dispatch keys that lead to an operator's code for an NPU, or None if it is not Python."""
    name = operator.name().replace("::", "/")
    for key in _LIBRARY_KEYS:
        if f"{name}/{key}" in torch.library._impls:
            keys = torch._C.DispatchKey
            return torch._C.DispatchKeySet(keys.CUDA if key == "CUDA" else keys.PrivateUse1)
    return None


def _triton_patches(chip: Chip) -> Iterator[tuple[Any, str, Any]]:
    """Yield a stand-in for `triton.runtime.driver.active`, which host code asks for the core counts."""
    try:
        runtime = importlib.import_module("triton.runtime")
    except ImportError:
        return
    cores = {"num_aicore": chip.cube_cores, "num_vectorcore": chip.vector_cores}
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_benchmarker=lambda: None,
        get_active_torch_device=lambda: _Npu("npu:0"),
        get_current_target=lambda: SimpleNamespace(backend="npu", arch=chip.name, warp_size=0),
        utils=SimpleNamespace(get_device_properties=lambda device=None: cores),
    )
    yield type(runtime.driver), "active", property(lambda _: driver)


def _torch_patches(chip: Chip) -> Iterator[tuple[Any, str, Any]]:
    """Yield the parts of torch_npu that host code uses most, with the answers of this chip."""
    properties = SimpleNamespace(
        name=chip.name, cube_core_num=chip.cube_cores, vector_core_num=chip.vector_cores
    )
    answers = {
        "is_available": True,
        "current_device": 0,
        "synchronize": None,
        "device": nullcontext(),
        "get_device_name": chip.name,
        "get_device_properties": properties,
    }
    npu = getattr(torch, "npu", None) or ModuleType("torch.npu")
    yield torch, "npu", npu
    for name, value in answers.items():
        yield npu, name, mock.Mock(return_value=value)
    # Without torch_npu, this raises for the name "npu".
    yield torch.amp, "is_autocast_available", lambda device_type: False
    yield Tensor, "npu", lambda tensor, *_, **__: tensor.to("npu")
    yield Tensor, "is_npu", property(lambda tensor: tensor.device.type == "npu")
