"""The attention layers of whole models, and what they cost in one decode step."""

from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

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
_SUMS = ["flops", "bytes", "cache_bytes", *_TIMES]
_SOURCE = ["origin", "device", "chip", "cache"]


def attention_layers(
    models: Mapping[str, Mapping[str, int]],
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
            A model that has an indexer needs `topk`, and may set `index_heads`.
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
    require_integer(OP, "tensor_parallel", tensor_parallel, 1)
    rows = []
    for name, model in models.items():
        _require_model(name, model, tensor_parallel)
        for mode, context in product(filter(model.get, MODES), contexts):
            fields = {"name": f"{name}: {MODES[mode]}", "kv_len": context, **sizes}
            case = _layer(mode, model, heads=model["heads"] // tensor_parallel, **fields)
            row = {"model": name, "mode": MODES[mode], "layers": model[mode], **fields}
            row |= {"tensor_parallel": tensor_parallel, "flops": case.flops, "bytes": case.bytes}
            rows.append(row | {"cache_bytes": _cache_bytes(case), "case": case})
    return pd.DataFrame(rows)


def attention_costs(layers: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    """Return the layers with their times (`scope` is `layer`), and each model's sums (`scope` is `model`).

    A model has a time only if all its layers have one. Otherwise `status` and `reason` say why not. The ends
    of the layers' intervals are added up, so their errors are assumed not to cancel.

    Args:
        layers: The table of `pk.attention_layers`.
        results: What `pk.sweep` or `pk.predictions` returned for some or all of its cases, with one variant.
    """
    op = "attention_costs"
    require_columns(op, layers, [*_STEP, "layers", "case"])
    require_columns(op, results, ["case", "variant", "status", "reason", "samples_us", *_TIMES, *_SOURCE])
    sources = results[["variant", *_SOURCE[:3]]].drop_duplicates()
    if len(sources) > 1 or not results["case"].is_unique:
        reason = "expected one row for each case, and all of one variant and one device or chip"
        raise ContractError(op, "results", sources.to_dict("list"), reason)
    timed = {row["case"]: row for row in results.to_dict("records")}
    rows = pd.DataFrame([row | _outcome(timed.get(repr(row["case"]))) for row in layers.to_dict("records")])
    rows = rows.drop(columns="case").assign(scope="layer", op="one layer's attention")
    totals = pd.DataFrame([_total(model) for _, model in rows.groupby(_STEP, sort=False)])
    source = results.reindex(columns=["variant", *_SOURCE]).replace("", None).bfill()[:1].fillna("")
    table = pd.concat([rows, totals], ignore_index=True)
    return table.assign(**{name: next(iter(source[name]), "") for name in source})


def _require_model(name: str, model: Any, tensor_parallel: int) -> None:
    if not (isinstance(model, Mapping) and "heads" in model and any(map(model.get, MODES))):
        reason = f"expected a dict with heads, and with layers in one or more of {', '.join(MODES)}"
        raise ContractError(OP, f"model {name}", model, reason)
    for setting, value in model.items():
        require_among(OP, f"setting of {name}", setting, _SETTINGS)
        require_integer(OP, f"{setting} of {name}", value, 0 if setting in MODES else 1)
    if (model.get("sparse") or model.get("csa")) and "topk" not in model:
        raise ContractError(
            OP, f"topk of {name}", None, "expected the number of keys that the indexer selects"
        )
    if model["heads"] % tensor_parallel:
        reason = f"expected a divisor of {name}'s {model['heads']} heads"
        raise ContractError(OP, "tensor_parallel", tensor_parallel, reason)


def _layer(mode: str, model: Mapping[str, int], **fields: Any) -> BatchCase:
    if mode == "dense":
        return DenseAttention(**fields)
    if mode in ("hca", "swa"):
        return CompressedAttention(mode=mode, **fields)
    if mode == "csa":
        fields |= {"ratio": DEFAULT_RATIOS[mode], "quant": "int8"}
    return Pipeline(topk=model["topk"], index_heads=model.get("index_heads", Pipeline.index_heads), **fields)


def _cache_bytes(case: Any) -> int:
    """Return the bytes that one layer must keep between steps, in the requests that have a query."""
    if isinstance(case, Pipeline):
        return _cache_bytes(case.indexer) + _cache_bytes(case.attention)
    if not isinstance(case, CompressedAttention):
        return int(case.key_tokens * case.cache_bytes_per_token)
    window_keys = sum(group.window_keys * group.requests for group in case.key_counts)
    compressed_keys = 0 if case.mode == "swa" else case.batch * (case.longest_kv_len // case.ratio)
    return KEY_BYTES * (window_keys + compressed_keys)


def _outcome(row: dict[Any, Any] | None) -> dict[str, Any]:
    outcome = dict.fromkeys(_TIMES, float("nan")) | {"calibrated": False, "is_disturbed": False}
    if row is None:
        return outcome | {"status": Status.SKIPPED.value, "reason": "it was left out of the run"}
    if row["status"] == Status.OK:
        is_disturbed = samples_in(row).is_disturbed
        # The median is safe while most samples did not wait for a core.
        outcome["is_disturbed"] = bool(2 * is_disturbed.sum() >= max(1, len(is_disturbed)))
        outcome |= {name: row[name] for name in _TIMES} | {"calibrated": row.get("calibrated") is True}
    return outcome | {"status": row["status"], "reason": row["reason"]}


def _total(layers: pd.DataFrame) -> dict[Any, Any]:
    total = layers[_STEP].iloc[0].to_dict()
    total |= {"name": total["model"], "mode": "all", "scope": "model", "op": "attention over all layers"}
    total |= {name: (layers[name] * layers["layers"]).sum(skipna=False) for name in _SUMS}
    total |= {"layers": layers["layers"].sum(), "calibrated": layers["calibrated"].all()}
    total |= {"is_disturbed": layers["is_disturbed"].any(), "status": Status.OK.value, "reason": ""}
    if untimed := layers[layers["status"] != Status.OK].to_dict("records"):
        total |= {"status": untimed[0]["status"], "reason": f"{untimed[0]['mode']}: {untimed[0]['reason']}"}
    return total
