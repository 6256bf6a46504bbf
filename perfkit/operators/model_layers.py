"""The attention layers of whole models, and what they cost in one step."""

from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from perfkit.core.results import Status, require_columns
from perfkit.errors import ContractError, as_list, require_among, require_integer
from perfkit.operators.batch.case import BatchCase
from perfkit.operators.compressed_attention.case import DEFAULT_RATIOS, KEY_BYTES, CompressedAttention
from perfkit.operators.dense_attention.case import DenseAttention
from perfkit.operators.pipeline.case import Pipeline
from perfkit.stats.samples import samples_in

OP = "attention_layers"
MODES = {"dense": "dense", "sparse": "sparse", "csa": "CSA", "hca": "HCA", "swa": "SWA"}
_SETTINGS = ("heads", "topk", "index_heads", *MODES)
_STEP = ["model", "kv_len", "batch", "q_len", "tensor_parallel"]
_TIMES = ["time_us", "time_lo_us", "time_hi_us"]
_SUMS = ["flops", "bytes", "cache_bytes", *_TIMES, "least_us"]
_COUNTED = {"variant": "", "origin": "counted", "device": "any device", "chip": "", "cache": ""}


def attention_layers(
    models: Mapping[str, Mapping[str, Any]],
    kv_len: int | Iterable[int],
    *,
    tensor_parallel: int = 8,
    batch: int = 8,
    q_len: int = 1,
) -> pd.DataFrame:
    """Return a row for each model, mode and context, with the `case` of one layer on one rank.

    `layers` is how many such layers the model has. `flops`, `bytes` and `cache_bytes` are for one of them.
    Attention's caches have 16 bits. CSA's indexer has int8, since the vendor has no 16-bit one with a ratio.

    Args:
        models: For each model's name, a dict with `heads`, and with the number of layers in each mode:
            `dense`, `sparse` (the indexer and sparse attention), `csa` (with its indexer), `hca` and `swa`.
            A model that has an indexer needs `topk`, and may set `index_heads`. For other ratios than 4
            and 128, give `csa` or `hca` the layers of each ratio, as in `{2: 18, 4: 20}`.
        kv_len: The context of each request, or a list.
        tensor_parallel: The ranks that share the attention heads. Each has all indexer heads and all caches.
        batch: The number of requests.
        q_len: The query tokens of each request: 1, plus the speculative tokens.
    """
    if not (isinstance(models, Mapping) and models):
        raise ContractError(OP, "models", models, "expected a dict like {'mine': {'heads': 64, 'hca': 20}}")
    if not (contexts := sorted({require_integer(OP, "kv_len", size, 1) for size in as_list(kv_len)})):
        raise ContractError(OP, "kv_len", kv_len, "expected at least one value")
    sizes = {"batch": require_integer(OP, "batch", batch, 1), "q_len": require_integer(OP, "q_len", q_len, 1)}
    if q_len > contexts[0]:
        raise ContractError(OP, "kv_len", contexts[0], f"expected at least the {q_len} tokens of q_len")
    require_integer(OP, "tensor_parallel", tensor_parallel, 1)
    rows = []
    for name, model in models.items():
        _require_model(name, model, tensor_parallel)
        for (mode, ratio, count), context in product(_kinds_of_layer(name, model), contexts):
            label = MODES[mode] if ratio == DEFAULT_RATIOS.get(mode) else f"{MODES[mode]} (ratio {ratio})"
            fields = {"name": f"{name}: {label}", "kv_len": context, **sizes}
            case = _layer(mode, ratio, model, heads=model["heads"] // tensor_parallel, **fields)
            row = {"model": name, "mode": label, "layers": count, **fields}
            row |= {"tensor_parallel": tensor_parallel, "flops": case.flops, "bytes": case.bytes}
            rows.append(row | {"cache_bytes": _cache_bytes(case), "case": case})
    return pd.DataFrame(rows)


def attention_costs(layers: pd.DataFrame, results: pd.DataFrame | None = None) -> pd.DataFrame:
    """Return the layers with their times (`scope` is `layer`), and each model's sums (`scope` is `model`).

    A model has a time only if all its layers have one. Otherwise `status` and `reason` say why not. The ends
    of the layers' intervals are added up, so their errors are assumed not to cancel. `least_us` is the low
    end of a measured interval, without the time that was spent waiting for a core.

    Args:
        layers: The table of `pk.attention_layers`.
        results: What `pk.sweep` or `pk.predictions` returned for some or all of its cases, with one variant.
            Unset, the table has only the counts.
    """
    op = "attention_costs"
    require_columns(op, layers, [*_STEP, "mode", "layers", "case"])
    if layers.empty or layers.duplicated([*_STEP, "mode"]).any():
        reason = "expected the rows of pk.attention_layers, each once"
        raise ContractError(op, "layers", f"{len(layers)} rows", reason)
    source = _COUNTED if results is None else _source_of(op, results)
    timed = {} if results is None else {row["case"]: row for row in results.to_dict("records")}
    rows = pd.DataFrame([row | _outcome(timed.get(repr(row["case"]))) for row in layers.to_dict("records")])
    rows = rows.drop(columns="case").assign(scope="layer", op="one layer's attention")
    totals = pd.DataFrame([_total(model) for _, model in rows.groupby(_STEP, sort=False)])
    return pd.concat([rows, totals], ignore_index=True).assign(**source)


def _source_of(op: str, results: pd.DataFrame) -> dict[str, str]:
    require_columns(op, results, ["case", "status", "reason", "samples_us", *_TIMES, *_COUNTED])
    values = {name: [value for value in results[name].dropna().unique() if value] for name in _COUNTED}
    if any(len(distinct) > 1 for distinct in values.values()) or not results["case"].is_unique:
        reason = "expected one row for each case, all of one variant and from one device or chip"
        raise ContractError(op, "results", values, reason)
    return {name: distinct[0] if distinct else "" for name, distinct in values.items()}


def _require_model(name: str, model: Any, tensor_parallel: int) -> None:
    if not (isinstance(model, Mapping) and "heads" in model):
        raise ContractError(OP, f"model {name}", model, "expected a dict like {'heads': 64, 'hca': 20}")
    for setting, value in model.items():
        require_among(OP, f"setting of {name}", setting, _SETTINGS)
        if setting not in MODES:
            require_integer(OP, f"{setting} of {name}", value, 1)
    if (model.get("sparse") or model.get("csa")) and "topk" not in model:
        raise ContractError(
            OP, f"topk of {name}", None, "expected the number of keys that the indexer selects"
        )
    if model["heads"] % tensor_parallel:
        reason = f"expected a divisor of {name}'s {model['heads']} heads"
        raise ContractError(OP, "tensor_parallel", tensor_parallel, reason)


def _kinds_of_layer(name: str, model: Mapping[str, Any]) -> list[tuple[str, int | None, int]]:
    """Return the mode, the ratio and the number of each kind of layer that a model has."""
    kinds = []
    for mode in MODES:
        counts = model.get(mode, 0)
        if mode in ("csa", "hca") and isinstance(counts, Mapping):
            # A pipeline with a ratio of 1 would be sparse attention, and not CSA.
            counts = {require_integer(OP, f"{mode} ratio of {name}", key, 2): counts[key] for key in counts}
        else:
            counts = {DEFAULT_RATIOS.get(mode): counts}
        for ratio, count in counts.items():
            if require_integer(OP, f"{mode} of {name}", count, 0):
                kinds.append((mode, ratio, count))
    if not kinds:
        raise ContractError(
            OP, f"model {name}", model, f"expected layers in one or more of {', '.join(MODES)}"
        )
    return kinds


def _layer(mode: str, ratio: Any, model: Mapping[str, Any], **fields: Any) -> BatchCase:
    if mode == "dense":
        return DenseAttention(**fields)
    if mode in ("hca", "swa"):
        return CompressedAttention(mode=mode, ratio=ratio, **fields)
    if mode == "csa":
        fields |= {"ratio": ratio, "quant": "int8"}
    return Pipeline(topk=model["topk"], index_heads=model.get("index_heads", Pipeline.index_heads), **fields)


def _cache_bytes(case: Any) -> int:
    """Return the bytes that one layer must keep between steps, for all its requests."""
    if isinstance(case, Pipeline):
        return _cache_bytes(case.indexer) + _cache_bytes(case.attention)
    if not isinstance(case, CompressedAttention):
        return int(case.key_tokens * case.cache_bytes_per_token)
    window_keys = sum(group.window_keys * group.requests for group in case.key_counts)
    compressed_keys = 0 if case.mode == "swa" else case.batch * (case.longest_kv_len // case.ratio)
    return KEY_BYTES * (window_keys + compressed_keys)


def _outcome(row: dict[Any, Any] | None) -> dict[str, Any]:
    outcome: dict[str, Any] = dict.fromkeys([*_TIMES, "least_us", "draws_us"], np.nan) | {
        "calibrated": False,
        "is_disturbed": False,
    }
    if row is None:
        return outcome | {"status": Status.SKIPPED.value, "reason": "it was left out of the run"}
    outcome |= {name: row[name] for name in ("status", "reason", *_TIMES)}
    if row["status"] == Status.OK and row["origin"] == "predicted":
        outcome |= {"calibrated": row["calibrated"], "draws_us": np.asarray(row["draws_us"])}
    elif row["status"] == Status.OK:
        samples = samples_in(row)
        share_without_waits = np.median(samples.least_us) / np.median(samples.times_us)
        outcome["least_us"] = row["time_lo_us"] * share_without_waits
        outcome["is_disturbed"] = bool(samples.is_disturbed.mean() >= 0.5)
    return outcome


def _total(layers: pd.DataFrame) -> dict[Any, Any]:
    total = layers[_STEP].iloc[0].to_dict()
    total |= {"name": total["model"], "mode": "all", "scope": "model", "op": "attention over all layers"}
    total |= {name: (layers[name] * layers["layers"]).sum(skipna=False) for name in _SUMS}
    total["draws_us"] = sum(map(np.multiply, layers["draws_us"], layers["layers"]))
    total |= {"layers": layers["layers"].sum(), "calibrated": layers["calibrated"].all()}
    total |= {"is_disturbed": layers["is_disturbed"].any(), "status": Status.OK.value, "reason": ""}
    if untimed := layers[layers["status"] != Status.OK].to_dict("records"):
        total |= {"status": untimed[0]["status"], "reason": f"{untimed[0]['mode']}: {untimed[0]['reason']}"}
    return total
