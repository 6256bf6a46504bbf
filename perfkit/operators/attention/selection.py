"""Index rows as an indexer gives them: as many visible entries as fit, and then -1."""

import numpy as np
import torch
from torch import Tensor

from perfkit.core.sizes import ceil_div
from perfkit.operators.batch.layout import Batch

SELECTIONS = ("random", "recent", "shared")


def selected_indices(batch: Batch, topk: int, selection: str, seed: int, block_size: int = 1) -> Tensor:
    rng = np.random.default_rng(seed)
    indices = np.full((batch.row_count, topk), -1, np.int32)
    for request in batch.requests:
        if selection == "shared":
            shared_order = rng.permutation(ceil_div(request.kv_len, block_size))
        for row in request.seeing_rows:
            blocks = ceil_div(request.visible(row), block_size)
            count = min(topk, blocks)
            if selection == "random":
                indices[row, :count] = rng.choice(blocks, count, replace=False)
            elif selection == "recent":
                indices[row, :count] = np.arange(blocks - count, blocks)
            else:
                indices[row, :count] = shared_order[shared_order < blocks][:count]
    return torch.from_numpy(indices).view(*batch.query_dims, 1, topk)
