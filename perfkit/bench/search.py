"""The stages of a tuning: races, then a final, then a fresh timing against the default."""

import math
import random
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from perfkit.bench.journal import Journal
from perfkit.bench.rounds import Effort, Series
from perfkit.bench.run import measure
from perfkit.bench.space import Point, Space
from perfkit.bench.team import Job, Team
from perfkit.bench.verdicts import MIN_PAIRS, compare
from perfkit.bench.worker import Outcome
from perfkit.errors import ContractError
from perfkit.kernels import Variant
from perfkit.results import Row, Status
from perfkit.specs import Case

Timed = dict[Variant, np.ndarray]
"""The logarithms of some tilings' times, round by round."""

# Each race has the leader and this many newcomers, of which some come from anywhere in the space.
NEWCOMERS, EXPLORING = 8, 2
RACE_ROUNDS, FINALISTS, FINAL_ROUNDS = 6, 5, 40
FINALS_SHARE, LEAST_CONFIRMING_S = 0.35, 0.5
MIN_GAIN, PRECISION = 0.01, 0.005

NOT_TRIED = Outcome(Status.SKIPPED, "the tuning's time budget ran out before its turn")


class Search:
    """Each choice follows from the seed and the rows so far, so a store can replay a search exactly."""

    def __init__(
        self, team: Team, journal: Journal, cases: Sequence[Case], default: Variant, budget_s: float
    ) -> None:
        self._team, self._journal, self._cases, self._default, self._budget_s = (
            team,
            journal,
            cases,
            default,
            budget_s,
        )
        self._spent_s, self._history = 0.0, list[str]()
        self._outcomes: dict[Job, Outcome] = {}
        self._rows: dict[Variant, list[Row]] = {}
        # Of each tiling that works: the logarithm of its time, had the machine not drifted.
        self._scores: dict[Variant, float] = {}

    def start(self) -> list[dict[str, Any]]:
        """Time the default, and return its tiling for each case."""
        self._run("default", [self._default], 1)
        self._spent_s = 0.0
        return [row["tiling"] for row in self._rows[self._default]]

    def races(
        self, space: Space, defaults: Sequence[Mapping[str, Any]], rng: random.Random
    ) -> Iterable[float]:
        """Race newcomers against the leader while there is time. Yields the share of the budget used."""
        own_points = {space.point_of(tiling) for tiling in defaults}
        points: dict[Variant, Point] = {}
        if len(own_points) == 1 and (point := own_points.pop()) is not None:
            points[self._default] = point
        exploring = NEWCOMERS // 2
        while (left_s := self._left_s() - self._reserve_s()) > 0:
            ranked = [points[variant] for variant in self._ranked() if variant in points]
            chosen = space.next_points(ranked, set(points.values()), NEWCOMERS, exploring, rng)
            newcomers, exploring = {space.variant(point): point for point in chosen}, EXPLORING
            if not newcomers:
                return
            self._run("race", [*self._ranked()[:1], *newcomers], RACE_ROUNDS, left_s)
            points |= {variant: point for variant, point in newcomers.items() if variant in self._rows}
            yield min(1.0, self._spent_s / self._budget_s)

    def finish(self) -> dict[str, Any]:
        """The final picks a winner. Its gain comes from other samples, or picking would inflate it."""
        while self._scores:
            default = [self._default] if self._default in self._scores else []
            finalists = [*self._ranked()[:FINALISTS], *default]
            left_s = min(self._left_s() * 0.6, self._left_s() - self._confirming_s())
            timed = self._run("final", finalists, FINAL_ROUNDS, left_s)
            # A finalist may yet fail its second check, or crash, and then the next best get their turn.
            for winner in [one for one in self._ranked() if one in timed][:1]:
                left_s = max(self._left_s(), LEAST_CONFIRMING_S)
                timed = self._run("confirm", [*default, winner], FINAL_ROUNDS, left_s)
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
            own = next(
                (row for row in self._rows[variant] if row["status"] != Status.OK), self._rows[variant][0]
            )
            fields = {
                name: _common(row["tiling"].get(name) for row in self._rows[variant]) for name in space.axes
            }
            speedup = math.exp(base - self._scores.get(variant, math.nan))
            rows.append(
                {
                    "variant": variant.label,
                    **fields,
                    "speedup": speedup,
                    "status": own["status"],
                    "reason": own["reason"],
                }
            )
        return pd.DataFrame(rows)

    def _left_s(self) -> float:
        return max(0.0, self._budget_s - self._spent_s)

    def _reserve_s(self) -> float:
        """Time to keep for the last two stages. However slow the kernel, half the budget is for searching."""
        return min(self._budget_s / 2, max(FINALS_SHARE * self._budget_s, 2 * self._confirming_s()))

    def _confirming_s(self) -> float:
        """The least that it takes to time the leader against the default."""
        pair = [one for one in (self._default, *self._ranked()[:1]) if one in self._scores]
        calls = MIN_PAIRS * (2 if self._team.settings.cache == "warm" else 1)
        return calls * sum(row["time_us"] for one in pair for row in self._rows[one]) / 1e6

    def _ranked(self) -> list[Variant]:
        return sorted(self._scores, key=self._scores.__getitem__)

    def _score(self, timed: Timed) -> None:
        """Place these on the common scale through the best that is already on it, as pairs cancel drift."""
        anchor = next((one for one in self._ranked() if one in timed), next(iter(timed)))
        level = self._scores.get(anchor, np.median(timed[anchor]))
        self._scores |= {one: level + np.median(_gaps(own, timed[anchor])) for one, own in timed.items()}

    def _run(self, stage: str, variants: Sequence[Variant], rounds: int, left_s: float = math.inf) -> Timed:
        """Measure these together, and return those that work on every case."""
        variants = list(dict.fromkeys(variants))
        jobs = [(case, variant) for variant in variants for case in self._cases]
        places = [len(self._history)] * len(jobs)
        record = self._journal.run(
            self._team,
            jobs,
            places,
            lambda: self._measure(stage, jobs, rounds, left_s),
            (stage, self._history[-1:]),
        )
        self._spent_s += record.spent_s
        self._history.append(record.rows[0]["run"])
        timed = {}
        for number, variant in enumerate(variants):
            rows = list(record.rows[number * len(self._cases) :][: len(self._cases)])
            if any(row["reason"] == NOT_TRIED.reason for row in rows):
                continue
            self._rows[variant] = rows
            if _is_ok(rows):
                timed[variant] = _log_means([row["samples_us"] for row in rows])
            else:
                self._scores.pop(variant, None)
        if timed:
            self._score(timed)
        return timed

    def _measure(self, stage: str, jobs: Sequence[Job], rounds: int, left_s: float) -> list[Row]:
        deadline_s, is_race = time.perf_counter() + left_s, stage == "race"
        prepared: dict[Job, Outcome] = {}
        for job in jobs:
            is_late = time.perf_counter() > deadline_s and len(prepared) >= 2 * len(self._cases)
            # A newcomer is called once, to be checked. Only finalists earn a warm-up and a second check.
            known = self._outcomes.get(job) if stage != "final" else None
            prepared[job] = known or (NOT_TRIED if is_late else self._team.prepare(job, warm=not is_race))
        self._outcomes |= {job: outcome for job, outcome in prepared.items() if outcome.status == Status.OK}

        def staying(series: dict[Job, Series]) -> list[Job]:
            timed = {
                variant: _log_means([series[case, variant].samples_us for case in self._cases])
                for _, variant in series
                if all((case, variant) in series for case in self._cases)
            }
            done = min(map(len, timed.values()), default=0)
            if time.perf_counter() > deadline_s and done >= (MIN_PAIRS if stage == "confirm" else 2):
                return []
            kept = (
                timed if stage == "confirm" else _contenders(timed, jobs[0][1], 0 if is_race else MIN_PAIRS)
            )
            return [job for job in series if job[1] in kept]

        effort = Effort(math.inf, PRECISION, max(1, rounds // 2), rounds)
        return [row | {"stage": stage} for row in measure(self._team, prepared, effort, staying)]


def _contenders(timed: Timed, anchor: Variant, least_rounds: int) -> list[Variant]:
    """Those not clearly behind: by 4× after one round, 1.4× after two, 1.13× after three, down to 2%."""
    if not timed:
        return []
    fastest = min(timed.values(), key=np.median)
    if len(fastest) < least_rounds:
        return list(timed)
    lead = math.log(1.02 + 3 / len(fastest) ** 3)
    # The lower quartile, so that one interrupted call puts nobody out.
    close = [one for one, own in timed.items() if np.quantile(_gaps(own, fastest), 0.25) <= lead]
    return [*close, anchor] if close != [anchor] else []


def _verdict(timed: Timed, default: Variant, winner: Variant) -> dict[str, Any]:
    if default not in timed:
        return {"best": winner, "speedup": math.nan, "speedup_lo": math.nan, "speedup_hi": math.nan}
    rows = [
        {"case": "", "variant": one.label, "status": Status.OK, "samples_us": np.exp(own)}
        for one, own in timed.items()
    ]
    gain = compare(pd.DataFrame(rows), default, MIN_GAIN).iloc[-1]
    if gain["verdict"] != "faster":
        return {"best": default, "speedup": 1.0, "speedup_lo": 1.0, "speedup_hi": 1.0}
    return {"best": winner, **{name: float(gain[name]) for name in ("speedup", "speedup_lo", "speedup_hi")}}


def _is_ok(rows: Iterable[Row]) -> bool:
    return all(row["status"] == Status.OK for row in rows)


def _log_means(samples_us: Sequence[Sequence[float]]) -> np.ndarray:
    """For each round, the logarithm of the geometric mean over the cases."""
    rounds = min(map(len, samples_us))
    return np.log([own[:rounds] for own in samples_us]).mean(axis=0)


def _gaps(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    rounds = min(len(own), len(other))
    return own[:rounds] - other[:rounds]


def _common(values: Iterable[Any]) -> Any:
    first, *rest = values
    return first if all(value == first for value in rest) else None
