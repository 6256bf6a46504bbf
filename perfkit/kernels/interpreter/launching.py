"""Launching Triton kernels in the interpreter. It is tested with Triton 3.7, 3.3 and triton-ascend 3.2."""

import inspect
import itertools
import math
import operator
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner

from perfkit.kernels.interpreter import floats
from perfkit.kernels.interpreter.bounds import Bounds
from perfkit.kernels.interpreter.source import KERNEL_MARK, python_function, tensor_range

# Outside Triton's debug mode, its overflow checks are computed and then ignored.
_OPTIONS = interpreter.InterpreterOptions(sanitize_overflow=False)
_ELEMENTWISE = ("binary_op", "unary_op", "create_clampf")
_CORRECTIONS: dict[type, Mapping[str, Callable[..., Any]]] = {
    interpreter.InterpreterBuilder: dict.fromkeys(_ELEMENTWISE, floats.compute)
    | {
        "create_fma": floats.fused_multiply_add,
        "create_dot": floats.dot,
        "cast_impl": floats.cast,
        "create_fp_to_fp": floats.cast_with_rounding,
        "get_bf16": floats.bfloat16_constant,
        "create_atomic_rmw": floats.atomic,
        "create_tensor_pointer_load": floats.refuse_nan_padding,
        "create_descriptor_load": floats.refuse_nan_padding,
    },
    interpreter.ReduceOps: dict.fromkeys(("sum", "min_max"), floats.reduce_or_scan),
    interpreter.ScanOps: dict.fromkeys(("cumsum", "cumprod"), floats.reduce_or_scan),
}


class KernelError(RuntimeError):
    """A kernel raised in the interpreter. The message has the line."""


class StaticAssertionError(KernelError):
    """A `tl.static_assert` failed, so the kernel would not compile."""


