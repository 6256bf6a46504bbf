"""Explore the performance of Huawei Ascend NPU operators. Names load on first use, and torch with them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perfkit import ops
    from perfkit.ascend.calibration import Calibration, calibrate
    from perfkit.ascend.compile_check import compile_check
    from perfkit.ascend.msprof import profile_kernel
    from perfkit.ascend.plan import plan
    from perfkit.ascend.predict import predict, predictions
    from perfkit.chips import Chip, chip
    from perfkit.devices.capture import profile
    from perfkit.errors import CaptureError, ContractError, ToolchainError
    from perfkit.kernels import Variant, knob, register
    from perfkit.measure.copy_floor import copy_floor
    from perfkit.measure.recorder import last_results
    from perfkit.measure.sweep import sweep
    from perfkit.profiles.example import write_example
    from perfkit.profiles.profile import Profile
    from perfkit.profiles.read import read_profile
    from perfkit.show import findings, plot
    from perfkit.show.explorer import explore
    from perfkit.show.magic import load_ipython_extension
    from perfkit.show.report import report
    from perfkit.specs import Case, Indexer, Pipeline, Polar, SparseAttention
    from perfkit.specs.accuracy import Mismatch
    from perfkit.specs.grid import grid
    from perfkit.specs.quant import dequantise, pack_kv, quantise, unpack_kv
    from perfkit.specs.workloads import read_cases, write_cases
    from perfkit.stats.runs import compare_runs
    from perfkit.stats.verdicts import compare
    from perfkit.store.file import load
    from perfkit.studies import quantisation_loss
    from perfkit.tuner.tune import Tuning, tune
    from perfkit.workers.process import stop_workers
    from perfkit.workers.settings import Effort

__all__ = [
    "Calibration", "CaptureError", "Case", "Chip", "ContractError", "Effort", "Indexer", "Mismatch",
    "Pipeline", "Polar", "Profile", "SparseAttention", "ToolchainError", "Tuning", "Variant", "calibrate",
    "chip", "compare", "compare_runs", "compile_check", "copy_floor", "dequantise", "explore", "findings",
    "grid", "knob", "last_results", "load", "load_ipython_extension", "ops", "pack_kv", "plan", "plot",
    "predict", "predictions", "profile", "profile_kernel", "quantisation_loss", "quantise", "read_cases",
    "read_profile", "register", "report", "stop_workers", "sweep", "tune", "unpack_kv", "write_cases",
    "write_example",
]  # fmt: skip

_MODULES = {"ops": "ops", "plot": "show.plot", "findings": "show.findings"}
_NAMES = {
    "ascend.calibration": ("Calibration", "calibrate"),
    "ascend.compile_check": ("compile_check",),
    "ascend.msprof": ("profile_kernel",),
    "ascend.plan": ("plan",),
    "ascend.predict": ("predict", "predictions"),
    "measure.copy_floor": ("copy_floor",),
    "specs.grid": ("grid",),
    "measure.recorder": ("last_results",),
    "workers.process": ("stop_workers",),
    "workers.settings": ("Effort",),
    "stats.runs": ("compare_runs",),
    "store.file": ("load",),
    "measure.sweep": ("sweep",),
    "tuner.tune": ("Tuning", "tune"),
    "stats.verdicts": ("compare",),
    "specs.workloads": ("read_cases", "write_cases"),
    "chips": ("Chip", "chip"),
    "devices.capture": ("profile",),
    "errors": ("CaptureError", "ContractError", "ToolchainError"),
    "kernels": ("Variant", "knob", "register"),
    "profiles.example": ("write_example",),
    "profiles.profile": ("Profile",),
    "profiles.read": ("read_profile",),
    "show.explorer": ("explore",),
    "show.magic": ("load_ipython_extension",),
    "show.report": ("report",),
    "specs": ("Case", "Indexer", "Pipeline", "Polar", "SparseAttention"),
    "specs.accuracy": ("Mismatch",),
    "specs.quant": ("dequantise", "pack_kv", "quantise", "unpack_kv"),
    "studies": ("quantisation_loss",),
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"perfkit.{_MODULES[name]}")
    for module, names in _NAMES.items():
        if name in names:
            return getattr(importlib.import_module(f"perfkit.{module}"), name)
    raise AttributeError(f"module 'perfkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
