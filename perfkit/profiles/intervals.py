"""How long at least one of several intervals lasts. Times are integer ns, which a float would round."""

import numpy as np


def covered_ns(
    starts_ns: np.ndarray, ends_ns: np.ndarray, groups: np.ndarray, count: int, bridged_ns: int = 0
) -> np.ndarray:
    """Return the length of the union of each group's intervals. The groups are numbered from 0 to `count`.

    A gap of at most `bridged_ns` between two intervals of a group counts as covered.
    """
    first_ns, last_ns = bounds_ns(starts_ns, ends_ns, groups, count)
    # Moving the groups to lie one after another lets one sort and one running maximum serve them all.
    spans_ns = last_ns - first_ns
    shifts_ns = (np.cumsum(spans_ns + 1) - spans_ns - first_ns)[groups]
    order = np.argsort(starts_ns + shifts_ns, kind="stable")
    starts_ns, ends_ns = (starts_ns + shifts_ns)[order], (ends_ns + shifts_ns)[order]
    gaps_ns = starts_ns[1:] - np.maximum.accumulate(ends_ns)[:-1]
    groups = groups[order]
    is_gap = (gaps_ns > bridged_ns) & (groups[1:] == groups[:-1])
    np.subtract.at(spans_ns, groups[1:][is_gap], gaps_ns[is_gap])
    return spans_ns


def bounds_ns(
    starts_ns: np.ndarray, ends_ns: np.ndarray, groups: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's first start and last end. For a group with no interval, the two are equal."""
    first_ns = np.full(count, ends_ns.max(initial=0))
    np.minimum.at(first_ns, groups, starts_ns)
    last_ns = first_ns.copy()
    np.maximum.at(last_ns, groups, ends_ns)
    return first_ns, last_ns
