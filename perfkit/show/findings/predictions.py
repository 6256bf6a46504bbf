"""What limits a predicted kernel, and the cost model's error."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from perfkit.core.results import require_columns
from perfkit.display import text
from perfkit.errors import as_list
from perfkit.show.findings.prose import Finding, together
from perfkit.show.series import (
    require_prediction,
)

if TYPE_CHECKING:
    from perfkit.ascend.model.predict import Prediction

# A fit to total times cannot order two pipes whose ratio is above this.
_CLOSE = 0.85


def limit(prediction: "Prediction") -> Finding:
    """Say a prediction's time, which pipe limits it, and how evenly the cores are used.

    Args:
        prediction: What `pk.predict` returns.
    """
    require_prediction("findings.limit", prediction)
    plan = prediction.plan
    bound = prediction.bound
    if not prediction.time_us:
        return Finding("No kernel is launched.")
    if bound == "none":
        return Finding(f"No core has work, so the predicted {text(prediction.time_us)} µs is all fixed cost.")
    _, largest = max((us, name) for (pipe, name), us in prediction.parts.items() if pipe == bound)
    close = _close_pipes(prediction)
    close_note = (
        f" The model cannot tell it from {' or '.join(close)}, which is nearly as long." if close else ""
    )
    return Finding(
        f"On {plan.chip.label}, {plan.kernel} is predicted to take {text(prediction.time_us)} µs "
        f"({text(prediction.lo_us)} to {text(prediction.hi_us)}, {prediction.timer} timer), of which "
        f"{prediction.fixed_us / prediction.time_us:.0%} is fixed cost. The longest pipe is {bound}, at "
        f"{text(prediction.pipes[bound])} µs, and its largest part is {largest}.{close_note} "
        f"{plan.idle_cores} of {len(plan.cores)} cores are idle, and the mean core has {plan.balance:.0%} of "
        f"the busiest one's work. {prediction.caveat}".strip()
    )


def _close_pipes(prediction: "Prediction") -> list[str]:
    longest_us = prediction.pipes[prediction.bound] or 1
    return [pipe for pipe, us in prediction.pipes.items() if _CLOSE < us / longest_us < 1]


def model_error(accuracy: pd.DataFrame, least_rows: int = 10) -> Finding:
    """Say the model's error on timings that its fit did not use, for each row of the table.

    Args:
        accuracy: The table of `pk.published.accuracy`.
        least_rows: Leave out a row with fewer published timings than this.
    """
    require_columns("findings.model_error", accuracy, ("rows", "median_error", "roofline_median_error"))
    lines = [
        f"For {_timings_of(group, row)}, the error is {row['median_error']:.0%} at the median and "
        f"{row['p90_error']:.0%} at the 90th percentile, where a plain roofline's median is "
        f"{row['roofline_median_error']:.0%}. The interval holds {row['covered']:.0%} of "
        f"{row['rows']} timings"
        + (f", and {row['modified']} of them are from modified kernels." if row["modified"] else ".")
        for group, row in accuracy[accuracy["rows"] >= least_rows].to_dict("index").items()
    ]
    return together(*lines or [f"No group has {least_rows} published timings."])


def _timings_of(group: Any, row: dict[Any, Any]) -> str:
    if group == "all":
        return f"all timings of {row['publishers']} publishers"
    return " on ".join(map(str, as_list(group)))


def tiling_answer(prediction: "Prediction", tilings: pd.DataFrame, judged: pd.DataFrame) -> Finding:
    """Say in at most five sentences how far the model is off, what limits a case, and which tiling helps.

    Args:
        prediction: What `pk.predict` returns for the vendor's tiling.
        tilings: The table of `pk.compare` for the predictions of that tiling and of others.
        judged: The table of `pk.published.left_out`, with whole publishers left out.
    """
    require_prediction("findings.tiling_answer", prediction)
    require_columns("findings.tiling_answer", tilings, ("variant", "baseline", "verdict", "speedup"))
    require_columns("findings.tiling_answer", judged, ("op", "product", "predicted_us"))
    return together(
        _trust(prediction, judged),
        _time_and_limit(prediction),
        _best_tiling(tilings, prediction.plan.variant.label),
    )


def _trust(prediction: "Prediction", judged: pd.DataFrame) -> str:
    from perfkit.ascend.published import accuracy  # It needs torch, and other findings do not.

    if judged.empty:
        return "No published timing was predicted, so the cost model's error is unknown."
    overall = accuracy(judged, []).to_dict("records")[0]
    headline = (
        f"With a whole publisher left out of its fit, the cost model misses that publisher's timings by "
        f"{overall['median_error']:.0%} at the median and {overall['p90_error']:.0%} at the 90th percentile."
    )
    op, product = prediction.plan.case.op, prediction.plan.chip.product
    alike = judged[(judged["op"] == op) & (judged["product"] == product)]
    if alike.empty:
        return f"{headline} None of those timings is of {op} on a {product}, so its error may be larger."
    median_error = accuracy(alike, [])["median_error"].iloc[0]
    timings = "the one timing" if len(alike) == 1 else f"the {len(alike)} timings"
    return f"{headline} For {timings} of {op} on a {product}, the median error is {median_error:.0%}."


def _time_and_limit(prediction: "Prediction") -> str:
    plan = prediction.plan
    if not prediction.time_us or prediction.bound == "none":
        return limit(prediction)
    if prediction.fixed_us > prediction.time_us / 2:
        cause = f"fixed cost, which is {prediction.fixed_us / prediction.time_us:.0%} of that time"
    elif close := _close_pipes(prediction):
        cause = f"the {' or '.join([prediction.bound, *close])} pipe, which the model cannot tell apart"
    else:
        cause = f"the {prediction.bound} pipe"
    idle = f", while {plan.idle_cores} of its {len(plan.cores)} cores have no work" if plan.idle_cores else ""
    warning = "" if prediction.calibrated else ", uncalibrated"
    return (
        f"On {plan.chip.label}, this case is predicted to take {text(prediction.time_us)} µs "
        f"({text(prediction.lo_us)} to {text(prediction.hi_us)}{warning}). It is limited by {cause}{idle}."
    )


def _best_tiling(tilings: pd.DataFrame, vendor: str) -> str:
    others = tilings[tilings["variant"] != vendor].dropna(subset="speedup")
    if others.empty:
        return "There is no other tiling to try on this chip."
    faster = others[others["verdict"] == "faster"]
    unclear = others[(others["verdict"] == "unclear") & (others["speedup"] > 1)]
    if faster.empty and unclear.empty:
        return "No tiling one step from the vendor's is predicted to be faster."
    best = (unclear if faster.empty else faster).nlargest(1, "speedup").iloc[0]
    speedup = f"{best['speedup']:.2f}× ({best['speedup_lo']:.2f} to {best['speedup_hi']:.2f})"
    gain = f"{best['variant']} has a predicted speed-up of {speedup}"
    if faster.empty:
        return f"No other tiling is clearly faster, though {gain}."
    return f"Another tiling would help: {gain}, which no timing confirms."
