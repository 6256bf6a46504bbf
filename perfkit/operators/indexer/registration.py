"""Registers the indexer: its variants, its model, its profile rows and its examples."""

from perfkit.ascend.tools.upstream import RECIPES
from perfkit.core.built_in import BuiltIn, Examples, register_built_in
from perfkit.core.registry import register
from perfkit.kernels.core_limit import CoreLimit
from perfkit.kernels.triton.target import TRITON_DEVICES
from perfkit.kernels.vendor import TRANSFORMER_OPS
from perfkit.operators.batch.examples import checked_cases, smallest_cases
from perfkit.operators.indexer import cpu, triton_launch
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.indexer.costs import MODEL
from perfkit.operators.indexer.profile_rows import read_launch
from perfkit.operators.indexer.reference import reference
from perfkit.operators.indexer.upstream import BUILDS
from perfkit.operators.indexer.vendor import prepare, vendor

EXAMPLES = Examples(
    smallest={
        "torch_npu": smallest_cases(Indexer),
        TRANSFORMER_OPS: [Indexer(kv_len=512, quant="int8", ratio=4)],
    },
    checked=checked_cases(Indexer),
    other_tilings=[],
    timed=[],
)


def register_operator() -> None:
    register(Indexer, "reference", reference)
    register(Indexer, "vendor", vendor, CoreLimit, devices=["npu"], prepare=prepare)
    register(Indexer, "tiled", cpu.tiled, cpu.IndexerTiling, devices=["cpu"], scratch_bytes=cpu.scratch_bytes)
    register(
        Indexer,
        "tiled",
        triton_launch.tiled,
        triton_launch.Tiling,
        devices=TRITON_DEVICES,
        scratch_bytes=triton_launch.scratch_bytes,
    )
    RECIPES.extend(BUILDS)
    register_built_in(
        BuiltIn(case_type=Indexer, vendor_model=MODEL, read_launch=read_launch, examples=EXAMPLES)
    )
