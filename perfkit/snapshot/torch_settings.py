"""The global settings of torch, torch_npu and the rest of the stack, as values that can be read and set."""

import importlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba.np.ufunc import parallel
from torch.backends import mha

from perfkit.snapshot.origins import STACK, package_of
from perfkit.snapshot.shared import Opaque, SharedState, is_same

THREADS = "torch threads"
COMPILER_CONFIGS = ("torch._dynamo.config", "torch._inductor.config", "torch._functorch.config")

# Each has `_get_<name>` and `_set_<name>` in torch._C. They are behind the switches in torch.backends.
_SWITCHES = (
    *("float32_matmul_precision", "cudnn_allow_tf32", "cudnn_enabled", "cudnn_benchmark"),
    *("cudnn_deterministic", "mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled", "onednn_allow_tf32"),
    *("cublas_allow_fp16_reduced_precision_reduction", "cublas_allow_bf16_reduced_precision_reduction"),
    *("cublas_allow_fp16_accumulation", "cpu_allow_fp16_reduced_precision_reduction", "qengine"),
    *("math_sdp_allow_fp16_bf16_reduction", "deterministic_fill_uninitialized_memory"),
    *("blas_preferred_backend", "linalg_preferred_backend", "sdp_priority_order", "graph_executor_optimize"),
)
_PRECISIONS = [("generic", "all")] + [
    (backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")
]
# torch_npu.npu.set_option, set_compile_mode, config, matmul and conv all set these.
_NPU_OPTIONS = (
    *("jitCompile", "ALLOW_INTERNAL_FORMAT", "ALLOW_MATMUL_HF32", "ALLOW_CONV_HF32", "CUBE_MATH_TYPE"),
    *("TORCH_NPU_USE_COMPATIBLE_IMPL", "MM_BMM_ND_ENABLE", "NPU_FUZZY_COMPILE_BLACKLIST", "ACL_AICORE_NUM"),
    *("FORCE_ACLNN_OP_LIST", "ACL_PRECISION_MODE", "ACL_OP_SELECT_IMPL_MODE", "ACL_OPTYPELIST_FOR_IMPLMODE"),
    *("ACL_OP_DEBUG_LEVEL", "ACL_OP_DEBUG_OPTION", "ACL_OP_COMPILER_CACHE_MODE", "ACL_OP_COMPILER_CACHE_DIR"),
)

_inference_modes: list[Any] = []


class Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any] | None = None


class TorchSettings(SharedState):
    name = "torch"

    def read(self) -> dict[Any, Any]:
        values = {}
        for name, setting in _settings("torch_npu" in sys.modules).items():
            try:
                values[name] = setting.get()
            except (AttributeError, RuntimeError):
                # A release may lack a setting. One of torch's older getters raises after a newer setter.
                continue
        return values

    def update(self, wanted: Mapping[Any, Any], current: Mapping[Any, Any]) -> None:
        # One setting can change another, so they are read again after each change.
        for name, setting in _settings("torch_npu" in sys.modules).items():
            if name in wanted and setting.set and not is_same(wanted[name], current.get(name)):
                self.write(name, wanted[name])
                current = self.read()

    def write(self, name: Any, value: Any) -> None:
        if setter := _settings("torch_npu" in sys.modules)[name].set:
            setter(value)


@cache
def _settings(has_npu: bool) -> dict[str, Setting]:
    """Return the settings, in the order in which they must be set."""
    return dict(
        [
            *_torch_settings(),
            *_autocast_settings(has_npu),
            *_backend_settings(),
            *(_npu_settings() if has_npu else ()),
        ]
    )


def _torch_settings() -> Iterator[tuple[str, Setting]]:
    yield "inference mode", Setting(torch.is_inference_mode_enabled, _set_inference_mode)
    yield "grad mode", Setting(torch.is_grad_enabled, torch.set_grad_enabled)
    yield "Numba threads", Setting(_numba_threads, numba.set_num_threads)
    yield THREADS, Setting(torch.get_num_threads, torch.set_num_threads)
    yield "default dtype", Setting(torch.get_default_dtype, torch.set_default_dtype)
    yield "default device", Setting(_default_device, torch.set_default_device)
    yield "function and dispatch modes", Setting(_modes)
    yield "deterministic", Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode)
    yield "anomaly detection", Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled)
    yield "attention fast path", Setting(mha.get_fastpath_enabled, mha.set_fastpath_enabled)
    # torch has no getter for this, but it applies to Python's arithmetic too.
    yield "flush denormal", Setting(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal)
    yield "global module hooks", Setting(_module_hooks, _set_module_hooks)
    yield "NumPy's errors", Setting(np.geterr, lambda errors: np.seterr(**errors))
    yield "logging levels", Setting(_logging_levels, _set_logging_levels)
    for name in COMPILER_CONFIGS:
        yield name, Setting(partial(_overrides_in, name), partial(_set_overrides, name))


def _autocast_settings(has_npu: bool) -> Iterator[tuple[str, Setting]]:
    for kind in ("cpu", "cuda", "npu") if has_npu else ("cpu", "cuda"):
        for name, get, put in (
            ("autocast", torch.is_autocast_enabled, torch.set_autocast_enabled),
            ("autocast dtype", torch.get_autocast_dtype, torch.set_autocast_dtype),
        ):
            yield f"{kind} {name}", Setting(partial(get, kind), partial(put, kind))


