"""How a sweep or a tuning measures."""

from dataclasses import dataclass

from perfkit.bench.rounds import CACHE_MODES, Effort
from perfkit.chips import family_of
from perfkit.errors import ContractError, require_among, require_integer
from perfkit.profiles.passes import Counters, counter_groups


@dataclass(frozen=True)
class Settings:
    cache: str
    timer: str | None
    counter_groups: tuple[str, ...]
    effort: Effort
    seed: int
    soc: str | None


def checked_settings(
    op: str,
    cache: str,
    timer: str | None,
    counters: Counters,
    effort: Effort | None,
    seed: int,
    soc: str | None,
) -> Settings:
    """The timer is checked by the worker, since only it need have the device."""
    require_among(op, "cache", cache, CACHE_MODES)
    if not isinstance(effort, Effort | None):
        raise ContractError(op, "effort", effort, "expected a pk.Effort")
    if soc is not None:
        family_of(soc, op)
    groups = tuple(counter_groups(counters, op))
    return Settings(cache, timer, groups, effort or Effort(), require_integer(op, "seed", seed, 0), soc)
