"""Tiled dense attention: sparse attention's kernel, with every visible key selected."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from typing_extensions import Self

from perfkit.core.rules import Arguments
from perfkit.operators.attention.cpu import AttentionTiling, attend_selected
from perfkit.operators.dense_attention.reference import DenseCall


@dataclass(frozen=True)
class DenseTiling(AttentionTiling):
    def resolved(self, arguments: Arguments) -> Self:
        return self.for_keys(arguments["query"], max(arguments["actual_seq_kvlen"], default=0))


def tiled(*, tiling: DenseTiling, **arguments: Any) -> Tensor | tuple[Tensor, ...]:
    return attend_selected(DenseCall(arguments), tiling)
