"""Running a variant's host code as if on an NPU, and recording its Triton launches. No kernel runs."""

import importlib
import inspect
import math
import re
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from perfkit.ascend.tools.triton_source import OP, described, is_jit_function
from perfkit.chips import Chip
from perfkit.core.case import Case
from perfkit.core.kernel import Kernel
from perfkit.core.rules import Arguments
from perfkit.core.variant import Variant
from perfkit.errors import ContractError, Refused
from perfkit.kernels.triton.target import Step, Target, aiming_at

_READS_VALUES = (
    *("item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__"),
    *("nonzero", "unique", "masked_select", "equal", "allclose"),
)
# The patches are seen by all threads. Only the thread that has a recorder records.
_patching = threading.RLock()
_RECORDER: ContextVar["_Recorder | None"] = ContextVar("recorder", default=None)


class Recorded(NamedTuple):
    """One launch. `config` names one of `triton.autotune`'s configurations, or is empty."""

    kernel: str
    config: str
    programs: int
    options: dict[str, Any]
    code: dict[str, Any]


def record(
    case: Case, outline: Callable[[Case], Arguments], kernel: Kernel, variant: Variant, chip: Chip
) -> tuple[dict[str, Any], list[Recorded]]:
    """Return the variant's tiling with its defaults, and the launches that it would make on the chip."""
    try:
        try:
            return _Recorder(chip, "meta").run(case, outline(case), kernel, variant)
        except (RuntimeError, TypeError) as error:
            if kernel.built_in or not re.search(r"\bmeta\b|_meta", str(error).lower()):
                raise
        # The host code needs the values of a tensor, as `.item()` does.
        return _Recorder(chip, "cpu").run(case, case.inputs(), kernel, variant)
    except ContractError:
        raise
    except Exception as error:
        line = traceback.extract_tb(error.__traceback__)[-1].line
        cause = f"{type(error).__name__}: {str(error) or line}"
        reason = f"the host code failed without a device, so the kernels were not checked ({cause})"
        raise Refused(OP, reason) from error


class _Npu(str):
    """What `tensor.device` gives. `torch.device` knows the name only with torch_npu, and takes any text."""

    type = "npu"
    index: Any = 0


class _Recorder(TorchFunctionMode):
    """Keeps all tensors on `device`, which is "meta" or "cpu", while they seem to be on an NPU."""

    def __init__(self, chip: Chip, device: str) -> None:
        super().__init__()
        self.chip, self.device = chip, device
        self.launches: list[Recorded] = []
        self._inputs: set[int] = set()
        self._unknown: dict[int, Tensor] = {}
        """Memory that a kernel may have written, by address. Holding it stops reuse of the address."""

    def run(
        self, case: Case, inputs: Arguments, kernel: Kernel, variant: Variant
    ) -> tuple[dict[str, Any], list[Recorded]]:
        chip = self.chip
        arguments = case.check_inputs(inputs, chip.family.value, contents=False)
        self._inputs = set(_memory_of(arguments))
        target = Target(chip.name, chip.family, chip.cube_cores, chip.vector_cores, self.add_step)
        # perfkit's own host code reads only shapes, and needs no Triton.
        with aiming_at(target), nullcontext() if kernel.built_in else self._as_npu():
            launch = kernel.launch(variant, case.op, arguments)
            launch.function(**arguments)
        return launch.tiling, self.launches

    def add_step(self, step: Step) -> None:
        code = described(step.kernel, step.arguments)
        self.launches.append(Recorded(step.kernel.rpartition(".")[2], "", step.programs, step.options, code))
        self._mark_unknown(step.arguments, self._inputs)

    def add(self, kernel: Any, grid: Any, args: Any, keywords: dict[str, Any], config: str = "") -> None:
        """Record a launch of a `triton.jit` function, or of a wrapper around one."""
        if is_jit_function(kernel):
            self._add_function(kernel, grid, args, keywords, config)
        elif hasattr(kernel, "configs"):
            # This is how Triton's autotuner gives the positional arguments to its pruning functions.
            kernel.nargs = dict(zip(kernel.arg_names, args, strict=False))
            choices = kernel.configs
            if len(choices) > 1:
                choices = kernel.prune_configs(keywords | {"grid": grid, "warmup": False})
            kernel.nargs = None
            if not choices:
                raise Refused(OP, "an autotuned kernel lists no configurations, so it was not checked")
            for choice in choices:
                settings = choice.all_kwargs()
                shown = {name: value for name, value in settings.items() if _is_set(choice, name)}
                label = ", ".join(f"{name}={value}" for name, value in shown.items()) or "the defaults"
                self.add(kernel.fn, grid, args, dict(**keywords, **shown), label)
        else:
            keywords = dict(keywords)
            for name, heuristic in getattr(kernel, "values", {}).items():
                keywords[name] = heuristic(dict(zip(kernel.arg_names, args, strict=False)) | keywords)
            self.add(kernel.fn, grid, args, keywords, config)

    def _add_function(self, kernel: Any, grid: Any, args: Any, keywords: dict[str, Any], config: str) -> None:
        signature = inspect.signature(kernel.fn)
        options = {name: value for name, value in keywords.items() if name not in signature.parameters}
        bound = signature.bind(*args, **{name: keywords[name] for name in keywords if name not in options})
        bound.apply_defaults()
        # triton-ascend also takes options as `triton.jit(options=...)`.
        options |= getattr(kernel, "bishengir_option", None) or {}
        programs = math.prod(map(int, grid(dict(bound.arguments)) if callable(grid) else grid))
        code = described(kernel, bound.arguments)
        self.launches.append(Recorded(kernel.fn.__name__, config, programs, options, code))
        self._mark_unknown(dict(bound.arguments), self._inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if func == Tensor.device.__get__ or (
            func is torch.device and _is_accelerator(args[0] if args else "")
        ):
            return _Npu("npu:0")
        if name == "data_ptr" and args[0].is_meta:
            # Its address would be 0, which C code may then read.
            raise RuntimeError("a meta tensor has no memory")
        if name in ("npu", "cuda"):
            return args[0].to(self.device)
        if name == "to":
            args = [self.device if _is_accelerator(argument) else argument for argument in args]
        if _is_accelerator(kwargs.get("device")):
            kwargs["device"] = self.device
        is_unknown = bool(self._unknown) and not self._unknown.keys().isdisjoint(_memory_of((args, kwargs)))
        if is_unknown and name in _READS_VALUES:
            reason = f"the host code reads a kernel's result with {name}, and no kernel runs in this check"
            raise Refused(OP, reason)
        result = func(*args, **kwargs)
        if is_unknown:
            self._mark_unknown(args[0] if name == "__setitem__" else result)
        return result

    def _mark_unknown(self, values: Any, but: set[int] | frozenset[int] = frozenset()) -> None:
        self._unknown |= {key: tensor for key, tensor in _memory_of(values).items() if key not in but}

    @contextmanager
    def _as_npu(self) -> Iterator[None]:
        with _patching, ExitStack() as stack:
            for owner, name, value in [*_triton_patches(), *_torch_patches(self.chip)]:
                stack.enter_context(mock.patch.object(owner, name, value, create=True))
            stack.callback(_RECORDER.reset, _RECORDER.set(self))
            with self:
                yield


def _is_set(config: Any, name: str) -> bool:
    """Return whether a `triton.Config` has a value of the user's for `name`, and not Triton's default."""
    return name in config.kwargs or getattr(config, name) != getattr(type(config)({}), name)


def _is_accelerator(device: Any) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith(("npu", "cuda"))


def _memory_of(values: Any) -> dict[int, Tensor]:
    """Return the tensors that have values, by the address of their memory."""
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and not leaf.is_meta]
    return {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors if tensor.numel()}


