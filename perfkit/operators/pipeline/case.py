"""The indexer and sparse attention as one call, the way a model layer runs them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from perfkit.core.checker import Checker
from perfkit.core.rules import Arguments, Operator, Rules
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.attention.checker import AttentionChecker
from perfkit.operators.attention.contract import attention_of
from perfkit.operators.attention.hard import hard_values
from perfkit.operators.attention.reference import NAMES, AttentionCall
from perfkit.operators.batch.case import BatchCase
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.indexer.contract import indexer_of


def chain(select: Callable[..., Any], attend: Callable[..., Any]) -> Callable[..., tuple[Tensor, Tensor]]:
    """A pipeline kernel from its two stages. It returns the indices and the attention output."""

    def run(indexer: Arguments, attention: Arguments) -> tuple[Tensor, Tensor]:
        indices = first_output(select(**indexer))
        return indices, first_output(attend(**attention, sparse_indices=indices))

    return run


def first_output(result: Tensor | Sequence[Tensor]) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def _with_blank_indices(indexer: Arguments, attention: Arguments) -> Arguments:
    query = indexer["query"]
    blank = torch.full((), -1, dtype=torch.int32, device=query.device)
    return {**attention, "sparse_indices": blank.expand(*query.shape[:-2], 1, indexer["sparse_count"])}


def _contract(rules: Rules) -> None:
    for name in ("indexer", "attention"):
        if not isinstance(rules.arguments[name], Mapping):
            rules.fail(name, type(rules.arguments[name]), "expected a dict of that stage's arguments")
    indexer, attention = rules.arguments["indexer"], rules.arguments["attention"]
    rules.stage(indexer_of(indexer), indexer)
    attention = _with_blank_indices(indexer, attention)
    rules.stage(attention_of(attention), attention)


@dataclass(frozen=True, kw_only=True, repr=False)
class Pipeline(BatchCase):
    """An indexer of `index_heads` feeding attention of `heads`. `quant` applies to both caches."""

    operators = (Operator("pipeline", ("indexer", "attention"), {}, _contract),)

    heads: int = 128
    index_heads: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        self._integer("index_heads", 1)

    @classmethod
    def describing(cls, arguments: Arguments) -> Self:
        indexer = Indexer.describing(arguments["indexer"])
        query = arguments["attention"]["query"]
        own = {"heads": query.shape[-2], "dtype": query.dtype, "index_heads": indexer.heads}
        fields: dict[str, Any] = indexer.fields() | own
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
        attention = pages | hard_values(
            {**_with_blank_indices(**inputs), **pages}, generator, makes_indices=False
        )
        return {"indexer": self.indexer.hard_values(inputs["indexer"], generator), "attention": attention}

    def checker(self, inputs: Arguments) -> Checker:
        attention = AttentionCall(_with_blank_indices(**inputs))
        return _PipelineChecker(
            self.indexer.checker(inputs["indexer"]),
            AttentionChecker(attention, self.attention._sample_size()),
        )


class _PipelineChecker(Checker):
    """Judges attention on the indices that the variant chose, since near-ties allow several choices."""

    def __init__(self, selection: Checker, attention: AttentionChecker) -> None:
        self._selection, self._attention = selection, attention
        self.outputs = [selection.outputs[0], attention.outputs[0]]

    def using(self, seed: int, tolerance: float | None) -> Self:
        self._selection.using(seed, tolerance)
        self._attention.using(seed, tolerance)
        return self

    def compare(self, tensors: Sequence[Tensor]) -> float:
        indices, out = (tensor.cpu() for tensor in tensors)
        try:
            selection_error = self._selection.compare([indices])
            self._attention.use_indices(indices)
            return max(selection_error, self._attention.compare([out]))
        finally:
            self.revision = self._selection.revision + self._attention.revision
