"""How a sweep or a tuning measures."""

from dataclasses import dataclass

from perfkit.chips import family_of
from perfkit.core.checker import checked_tolerance
from perfkit.devices.sampling import CACHE_MODES
from perfkit.errors import ContractError, require_among, require_integer, require_real
from perfkit.profiles.passes import Counters, counter_groups


@dataclass(frozen=True)
class Effort:
    """When sampling stops, for each case.

    Args:
        budget_s: A variant leaves once it has used this time and has the 7 rounds that a verdict needs. It is
            skipped if one call would take this long.
        precision: Sampling stops when every median is known to within this fraction.
        min_rounds, max_rounds: The fewest and the most samples of each variant.
        timeout_s: A variant that gives no answer for this long fails. Compiling counts. Unset, it is 60 s or
            12 times `budget_s`, whichever is longer.
    """

    budget_s: float = 5.0
    precision: float = 0.01
    min_rounds: int = 10
    max_rounds: int = 200
    timeout_s: float | None = None

    def __post_init__(self) -> None:
        require_real("Effort", "budget_s", self.budget_s, 0)
        require_real("Effort", "precision", self.precision, 0)
        require_integer("Effort", "max_rounds", self.max_rounds, 1)
        require_integer("Effort", "min_rounds", self.min_rounds, 1)
        if self.timeout_s is not None:
            require_real("Effort", "timeout_s", self.timeout_s, 0.001)

    @property
    def step_timeout_s(self) -> float:
        return self.timeout_s or max(60, 12 * self.budget_s)


@dataclass(frozen=True)
class Settings:
    cache: str
    timer: str | None
    counter_groups: tuple[str, ...]
    effort: Effort
    seed: int
    soc: str | None
    tolerance: float | None = None


def checked_settings(
    op: str,
    cache: str,
    timer: str | None,
    counters: Counters,
    effort: Effort | None,
    seed: int,
    soc: str | None,
    tolerance: float | None = None,
) -> Settings:
    """Return the checked settings. The worker checks the timer, since the caller may lack the device."""
    require_among(op, "cache", cache, CACHE_MODES)
    if not isinstance(effort, Effort | None):
        raise ContractError(op, "effort", effort, "expected a pk.Effort")
    if soc is not None:
        family_of(soc, op)
    groups = tuple(counter_groups(counters, op))
    seed, tolerance = require_integer(op, "seed", seed, 0), checked_tolerance(op, tolerance)
    return Settings(cache, timer, groups, effort or Effort(), seed, soc, tolerance)
