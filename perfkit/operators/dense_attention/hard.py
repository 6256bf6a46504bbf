"""Dense attention's hard inputs: queries whose result depends on one key at an edge of the visible ones."""

from typing import Any

import numpy as np
import torch

from perfkit.core.rules import Arguments
from perfkit.operators.attention.hard import edge_directions, hard_keys, hard_queries, no_directions
from perfkit.operators.batch.quant import LATENT_DIM
from perfkit.operators.dense_attention.reference import DenseCall


def hard_dense_values(inputs: Arguments, generator: torch.Generator) -> dict[str, Any]:
    values = hard_keys(inputs, generator)
    call = DenseCall({**inputs, **values})
    requests = [request for request in call.batch.requests if request.seeing_rows]
    # The hard keys repeat, and a query sees all the copies. So the keys that it points at get new values.
    for request in requests:
        stop = min(request.kv_len + 1, call.batch.capacity(request))
        edges = torch.tensor([0, *range(max(1, request.visible(request.seeing_rows[0]) - 1), stop)])
        latent = torch.randn(len(edges), LATENT_DIM, generator=generator, dtype=call.key.dtype)
        call.key[call.batch.locate(request, edges)] = latent
    directions = no_directions(call)
    for request in requests:
        rows = request.seeing_rows
        last = np.array([request.visible(row) - 1 for row in rows])
        directions[rows.start : rows.stop] = edge_directions(call, request, np.zeros_like(last), last)
    return values | hard_queries(call, directions, generator)
