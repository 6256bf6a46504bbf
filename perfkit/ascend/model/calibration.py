"""The model's fitted constants, the evidence behind them, and their saved form."""

import functools
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mode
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
from perfkit.errors import ContractError, Refused, is_real
from perfkit.files import checked_path, replace_file
from perfkit.privacy import masked, unmasked
from perfkit.profiles.cases import GivenLengths
from perfkit.profiles.profile import Profile

FORMAT, VERSION = "perfkit calibration", 1
PUBLISHED_PATH = Path(__file__).with_name("published_calibration.json")
UNFITTED = {name: prior.value for name, prior in PRIORS.items()}
COVERAGE = 0.8
# An uncalibrated interval has this factor in each direction. Huawei's msopmodeling was up to 3× off.
WIDE = 3.0
MAX_FILE_BYTES = 2**20


@dataclass(frozen=True)
class Evidence:
    """The timings of one kernel on one family. 80% of left-out timings are predicted within `factor`.

    `sizes` has the values that each quantity took. `chips` names a user's boards, and the evidence applies
    only to them. It is empty for published timings, which apply to the whole family.
    """

    rows: int
    factor: float
    timers: list[str]
    sizes: dict[str, list[float]]
    settings: list[str]
    chips: list[str]

    def __post_init__(self) -> None:
        numbers = [self.rows, self.factor, *(size for sizes in self.sizes.values() for size in sizes)]
        if not (all(is_real(number) and 0 <= number < math.inf for number in numbers) and self.factor >= 1):
            raise ValueError(f"{self} has a number out of range")
        if not (
            isinstance(self.settings, list) and isinstance(self.chips, list) and all(self.sizes.values())
        ):
            raise ValueError(f"{self} lacks a list")
        if not set(self.timers) <= set(TIMERS):
            raise ValueError(f"unknown timer in {self.timers}")


