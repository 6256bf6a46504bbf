"""The stages of a tuning: races, a semifinal and a final, then a fresh timing against the default."""

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from perfkit.core.results import Row, Status
from perfkit.core.variant import OPTIONS, Variant, flat_tiling
from perfkit.errors import Refused
from perfkit.stats.codes import VerdictCode
from perfkit.stats.host_time import loses_on_the_host
from perfkit.stats.judging import Judgement, judge_paired
from perfkit.stats.samples import Samples, samples_in, samples_of
from perfkit.tuner.race import (
    CONFIRM,
    DEFAULT,
    EXPLORING,
    FINAL,
    MIN_GAIN,
    NEWCOMERS,
    RACE,
    SEMIFINAL,
    Stage,
    Timed,
    judge_gain,
    levels,
    log_times,
    mean_over_cases,
)
from perfkit.tuner.refusals import Refusals
from perfkit.tuner.runner import Runner
from perfkit.tuner.space import UNSET, Point, Space
from perfkit.tuner.tuning import Inconclusive

# Where each race costs an export, it may have this many times the usual newcomers.
MOST_NEWCOMER_SETS, MOST_CHECKED_SETS = 12, 3
SEMIFINALISTS, FINALISTS = 12, 4
LEAST_RACES_SHARE, LEAST_CONFIRMING_S = 0.45, 0.5
LATER_SHARE, LATER_S, LATER_SAMPLES = 0.25, 3, 100
# Races may put tilings within this factor of each other in the wrong order.
CLOSE = 1.2
# A tiling counts as the best if no other can be faster by this factor.
NEAR_BEST = 1.03
# The backend's options may have this last share of the time for races.
OPTIONS_SHARE = 0.25
# A wide interval after this many rounds is reported as noise, and after fewer as too small a budget.
ENOUGH_ROUNDS = 30


