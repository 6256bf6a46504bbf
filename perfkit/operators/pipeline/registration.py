"""Registers the pipeline's variants."""

from perfkit.core.registry import find_kernel, kernels_of, register
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.pipeline.case import Pipeline, chain


def register_operator() -> None:
    """Pair each of the indexer's variants with the attention variant of the same name.

    Folders register in alphabetical order, so both stages are known by now.
    """
    for select in kernels_of(Indexer):
        attend = find_kernel(SparseAttention, select.name, select.devices[0], "pipeline")
        function = chain(select.at_default_tiling, attend.at_default_tiling)
        register(Pipeline, select.name, function, devices=select.devices)
