"""`pk.dispatch_rule`: fitting a few thresholds to a sweep, and testing them on shapes left out of the fit."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from perfkit.core.results import NOT_AN_NPU, provenance
from perfkit.errors import ContractError, Refused, require_among, require_real
from perfkit.stats.dispatch_rule import OP, Column, Condition, DispatchRule, Leaf
from perfkit.stats.dispatch_search import Tree, best_trees, choices, costs_of
from perfkit.stats.dispatch_shapes import Shapes
from perfkit.stats.host_time import host_time_note

FOLDS = 10
MAX_LEAVES = 8
MAX_FEATURES = 32
# The time of a fit is about proportional to shapes × variants × features × leaves.
MAX_WORK = 5_000_000


def dispatch_rule(
    results: pd.DataFrame,
    on: str | Sequence[str] | None = None,
    max_leaves: int = 4,
    *,
    weights: str | Mapping[Any, float] | None = None,
    min_effect: float = 0.02,
) -> DispatchRule:
    """Return a few thresholds that choose a variant for any shape. It splits only where verdicts support it.

    A variant is never chosen for a region that holds a shape on which it is not `ok`, or is faster only on
    the device.

    Args:
        results: A results table of one operator, with one run of each shape.
        on: The columns that the rule may test. Unset, the cases' fields and derived columns that vary.
        max_leaves: The largest number of regions, from 1 to 8.
        weights: How often each shape is called: a column's name, or a dict by case. Unset, all are equal.
        min_effect: The smallest relative difference that counts, as in `pk.compare`.
    """
    require_among(OP, "max_leaves", max_leaves, range(1, MAX_LEAVES + 1))
    shapes = Shapes(results, 1 + require_real(OP, "min_effect", min_effect, 0))
    columns = shapes.columns(on)
    fitter = _Fitter(shapes, columns, shapes.weights(weights), max_leaves)
    every = np.arange(len(shapes.cases))
    tree, unproven_gain = fitter.fit(every)
    if np.isinf(ratios := costs_of(tree, fitter.features, shapes.ratios)).any():
        raise Refused(
            OP,
            f"found no rule on {[column.name for column in columns]} with max_leaves={max_leaves} that "
            "avoids every row that is missing, not `ok`, or faster only on the device, as on "
            f"{shapes.cases[ratios.argmax()]}; raise max_leaves, add a column to on=, or add a variant that "
            "works on every shape",
        )
    regret, notes = fitter.cross_validate()
    if unproven_gain > min_effect:
        notes.append(f"More leaves may gain {unproven_gain:.1%}, but no verdict supports them.")
    if note := host_time_note(shapes.timed):
        notes.append(note)
    source = provenance(shapes.timed) if "origin" in results else "of unknown origin"
    if source.startswith("measured"):
        notes.append(f"Times were {source}." if "on npu" in source else f"Times were {source}. {NOT_AN_NPU}")
    return DispatchRule(tuple(columns), tuple(fitter.leaves(tree, ())), regret, source, tuple(notes))


class _Fitter:
    """Fits trees to any of the shapes. A column of numbers is one feature, and so is each category."""

    def __init__(self, shapes: Shapes, columns: list[Column], weights: np.ndarray, max_leaves: int) -> None:
        self._shapes, self._weights, self._max_leaves = shapes, weights, max_leaves
        self._conditions: list[Condition] = []
        for column in columns:
            categories = set(column.values)
            if column.is_numeric:
                categories &= {None}
                self._conditions.append(Condition(column, "<", None))
            self._conditions += [Condition(column, "==", value) for value in sorted(categories, key=repr)]
        if (count := len(self._conditions)) > MAX_FEATURES:
            reason = f"expected at most {MAX_FEATURES} columns of numbers and categories in all, got {count}"
            raise ContractError(OP, "on", [column.name for column in columns], reason)
        if (work := shapes.ratios.size * count * max_leaves) > MAX_WORK:
            reason = f"shapes × variants × columns and categories × max_leaves is {work:,}, over {MAX_WORK:,}"
            raise Refused(OP, f"{reason}; use fewer of one of them")
        features = [
            column.values if relation == "<" else [other != value for other in column.values]
            for column, relation, value in self._conditions
        ]
        self.features = np.array(features, float).reshape(count, len(weights)).T

    def fit(self, shapes: np.ndarray) -> tuple[Tree, float]:
        """Return the best tree that verdicts support, and how much lower the best tree's regret is."""
        features, ratios = self.features[shapes], self._shapes.ratios[shapes]
        # The shapes that were left out may have all the weight.
        weights = self._weights[shapes] if self._weights[shapes].any() else np.ones(len(shapes))
        costs = weights[:, None] / weights.sum() * np.nan_to_num(ratios - 1, posinf=0)
        # One unusable row costs more than any choice of usable rows, whatever its weight.
        unusable_cost = 1 + costs.max(axis=1).sum()
        costs[np.isinf(ratios)] = unusable_cost
        trees = list(best_trees(features, costs, self._max_leaves))
        totals = [costs_of(tree, features, costs).sum() for tree in trees]
        kept = 0
        for index, tree in enumerate(trees):
            if totals[index] < totals[kept] and (
                totals[kept] >= unusable_cost
                or (self._is_better(tree, trees[kept], shapes) and self._needs_each_split(tree, shapes))
            ):
                kept = index
        return self._rounded(trees[kept], shapes), totals[kept] - min(totals)

    def cross_validate(self) -> tuple[float, list[str]]:
        """Return the regret of fits that did not see the shapes, and sentences about it."""
        ratios = self._shapes.ratios
        if (count := len(ratios)) == 1:
            return math.nan, ["The regret is unknown, because there is only one shape."]
        folds = np.random.default_rng(0).permutation(count) % FOLDS
        chosen = np.empty(count)
        for fold in np.unique(folds):
            tree, _ = self.fit(np.flatnonzero(folds != fold))
            chosen[folds == fold] = costs_of(tree, self.features, ratios)[folds == fold]
        slowest = np.nan_to_num(ratios, posinf=1).max(axis=1)
        regret = float(self._weights @ (np.minimum(chosen, slowest) - 1))
        notes = [f"On shapes left out of the fit, it is {regret:.1%} slower than the best variant of each."]
        if count < FOLDS:
            notes.append(f"This figure is rough, because there are only {count} shapes.")
        if misses := np.isinf(chosen).sum():
            notes.append(
                f"{misses} of {count} shapes got an unusable variant when left out, and count with their "
                "slowest time. Check each variant's limits before you use the rule on other shapes."
            )
        return regret, notes

    def leaves(self, tree: Tree, conditions: tuple[Condition, ...]) -> list[Leaf]:
        """Return the leaves in the order in which they are tried, so that no condition has to be negated."""
        if isinstance(tree, int):
            return [Leaf(conditions, self._shapes.labels[tree])]
        condition = self._conditions[tree.feature]
        if condition.relation == "<":
            # `_rounded` writes "up to x" as "below the next float after x".
            previous = math.nextafter(tree.threshold, -math.inf)
            is_inclusive = previous in condition.column.values
            limit = previous if is_inclusive else float(tree.threshold)
            is_whole = limit.is_integer() and abs(limit) < 2**63
            condition = Condition(
                condition.column, "<=" if is_inclusive else "<", int(limit) if is_whole else limit
            )
        # A later condition on a column is narrower than an earlier one.
        others = (other for other in conditions if other.column.name != condition.column.name)
        first, rest = self.leaves(tree.below, (*others, condition)), self.leaves(tree.other, conditions)
        # Avoid "a below 4K, else a".
        while first and len(rest) == 1 and first[-1].label == rest[0].label:
            first.pop()
        return first + rest

    def _is_better(self, tree: Tree, rival: Tree, shapes: np.ndarray) -> bool:
        features = self.features[shapes]
        return self._shapes.is_better(shapes, choices(tree, features), choices(rival, features))

    def _needs_each_split(self, tree: Tree, shapes: np.ndarray) -> bool:
        """Return whether each branch is better on its own shapes than the other branch would be."""
        if isinstance(tree, int):
            return True
        is_below = tree.is_below(self.features[shapes])
        sides = (tree.below, tree.other, shapes[is_below]), (tree.other, tree.below, shapes[~is_below])
        return all(
            self._is_better(own, rival, side) and self._needs_each_split(own, side)
            for own, rival, side in sides
        )

    def _rounded(self, tree: Tree, shapes: np.ndarray) -> Tree:
        """Move each threshold within the gap between the shapes on its two sides."""
        if isinstance(tree, int):
            return tree
        is_below = tree.is_below(self.features[shapes])
        below, other = shapes[is_below], shapes[~is_below]
        if not (len(below) and len(other)):
            return self._rounded(tree.below if len(below) else tree.other, shapes)
        tree = tree._replace(below=self._rounded(tree.below, below), other=self._rounded(tree.other, other))
        values = self.features[:, tree.feature]
        lo, hi = float(values[below].max()), float(np.fmin.reduce(values[other]))
        # A variant's limit may be anywhere in the gap, so one that fails beyond the gap gets none of it.
        costs = partial(costs_of, features=self.features, costs=self._shapes.ratios)
        if not math.isfinite(hi) or np.isinf(costs(tree.below)[other]).any():
            return tree._replace(threshold=math.nextafter(lo, math.inf))
        if math.isinf(lo) or np.isinf(costs(tree.other)[below]).any():
            return tree._replace(threshold=hi)
        return tree._replace(threshold=_round_number(lo, hi))


def _round_number(lo: float, hi: float) -> float:
    """Return a round number near the middle of two sizes, or `hi` if there is none between them."""
    middle = math.sqrt(lo) * math.sqrt(hi) if lo > 0 else (lo + hi) / 2
    is_whole = lo.is_integer() and hi.is_integer()
    if is_whole and (lo % 10 or hi % 10):
        numbers = [float(round(middle / 2**bits) * 2**bits) for bits in range(62, -1, -1)]
    else:
        numbers = [round(middle, digits) for digits in range(-18, 1 if is_whole else 18)]
    return next((number for number in numbers if lo < number < hi), hi)
