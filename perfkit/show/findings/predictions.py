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
    close = [
        pipe for pipe, us in prediction.pipes.items() if _CLOSE < us / (prediction.pipes[bound] or 1) < 1
    ]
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
