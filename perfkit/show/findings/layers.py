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
from perfkit.show.series import is_predicted, listed, short_size
from perfkit.stats.draws import judge_predicted
from perfkit.stats.verdicts import MIN_EFFECT

OP = "findings.attention_answer"
LIMITS = (
    "The modes do not compute the same thing, so this ranks cost and not quality; all totals leave out the "
    "compressor and the projections, and have 16-bit attention caches, not the 8-bit cache."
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
        require_columns(OP, table, ("scope", "name", "kv_len", "cache_bytes", "is_disturbed"))
        if table.empty or table.duplicated(["name", "kv_len"]).any():
            raise ContractError(
                OP, argument, f"{len(table)} rows", "expected one table of pk.attention_costs"
            )
        if (is_predicted(table) != (argument == "predicted")).any():
            raise ContractError(OP, argument, listed(table["origin"]), f"expected {argument} rows")
    models, layers = (predicted[predicted["scope"] == scope] for scope in ("model", "layer"))
    longest = models[models["kv_len"] == models["kv_len"].max()]
    calibrated = models.dropna(subset="time_us")["calibrated"]
    doubt = "" if calibrated.all() else " (partly uncalibrated)" if calibrated.any() else " (uncalibrated)"
    return together(
        f"As predicted for {listed(predicted['chip'])}{doubt} at {_step(models)}: {_ranking(models)}.",
        _one_layer(layers),
        _counts(longest, chips.chip(soc, OP).hbm_bytes),
        _measured(measured[measured["scope"] == "model"]),
        LIMITS,
    )


def _step(rows: pd.DataFrame) -> str:
    return f"TP{rows['tensor_parallel'].iloc[0]} and batch {rows['batch'].iloc[0]}"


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


def _leader(rows: pd.DataFrame) -> str:
    timed = _by_time(rows)
    return timed[0]["name"] if len(timed) > 1 else ""


def _doubt(rows: pd.DataFrame) -> str:
    timed = _by_time(rows)
    return "" if all(_is_clearly_faster(timed[0], other) for other in timed[1:]) else "the lead is not clear"


def _is_clearly_faster(row: dict[Any, Any], other: dict[Any, Any]) -> bool:
    if row["origin"] == "predicted":
        # Two predictions share constants, so their intervals can overlap although their ratio is sure.
        return judge_predicted(other, row, 1 + MIN_EFFECT).verdict == "faster"
    return bool(row["time_hi_us"] * (1 + MIN_EFFECT) < other["least_us"])


def _ranking(models: pd.DataFrame) -> str:
    leaders = [
        f"{name} is fastest at context {where}" for name, where in _by_context(models, _leader).items()
    ]
    among = "of the models with a time, " if models["time_us"].isna().any() else ""
    ranking = among + ", and ".join(leaders) if leaders else "no two models can be ranked"
    for words, contexts in _by_context(models, _doubt).items():
        ranking += f", but {words} at {contexts}"
    if models["is_disturbed"].any():
        ranking += " (the machine was busy)"
    gaps: dict[tuple[str, str], list[str]] = {}
    for name, rows in models.groupby("name", sort=False):
        for words, contexts in _by_context(rows, _why_untimed).items():
            gaps.setdefault((words, contexts), []).append(str(name))
    for (words, contexts), names in gaps.items():
        words = words if len(names) == 1 else words.replace("was ", "were ")
        ranking += f"; {_joined(names)} {words} at {contexts}"
    return ranking + _totals(models)


def _why_untimed(rows: pd.DataFrame) -> str:
    status = rows["status"].iloc[0]
    return "" if status == Status.OK else _UNTIMED.get(status, "was skipped")


def _rounded(number: float) -> str:
    return text(two_digits(number))


def _totals(models: pd.DataFrame) -> str:
    """Return the times at the longest context that has the most of them, as the end of a sentence."""
    timed = models.dropna(subset="time_us")
    if timed.empty:
        return ""
    counts = timed.groupby("kv_len").size()
    context = counts[counts == counts.max()].index.max()
    rows = _by_time(timed[timed["kv_len"] == context])
    times = _joined(f"{_rounded(row['time_us'] / 1e3)} ms for {row['name']}" for row in rows)
    return f"; at {short_size(context)}, a decode step's attention over all layers takes {times}"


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
    return f"At {short_size(context)}, one layer, including its indexer, is predicted to take {times}."


def _counts(models: pd.DataFrame, memory_bytes: int | None) -> str:
    def cache(row: dict[Any, Any]) -> str:
        too_large = " (too large for the chip)" if memory_bytes and row["cache_bytes"] > memory_bytes else ""
        return f"{_rounded(row['cache_bytes'] / 1e9)} GB for {row['name']}{too_large}"

    caches = _joined(map(cache, models.sort_values("cache_bytes").to_dict("records")))
    sentence = f"At {short_size(models['kv_len'].iloc[0])}, a rank's cache takes {caches}"
    least, most = (models.sort_values("flops").iloc[position] for position in (0, -1))
    if (factor := two_digits(most["flops"] / least["flops"])) > 1:
        sentence += f"; {most['name']} needs the most FLOPs, {text(factor)}× as many as {least['name']}"
    return f"{sentence}."


def _measured(models: pd.DataFrame) -> str:
    device, chip = models["device"].iloc[0], models["chip"].iloc[0]
    if not device:
        return "Nothing was measured here."
    machine = f"{device} ({chip})" if chip else device
    if not device.startswith("npu"):
        machine += ", which is no evidence about an NPU,"
    return f"Measured here on {machine} at {_step(models)}: {_ranking(models)}."
