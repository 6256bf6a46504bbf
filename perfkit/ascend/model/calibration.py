"""The model's fitted constants, the evidence behind them, and their saved form."""

import functools
import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from typing_extensions import Self

from perfkit.ascend.model.base import Plan
from perfkit.ascend.model.costs import PRIORS, TIMERS, settings_of, sizes_of
from perfkit.ascend.model.fitting import Constants, Timing, fit
from perfkit.ascend.model.timings import runnable_variants, timings_of_profile, timings_of_results
from perfkit.chips import Chip, Family
from perfkit.core.variant import Variant
from perfkit.errors import ContractError, is_real
from perfkit.files import checked_path, replace_file
from perfkit.privacy import masked, unmasked
from perfkit.profiles.cases import GivenLengths
from perfkit.profiles.profile import Profile

FORMAT, VERSION = "perfkit calibration", 1
PUBLISHED_PATH = Path(__file__).with_name("published_calibration.json")
UNFITTED = {name: prior.value for name, prior in PRIORS.items()}
COVERAGE = 0.8
# An uncalibrated interval reaches this factor either way. Huawei's msopmodeling was up to 3× off.
WIDE = 3.0
MAX_FILE_BYTES = 2**20


@dataclass(frozen=True)
class Evidence:
    """The timings of one kernel on one family. 80% of left-out ones lie within `factor`.

    `sizes` has the values that each quantity took. `chips` names a user's own boards, to which alone the
    evidence applies. It is empty for published timings, which stand for the whole family.
    """

    rows: int
    factor: float
    timers: list[str]
    sizes: dict[str, list[float]]
    settings: list[str]
    chips: list[str]

    def __post_init__(self) -> None:
        numbers = [self.rows, self.factor, *(size for sizes in self.sizes.values() for size in sizes)]
        if not (all(is_real(each) and 0 <= each < math.inf for each in numbers) and self.factor >= 1):
            raise ValueError(f"{self} has a number out of range")
        if not all(isinstance(each, list) for each in (self.settings, self.chips)) or not all(
            self.sizes.values()
        ):
            raise ValueError(f"{self} lacks a list")
        if not set(self.timers) <= set(TIMERS):
            raise ValueError(f"unknown timer in {self.timers}")


