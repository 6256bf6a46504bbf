"""The indexer and sparse attention as one call, the way a model layer runs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from perfkit.core.checker import Checker
from perfkit.core.rules import Arguments, Operator
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.attention.checker import AttentionChecker
from perfkit.operators.attention.hard import hard_attention_values
from perfkit.operators.attention.reference import NAMES, AttentionCall
from perfkit.operators.batch.case import BatchCase
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.pipeline.checker import PipelineChecker
from perfkit.operators.pipeline.contract import PIPELINE, with_blank_indices


def chain(select: Callable[..., Any], attend: Callable[..., Any]) -> Callable[..., tuple[Tensor, Tensor]]:
    """Join two stages into a pipeline kernel, which returns the indices and the attention output."""

    def run(indexer: Arguments, attention: Arguments) -> tuple[Tensor, Tensor]:
        indices = first_output(select(**indexer))
        return indices, first_output(attend(**attention, sparse_indices=indices))

    return run


def first_output(result: Tensor | Sequence[Tensor]) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


@dataclass(frozen=True, kw_only=True, repr=False)
class Pipeline(BatchCase):
    """A case of the indexer followed by sparse attention on its indices, timed as one call.

    Args:
        kv_len: The keys of each request, its queries included. A tuple gives one length for each request.
        q_len: The query tokens of each request, in the same way.
        batch: The number of requests. A tuple of lengths also sets it.
        heads, index_heads: The query heads of attention, and of the indexer.
        topk: The keys that the indexer selects for each query.
        dtype: `"bfloat16"` or `"float16"`.
        quant: `"int8"`, `"fp8"` or `"hifloat8"` selects the quantised operator for both stages.
        causal: True is `sparse_mode=3`, and False is `sparse_mode=0`.
        layout_query, layout_kv: `"TND"` or `"BSND"`. Keys have the query's layout, or are paged: `"PA_BSND"`.
        page_size: The keys in one page.
        name: The case's name in tables.
        given: Your tensors. Only `Case.from_inputs` sets it.
    """

    operators = (PIPELINE,)

    heads: int = 128
    index_heads: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        self._integer("index_heads", 1)

    @classmethod
    def describing(cls, arguments: Arguments) -> Self:
        indexer = Indexer.describing(arguments["indexer"])
        query = arguments["attention"]["query"]
        fields = indexer.fields()
        del fields["ratio"]
        fields |= {"heads": query.shape[-2], "dtype": query.dtype, "index_heads": indexer.heads}
        return cls(**fields)

    @property
    def operator(self) -> Operator:
        return self.operators[0]

    @property
    def indexer(self) -> Indexer:
        return replace(Indexer(**self._stage_fields()), heads=self.index_heads)

    @property
    def attention(self) -> SparseAttention:
        return SparseAttention(**self._stage_fields())

    @property
    def flops(self) -> int:
        return self.indexer.flops + self.attention.flops

    @property
    def bytes(self) -> int:
        return self.indexer.bytes + self.attention.bytes

    @property
    def memory_bytes(self) -> int:
        return self.indexer.memory_bytes + self.attention.memory_bytes + self._stored_bytes(0)

    def _stage_fields(self) -> dict[str, Any]:
        return {name: value for name, value in self.fields().items() if name != "index_heads"}

    def _outline(self) -> dict[str, Any]:
        attention = self.attention._outline()
        del attention["sparse_indices"]
        return {"indexer": self.indexer._outline(), "attention": attention}

    def make_inputs(self, generator: torch.Generator) -> dict[str, Any]:
        indexer, attention = self.indexer.make_inputs(generator), self.attention.make_inputs(generator)
        del attention["sparse_indices"]
        return {"indexer": indexer, "attention": attention}

    def hard_values(self, inputs: Arguments, generator: torch.Generator) -> dict[str, Any]:
        pages = self._hard_pages(inputs["attention"], NAMES, generator)
        arguments = {**with_blank_indices(**inputs), **pages}
        attention = pages | hard_attention_values(arguments, generator, makes_indices=False)
        return {"indexer": self.indexer.hard_values(inputs["indexer"], generator), "attention": attention}

    def checker(self, inputs: Arguments) -> Checker:
        attention = AttentionCall(with_blank_indices(**inputs))
        return PipelineChecker(
            self.indexer.checker(inputs["indexer"]),
            AttentionChecker(attention, self.attention._sample_size()),
        )