class Launches:
    """Interprets the kernels that are launched inside `interpreted()`, and counts them.

    Args:
        config_number: Which configuration each autotuned kernel uses. None is benchmarked.

    Attributes:
        most_configs: The largest number of configurations that a kernel had.
        configs: The configuration that each autotuned kernel used, by the kernel's name.
    """

    def __init__(self, config_number: int = 0) -> None:
        self._config_number = config_number
        self.count = 0
        self.most_configs = 1
        self.configs: dict[str, dict[str, Any]] = {}

    @contextmanager
    def interpreted(self) -> Iterator[None]:
        with ExitStack() as stack:
            # In older releases, each kernel sets its own `run`, and `kernel[grid]` does not call it.
            run = property(lambda kernel: partial(self._launch, kernel), lambda kernel, _: None)
            stack.enter_context(mock.patch.object(interpreter.InterpretedFunction, "run", run, create=True))
            stack.enter_context(_replacing(interpreter.InterpretedFunction, {"__getitem__": _launcher_for}))
            stack.enter_context(_replacing(Autotuner, {"run": self._launch_autotuned}))
            for owner, replacements in _CORRECTIONS.items():
                stack.enter_context(_replacing(owner, replacements))
            stack.enter_context(_marking_unwritten_memory())
            stack.enter_context(np.errstate(all="ignore"))
            yield

    def _launch(self, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        if warmup:
            return
        self.count += 1
        signature = inspect.signature(kernel.fn)
        # The other keywords are options for a compiler, such as `num_warps` or `multibuffer`.
        bound = signature.bind(*args, **{name: kwargs[name] for name in kwargs.keys() & signature.parameters})
        bound.apply_defaults()
        for hook in getattr(kernel, "pre_run_hooks", ()):
            hook(*args, **kwargs)
        sizes = grid(bound.arguments) if callable(grid) else grid
        # The interpreter must see where the tensors really are.
        with torch._C.DisableTorchFunction():
            _run_grid(kernel, sizes, bound)

    def _launch_autotuned(self, _: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> None:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)
        self.most_configs = max(self.most_configs, len(configs))
        first = self._config_number % len(configs)
        for attempt, config in enumerate(configs[first:] + configs[:first], 1):
            tuner.best_config, self.configs[tuner.base_fn.__name__] = config, config.kwargs
            if config.pre_hook:
                config.pre_hook(tuner.nargs | kwargs | config.all_kwargs())
            try:
                tuner.fn.run(*args, **kwargs, **config.all_kwargs())
                return
            except StaticAssertionError:
                # Triton's autotuner also leaves out a configuration that does not compile.
                if attempt == len(configs):
                    raise


def _launcher_for(_: Any, kernel: Any, grid: Any) -> Callable[..., None]:
    return partial(kernel.run, grid=grid, warmup=False)


def _run_grid(kernel: Any, grid: Any, bound: inspect.BoundArguments) -> None:
    bounds, function_of = Bounds(bound.arguments), cache(python_function)
    accesses = {
        "create_masked_load": bounds.checked("a load", 0, 1),
        "create_masked_store": bounds.checked("a store", 0, 2),
        "create_atomic_rmw": bounds.checked("an atomic operation", 1, 3),
        "create_atomic_cas": bounds.checked("an atomic operation", 0, None),
        "create_int_to_ptr": bounds.integer_to_pointer,
    }

    def call(_: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function_of(function)(*args, **kwargs)

    builder, sizes = interpreter.interpreter_builder, (*grid, *[1] * (3 - len(grid)))
    builder.set_grid_dim(*sizes)
    with (
        _interpreted_language(),
        _replacing(interpreter.InterpreterBuilder, accesses),
        _replacing(interpreter.InterpretedFunction, {"__call__": call}),
    ):
        values = {
            name: _kernel_value(value, bound.signature.parameters[name])
            for name, value in bound.arguments.items()
        }
        try:
            for program in itertools.product(*map(range, sizes)):
                builder.set_grid_idx(*program)
                kernel(**values)
        except Exception as error:
            raise _located(error) from error


def _kernel_value(value: Any, parameter: inspect.Parameter) -> Any:
    if "constexpr" in str(parameter.annotation):
        return value
    # The interpreter would leave a float as a constant, which is rounded to the other operand's dtype.
    if isinstance(value, float):
        return tl.tensor(interpreter.interpreter_builder.get_fp32(value), tl.float32)
    if isinstance(value, bool):
        return tl.tensor(interpreter.interpreter_builder.get_int1(value), tl.int1)
    return interpreter._implicit_cvt(value)


def _located(error: Exception) -> KernelError:
    frames = list(traceback.walk_tb(error.__traceback__))
    places = [
        f"{frame.f_code.co_name}, line {line}"
        for frame, line in frames
        if KERNEL_MARK in frame.f_globals and not frame.f_globals["__name__"].startswith("triton.")
    ]
    is_static = frames[-1][0].f_code.co_name == "_new_static_assert"
    where = f"in {places[-1]}, " if places else ""
    hint = ". In the interpreter, libdevice's functions return None" if "NoneType" in str(error) else ""
    message = f"{where}{type(error).__name__}: {error}{hint}"
    return StaticAssertionError(message) if is_static else KernelError(message)


@contextmanager
def _interpreted_language() -> Iterator[None]:
    """Triton would do this again for each call of a helper, which takes most of a small kernel's time."""
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        with (
            # Before Triton 3.7, a loop's bound fails with NumPy 2.4.
            _replacing(tl.tensor, {"__index__": lambda _, tensor: int(tensor.handle.data.item())}),
            mock.patch.object(tl, "range", tensor_range),
            # triton-ascend takes blocks of any size, and stock Triton only powers of two.
            mock.patch.object(tl, "arange", _arange),
            mock.patch.object(tl.core, "validate_block_shape", math.prod, create=True),
            mock.patch.object(interpreter.interpreter_builder, "options", _OPTIONS),
        ):
            yield
    finally:
        if scope:
            scope.restore()


def _arange(start: Any, end: Any) -> Any:
    if isinstance(start, tl.tensor) or isinstance(end, tl.tensor) or not start < end:
        raise ValueError("arange's bounds must be constants, and its end must be greater than its start")
    values = np.arange(operator.index(start), operator.index(end), dtype=np.int32)
    return tl.tensor(interpreter.TensorHandle(values, tl.int32), tl.block_type(tl.int32, [len(values)]))


@contextmanager
def _marking_unwritten_memory() -> Iterator[None]:
    """New tensors hold NaN or the largest integer, so that what a kernel leaves unwritten cannot pass."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    was_filling = torch._C._get_deterministic_fill_uninitialized_memory()
    # The public function would import torch's compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    torch._C._set_deterministic_fill_uninitialized_memory(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_fill_uninitialized_memory(was_filling)
        torch._C._set_deterministic_algorithms(was_on, warn_only=only_warned)


@contextmanager
def _replacing(owner: type, replacements: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Replace methods for a while. Each replacement gets the original method, or None, before `self`."""
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            method = _method(replacement, getattr(owner, name, None))
            stack.enter_context(mock.patch.object(owner, name, method, create=True))
        yield


def _method(replacement: Callable[..., Any], original: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: replacement(original, *args, **kwargs)