def _triton_patches() -> Iterator[tuple[Any, str, Any]]:
    try:
        runtime = importlib.import_module("triton.runtime")
    except ImportError:
        return
    with suppress(ImportError):
        importlib.import_module("triton.runtime.interpreter")
    # triton-ascend has a second copy of the base class, under JITFunction.
    bases = (runtime.KernelInterface, *runtime.JITFunction.__mro__)
    classes = list({base for base in bases if base.__name__ == "KernelInterface"})
    for kind in classes:
        classes += [subclass for subclass in kind.__subclasses__() if subclass not in classes]
        if "run" in vars(kind):
            yield kind, "run", _recording_run(kind.run)
    yield type(runtime.driver), "active", _recording_driver(runtime.driver)


def _recording_run(original: Any) -> Any:
    def run(kernel: Any, /, *args: Any, **keywords: Any) -> Any:
        if (recorder := _RECORDER.get()) is None:
            return original(kernel, *args, **keywords)
        grid, is_warmup = keywords.pop("grid"), keywords.pop("warmup", False)
        return None if is_warmup else recorder.add(kernel, grid, args, keywords)

    return run


def _recording_driver(driver: Any) -> property:
    """Return a property for `triton.runtime.driver.active`, which host code asks for the core counts."""
    original = vars(type(driver)).get("active")

    def active(_: Any) -> Any:
        if (recorder := _RECORDER.get()) is None:
            return original.fget(driver) if original else vars(driver)["active"]
        chip = recorder.chip
        cores = {"num_aicore": chip.cube_cores, "num_vectorcore": chip.vector_cores}
        return SimpleNamespace(
            get_current_device=lambda: 0,
            get_benchmarker=lambda: None,
            get_active_torch_device=lambda: _Npu("npu:0"),
            get_current_target=lambda: SimpleNamespace(backend="npu", arch=chip.name, warp_size=0),
            utils=SimpleNamespace(get_device_properties=lambda device=None: cores),
        )

    return property(active)


def _torch_patches(chip: Chip) -> Iterator[tuple[Any, str, Any]]:
    """Yield the parts of torch_npu that host code uses most, with the answers of this chip."""
    properties = SimpleNamespace(
        name=chip.name, cube_core_num=chip.cube_cores, vector_core_num=chip.vector_cores
    )
    answers = {
        "current_device": 0,
        "synchronize": None,
        "device": nullcontext(),
        "get_device_name": chip.name,
        "get_device_properties": properties,
    }
    if hasattr(torch, "npu"):
        for name, value in answers.items():
            yield torch.npu, name, partial(_answer, value, getattr(torch.npu, name, None))
    else:
        functions = {name: partial(_answer, value, None) for name, value in answers.items()}
        yield torch, "npu", SimpleNamespace(**functions, is_available=lambda: _RECORDER.get() is not None)
    if not hasattr(Tensor, "npu"):
        yield Tensor, "npu", lambda tensor, *_, **__: tensor.to("npu")
    yield Tensor, "is_npu", property(lambda tensor: tensor.device.type == "npu")


def _answer(value: Any, original: Any, /, *args: Any, **keywords: Any) -> Any:
    return original(*args, **keywords) if original and _RECORDER.get() is None else value
