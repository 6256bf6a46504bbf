"""A row's samples, and how much of each may be time spent waiting for a core."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from perfkit.core.results import Row
from perfkit.devices.sampling import DISTURBED_SHARE
from perfkit.errors import ContractError

MIN_PAIRS = 7
# A wait costs a little more than its length, since the other process also empties the caches.
WAIT_FACTOR = 1.1
# A time stays above zero, so that it has a logarithm.
_LEAST_SHARE = 1e-9


class Samples(NamedTuple):
    """Times by round. Without waiting, each would have been between `least_us` and `times_us`."""

    times_us: np.ndarray
    least_us: np.ndarray

    @property
    def rounds(self) -> int:
        return len(self.times_us)

    @property
    def is_disturbed(self) -> np.ndarray:
        return self.least_us < self.times_us

    def select(self, rounds: slice | np.ndarray) -> "Samples":
        return Samples(self.times_us[rounds], self.least_us[rounds])


def samples_of(samples_us: Any, waits_us: Any = None) -> Samples:
    """Combine times and waits. Waits that are missing, or are a tiny share of their time, count as none."""
    times_us = np.asarray(samples_us, float)
    if not _is_list(waits_us) or len(waits_us) == 0:
        return Samples(times_us, times_us)
    waits = np.asarray(waits_us, float)
    least_us = np.maximum(times_us - WAIT_FACTOR * waits, _LEAST_SHARE * times_us)
    return Samples(times_us, np.where(waits > DISTURBED_SHARE * times_us, least_us, times_us))


def samples_in(row: Row) -> Samples:
    """Return the samples of a row of a results table."""
    return samples_of(row["samples_us"], row.get("waits_us"))


def require_samples(op: str, argument: str, timed: pd.DataFrame) -> None:
    """Raise unless every row has a list of times, and either no waits or one for each time."""
    for samples, waits in timed.reindex(columns=["samples_us", "waits_us"]).itertuples(index=False):
        if not _is_list(samples) or isinstance(waits, str):
            name, value = ("waits_us", waits) if _is_list(samples) else ("samples_us", samples)
            reason = f"expected a list in {name}; a CSV file turns it into text, and a store keeps it"
            raise ContractError(op, argument, type(value), reason)
        if _is_list(waits) and len(waits) not in (0, len(samples)):
            reason = f"expected a wait in waits_us for each of the {len(samples)} times in samples_us"
            raise ContractError(op, argument, f"{len(waits)} waits", reason)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray)
