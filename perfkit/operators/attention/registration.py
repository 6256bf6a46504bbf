"""Registers sparse attention's variants."""

from perfkit.core.registry import register
from perfkit.kernels.triton.target import TRITON_DEVICES
from perfkit.operators.attention import cpu, triton_launch
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.attention.dense import dense, dense_flops, dense_scratch_bytes
from perfkit.operators.attention.reference import reference
from perfkit.operators.attention.vendor import vendor


def register_operator() -> None:
    register(SparseAttention, "reference", reference)
    register(SparseAttention, "vendor", vendor, devices=["npu"])
    register(SparseAttention, "tiled", cpu.tiled, cpu.AttentionTiling, devices=["cpu"])
    register(
        SparseAttention,
        "tiled",
        triton_launch.tiled,
        triton_launch.Tiling,
        devices=TRITON_DEVICES,
        scratch_bytes=triton_launch.scratch_bytes,
    )
    register(SparseAttention, "dense", dense, scratch_bytes=dense_scratch_bytes, flops=dense_flops)