@dataclass(frozen=True, repr=False)
class Calibration:
    """Constants for each chip family, and evidence for each of its kernels that was timed.

    `timer` is the default timer of its predictions. A kernel or chip that it has no evidence for is
    predicted from the published calibration.
    """

    source: str
    timer: str | None
    constants: dict[str, dict[str, float]]
    evidence: dict[str, dict[str, Evidence]]

    @classmethod
    @functools.cache
    def published(cls) -> Self:
        """Return the calibration that perfkit ships, fitted to timings that others have published."""
        return cls.load(PUBLISHED_PATH)

    def evidence_for(self, plan: Plan) -> Evidence | None:
        """Return the evidence for a plan's kernel and chip, or None.

        Args:
            plan: What `pk.plan` returned.
        """
        evidence = self.evidence.get(plan.chip.family, {}).get(plan.kernel)
        return evidence if evidence and (not evidence.chips or plan.chip.name in evidence.chips) else None

    def table(self) -> pd.DataFrame:
        """Return the constants, with a column for each family."""
        return pd.DataFrame(self.constants)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the calibration as JSON.

        Args:
            path: The file to write. If writing fails, an existing file stays as it was.
        """
        path = checked_path(path, "Calibration.save", "path")
        text = json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1, allow_nan=False)
        try:
            replace_file(path, f"{masked(text)}\n".encode())
        except OSError as error:
            raise Refused("Calibration.save", f"cannot write {path}: {error.strerror}") from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a calibration.

        Args:
            path: A file that `Calibration.save` wrote.
        """
        path = checked_path(path, "Calibration.load", "path")
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise ValueError(f"it has more than {MAX_FILE_BYTES} bytes")
            return cls._from_saved(json.loads(path.read_bytes()))
        except OSError as error:
            raise Refused("Calibration.load", f"cannot read {path}: {error.strerror}") from error
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            reason = f"{path} is damaged, or Calibration.save did not write it: {cause}"
            raise Refused("Calibration.load", reason) from error

    @classmethod
    def _from_saved(cls, saved: Mapping[str, Any]) -> Self:
        if (saved["format"], saved["version"]) != (FORMAT, VERSION):
            raise ValueError(f"it is {saved['format']!r} version {saved['version']!r}, not version {VERSION}")
        if saved["timer"] not in (None, *TIMERS):
            raise ValueError(f"its timer is {saved['timer']!r}")
        constants, evidence = {}, {}
        for family, kernels in saved["evidence"].items():
            constants[str(Family(family))] = {name: saved["constants"][family][name] for name in PRIORS}
            for name, value in constants[family].items():
                prior = PRIORS[name]
                if not (is_real(value) and 0 < value < math.inf and prior.least <= value <= prior.most):
                    raise ValueError(f"its {name} is {value!r}")
            evidence[family] = {kernel: Evidence(**fields) for kernel, fields in kernels.items()}
            for kernel_evidence in evidence[family].values():
                kernel_evidence.chips[:] = map(unmasked, kernel_evidence.chips)
        return cls(unmasked(str(saved["source"])), saved["timer"], constants, evidence)

    def __repr__(self) -> str:
        lines = [
            f"  {kernel} on {family}: {evidence.rows} timed, left-out error ×/÷ {evidence.factor:.2f}"
            for family, kernels in self.evidence.items()
            for kernel, evidence in kernels.items()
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

    Args:
        measurements: A results table or a `Profile`. Rows of an operator that has no vendor plan are ignored.
        soc: The chip. A profile needs it, and a results table already names its chip.
        variants: The vendor variants to fit, if you gave them other labels. For a profile, the build it ran.
        kv_len: For a profile, the real key lengths, as `Profile.cases` takes them.
        q_len: For a profile, the real query lengths, in the same form.
    """
    vendor_variants = runnable_variants(variants)
    if isinstance(measurements, Profile):
        timings = timings_of_profile(measurements, soc, vendor_variants, kv_len, q_len)
    elif not isinstance(measurements, pd.DataFrame):
        reason = "expected the table of pk.sweep or pk.load, or the Profile of pk.read_profile"
        raise ContractError("calibrate", "measurements", type(measurements), reason)
    elif kv_len is not None or q_len is not None:
        argument, value = ("q_len", q_len) if kv_len is None else ("kv_len", kv_len)
        raise ContractError("calibrate", argument, value, "expected None, since a sweep holds its lengths")
    else:
        timings = timings_of_results(measurements, soc, vendor_variants)
    if not (timings := [timing for timing in timings if timing.plan.block_dim]):
        raise ContractError("calibrate", "measurements", "empty cases", "expected one that launches a kernel")
    chips = ", ".join(dict.fromkeys(timing.plan.chip.label for timing in timings))
    timer = mode(timing.timer for timing in timings)
    return fitted(timings, f"{len(timings)} timings on {chips}", timer, Calibration.published())


def fitted(
    timings: Sequence[Timing], source: str, timer: str | None = None, start: Calibration | None = None
) -> Calibration:
    """Fit a calibration from the priors. With `start`, fit from that, and only for the timings' boards."""
    constants: dict[str, dict[str, float]] = {}
    evidence: dict[str, dict[str, Evidence]] = {}
    for family in dict.fromkeys(str(timing.plan.chip.family) for timing in timings):
        family_timings = [timing for timing in timings if timing.plan.chip.family == family]
        initial: Constants = start.constants[family] if start else UNFITTED
        constants[family], log_errors = fit(family_timings, initial, rescale=start is not None)
        by_kernel = defaultdict(list)
        for timing, log_error in zip(family_timings, log_errors, strict=True):
            by_kernel[timing.plan.kernel].append((timing, log_error))
        evidence[family] = {
            kernel: _evidence(rows, is_users_board=start is not None) for kernel, rows in by_kernel.items()
        }
    return Calibration(source, timer, constants, evidence)


def _evidence(rows: Sequence[tuple[Timing, float]], is_users_board: bool) -> Evidence:
    timings, log_errors = zip(*rows, strict=True)
    count = len(timings)
    sizes = [sizes_of(timing.plan) for timing in timings]
    # A new timing is one of count + 1, so the quantile of those seen has to be a little higher.
    log_factor = np.quantile(np.abs(log_errors), min(1, COVERAGE * (count + 1) / count))
    # A few timings can agree by chance, so the factor has a lower limit.
    factor = max(math.exp(log_factor), WIDE ** (1 / (count + 1)))
    return Evidence(
        count,
        factor,
        timers=sorted({timing.timer for timing in timings}),
        sizes={name: sorted({float(plan_sizes[name]) for plan_sizes in sizes}) for name in sizes[0]},
        settings=sorted({setting for timing in timings for setting in settings_of(timing.plan)}),
        chips=sorted({timing.plan.chip.name for timing in timings if is_users_board}),
    )