@dataclass(frozen=True, repr=False)
class Calibration:
    """Constants for each chip family, and evidence for each of its kernels that was timed.

    `timer` is what predictions made with it default to. A kernel or chip that it has no evidence for is
    predicted from the published calibration.
    """

    source: str
    timer: str | None
    constants: dict[str, dict[str, float]]
    evidence: dict[str, dict[str, Evidence]]

    @classmethod
    @functools.cache
    def published(cls) -> Self:
        """The calibration that perfkit ships, fitted to timings that others have published."""
        return cls.load(PUBLISHED_PATH)

    def evidence_for(self, plan: Plan) -> Evidence | None:
        found = self.evidence.get(plan.chip.family, {}).get(plan.kernel)
        return found if found and (not found.chips or plan.chip.name in found.chips) else None

    def table(self) -> pd.DataFrame:
        """The constants, with a column for each family."""
        return pd.DataFrame(self.constants)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON. A file that is already there survives a failure."""
        path = checked_path(path, "Calibration.save", "path")
        text = json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1, allow_nan=False)
        try:
            replace_file(path, f"{masked(text)}\n".encode())
        except OSError as error:
            raise ContractError("Calibration.save", "path", str(path), str(error.strerror)) from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        path = checked_path(path, "Calibration.load", "path")
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise ValueError(f"it has more than {MAX_FILE_BYTES} bytes")
            return cls._from_saved(json.loads(path.read_bytes()))
        except OSError as error:
            raise ContractError("Calibration.load", "path", str(path), str(error.strerror)) from error
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            reason = f"expected a file written by Calibration.save: {cause}"
            raise ContractError("Calibration.load", "path", str(path), reason) from error

    @classmethod
    def _from_saved(cls, saved: Mapping[str, Any]) -> Self:
        if (saved["format"], saved["version"]) != (FORMAT, VERSION):
            raise ValueError(f"it is {saved['format']!r} version {saved['version']!r}, not version {VERSION}")
        if saved["timer"] not in (None, *TIMERS):
            raise ValueError(f"its timer is {saved['timer']!r}")
        constants, evidence = {}, {}
        for family, kernels in saved["evidence"].items():
            constants[str(Family(family))] = own = {name: saved["constants"][family][name] for name in PRIORS}
            for name, value in own.items():
                prior = PRIORS[name]
                if not (is_real(value) and 0 < value < math.inf and prior.least <= value <= prior.most):
                    raise ValueError(f"its {name} is {value!r}")
            evidence[family] = {kernel: Evidence(**fields) for kernel, fields in kernels.items()}
            for each in evidence[family].values():
                each.chips[:] = map(unmasked, each.chips)
        return cls(unmasked(str(saved["source"])), saved["timer"], constants, evidence)

    def __repr__(self) -> str:
        lines = [
            f"  {kernel} on {family}: {own.rows} timed, left-out error ×/÷ {own.factor:.2f}"
            for family, kernels in self.evidence.items()
            for kernel, own in kernels.items()
        ]
        return "\n".join([f"Calibration from {self.source}", *lines])


def calibrate(
    measurements: pd.DataFrame | Profile,
    soc: str | Chip | None = None,
    *,
    variants: str | Variant | Iterable[str | Variant] | None = None,
    kv_len: GivenLengths = None,
    q_len: GivenLengths = None,
) -> Calibration:
    """Refit the model to your board, from a sweep of `vendor` or from a profile.

    A sweep names its chip, and `variants` picks out vendor variants that have labels of their own. A profile
    needs `soc`, and the real `kv_len` and `q_len`, as `Profile.cases` takes them.
    """
    chosen = runnable_variants(variants)
    if isinstance(measurements, Profile):
        timings = timings_of_profile(measurements, soc, chosen, kv_len, q_len)
    elif not isinstance(measurements, pd.DataFrame):
        reason = "expected the table of pk.sweep or pk.load, or the Profile of pk.read_profile"
        raise ContractError("calibrate", "measurements", type(measurements), reason)
    elif kv_len is not None or q_len is not None:
        argument, value = ("q_len", q_len) if kv_len is None else ("kv_len", kv_len)
        raise ContractError("calibrate", argument, value, "expected None, since a sweep holds its lengths")
    else:
        timings = timings_of_results(measurements, soc, chosen)
    if not (timings := [timing for timing in timings if timing.plan.block_dim]):
        raise ContractError("calibrate", "measurements", "empty cases", "expected one that launches a kernel")
    chips = ", ".join(dict.fromkeys(timing.plan.chip.label for timing in timings))
    ((timer, _),) = Counter(timing.timer for timing in timings).most_common(1)
    return fitted(timings, f"{len(timings)} timings on {chips}", timer, Calibration.published())


def fitted(
    timings: Sequence[Timing], source: str, timer: str | None = None, start: Calibration | None = None
) -> Calibration:
    """A calibration to these timings, from the priors, or from `start` for the boards that gave them."""
    constants: dict[str, dict[str, float]] = {}
    evidence: dict[str, dict[str, Evidence]] = {}
    for family in dict.fromkeys(str(timing.plan.chip.family) for timing in timings):
        own = [timing for timing in timings if timing.plan.chip.family == family]
        first: Constants = start.constants[family] if start else UNFITTED
        constants[family], log_errors = fit(own, first, rescale=start is not None)
        by_kernel = defaultdict(list)
        for timing, log_error in zip(own, log_errors, strict=True):
            by_kernel[timing.plan.kernel].append((timing, log_error))
        evidence[family] = {
            kernel: _evidence(rows, is_own=start is not None) for kernel, rows in by_kernel.items()
        }
    return Calibration(source, timer, constants, evidence)


def _evidence(rows: Sequence[tuple[Timing, float]], is_own: bool) -> Evidence:
    timings, log_errors = zip(*rows, strict=True)
    count, sizes = len(timings), [sizes_of(timing.plan) for timing in timings]
    # A new timing is one of count + 1, so the quantile of those seen has to be a little higher.
    reach = np.quantile(np.abs(log_errors), min(1, COVERAGE * (count + 1) / count))
    # A few timings can agree by luck.
    factor = max(math.exp(reach), WIDE ** (1 / (count + 1)))
    return Evidence(
        count,
        factor,
        timers=sorted({timing.timer for timing in timings}),
        sizes={name: sorted({float(each[name]) for each in sizes}) for name in sizes[0]},
        settings=sorted({setting for timing in timings for setting in settings_of(timing.plan)}),
        chips=sorted({timing.plan.chip.name for timing in timings if is_own}),
    )
