"""Which model's attention costs least: predicted for a chip, and measured on this machine."""

from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

import pandas as pd

from perfkit import chips
from perfkit.core.results import Status, require_columns
from perfkit.display import text
from perfkit.errors import ContractError
from perfkit.show.findings.prose import Finding, together, two_digits
from perfkit.show.series import listed, short_size
from perfkit.stats.draws import judge_predicted
from perfkit.stats.verdicts import MIN_EFFECT

OP = "findings.attention_answer"
LIMITS = (
    "This ranks cost and not quality, and leaves out the compressor, the projections and the 8-bit cache."
)
_UNTIMED = {Status.WRONG: "had a wrong result", Status.FAILED: "failed", Status.REJECTED: "was refused"}


def attention_answer(predicted: pd.DataFrame, measured: pd.DataFrame, soc: str | chips.Chip) -> Finding:
    """Say in five sentences which model's and which mode's attention costs least.

    Args:
        predicted: The table of `pk.attention_costs` for predictions, at one batch.
        measured: The same for a sweep. Its batch and contexts may be others.
        soc: The chip of the predictions, to say which caches are too large for it.
    """
    for argument, table in (("predicted", predicted), ("measured", measured)):
        require_columns(OP, table, ("scope", "name", "kv_len", "cache_bytes", "is_disturbed", "origin"))
        if table.empty or table.duplicated(["name", "kv_len"]).any():
            raise ContractError(
                OP, argument, f"{len(table)} rows", "expected one table of pk.attention_costs"
            )
        # A sweep of no cases has no origin.
        if not table["origin"].isin([argument, ""]).all():
            raise ContractError(OP, argument, listed(table["origin"]), f"expected {argument} rows")
    chip = chips.chip(soc, OP)
    if not predicted["chip"].isin([chip.label, ""]).all():
        raise ContractError(OP, "soc", soc, f"expected the predictions' chip, {listed(predicted['chip'])}")
    models, layers = (predicted[predicted["scope"] == scope] for scope in ("model", "layer"))
    calibrated = models.dropna(subset="time_us")["calibrated"]
    doubt = "" if calibrated.all() else " (partly uncalibrated)" if calibrated.any() else " (uncalibrated)"
    return together(
        f"Predicted for {chip.label}{doubt} at {_step(models)}: {_ranking(models)}.",
        _all_layers(models, chip.hbm_bytes),
        _one_layer(layers),
        _measured(measured[measured["scope"] == "model"]),
        LIMITS,
    )


def _step(rows: pd.DataFrame) -> str:
    row = rows.iloc[0]
    queries = [f"q_len {row['q_len']}"] if row["q_len"] > 1 else []
    return _joined([f"TP{row['tensor_parallel']}", f"batch {row['batch']}", *queries])


def _joined(parts: Iterable[str]) -> str:
    *others, last = parts
    return f"{', '.join(others)} and {last}" if others else last


def _by_context(rows: pd.DataFrame, describe: Callable[[pd.DataFrame], str]) -> dict[str, str]:
    """Return each description that is not empty, and its contexts, with neighbours joined into ranges."""
    described = [(describe(group), short_size(context)) for context, group in rows.groupby("kv_len")]
    ranges: dict[str, list[str]] = {}
    for words, run in groupby(described, key=lambda pair: pair[0]):
        contexts = [context for _, context in run]
        ranges.setdefault(words, []).append(" to ".join(dict.fromkeys([contexts[0], contexts[-1]])))
    return {words: _joined(contexts) for words, contexts in ranges.items() if words}


def _by_time(rows: pd.DataFrame) -> list[dict[Any, Any]]:
    return rows.dropna(subset="time_us").sort_values("time_us").to_dict("records")


def _fastest(rows: pd.DataFrame) -> str:
    timed = _by_time(rows)
    if len(timed) < 2:
        return ""
    if all(_is_clearly_faster(timed[0], other) for other in timed[1:]):
        return f"{timed[0]['name']} is fastest"
    return "no model is clearly fastest"


