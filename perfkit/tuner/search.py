"""The stages of a tuning: races, a semifinal and a final, then a fresh timing against the default."""

import math
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from perfkit.errors import ContractError
from perfkit.kernels import Variant
from perfkit.results import Row, Status
from perfkit.stats.verdicts import compare
from perfkit.tuner.race import (
    CONFIRM,
    DEFAULT,
    FINAL,
    RACE,
    SEMIFINAL,
    Stage,
    Timed,
    levels,
    log_means,
)
from perfkit.tuner.runner import Runner
from perfkit.tuner.space import Point, Space

# Each race has the leader and this many newcomers, of which some come from anywhere in the space.
NEWCOMERS, EXPLORING = 8, 2
SEMIFINALISTS, FINALISTS = 12, 4
LEAST_RACES_SHARE, LEAST_CONFIRMING_S = 0.45, 0.5
LATER_SHARE, LATER_S, LATER_SAMPLES = 0.25, 3, 100
MIN_GAIN = 0.01
# Races may put tilings within this factor of each other in the wrong order.
CLOSE = 1.2


class Search:
    """Each choice follows from the seed and the rows so far, so a store can replay a search exactly."""

    def __init__(self, runner: Runner, default: Variant, budget_s: float) -> None:
        self._runner, self._default, self._budget_s = runner, default, budget_s
        self._spent_s = 0.0
        self._rows: dict[Variant, list[Row]] = {}
        # Of each tiling that works: the logarithm of its time, had the machine not drifted.
        self._scores: dict[Variant, float] = {}

    def start(self) -> list[dict[str, Any]]:
        """Time the default, and return its tiling for each case on which it works."""
        self._run(DEFAULT, [self._default], math.inf)
        self._spent_s = 0.0
        return [row["tiling"] for row in self._rows[self._default] if row["status"] == Status.OK]

    def races(
        self, space: Space, defaults: Sequence[Mapping[str, Any]], rng: random.Random
    ) -> Iterable[float]:
        """Race newcomers against the leader while there is time. Yields the share of the budget used."""
        own_points = {space.point_of(tiling) for tiling in defaults}
        points: dict[Variant, Point] = {}
        if len(own_points) == 1 and (point := own_points.pop()) is not None:
            points[self._default] = point
        exploring = NEWCOMERS // 2
        while (left_s := self._racing_s() - self._spent_s) > 0:
            ranked = [points[variant] for variant in self._ranked() if variant in points]
            chosen = space.next_points(ranked, set(points.values()), NEWCOMERS, exploring, rng)
            newcomers, exploring = {space.variant(point): point for point in chosen}, EXPLORING
            if not newcomers:
                return
            self._run(RACE, [*self._ranked()[:1], *newcomers], left_s)
            points |= {variant: point for variant, point in newcomers.items() if variant in self._rows}
            yield min(1.0, self._spent_s / self._budget_s)

    def finish(self) -> dict[str, Any]:
        """The final picks a winner. Its gain comes from other samples, or picking would inflate it."""
        self._semifinal()
        while self._scores:
            default = [self._default] if self._default in self._scores else []
            finalists = [*self._ranked()[:FINALISTS], *default]
            timed = self._run(FINAL, finalists, self._choosing_s())
            # A finalist may yet fail its second check, or crash, and then the next best get their turn.
            rounds = max(map(len, timed.values()), default=0)
            for winner in [one for one in self._ranked() if one in timed and len(timed[one]) == rounds][:1]:
                left_s = max(self._left_s(), LEAST_CONFIRMING_S)
                timed = self._run(CONFIRM, [*default, winner], left_s)
                if winner in timed:
                    return _verdict(timed, self._default, winner)
        cause = next(row["reason"] for row in self._rows[self._default] if row["status"] != Status.OK)
        reason = f"expected a tiling that works, and none of {len(self._rows)} did. The default: {cause}"
        raise ContractError("tune", "variant", self._default, reason)

    def table(self, space: Space) -> pd.DataFrame:
        """A row for each tiling tried, fastest first, with its speed-up as its race or final estimated it."""
        base = self._scores.get(self._default, math.nan)
        rows = []
        for variant in dict.fromkeys([*self._ranked(), *self._rows]):
            own = self._rows[variant]
            fields = {name: _common(row["tiling"].get(name) for row in own) for name in space.axes}
            worst = next((row for row in own if row["status"] != Status.OK), own[0])
            outcome = {"status": worst["status"], "reason": worst["reason"]}
            speedup = math.exp(base - self._scores.get(variant, math.nan))
            rows.append({"variant": variant.label, **fields, "speedup": speedup, **outcome})
        return pd.DataFrame(rows)

    def _semifinal(self) -> None:
        """Sort out those close to the best, if they are too many for the final and there is time to."""
        reach = min(self._scores.values(), default=0) + math.log(CLOSE)
        close = [one for one in self._ranked()[:SEMIFINALISTS] if self._scores[one] <= reach]
        if len(close) > FINALISTS:
            allowed_s = self._choosing_s() / 2
            if SEMIFINAL.least_rounds * self._sample_s(close[: FINALISTS + 1]) < allowed_s:
                self._run(SEMIFINAL, close, allowed_s)

    def _left_s(self) -> float:
        return max(0.0, self._budget_s - self._spent_s)

    def _racing_s(self) -> float:
        """The later stages need a number of samples, so they take less of a long budget."""
        later_s = LATER_SHARE * self._budget_s + LATER_S + LATER_SAMPLES * self._sample_s(self._ranked()[:1])
        return max(LEAST_RACES_SHARE * self._budget_s, self._budget_s - later_s)

    def _choosing_s(self) -> float:
        """What is left, less the time to confirm the gain. A small one takes far longer to show."""
        gain = self._scores.get(self._default, math.inf) - min(self._scores.values())
        share = 0.9 if gain > math.log(CLOSE) else 0.6
        return min(share * self._left_s(), self._left_s() - self._confirming_s())

    def _confirming_s(self) -> float:
        return CONFIRM.least_rounds * self._sample_s([self._default, *self._ranked()[:1]])

    def _sample_s(self, variants: Sequence[Variant]) -> float:
        """The least that a round of these takes."""
        times_us = [row["time_us"] for one in variants if one in self._scores for row in self._rows[one]]
        return sum(times_us) / 1e6 * (2 if self._runner.cache == "warm" else 1)

    def _ranked(self) -> list[Variant]:
        return sorted(self._scores, key=self._scores.__getitem__)

    def _score(self, timed: Timed) -> None:
        """Place these on the common scale through the best that is already on it, as pairs cancel drift."""
        anchor = next((one for one in self._ranked() if one in timed), next(iter(timed)))
        level = levels(timed)
        shift = self._scores.get(anchor, level[anchor]) - level[anchor]
        self._scores |= {one: own + shift for one, own in level.items()}

    def _run(self, stage: Stage, variants: Sequence[Variant], left_s: float) -> Timed:
        """Measure these together, and return those that work on every case."""
        variants = list(dict.fromkeys(variants))
        tried, spent_s = self._runner.run(stage, variants, left_s, self._sample_s(self._ranked()[:1]))
        self._spent_s += spent_s
        timed = {}
        for variant, rows in tried.items():
            self._rows[variant] = rows
            if _is_ok(rows):
                timed[variant] = log_means([row["samples_us"] for row in rows])
            else:
                self._scores.pop(variant, None)
        if timed:
            self._score(timed)
        return timed


def _verdict(timed: Timed, default: Variant, winner: Variant) -> dict[str, Any]:
    if default not in timed:
        return {"best": winner, "speedup": math.nan, "speedup_lo": math.nan, "speedup_hi": math.nan}
    rows = [
        {"case": "", "variant": one.label, "status": Status.OK, "samples_us": np.exp(own)}
        for one, own in timed.items()
    ]
    gain = compare(pd.DataFrame(rows), default, min_effect=0).iloc[-1]
    if gain["verdict"] != "faster" or gain["speedup"] < 1 + MIN_GAIN:
        return {"best": default, "speedup": 1.0, "speedup_lo": 1.0, "speedup_hi": 1.0}
    return {"best": winner, **{name: float(gain[name]) for name in ("speedup", "speedup_lo", "speedup_hi")}}


def _is_ok(rows: Iterable[Row]) -> bool:
    return all(row["status"] == Status.OK for row in rows)


def _common(values: Iterable[Any]) -> Any:
    first, *rest = values
    return first if all(value == first for value in rest) else None
