"""Registers sparse attention: its variants, its model, its profile rows and its examples."""

from perfkit.ascend.tools.upstream import RECIPES
from perfkit.core.built_in import BuiltIn, Examples, register_built_in
from perfkit.core.registry import register
from perfkit.core.variant import Variant
from perfkit.kernels.triton.target import TRITON_DEVICES
from perfkit.operators.attention import cpu, triton_launch
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.attention.costs import MODEL
from perfkit.operators.attention.dense import dense, dense_flops, dense_scratch_bytes
from perfkit.operators.attention.profile_rows import read_launch
from perfkit.operators.attention.reference import reference
from perfkit.operators.attention.upstream import BUILDS
from perfkit.operators.attention.vendor import AttentionCoreLimit, vendor
from perfkit.operators.batch.examples import checked_cases, smallest_cases

EXAMPLES = Examples(
    smallest={"torch_npu": smallest_cases(SparseAttention)},
    checked=checked_cases(SparseAttention),
    other_tilings=[Variant("tiled", kv_splits=3)],
    timed=[(SparseAttention(kv_len=4096), "tiled")],
)


def register_operator() -> None:
    register(SparseAttention, "reference", reference)
    register(SparseAttention, "vendor", vendor, AttentionCoreLimit, devices=["npu"])
    register(
        SparseAttention,
        "tiled",
        cpu.tiled,
        cpu.AttentionTiling,
        devices=["cpu"],
        scratch_bytes=cpu.scratch_bytes,
    )
    register(
        SparseAttention,
        "tiled",
        triton_launch.tiled,
        triton_launch.Tiling,
        devices=TRITON_DEVICES,
        scratch_bytes=triton_launch.scratch_bytes,
    )
    register(SparseAttention, "dense", dense, scratch_bytes=dense_scratch_bytes, flops=dense_flops)
    RECIPES.extend(BUILDS)
    register_built_in(
        BuiltIn(case_type=SparseAttention, vendor_model=MODEL, read_launch=read_launch, examples=EXAMPLES)
    )
