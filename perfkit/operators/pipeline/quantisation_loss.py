"""Measures the accuracy that an 8-bit cache loses, and the memory that it saves."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, cast

import pandas as pd
import torch
from torch import Tensor

from perfkit.core.case import Case
from perfkit.devices import find_device
from perfkit.errors import ContractError, as_list
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.call import call_operator
from perfkit.operators.pipeline.case import Pipeline, first_output


def quantisation_loss(
    cases: Pipeline | Iterable[Pipeline],
    quants: str | Sequence[str] = ("int8", "fp8"),
    device: str | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Compare 8-bit runs with the 16-bit run on the same values. Return a row for each case and format.

    `recall` is the share of the 16-bit indexer's keys that the 8-bit indexer also selects. `attention_error`
    is attention's relative L2 error on the 16-bit selection, and `pipeline_error` on the 8-bit selection.

    Args:
        cases: `pk.Pipeline` cases. Their `quant` is ignored.
        quants: Any of `"int8"`, `"fp8"` and `"hifloat8"`.
        device: Where to run. Unset, the first of NPU, CUDA and CPU.
        seed: The seed of the inputs.
    """
    device_name = find_device(device, "quantisation_loss").name
    rows = []
    for case in as_list(cases):
        if not isinstance(case, Pipeline) or case.given or not case.visible_pairs:
            reason = "expected a pk.Pipeline that makes its own inputs and has a visible key"
            raise ContractError("quantisation_loss", "cases", case, reason)
        if case.ratio > 1 or not case.rope:
            reason = "expected a pipeline with a rope part and no ratio, since only that has an 8-bit cache"
            raise ContractError("quantisation_loss", "cases", case, reason)
        for quant in (None, *as_list(quants)):
            quant_case = dataclasses.replace(case, quant=quant)
            inputs = quant_case.inputs(device_name, seed)
            indices = _run(quant_case.indexer, **inputs["indexer"])
            out = _run(quant_case.attention, **inputs["attention"], sparse_indices=indices)
            if quant is None:
                exact_indices, exact_out = indices, out
            same_keys_out = _run(quant_case.attention, **inputs["attention"], sparse_indices=exact_indices)
            indexer_bytes = quant_case.indexer.cache_bytes_per_token
            attention_bytes = cast(SparseAttention, quant_case.attention).cache_bytes_per_token
            rows.append(
                {
                    "case": repr(quant_case),
                    "op": quant_case.op,
                    **quant_case.columns(),
                    "format": quant or case.dtype,
                    "recall": recall(indices, exact_indices),
                    "attention_error": _relative_error(same_keys_out, exact_out),
                    "pipeline_error": _relative_error(out, exact_out),
                    "indexer_bytes_per_token": indexer_bytes,
                    "attention_bytes_per_token": attention_bytes,
                    "cache_bytes_per_token": indexer_bytes + attention_bytes,
                    "device": device_name,
                    "origin": "measured",
                }
            )
    return pd.DataFrame(rows)


def recall(indices: Tensor, exact: Tensor) -> float:
    """Return the share of `exact`'s positions that `indices` has in the same row. -1 is padding."""
    rows = zip(indices.cpu().flatten(0, -2), exact.cpu().flatten(0, -2), strict=True)
    matches = sum(int(torch.isin(wanted[wanted >= 0], chosen).sum()) for chosen, wanted in rows)
    return matches / int((exact >= 0).sum())


def _run(case: Case, **arguments: Any) -> Tensor:
    return first_output(
        call_operator(type(case), case.operator, variant=None, soc=None, check_contents=True, **arguments)
    )


def _relative_error(actual: Tensor, exact: Tensor) -> float:
    return float((actual.float() - exact.float()).norm() / exact.float().norm())
