"""Registers compressed attention: its variants and its examples."""

from perfkit.core.built_in import BuiltIn, Examples, register_built_in
from perfkit.core.registry import register
from perfkit.kernels.triton.target import TRITON_DEVICES
from perfkit.kernels.vendor import TRANSFORMER_OPS
from perfkit.operators.attention.cpu import scratch_bytes
from perfkit.operators.compressed_attention import cpu, triton_launch
from perfkit.operators.compressed_attention.case import CompressedAttention
from perfkit.operators.compressed_attention.costs import MODEL
from perfkit.operators.compressed_attention.profile_rows import read_launch
from perfkit.operators.compressed_attention.reference import reference
from perfkit.operators.compressed_attention.vendor import CompressedCoreLimit, make_metadata, vendor

EXAMPLES = Examples(
    smallest={TRANSFORMER_OPS: [CompressedAttention(kv_len=512)]},
    checked=[
        CompressedAttention(q_len=2, kv_len=(4100, 301)),
        CompressedAttention(
            q_len=(3, 2), kv_len=(1025, 9), heads=16, mode="hca", layout_kv="TND", return_lse=True
        ),
        CompressedAttention(
            q_len=(3, 2),
            kv_len=(300, 7),
            heads=16,
            mode="swa",
            dtype="float16",
            layout_query="BSND",
            layout_kv="BSND",
        ),
    ],
    other_tilings=[],
    timed=[],
)


def register_operator() -> None:
    register(CompressedAttention, "reference", reference)
    register(
        CompressedAttention, "vendor", vendor, CompressedCoreLimit, devices=["npu"], prepare=make_metadata
    )
    register(
        CompressedAttention,
        "tiled",
        cpu.tiled,
        cpu.CompressedTiling,
        devices=["cpu"],
        scratch_bytes=scratch_bytes,
    )
    register(
        CompressedAttention,
        "tiled",
        triton_launch.tiled,
        triton_launch.Tiling,
        devices=TRITON_DEVICES,
        scratch_bytes=triton_launch.scratch_bytes,
    )
    register_built_in(
        BuiltIn(
            case_type=CompressedAttention,
            vendor_model=MODEL,
            read_launch=read_launch,
            examples=EXAMPLES,
        )
    )
