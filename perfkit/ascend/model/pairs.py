"""Comparing predictions in pairs, and finding the constant that decides a close call."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from perfkit.ascend.model.predict import Prediction, predicted_row
from perfkit.ascend.model.pricing import NAMES, Constants, timed_us
from perfkit.core.results import results_table
from perfkit.display import text
from perfkit.errors import ContractError, as_list, require_real
from perfkit.stats.draws import ASSUMED_RANGES, judge_predicted

OP = "compare_predictions"
# The values at which a break-even is looked for, in standard deviations from a constant's own value.
STEPS = np.linspace(-4, 4, 161)
_ADDED_COLUMNS = (
    *("baseline", "baseline_case", "baseline_us", "speedup", "speedup_lo", "speedup_hi", "verdict"),
    *("deciding_constant", "constant_value", "break_even"),
)


class Decider(NamedTuple):
    deciding_constant: str = ""
    constant_value: float = math.nan
    break_even: float = math.nan


def compare_predictions(
    predictions: Prediction | Iterable[Prediction],
    baselines: Prediction | Iterable[Prediction],
    min_effect: float = 0.02,
) -> pd.DataFrame:
    """Return a row for each prediction, with its speed-up over its baseline, an interval and a verdict.

    Both sides are priced with the same draws of the constants, whose ranges are partly assumed. Each side
    also has the model's own error, which cancels only as far as kernel and shape are alike. An `unclear` row
    names the `deciding_constant`, and the `break_even` value at which both sides take the same time.

    Args:
        predictions: What `pk.predict` returned, or a list of that.
        baselines: One for each prediction, or one for all. It may be of another case, variant or chip.
        min_effect: The smallest relative difference that counts.
    """
    margin = 1 + require_real(OP, "min_effect", min_effect, 0)
    predictions, baselines = _checked("predictions", predictions), _checked("baselines", baselines)
    if len(baselines) == 1:
        baselines *= len(predictions)
    if len(baselines) != len(predictions):
        reason = f"expected one baseline, or one for each of the {len(predictions)} predictions"
        raise ContractError(OP, "baselines", f"{len(baselines)} baselines", reason)
    table = results_table(_row(*pair, margin) for pair in zip(predictions, baselines, strict=True))
    return table.reindex(columns=list(dict.fromkeys([*table.columns, *_ADDED_COLUMNS])))


def _checked(argument: str, given: Any) -> list[Prediction]:
    if isinstance(given, pd.DataFrame):
        raise ContractError(
            OP, argument, type(given), "expected what pk.predict returns; pk.compare takes a table"
        )
    predictions = as_list(given)
    for prediction in predictions:
        if not isinstance(prediction, Prediction):
            raise ContractError(OP, argument, type(prediction), "expected what pk.predict returns")
        if not prediction.time_us:
            raise ContractError(OP, argument, prediction.plan.case, "expected a case that launches a kernel")
    return predictions


def _row(prediction: Prediction, baseline: Prediction, margin: float) -> dict[str, Any]:
    if baseline.timer != prediction.timer:
        raise ContractError(OP, "baselines", baseline.timer, f"expected the same timer, {prediction.timer!r}")
    row = predicted_row(prediction)
    judgement = judge_predicted({"time_us": baseline.time_us, "draws_us": baseline.draws_us}, row, margin)
    decider = _decider(prediction, baseline) if judgement.verdict == "unclear" else Decider()
    remarks = [_sentence(decider), ASSUMED_RANGES, prediction.caveat, baseline.caveat]
    row |= {"baseline": _name(baseline, prediction), "baseline_case": repr(baseline.plan.case)}
    row |= {"baseline_us": baseline.time_us, "calibrated": prediction.calibrated and baseline.calibrated}
    row |= {name: value for name, value in judgement._asdict().items() if name in _ADDED_COLUMNS}
    return row | decider._asdict() | {"reason": " ".join(dict.fromkeys(filter(None, remarks)))}


def _name(baseline: Prediction, prediction: Prediction) -> str:
    """Return the baseline's variant, with its operator and its chip if those differ from the prediction's."""
    plan, other = baseline.plan, prediction.plan
    op = "" if plan.case.op == other.case.op else f" {plan.case.op}"
    chip = "" if plan.chip == other.chip else f" on {plan.chip.label}"
    return f"{plan.variant.label}{op}{chip}"


def _decider(prediction: Prediction, baseline: Prediction) -> Decider:
    """Return the constant that reaches break-even within the fewest standard deviations.

    If none reaches it alone, return the one that moves the speed-up most, with no break-even value.
    """
    candidates = []
    for constants in dict.fromkeys(constants for _, constants in (*prediction.kernels, *baseline.kernels)):
        deviations = np.sqrt(constants.log_covariance.diagonal())
        # `varied[i, j]` has constant i at step j, and all other constants at their own values.
        log_factors = np.diag(deviations)[:, None, :] * STEPS[:, None]
        varied = np.clip(constants.values * np.exp(log_factors), *constants.limits)
        log_speedups = np.log(
            _priced_us(baseline, constants, varied) / _priced_us(prediction, constants, varied)
        )
        for index, curve in enumerate(log_speedups):
            step = _step_of_zero(curve)
            value = float(constants.values[index])
            break_even = np.clip(value * math.exp(step * deviations[index]), *constants.limits[:, index])
            rank = math.inf if math.isnan(step) else abs(step), -np.ptp(curve[np.abs(STEPS) <= 1])
            candidates.append((rank, Decider(NAMES[index], value, float(break_even))))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _priced_us(prediction: Prediction, constants: Constants, varied: np.ndarray) -> Any:
    """Return the prediction's times, with `varied` in place of `constants`."""
    kernels = [(work, varied if own is constants else own.values) for work, own in prediction.kernels]
    return timed_us(kernels, prediction.timer)


def _step_of_zero(curve: np.ndarray) -> float:
    """Return the step nearest to 0 at which a curve over `STEPS` changes its sign, or NaN."""
    before = np.flatnonzero(np.sign(curve[:-1]) != np.sign(curve[1:]))
    shares = curve[before] / (curve[before] - curve[before + 1])
    return float(min(STEPS[before] + shares * (STEPS[1] - STEPS[0]), key=abs, default=math.nan))


def _sentence(decider: Decider) -> str:
    name, value, break_even = decider
    if not name:
        return ""
    if math.isnan(break_even):
        return f"Time both sides: {name} matters most, but no one constant changes which side is faster."
    return f"Measure {name} first: it is {text(value)} here, and the two break even at {text(break_even)}."