class Search:
    """Each choice follows from the seed and the rows so far, so a store can replay a search exactly."""

    def __init__(self, runner: Runner, default: Variant, budget_s: float, max_builds: int | None) -> None:
        """`max_builds` is None for a kernel that has no builder."""
        self._runner, self._default, self._budget_s = runner, default, budget_s
        self._max_builds = max_builds
        self._spent_s = 0.0
        self._rows: dict[Variant, list[Row]] = {}
        # Of each tiling that works: the logarithm of its time, corrected for the machine's drift.
        self._scores: dict[Variant, float] = {}
        # How fast each tiling may be without its waiting for a core, and those that had a round with none.
        self._least_us: dict[Variant, float] = {}
        self._undisturbed: set[Variant] = set()
        self._has_full_race = False
        self._refused: list[Point] = []
        # The scores of tilings whose last option gained nothing. They cannot lead, or win.
        self._no_gain: dict[Variant, float] = {}
        self.tried_options: dict[str, Sequence[Any]] = {}

    def start(self) -> list[dict[str, Any]]:
        """Time the default, and return its tiling for each case on which it works."""
        self._run(DEFAULT, [self._default], math.inf)
        self._spent_s = 0.0
        return [row["tiling"] for row in self._rows[self._default] if row["status"] == Status.OK]

    def races(
        self,
        space: Space,
        options: Mapping[str, Sequence[Any]],
        defaults: Sequence[Mapping[str, Any]],
        refusals: Refusals,
        rng: random.Random,
    ) -> Iterable[float]:
        """Race newcomers against the leader while there is time. Yields the share of the budget used.

        `options` would multiply the space by thousands. So they are tried last, on the leader, and only if no
        small step in the space improves it.
        """
        default_points = {space.point_of(tiling) for tiling in defaults}
        points: dict[Variant, Point] = {}
        if len(default_points) == 1 and (point := default_points.pop()) is not None:
            points[self._default] = point
        exploring = NEWCOMERS // 2
        least_s = 0.0
        while (left_s := self._racing_s() - self._spent_s) > least_s:
            # After the first race, begin another only if there is time for its export.
            least_s = self._runner.export_s
            ranked = [points[variant] for variant in self._ranked() if variant in points]
            is_late = left_s < OPTIONS_SHARE * self._racing_s()
            is_settled = ranked and space.is_surrounded(ranked[0], {*points.values(), *self._refused})
            if is_late and is_settled and self._race_options(options, left_s):
                yield min(1.0, self._spent_s / self._budget_s)
                continue
            propose = partial(space.next_points, ranked, count=NEWCOMERS, exploring=exploring, rng=rng)
            chosen = self._choose(space, propose, {*points.values()}, refusals)
            newcomers, exploring = {space.variant(point): point for point in chosen}, EXPLORING
            if not newcomers:
                self._has_full_race = True
                if self._race_options(options, left_s):
                    continue
                return
            self._run(RACE, [*self._ranked()[:1], *newcomers], left_s)
            points |= {variant: point for variant, point in newcomers.items() if variant in self._rows}
            self._has_full_race |= all(variant in self._rows for variant in list(newcomers)[:NEWCOMERS])
            yield min(1.0, self._spent_s / self._budget_s)

    def finish(self) -> dict[str, Any]:
        """Pick a winner in the final, and confirm it. Returns the fields of `Tuning` that say the result.

        The gain comes from fresh samples, because the samples that picked the winner overstate it.
        """
        self._semifinal()
        # A finalist may still fail its second check or crash. The final is then run with the next best.
        while self._scores:
            default = [self._default] if self._default in self._scores else []
            final = self._run(FINAL, [*self._ranked()[:FINALISTS], *default], self._choosing_s())
            if not final:
                continue
            challenger = self._challenger(final)
            confirmed = self._run(CONFIRM, [*default, challenger], max(self._left_s(), LEAST_CONFIRMING_S))
            if challenger in confirmed:
                return self._result(confirmed, challenger)
        cause = next(row["reason"] for row in self._rows[self._default] if row["status"] != Status.OK)
        reason = f"no tiling of {self._default.label} works, of {len(self._rows)} tried. The default: {cause}"
        raise Refused("tune", reason)

    def table(self, space: Space) -> pd.DataFrame:
        """Return a row for each tiling tried, fastest first, with the search's estimate of its speed-up."""
        base = self._scores.get(self._default, math.nan)
        rows = []
        scores = self._scores | self._no_gain
        for variant in dict.fromkeys([*sorted(scores, key=scores.__getitem__), *self._rows]):
            trials = self._rows[variant]
            names = [*space.axes, *self.tried_options]
            unset = {name: UNSET for name in names if name.startswith(f"{OPTIONS}.")}
            tilings = [unset | flat_tiling(row["tiling"]) for row in trials]
            fields = {name: _common(tiling.get(name) for tiling in tilings) for name in names}
            worst = next((row for row in trials if row["status"] != Status.OK), trials[0])
            outcome = {"status": worst["status"], "reason": worst["reason"]}
            speedup = math.exp(base - scores.get(variant, math.nan))
            rows.append({"variant": variant.label, **fields, "speedup": speedup, **outcome})
        return pd.DataFrame(rows)

    def _choose(
        self,
        space: Space,
        propose: Callable[[set[Point]], list[Point]],
        tried: set[Point],
        refusals: Refusals,
    ) -> list[Point]:
        """Return a race's newcomers. Those that the compile check refuses come when no others are found."""
        chosen: list[Point] = []
        for _ in range(MOST_CHECKED_SETS):
            candidates = {space.variant(point): point for point in propose({*tried, *chosen, *self._refused})}
            refused = [candidates.pop(variant) for variant in refusals.among(list(candidates))]
            self._refused += refused
            chosen += candidates.values()
            if len(chosen) >= NEWCOMERS or not refused:
                break
        if self._max_builds:
            return chosen[: max(0, self._max_builds - len(self._rows))]
        if self._runner.export_s and len(chosen) >= NEWCOMERS:
            # These enter the race only if they compile quickly, so a check would save little.
            for _ in range(MOST_NEWCOMER_SETS - 1):
                chosen += propose({*tried, *chosen, *self._refused})
        return chosen or [point for point in self._refused if point not in tried][:NEWCOMERS]

    def _race_options(self, options: Mapping[str, Sequence[Any]], left_s: float) -> bool:
        """Race the leader against copies that each set one more option. Return False if none is left."""
        if not self._scores:
            return False
        leader = self._ranked()[0]
        changed = {
            variant: name
            for name, values in options.items()
            for value in values
            if name not in flat_tiling(leader.tiling)
            and (variant := leader.with_tiling(**{name: value})) not in self._rows
        }
        if not changed:
            return False
        newcomers = list(changed)[: None if self._runner.export_s else NEWCOMERS]
        timed = self._run(RACE, [leader, *newcomers], left_s)
        for variant in filter(self._rows.__contains__, newcomers):
            self.tried_options[changed[variant]] = options[changed[variant]]
            # Many options change nothing. Such copies of the leader would fill the final, and win by chance.
            limit = self._scores.get(leader, math.inf) - math.log(NEAR_BEST)
            if variant in timed and self._scores[variant] > limit:
                self._no_gain[variant] = self._scores.pop(variant)
        return any(variant in self._rows for variant in newcomers)

    def _challenger(self, final: Timed) -> Variant:
        """Return the final's winner. If that is the default, return a close second, to test that too."""
        rounds = max(samples.rounds for samples in final.values())
        ranked = [variant for variant in self._ranked() if variant in final]
        winner = next(variant for variant in ranked if final[variant].rounds == rounds)
        others = [variant for variant in ranked if variant != self._default]
        if (
            winner == self._default
            and others
            and self._scores[others[0]] < self._scores[winner] + math.log(CLOSE)
        ):
            return others[0]
        return winner

    def _result(self, confirmed: Timed, challenger: Variant) -> dict[str, Any]:
        best, gain, code = self._default, Judgement(1.0, 1.0, 1.0), Inconclusive.NONE
        if self._default not in confirmed:
            best, gain = challenger, Judgement()
        elif challenger != self._default:
            judged = judge_gain(confirmed[self._default], confirmed[challenger])
            if judged.verdict == "faster" and judged.speedup >= MIN_GAIN:
                best, gain = challenger, judged
            else:
                code = _why_unconfirmed(confirmed[self._default], confirmed[challenger])
        if not code and self._may_hide_a_faster_tiling(best, confirmed):
            code = Inconclusive.WAITING
        if not code and best == self._default and not self._has_full_race:
            code = Inconclusive.BUDGET
        speedups = {name: float(getattr(gain, name)) for name in ("speedup", "speedup_lo", "speedup_hi")}
        return {"best": best, **speedups, "reason_code": code.value}

    def _may_hide_a_faster_tiling(self, best: Variant, confirmed: Timed) -> bool:
        """Return whether a tiling that waited in all its rounds could beat `best` without the waiting."""
        best_us = np.exp(np.median(log_times(confirmed[best])))
        return any(
            least_us * NEAR_BEST < best_us
            for variant, least_us in self._least_us.items()
            if variant in self._scores and variant not in self._undisturbed and variant not in confirmed
        )

    def _semifinal(self) -> None:
        """Race those close to the best, if they are too many for the final and there is time to."""
        limit = min(self._scores.values(), default=0) + math.log(CLOSE)
        close = [variant for variant in self._ranked()[:SEMIFINALISTS] if self._scores[variant] <= limit]
        if len(close) > FINALISTS:
            allowed_s = self._choosing_s() / 2
            least_s = SEMIFINAL.least_rounds * self._sample_s(close[: FINALISTS + 1]) + self._runner.export_s
            if least_s < allowed_s:
                self._run(SEMIFINAL, close, allowed_s)

    def _left_s(self) -> float:
        return max(0.0, self._budget_s - self._spent_s)

    def _racing_s(self) -> float:
        """Return the time for races. It is a larger share of a long budget: later stages need no more."""
        later_s = LATER_SHARE * self._budget_s + LATER_S + LATER_SAMPLES * self._sample_s(self._ranked()[:1])
        return max(LEAST_RACES_SHARE * self._budget_s, self._budget_s - later_s)

    def _choosing_s(self) -> float:
        """Return the time left, less that for confirming the gain. A small gain takes longer to confirm."""
        gain = self._scores.get(self._default, math.inf) - min(self._scores.values())
        share = 0.9 if gain > math.log(CLOSE) else 0.6
        return min(share * self._left_s(), self._left_s() - self._confirming_s())

    def _confirming_s(self) -> float:
        return (
            CONFIRM.least_rounds * self._sample_s([self._default, *self._ranked()[:1]])
            + self._runner.export_s
        )

    def _sample_s(self, variants: Sequence[Variant]) -> float:
        """Return the least time that a round of these takes."""
        working = [variant for variant in variants if variant in self._scores]
        times_us = [row["time_us"] for variant in working for row in self._rows[variant]]
        return sum(times_us) / 1e6 * (2 if self._runner.cache == "warm" else 1)

    def _ranked(self) -> list[Variant]:
        return sorted(self._scores, key=self._scores.__getitem__)

    def _score(self, timed: Timed) -> None:
        """Turn a race's times into scores. The best tiling that already has a score is the reference."""
        anchor = next((variant for variant in self._ranked() if variant in timed), next(iter(timed)))
        level = levels({variant: log_times(samples) for variant, samples in timed.items()})
        shift = self._scores.get(anchor, level[anchor]) - level[anchor]
        self._scores |= {variant: value + shift for variant, value in level.items()}

    def _run(self, stage: Stage, variants: Sequence[Variant], left_s: float) -> Timed:
        """Measure these together, and return those that work on every case."""
        variants = list(dict.fromkeys(variants))
        tried, spent_s = self._runner.run(stage, variants, left_s, self._sample_s(self._ranked()[:1]))
        self._spent_s += spent_s
        timed = {}
        for variant, rows in tried.items():
            self._rows[variant] = rows
            if _is_ok(rows):
                timed[variant] = samples = mean_over_cases([samples_in(row) for row in rows])
                self._least_us[variant] = float(np.median(samples.least_us))
                if not samples.is_disturbed.all():
                    self._undisturbed.add(variant)
            else:
                self._scores.pop(variant, None)
        if timed:
            self._score(timed)
            self._drop_host_bound()
        return {variant: samples for variant, samples in timed.items() if variant in self._scores}

    def _drop_host_bound(self) -> None:
        """Drop the tilings that are ahead of the one that is fastest end to end only by their host time."""
        ranked = self._ranked()
        best = min(
            ranked, key=lambda variant: sum(row.get("end_to_end_us", 0) for row in self._rows[variant])
        )
        for variant in ranked[: ranked.index(best)]:
            if variant != self._default and any(
                map(loses_on_the_host, self._rows[variant], self._rows[best])
            ):
                del self._scores[variant]


def _why_unconfirmed(default: Samples, challenger: Samples) -> Inconclusive:
    """Return why the challenger may still be faster than the default, or NONE if it is shown not to be."""
    judged = judge_paired(default, challenger, NEAR_BEST)
    if judged.verdict_code == VerdictCode.WAITING:
        # The waiting may hide only how much slower the challenger is.
        at_best = judge_paired(samples_of(default.times_us), samples_of(challenger.least_us), NEAR_BEST)
        return Inconclusive.NONE if at_best.speedup_hi <= NEAR_BEST else Inconclusive.WAITING
    if judged.speedup_hi <= NEAR_BEST:
        return Inconclusive.NONE
    return Inconclusive.NOISE if judged.pairs >= ENOUGH_ROUNDS else Inconclusive.BUDGET


def _is_ok(rows: Iterable[Row]) -> bool:
    return all(row["status"] == Status.OK for row in rows)


def _common(values: Iterable[Any]) -> Any:
    first, *rest = values
    return first if all(value == first for value in rest) else None
