"""Searching for the decision trees with the lowest cost.

`features` has a row for each shape and a column for each number that a tree may test. NaN is below nothing.
`costs` has a row for each shape and a column for each variant.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_MAX_STARTS = 16
_COST_DIGITS = 9


class Split(NamedTuple):
    feature: int
    threshold: float
    below: "Tree"
    other: "Tree"

    def is_below(self, features: np.ndarray) -> np.ndarray:
        return features[:, self.feature] < self.threshold


Tree = Split | int
"""A leaf is the number of its variant."""


def choices(tree: Tree, features: np.ndarray) -> np.ndarray:
    """Return the variant that the tree chooses for each shape."""
    if isinstance(tree, int):
        return np.full(len(features), tree)
    return np.where(tree.is_below(features), choices(tree.below, features), choices(tree.other, features))


def costs_of(tree: Tree, features: np.ndarray, costs: np.ndarray) -> np.ndarray:
    return costs[np.arange(len(costs)), choices(tree, features)]


def best_trees(features: np.ndarray, costs: np.ndarray, max_leaves: int) -> Iterator[Tree]:
    """Yield the cheapest tree that was found with one leaf, with two, and so on.

    The best first split is often not part of the best larger tree. So trees grow from several first splits,
    and all splits are fitted again after each new leaf.
    """
    yield (leaf := _leaf(costs))
    trees = [_grown(leaf, features, costs)[1], *_starts(features, costs)]
    for leaves in range(2, max_leaves + 1):
        if leaves > 2:
            grown = dict.fromkeys(_grown(tree, features, costs)[1] for tree in dict.fromkeys(trees))
            trees = [_refitted(tree, features, costs) for tree in grown]
        yield min(trees, key=lambda tree: round(costs_of(tree, features, costs).sum(), _COST_DIGITS))


def _leaf(costs: np.ndarray) -> int:
    return int(costs.sum(axis=0).argmin())


def _split(feature: int, threshold: float, features: np.ndarray, costs: np.ndarray) -> Split:
    is_below = features[:, feature] < threshold
    return Split(feature, threshold, _leaf(costs[is_below]), _leaf(costs[~is_below]))


def _starts(features: np.ndarray, costs: np.ndarray) -> Iterator[Split]:
    """Yield evenly spaced splits of each feature, and one at the shape where a single variant loses most."""
    worst = (costs[:, _leaf(costs)] - costs.min(axis=1)).argmax()
    for feature, values in enumerate(features.T):
        thresholds = np.unique(values[~np.isnan(values)])[1:]
        parts = np.array_split(thresholds, max(1, _MAX_STARTS // max(2, features.shape[1])))
        spaced = [part[len(part) // 2] for part in parts if len(part)]
        for threshold in sorted({*spaced, *thresholds[thresholds == values[worst]]}):
            yield _split(feature, threshold, features, costs)


def _best_cut(features: np.ndarray, costs: np.ndarray, total: np.ndarray | None) -> tuple[float, int, float]:
    """Return the cost, feature and threshold of the best split. The cost is infinite if there is none.

    With `total`, each side takes its cheapest column of `costs`. Without it, only the side below has a cost.
    """
    best = np.inf, 0, 0.0
    for feature, values in enumerate(features.T):
        order = values.argsort()
        ordered = values[order]
        if len(cuts := np.flatnonzero(ordered[:-1] < ordered[1:])):
            below = costs[order].cumsum(axis=0)[cuts]
            sums = below if total is None else below.min(axis=1) + (total - below).min(axis=1)
            best = min(
                best, (round(float(sums.min()), _COST_DIGITS), feature, ordered[cuts[sums.argmin()] + 1])
            )
    return best


def _grown(tree: Tree, features: np.ndarray, costs: np.ndarray) -> tuple[float, Tree]:
    """Split the leaf that gains most. Return the gain and the new tree."""
    if isinstance(tree, int):
        total = costs.sum(axis=0)
        cost, feature, threshold = _best_cut(features, costs, total)
        return total[tree] - cost, tree if cost == np.inf else _split(feature, threshold, features, costs)
    is_below = tree.is_below(features)
    below_gain, below = _grown(tree.below, features[is_below], costs[is_below])
    other_gain, other = _grown(tree.other, features[~is_below], costs[~is_below])
    if below_gain > other_gain:
        return below_gain, tree._replace(below=below)
    return other_gain, tree._replace(other=other)


def _refitted(tree: Tree, features: np.ndarray, costs: np.ndarray) -> Tree:
    """Move each split to the best place for the two branches that it has, from the top down."""
    if isinstance(tree, int):
        return _leaf(costs)
    extra = costs_of(tree.below, features, costs) - costs_of(tree.other, features, costs)
    cost, feature, threshold = _best_cut(features, extra, None)
    if cost < round(extra[tree.is_below(features)].sum(), _COST_DIGITS):
        tree = tree._replace(feature=feature, threshold=threshold)
    is_below = tree.is_below(features)
    return tree._replace(
        below=_refitted(tree.below, features[is_below], costs[is_below]),
        other=_refitted(tree.other, features[~is_below], costs[~is_below]),
    )