def _is_clearly_faster(row: dict[Any, Any], other: dict[Any, Any]) -> bool:
    if row["origin"] == "predicted":
        # Two predictions share constants, so their intervals can overlap although their ratio is sure.
        return judge_predicted(other, row, 1 + MIN_EFFECT).verdict == "faster"
    return bool(row["time_hi_us"] * (1 + MIN_EFFECT) < other["least_us"])


def _ranking(models: pd.DataFrame) -> str:
    ranking = ", and ".join(
        f"{words} at {contexts} tokens" for words, contexts in _by_context(models, _fastest).items()
    )
    names_by_gap: dict[tuple[str, str], list[str]] = {}
    for name, rows in models.groupby("name", sort=False):
        for gap in _by_context(rows, _why_untimed).items():
            names_by_gap.setdefault(gap, []).append(str(name))
    gaps = ", and ".join(
        f"{_joined(names)} {words if len(names) == 1 else words.replace('was ', 'were ')} at {contexts}"
        for (words, contexts), names in names_by_gap.items()
    )
    if not gaps:
        return ranking or "there is only one model, so none is ranked"
    return f"of the models with a time, {ranking} ({gaps})" if ranking else f"none is ranked, since {gaps}"


def _why_untimed(rows: pd.DataFrame) -> str:
    status = rows["status"].iloc[0]
    return "" if status == Status.OK else _UNTIMED.get(status, "was skipped")


def _rounded(number: float) -> str:
    return text(two_digits(number))


def _total_time(row: dict[Any, Any]) -> str:
    time = "an unknown time" if pd.isna(row["time_us"]) else f"{_rounded(row['time_us'] / 1e3)} ms"
    return f"{time} for {row['name']}"


def _all_layers(models: pd.DataFrame, memory_bytes: int | None) -> str:
    context = models["kv_len"].max()
    parts: list[str] = []
    for row in models[models["kv_len"] == context].sort_values("time_us").to_dict("records"):
        cache = f"{_rounded(row['cache_bytes'] / 1e9)} GB{'' if parts else ' of cache'}"
        parts.append(f"{_total_time(row)} ({cache})")
    sentence = f"At {short_size(context)}, one step's attention is predicted to take {_joined(parts)}"
    if memory_bytes and models["cache_bytes"].max() > memory_bytes:
        sentence += f", but the chip holds only {_rounded(memory_bytes / 1e9)} GB"
    return f"{sentence}."


def _one_layer(layers: pd.DataFrame) -> str:
    timed = layers.dropna(subset="time_us")
    if timed.empty:
        return "No layer has a prediction."
    context = timed["kv_len"].max()
    modes = timed[timed["kv_len"] == context].sort_values("time_us").groupby("mode", sort=False)["time_us"]
    times = _joined(
        f"{' to '.join(dict.fromkeys(map(_rounded, (times_us.min(), times_us.max()))))} µs for {mode}"
        for mode, times_us in modes
    )
    return f"At {short_size(context)}, one layer with its indexer is predicted to take {times}."


def _measured(models: pd.DataFrame) -> str:
    device, chip = models["device"].iloc[0], models["chip"].iloc[0]
    if not device:
        return "Nothing was measured here."
    machine = f"{'a busy ' if models['is_disturbed'].any() else ''}{device}{f' ({chip})' if chip else ''}"
    start = f"Measured on {machine} at {_step(models)}"
    if not device.startswith("npu"):
        return f"{start}, which is no evidence about an NPU: {_ranking(models)}."
    timed = models.dropna(subset="time_us")
    if timed.empty:
        return f"{start}: {_ranking(models)}."
    context = timed["kv_len"].max()
    times = _joined(map(_total_time, _by_time(timed[timed["kv_len"] == context])))
    return f"{start}: {_ranking(models)}, and at {short_size(context)} a step takes {times}."
