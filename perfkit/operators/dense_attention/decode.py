"""Predicts a model's attention in one decode step: dense, sparse, and sparse with 8-bit caches."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import pandas as pd

from perfkit import chips
from perfkit.ascend.model.base import Plan
from perfkit.ascend.model.pairs import compare_predictions
from perfkit.ascend.model.plan import DEFAULT_SOC
from perfkit.ascend.model.predict import GivenCalibration, Prediction, predict
from perfkit.chips import Chip, Family
from perfkit.core.variant import Variant
from perfkit.errors import ContractError, as_list, require_among, require_integer
from perfkit.operators.attention.contract import POWERS_OF_TWO
from perfkit.operators.dense_attention.case import DenseAttention
from perfkit.operators.pipeline.case import Pipeline

OP = "decode_attention"


class Model(NamedTuple):
    layers: int
    heads: int
    index_heads: int
    max_kv_len: int


# From the same configurations as the files in data/workloads/.
MODELS = {"DeepSeek-V3.2": Model(61, 128, 64, 163840), "GLM-5": Model(78, 64, 32, 202752)}
# The 8-bit format that vllm-ascend uses.
QUANT = {Family.A2_A3: "int8", Family.ASCEND_950: "fp8"}
CONTEXTS = [size << doublings for doublings in range(8) for size in (2048, 3072)]
# Each form of attention, and the form that it is compared with.
BASELINES = {"dense": "dense", "sparse": "dense", "8-bit sparse": "sparse"}


def decode_attention(
    soc: str | Chip = DEFAULT_SOC,
    *,
    tensor_parallel: int = 8,
    batch: int | Iterable[int] = 8,
    kv_len: int | Iterable[int] | None = None,
    q_len: int = 1,
    model: str | Iterable[str] = tuple(MODELS),
    calibration: GivenCalibration = None,
) -> pd.DataFrame:
    """Predict the vendor's attention kernels on one rank, for each model, batch and context.

    Returns a table like that of `pk.compare_predictions`. Its variants are `dense`, `sparse` (the indexer and
    sparse attention, against `dense`) and `8-bit sparse` (against `sparse`). `time_us` is for one layer.
    `step_us` and `cache_bytes` are for all `layers`, and `memory_share` is the cache's share of the memory.

    Args:
        soc: The chip's full name, or a `pk.Chip`.
        tensor_parallel: The ranks that share the attention heads. Each has all indexer heads and both caches.
        batch: The number of requests, or a list of such numbers.
        kv_len: The context of each request, or a list. Unset, it goes from top-k to the model's longest.
        q_len: The query tokens of each request: 1, plus the speculative tokens.
        model: `"DeepSeek-V3.2"`, `"GLM-5"`, or a list.
        calibration: As in `pk.predict`.
    """
    chip = chips.chip(soc, OP)
    batches, contexts = _sizes("batch", batch), [] if kv_len is None else _sizes("kv_len", kv_len)
    steps = [
        _three_forms(case, chip, calibration)
        for name in _values("model", model)
        for case in _sparse_cases(name, tensor_parallel, batches, contexts, q_len)
    ]
    predictions = [step[form] for step in steps for form in BASELINES]
    baselines = [step[form] for step in steps for form in BASELINES.values()]
    table = compare_predictions(predictions, baselines)
    layers = table["name"].map(lambda name: MODELS[name].layers)
    cache_bytes = layers * [_layer_cache_bytes(prediction.plan) for prediction in predictions]
    return table.assign(
        baseline=table["variant"].map(BASELINES),
        tensor_parallel=tensor_parallel,
        layers=layers,
        step_us=layers * table["time_us"],
        cache_bytes=cache_bytes,
        # The memory of some chips is not known.
        memory_share=cache_bytes / (chip.hbm_bytes or math.nan),
    )


def _values(argument: str, given: Any) -> list[Any]:
    if not (values := as_list(given)):
        raise ContractError(OP, argument, given, "expected at least one value")
    return values


def _sizes(argument: str, given: Any) -> list[int]:
    return list(dict.fromkeys(require_integer(OP, argument, size, 1) for size in _values(argument, given)))


def _sparse_cases(
    name: str, tensor_parallel: int, batches: list[int], contexts: list[int], q_len: int
) -> list[Pipeline]:
    require_among(OP, "model", name, MODELS)
    _, heads, index_heads, max_kv_len = MODELS[name]
    require_among(OP, "tensor_parallel", tensor_parallel, [size for size in POWERS_OF_TWO if size <= heads])
    require_integer(OP, "q_len", q_len, 1)
    contexts = contexts or [*(size for size in CONTEXTS if size < 0.9 * max_kv_len), max_kv_len]
    sizes: dict[str, Any] = {"q_len": q_len, "heads": heads // tensor_parallel, "index_heads": index_heads}
    pairs = product(batches, contexts)
    return [Pipeline(name=name, batch=batch, kv_len=context, **sizes) for batch, context in pairs]


def _three_forms(sparse: Pipeline, chip: Chip, calibration: GivenCalibration) -> dict[str, Prediction]:
    shared = {name: getattr(sparse, name) for name in ("name", "batch", "q_len", "kv_len", "heads")}
    cases = DenseAttention(**shared), sparse, replace(sparse, quant=QUANT[chip.family])
    return {
        form: predict(case, Variant("vendor", label=form), chip, calibration=calibration)
        for form, case in zip(BASELINES, cases, strict=True)
    }


def _layer_cache_bytes(plan: Plan) -> int:
    cases: list[Any] = [stage.case for stage in plan.stages or [plan]]
    return sum(case.key_tokens * case.cache_bytes_per_token for case in cases)