def _backend_settings() -> Iterator[tuple[str, Setting]]:
    functions = vars(torch._C)
    names = {name: (f"_get_{name}", f"_set_{name}") for name in _SWITCHES}
    for kind in ("flash", "mem_efficient", "math", "cudnn", "overrideable"):
        names[f"{kind} attention"] = f"_get_{kind}_sdp_enabled", f"_set_sdp_use_{kind}"
    for name, (get, put) in names.items():
        if get in functions:
            yield name, Setting(functions[get], partial(_set_switch, functions[put]))
    if "_get_fp32_precision_getter" in functions:
        for backend_and_op in _PRECISIONS:
            getter = partial(functions["_get_fp32_precision_getter"], *backend_and_op)
            setter = partial(functions["_set_fp32_precision_setter"], *backend_and_op)
            yield f"float32 precision of {' '.join(backend_and_op)}", Setting(getter, setter)


def _npu_settings() -> Iterator[tuple[str, Setting]]:
    functions = vars(getattr(sys.modules["torch_npu"], "_C", sys))
    if "_npu_getOption" in functions:
        for name in _NPU_OPTIONS:
            getter = partial(functions["_npu_getOption"], name)
            yield f"torch_npu {name}", Setting(getter, partial(_set_npu_option, name))
    for name in ("deterministic_level", "task_queue_enable", "sync_debug_mode"):
        if f"_npu_get_{name}" in functions:
            yield f"torch_npu {name}", Setting(functions[f"_npu_get_{name}"], functions[f"_npu_set_{name}"])
    yield "torch_npu core limit", Setting(_core_limit, _set_core_limit)


def _set_switch(setter: Callable[..., Any], value: Any) -> None:
    arguments = value if type(value) is tuple else (value,)
    setter(*arguments)


def _set_npu_option(name: str, value: bytes | None) -> None:
    sys.modules["torch_npu"]._C._npu_setOption({name: (value or b"").decode()})


def _core_limit() -> tuple[int, int]:
    npu = sys.modules["torch_npu"].npu
    if not npu.is_initialized():
        raise RuntimeError("reading the limit would start the device")
    limit = npu.get_stream_limit(npu.current_stream())
    return limit["cube_core_num"], limit["vector_core_num"]


def _set_core_limit(cores: tuple[int, int]) -> None:
    npu = sys.modules["torch_npu"].npu
    npu.set_stream_limit(npu.current_stream(), *cores)


def _set_inference_mode(is_on: bool) -> None:
    """Enter or leave `torch.inference_mode`, which is a context manager and has no setter."""
    if _inference_modes:
        _inference_modes.pop().__exit__(None, None, None)
    if torch.is_inference_mode_enabled() != is_on:
        _inference_modes.append(torch.inference_mode(is_on))
        _inference_modes[-1].__enter__()


def _numba_threads() -> int:
    # get_num_threads would start Numba's threads.
    return numba.get_num_threads() if parallel._is_initialized else numba.config.NUMBA_NUM_THREADS


def _function_modes() -> list[Any]:
    return list(torch.overrides._get_current_function_mode_stack())


def _default_device() -> str | None:
    devices = [str(mode.device) for mode in _function_modes() if type(mode).__name__ == "DeviceContext"]
    return devices[-1] if devices else None


def _modes() -> Opaque:
    modes = [*_function_modes(), *torch.utils._python_dispatch._get_current_dispatch_mode_stack()]
    return Opaque("modes", [type(mode).__name__ for mode in modes if type(mode).__name__ != "DeviceContext"])


@cache
def _hook_tables() -> dict[str, dict[int, Any]]:
    members = vars(torch.nn.modules.module).items()
    return {name: table for name, table in members if name.startswith("_global_") and isinstance(table, dict)}


def _module_hooks() -> dict[str, dict[int, Any]]:
    return {name: dict(table) for name, table in _hook_tables().items() if table}


def _set_module_hooks(hooks: dict[str, dict[int, Any]]) -> None:
    for name, table in _hook_tables().items():
        table.clear()
        table.update(hooks.get(name, {}))


def _logging_levels() -> dict[str, int]:
    """Return the loggers' levels, since logging slows a kernel. The stack's modules set their own."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    with_level = [logger for logger in loggers if isinstance(logger, logging.Logger) and logger.level]
    return {logger.name: logger.level for logger in with_level if package_of(logger.name) not in STACK}


def _set_logging_levels(levels: dict[str, int]) -> None:
    for name in levels.keys() | _logging_levels().keys():
        logging.getLogger(name).setLevel(levels.get(name, logging.NOTSET))


def _overrides_in(config: str) -> dict[str, Any]:
    return sys.modules[config]._get_dict(skip_default=True) if config in sys.modules else {}


def _set_overrides(config: str, overrides: dict[str, Any]) -> None:
    module = importlib.import_module(config)
    defaults = {name: module._config[name].default for name in _overrides_in(config)}
    for name, value in (defaults | overrides).items():
        setattr(module, name, value)
