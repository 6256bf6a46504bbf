"""Tiled dense attention: a tile of queries reads each tile of keys once, with an online softmax."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.core.tiling import knob
from perfkit.kernels.cpu.cores import CORE_COUNTS, default_cores, using_cores
from perfkit.operators.attention.dense import HEAD_ROWS, KEY_TILE, Mask, over_visible_keys
from perfkit.operators.attention.reference import AttentionCall
from perfkit.operators.batch.layout import Request
from perfkit.operators.dense_attention.reference import DenseCall


@dataclass(frozen=True)
class DenseTiling:
    cores: int = knob(CORE_COUNTS)
    query_tile: int = knob(range(1, 2049))
    key_tile: int = knob(range(1, 2**16 + 1))

    def resolved(self, arguments: Arguments) -> "DenseTiling":
        call = DenseCall(arguments)
        max_q_len = max(1, *(len(request.rows) for request in call.batch.requests))
        max_kv_len = max(1, *(request.kv_len for request in call.batch.requests))
        return DenseTiling(
            self.cores or default_cores(),
            self.query_tile or min(max_q_len, HEAD_ROWS // call.heads),
            self.key_tile or min(max_kv_len, KEY_TILE),
        )


def tiled(*, tiling: DenseTiling, **arguments: Any) -> Tensor | tuple[Tensor, ...]:
    with using_cores(tiling.cores):
        return over_visible_keys(DenseCall(arguments), tiling.query_tile, tiling.key_tile, _causal_mask)


def _causal_mask(call: AttentionCall, request: Request, rows: range) -> Mask:
    def mask(logits: Tensor, positions: range) -> None:
        # Only the last tiles have keys that some of the rows do not see.
        if positions.stop > request.visible(rows[0]):
            for row_logits, row in zip(logits, rows, strict=True):
                row_logits[:, max(0, request.visible(row) - positions.start) :] = -torch.inf

    return mask
