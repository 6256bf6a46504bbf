"""Explore the performance of Huawei Ascend NPU operators. Names load on first use, and torch with them."""

# The imports below are for editors and type checkers. A test keeps them equal to the two tables.
# ruff: noqa: F401

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perfkit import ops
    from perfkit.ascend import published
    from perfkit.ascend.model.calibration import Calibration, calibrate
    from perfkit.ascend.model.pairs import compare_predictions
    from perfkit.ascend.model.plan import plan
    from perfkit.ascend.model.predict import predict, predictions
    from perfkit.ascend.tools.checkout import Edit
    from perfkit.ascend.tools.compile_check import compile_check
    from perfkit.ascend.tools.msprof import profile_kernel
    from perfkit.ascend.tools.package_builder import PackageBuilder
    from perfkit.ascend.tools.upstream import register_upstream
    from perfkit.chips import Chip, chip, known_chips
    from perfkit.core.case import Case
    from perfkit.core.checker import Checker, Mismatch, Output
    from perfkit.core.decorator import operator
    from perfkit.core.grid import grid
    from perfkit.core.registry import register
    from perfkit.core.tiling import knob
    from perfkit.core.variant import Variant
    from perfkit.core.workloads import read_cases, write_cases
    from perfkit.devices.capture import profile
    from perfkit.errors import CaptureError, ContractError, ToolchainError
    from perfkit.measure.check import check
    from perfkit.measure.copy_floor import copy_floor
    from perfkit.measure.recorder import last_results
    from perfkit.measure.sweep import sweep
    from perfkit.operators.attention.case import SparseAttention
    from perfkit.operators.batch.quant import dequantise, pack_kv, quantise, unpack_kv
    from perfkit.operators.compressed_attention.case import CompressedAttention
    from perfkit.operators.dense_attention.case import DenseAttention
    from perfkit.operators.dense_attention.decode import decode_attention
    from perfkit.operators.indexer.case import Indexer
    from perfkit.operators.model_layers import attention_costs, attention_layers
    from perfkit.operators.pipeline.case import Pipeline
    from perfkit.operators.pipeline.quantisation_loss import quantisation_loss
    from perfkit.operators.polar.case import Polar
    from perfkit.operators.polar.interleave import replay_interleave
    from perfkit.profiles.example import write_example
    from perfkit.profiles.profile import Profile
    from perfkit.profiles.read import read_profile
    from perfkit.show import findings, plot
    from perfkit.show.explorer import explore
    from perfkit.show.magic import load_ipython_extension
    from perfkit.show.report import report, review
    from perfkit.stats.dispatch import dispatch_rule
    from perfkit.stats.runs import compare_runs
    from perfkit.stats.verdicts import compare
    from perfkit.store.file import load
    from perfkit.tuner.tune import Tuning, tune
    from perfkit.workers.process import stop_workers
    from perfkit.workers.settings import Effort

_MODULES = {
    "ops": "ops",
    "plot": "show.plot",
    "findings": "show.findings",
    "published": "ascend.published",
    "review": "show.report.review",
}
_NAMES = {
    "ascend.model.calibration": ("Calibration", "calibrate"),
    "ascend.model.pairs": ("compare_predictions",),
    "ascend.model.plan": ("plan",),
    "ascend.model.predict": ("predict", "predictions"),
    "ascend.tools.checkout": ("Edit",),
    "ascend.tools.compile_check": ("compile_check",),
    "ascend.tools.msprof": ("profile_kernel",),
    "ascend.tools.package_builder": ("PackageBuilder",),
    "ascend.tools.upstream": ("register_upstream",),
    "chips": ("Chip", "chip", "known_chips"),
    "core.case": ("Case",),
    "core.checker": ("Checker", "Mismatch", "Output"),
    "core.decorator": ("operator",),
    "core.grid": ("grid",),
    "core.registry": ("register",),
    "core.tiling": ("knob",),
    "core.variant": ("Variant",),
    "core.workloads": ("read_cases", "write_cases"),
    "devices.capture": ("profile",),
    "errors": ("CaptureError", "ContractError", "ToolchainError"),
    "measure.check": ("check",),
    "measure.copy_floor": ("copy_floor",),
    "measure.recorder": ("last_results",),
    "measure.sweep": ("sweep",),
    "operators.attention.case": ("SparseAttention",),
    "operators.batch.quant": ("dequantise", "pack_kv", "quantise", "unpack_kv"),
    "operators.compressed_attention.case": ("CompressedAttention",),
    "operators.dense_attention.case": ("DenseAttention",),
    "operators.dense_attention.decode": ("decode_attention",),
    "operators.model_layers": ("attention_costs", "attention_layers"),
    "operators.indexer.case": ("Indexer",),
    "operators.pipeline.case": ("Pipeline",),
    "operators.pipeline.quantisation_loss": ("quantisation_loss",),
    "operators.polar.case": ("Polar",),
    "operators.polar.interleave": ("replay_interleave",),
    "profiles.example": ("write_example",),
    "profiles.profile": ("Profile",),
    "profiles.read": ("read_profile",),
    "show.explorer": ("explore",),
    "show.magic": ("load_ipython_extension",),
    "show.report": ("report",),
    "stats.dispatch": ("dispatch_rule",),
    "stats.runs": ("compare_runs",),
    "stats.verdicts": ("compare",),
    "store.file": ("load",),
    "tuner.tune": ("Tuning", "tune"),
    "workers.process": ("stop_workers",),
    "workers.settings": ("Effort",),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}

__all__ = sorted([*_MODULES, *_HOMES])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"perfkit.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"perfkit.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'perfkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
