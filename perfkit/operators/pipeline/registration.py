"""Registers the pipeline: its variants and its examples."""

from perfkit.chips import Family
from perfkit.core.built_in import BuiltIn, Examples, register_built_in
from perfkit.core.registry import find_kernel, kernels_of, register
from perfkit.core.rules import Arguments
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.attention.vendor import AttentionCoreLimit
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.pipeline.case import Pipeline, chain
from perfkit.operators.pipeline.plan import MODEL

EXAMPLES = Examples(
    smallest=[], is_in_torch=False, checked=[Pipeline(kv_len=4096)], other_tilings=[], timed=[]
)


class PipelineCoreLimit(AttentionCoreLimit):
    """Both stages run under one limit. The indexer takes any count."""

    @classmethod
    def group_size(cls, arguments: Arguments, family: Family) -> int:
        return super().group_size(arguments["attention"], family)


def register_operator() -> None:
    """Pair each of the indexer's variants with the attention variant of the same name.

    Folders register in alphabetical order, so both stages are already registered.
    """
    for select in kernels_of(Indexer):
        attend = find_kernel(SparseAttention, select.name, select.devices[0], "pipeline")
        function = chain(select.at_default_tiling, attend.at_default_tiling)
        tiling = PipelineCoreLimit if select.name == "vendor" else None
        register(Pipeline, select.name, function, tiling, devices=select.devices)
    register_built_in(BuiltIn(case_type=Pipeline, vendor_model=MODEL, read_launch=None, examples=EXAMPLES))
