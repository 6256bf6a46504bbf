"""The indexer and sparse attention as one call, the way a model layer runs them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from perfkit.specs.accuracy import Checker
from perfkit.specs.attention.case import SparseAttention
from perfkit.specs.attention.contract import attention_of
from perfkit.specs.attention.reference import AttentionCall
from perfkit.specs.batch_case import BatchCase
from perfkit.specs.indexer.case import Indexer
from perfkit.specs.indexer.contract import indexer_of
from perfkit.specs.rules import Arguments, Operator, Rules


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
        return self.indexer.memory_bytes + self.attention.memory_bytes

    def _stage_fields(self) -> dict[str, Any]:
        return {name: value for name, value in self.fields().items() if name != "index_heads"}

    def _outline(self) -> dict[str, Any]:
        attention = self.attention._outline()
        del attention["sparse_indices"]
        return {"indexer": self.indexer._outline(), "attention": attention}

    def _generate(self, generator: torch.Generator) -> dict[str, Any]:
        indexer, attention = self.indexer._generate(generator), self.attention._generate(generator)
        del attention["sparse_indices"]
        return {"indexer": indexer, "attention": attention}

    def checker(self, inputs: Arguments) -> Checker:
        return _PipelineChecker(self, inputs["indexer"], inputs["attention"])


class _PipelineChecker(Checker):
    """Judges attention on the indices that the variant chose, since near-ties allow several choices."""

    def __init__(self, case: Pipeline, indexer: Arguments, attention: Arguments) -> None:
        self._case, self._attention = case, attention
        self._selection = case.indexer.checker(indexer)
        attended = AttentionCall(_with_blank_indices(indexer, attention))
        self.outputs = [self._selection.outputs[0], attended.outputs[0]]

    def compare(self, tensors: Sequence[Tensor]) -> float:
        indices, out = tensors
        selection_error = self._selection.compare([indices])
        attention = self._case.attention.checker({**self._attention, "sparse_indices": indices.cpu()})
        return max(selection_error, attention.compare([out]))
