"""Registers the pipeline: its variants and its examples."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from perfkit.chips import Family
from perfkit.core.built_in import BuiltIn, Examples, register_built_in
from perfkit.core.kernel import Kernel
from perfkit.core.registry import find_kernel, kernels_of, register
from perfkit.core.rules import Arguments
from perfkit.core.variant import Variant
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.attention.vendor import AttentionCoreLimit
from perfkit.operators.compressed_attention.case import CompressedAttention
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.indexer.contract import is_compressed
from perfkit.operators.pipeline.case import Pipeline, first_output
from perfkit.operators.pipeline.contract import second_stage, with_blank_indices
from perfkit.operators.pipeline.plan import MODEL

EXAMPLES = Examples(
    smallest={},
    checked=[
        Pipeline(kv_len=4096),
        Pipeline(q_len=2, kv_len=4101, heads=16, topk=512, ratio=4, quant="int8"),
    ],
    other_tilings=[],
    timed=[],
)


class PipelineCoreLimit(AttentionCoreLimit):
    """Both stages run under one limit. The indexer takes any count."""

    @classmethod
    def group_size(cls, arguments: Arguments, family: Family) -> int:
        query = arguments["attention"][second_stage(arguments["indexer"]).query]
        return super().group_size({"query": query}, family)


def prepare(selection: Kernel, indexer: Arguments, attention: Arguments) -> dict[str, Callable[..., Any]]:
    """Return both stages' functions, with their default tilings and any metadata of the vendor's."""
    name, op = selection.name, "pipeline"
    case_type = CompressedAttention if is_compressed(indexer) else SparseAttention
    kernel = find_kernel(case_type, name, selection.devices[0], op)
    return {
        "select": selection.launch(Variant(name), op, indexer).function,
        "attend": kernel.launch(Variant(name), op, with_blank_indices(indexer, attention)).function,
    }


def run(
    indexer: Arguments, attention: Arguments, select: Callable[..., Any], attend: Callable[..., Any]
) -> tuple[Tensor, Tensor]:
    indices = first_output(select(**indexer))
    return indices, first_output(attend(**{**attention, second_stage(indexer).indices: indices}))


def register_operator() -> None:
    """Pair each of the indexer's variants with the attention variant of the same name.

    Folders register in alphabetical order, so the indexer is already registered.
    """
    for kernel in kernels_of(Indexer):
        tiling = PipelineCoreLimit if kernel.name == "vendor" else None
        register(Pipeline, kernel.name, run, tiling, devices=kernel.devices, prepare=partial(prepare, kernel))
    register_built_in(BuiltIn(case_type=Pipeline, vendor_model=MODEL, read_launch=None, examples=EXAMPLES))
