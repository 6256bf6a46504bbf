"""The indexer and sparse attention as one call, the way a model layer runs them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from perfkit.core.checker import Checker
from perfkit.core.rules import Arguments, Operator
from perfkit.errors import ContractError
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.attention.checker import AttentionChecker
from perfkit.operators.attention.hard import hard_attention_values
from perfkit.operators.attention.reference import NAMES, AttentionCall, has_rope
from perfkit.operators.batch.case import BatchCase
from perfkit.operators.compressed_attention.case import CompressedAttention
from perfkit.operators.compressed_attention.reference import CompressedCall
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.pipeline.checker import PipelineChecker
from perfkit.operators.pipeline.contract import PIPELINE, second_stage, with_blank_indices


def first_output(result: Tensor | Sequence[Tensor]) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


@dataclass(frozen=True, kw_only=True, repr=False)
class Pipeline(BatchCase):
    """A case of the indexer followed by sparse attention on its indices, timed as one call.

    Args:
        kv_len: The tokens of each request, its queries included. A tuple gives one length for each request.
        q_len: The query tokens of each request, in the same way.
        batch: The number of requests. A tuple of lengths also sets it.
        heads, index_heads: The query heads of attention, and of the indexer.
        topk: The keys that the indexer selects for each query.
        ratio: The tokens in one compressed key. Above 1, the stages are DeepSeek-V4's: the indexer on
            compressed keys, and `CompressedAttention` in the mode CSA. The compressor is not included.
        rope: Whether sparse attention has a rope part. False is only for a 16-bit cache.
        dtype: `"bfloat16"` or `"float16"`.
        quant: `"int8"`, `"fp8"` or `"hifloat8"` selects the quantised operator for both stages. With a
            `ratio` it is only for the indexer, and the vendor's then needs int8 or fp8.
        causal: True is `sparse_mode=3`, and False is `sparse_mode=0`.
        layout_query, layout_kv: `"TND"` or `"BSND"`. Keys have the query's layout, or are paged: `"PA_BSND"`.
        page_size: The keys in one page.
        name: The case's name in tables.
        given: Your tensors. Only `Case.from_inputs` sets it.
    """

    operators = (PIPELINE,)

    heads: int = 128
    index_heads: int = 64
    ratio: int = 1
    rope: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._integer("index_heads", 1)
        self._integer("ratio", 1)
        self._among("rope", (True, False))
        if self.ratio > 1:
            # It has no effect, so it gets one value, and equal work makes equal cases.
            self._set("rope", True)
        if self.quant and not self.rope:
            reason = "expected True with quant, since the rows of an 8-bit cache have a rope part"
            raise ContractError(type(self).__name__, "rope", self.rope, reason)

    @classmethod
    def describing(cls, arguments: Arguments) -> Self:
        indexer = Indexer.describing(arguments["indexer"])
        attention = arguments["attention"]
        query = attention[second_stage(arguments["indexer"]).query]
        fields = indexer.fields() | {"heads": query.shape[-2], "dtype": query.dtype}
        return cls(**fields, index_heads=indexer.heads, rope=indexer.ratio > 1 or has_rope(attention))

    def inputs(self, device: str | torch.device = "cpu", seed: int = 0) -> dict[str, Any]:
        """Return the arguments of one call, as a dict for each stage.

        Args:
            device: Where the tensors go.
            seed: The same seed gives the same values on every device.
        """
        inputs = super().inputs(device, seed)
        # A user's metadata may have been made for another chip, or for another number of cores.
        inputs["attention"].pop("metadata", None)
        return inputs

    @property
    def operator(self) -> Operator:
        return self.operators[0]

    @property
    def indexer(self) -> Indexer:
        return replace(Indexer(**self._fields_without("rope")), heads=self.index_heads)

    @property
    def attention(self) -> SparseAttention | CompressedAttention:
        if self.ratio > 1:
            return CompressedAttention(**self._fields_without("rope", "quant"))
        return SparseAttention(**self._fields_without("ratio"))

    @property
    def flops(self) -> int:
        return self.indexer.flops + self.attention.flops

    @property
    def bytes(self) -> int:
        return self.indexer.bytes + self.attention.bytes

    @property
    def memory_bytes(self) -> int:
        return self.indexer.memory_bytes + self.attention.memory_bytes + self._stored_bytes(0)

    def _fields_without(self, *names: str) -> dict[str, Any]:
        return {name: value for name, value in self.fields().items() if name not in ("index_heads", *names)}

    def _outline(self) -> dict[str, Any]:
        return _joined(self.indexer._outline(), self.attention._outline())

    def make_inputs(self, generator: torch.Generator) -> dict[str, Any]:
        return _joined(self.indexer.make_inputs(generator), self.attention.make_inputs(generator))

    def hard_values(self, inputs: Arguments, generator: torch.Generator) -> dict[str, Any]:
        arguments = with_blank_indices(**inputs)
        if self.ratio > 1:
            attention = self.attention.hard_values(arguments, generator)
            del attention[second_stage(inputs["indexer"]).indices]
        else:
            pages = self._hard_pages(arguments, NAMES, generator)
            attention = pages | hard_attention_values({**arguments, **pages}, generator, makes_indices=False)
        return {"indexer": self.indexer.hard_values(inputs["indexer"], generator), "attention": attention}

    def checker(self, inputs: Arguments) -> Checker:
        attention = (CompressedCall if self.ratio > 1 else AttentionCall)(with_blank_indices(**inputs))
        return PipelineChecker(
            self.indexer.checker(inputs["indexer"]),
            AttentionChecker(attention, self.attention._sample_size()),
        )


def _joined(indexer: Arguments, attention: dict[str, Any]) -> dict[str, Any]:
    del attention[second_stage(indexer).indices]
    return {"indexer": indexer, "attention": attention}
