"""Registers dense attention: its variants, its model and its examples."""

from perfkit.core.built_in import BuiltIn, Examples, register_built_in
from perfkit.core.registry import register
from perfkit.kernels.core_limit import CoreLimit
from perfkit.kernels.triton.target import TRITON_DEVICES
from perfkit.operators.attention.cpu import scratch_bytes
from perfkit.operators.dense_attention import cpu, triton_launch
from perfkit.operators.dense_attention.case import DenseAttention
from perfkit.operators.dense_attention.costs import MODEL
from perfkit.operators.dense_attention.reference import reference
from perfkit.operators.dense_attention.vendor import vendor

EXAMPLES = Examples(
    smallest={"torch_npu": [DenseAttention(kv_len=128)]},
    checked=[
        DenseAttention(kv_len=(2100, 300)),
        DenseAttention(q_len=(4, 2), kv_len=(300, 7), heads=8, dtype="float16"),
    ],
    other_tilings=[],
    timed=[],
)


def register_operator() -> None:
    register(DenseAttention, "reference", reference)
    register(DenseAttention, "vendor", vendor, CoreLimit, devices=["npu"])
    register(
        DenseAttention, "tiled", cpu.tiled, cpu.DenseTiling, devices=["cpu"], scratch_bytes=scratch_bytes
    )
    register(
        DenseAttention,
        "tiled",
        triton_launch.tiled,
        triton_launch.Tiling,
        devices=TRITON_DEVICES,
        scratch_bytes=triton_launch.scratch_bytes,
    )
    # The kernel's type in a profile also covers other kinds of attention, so its launches are not read.
    register_built_in(
        BuiltIn(
            case_type=DenseAttention,
            vendor_model=MODEL,
            read_launch=None,
            examples=EXAMPLES,
        )
    )
