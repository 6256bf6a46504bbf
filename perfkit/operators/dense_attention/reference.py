"""Dense attention is sparse attention with every visible key selected."""

from typing import Any

import torch
from torch import Tensor

from perfkit.core.checker import Output
from perfkit.core.rules import Arguments
from perfkit.operators.attention.reference import NAMES, AttentionCall
from perfkit.operators.batch.layout import QUERY_LENGTHS, Request

# The vendor's dense call takes the lengths as Python lists, which the host reads.
LENGTH_NAMES = {"actual_seq_qlen": QUERY_LENGTHS, "actual_seq_kvlen": NAMES.lengths}


def as_sparse_arguments(arguments: Arguments) -> dict[str, Any]:
    """Return views of a dense call's arguments, with sparse attention's names and axes, and no indices."""
    same = {name: arguments[name] for name in ("query", "query_rope", "block_table", "sparse_mode")}
    caches = {name: arguments[name].transpose(1, 2) for name in ("key", "value", "key_rope")}
    lengths = {
        new: torch.tensor(arguments[old], dtype=torch.int32, device="cpu")
        for old, new in LENGTH_NAMES.items()
    }
    settings = {"layout_query": "TND", NAMES.layout: "PA_BSND", "scale_value": arguments["softmax_scale"]}
    return same | caches | lengths | settings


class DenseCall(AttentionCall):
    def __init__(self, arguments: Arguments) -> None:
        super().__init__(as_sparse_arguments(arguments))

    def selected(self, request: Request, row: int) -> Tensor:
        return torch.arange(request.visible(row), device=self.key.device)

    @property
    def outputs(self) -> list[Output]:
        return [super().outputs[0], Output("softmax_lse", (0,), torch.float32)]


def reference(**arguments: Any) -> Tensor | tuple[Tensor, ...]:
    return DenseCall(arguments).reference()
