"""What 8-bit caches cost in accuracy, and what they save in memory."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from perfkit import ops
from perfkit.core.case import Case
from perfkit.devices import find_device
from perfkit.errors import ContractError, as_list
from perfkit.operators.pipeline.case import Pipeline, first_output


def quantisation_loss(
    cases: Pipeline | Iterable[Pipeline],
    quants: str | Sequence[str] = ("int8", "fp8"),
    device: str | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """One row for each case and format, against the 16-bit run on the same values.

    `recall` is the share of the 16-bit indexer's keys that the 8-bit one also selects. `attention_error` is
    the relative L2 error of attention on the 16-bit selection, and `pipeline_error` on its own selection.
    """
    where = find_device(device, "quantisation_loss")
    rows = []
    for case in as_list(cases):
        if not isinstance(case, Pipeline) or case.given or not case.visible_pairs:
            reason = "expected a pk.Pipeline that makes its own inputs and has a visible key"
            raise ContractError("quantisation_loss", "cases", case, reason)
        for quant in (None, *as_list(quants)):
            own = dataclasses.replace(case, quant=quant)
            inputs = own.inputs(where.name, seed)
            indices = _run(own.indexer, **inputs["indexer"])
            out = _run(own.attention, **inputs["attention"], sparse_indices=indices)
            if quant is None:
                exact_indices, exact_out = indices, out
            same_keys_out = _run(own.attention, **inputs["attention"], sparse_indices=exact_indices)
            rows.append(
                {
                    "case": repr(own),
                    "op": own.op,
                    **own.columns(),
                    "format": quant or case.dtype,
                    "recall": recall(indices, exact_indices),
                    "attention_error": _relative_error(same_keys_out, exact_out),
                    "pipeline_error": _relative_error(out, exact_out),
                    "indexer_bytes_per_token": own.indexer.cache_bytes_per_token,
                    "attention_bytes_per_token": own.attention.cache_bytes_per_token,
                    "cache_bytes_per_token": own.indexer.cache_bytes_per_token
                    + own.attention.cache_bytes_per_token,
                    "device": where.name,
                    "origin": "measured",
                }
            )
    return pd.DataFrame(rows)


def recall(indices: Tensor, exact: Tensor) -> float:
    """The share of `exact`'s positions that `indices` has in the same row. -1 is padding."""
    rows = zip(indices.cpu().flatten(0, -2), exact.cpu().flatten(0, -2), strict=True)
    found = sum(int(torch.isin(wanted[wanted >= 0], chosen).sum()) for chosen, wanted in rows)
    return found / int((exact >= 0).sum())


def _run(case: Case, **arguments: Any) -> Tensor:
    return first_output(getattr(ops, case.op)(**arguments))


def _relative_error(actual: Tensor, exact: Tensor) -> float:
    return float((actual.float() - exact.float()).norm() / exact.float().norm())
