"""Registers the indexer's variants."""

from perfkit.core.registry import register
from perfkit.kernels.triton.target import TRITON_DEVICES
from perfkit.operators.indexer import cpu, triton_launch
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.indexer.reference import reference
from perfkit.operators.indexer.vendor import vendor


def register_operator() -> None:
    register(Indexer, "reference", reference)
    register(Indexer, "vendor", vendor, devices=["npu"])
    register(Indexer, "tiled", cpu.tiled, cpu.IndexerTiling, devices=["cpu"], scratch_bytes=cpu.scratch_bytes)
    register(
        Indexer,
        "tiled",
        triton_launch.tiled,
        triton_launch.Tiling,
        devices=TRITON_DEVICES,
        scratch_bytes=triton_launch.scratch_bytes,
    )
