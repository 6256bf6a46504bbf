"""The model's fitted constants, the evidence behind them, and their saved form."""

import functools
import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import pandas as pd
from typing_extensions import Self

from perfkit.ascend.model import version_1
from perfkit.ascend.model.base import Plan
from perfkit.ascend.model.costs import TIMERS, Term, priors_of, terms_of
from perfkit.ascend.model.fitting import Timing, fit, log_errors_of
from perfkit.ascend.model.pricing import Constants, Covariance, Work, work_of
from perfkit.ascend.model.timings import runnable_variants, timings_of_profile, timings_of_results
from perfkit.chips import Chip, Family
from perfkit.core.variant import Variant
from perfkit.errors import ContractError, Refused, is_real
from perfkit.files import checked_path, replace_file
from perfkit.privacy import masked, unmasked
from perfkit.profiles.cases import GivenLengths, GivenRatio
from perfkit.profiles.profile import Profile
from perfkit.stats.draws import COVERAGE

FORMAT, VERSION = "perfkit calibration", 2
PUBLISHED_PATH = Path(__file__).with_name("published_calibration.json")
# A kernel with fewer timings than this counts as never timed.
MIN_ROWS = 3
# The factor by which a prediction is assumed to be wrong, if no left-out timing says otherwise.
WIDE = 2.0
MAX_FILE_BYTES = 2**20
# No fit gives a range this wide, and a wider one would overflow in a draw.
MAX_COVARIANCE = 100


@dataclass(frozen=True)
class Evidence:
    """The timings of one kernel on one family. 80% of left-out timings are predicted within `factor`.

    `sizes` has the values that each quantity took. `chips` names a user's boards, and the evidence applies
    only to them. It is empty for published timings, which apply to the whole family. `timed_chips` names the
    chips that the timings are from. `shape_factor` is the kernel's own, if its plan is assumed.
    """

    rows: int
    factor: float
    timers: list[str]
    sizes: dict[str, list[float]]
    settings: list[str]
    chips: list[str]
    timed_chips: list[str] = field(default_factory=list)
    shape_factor: float = 1

    def __post_init__(self) -> None:
        numbers = [self.rows, self.factor, self.shape_factor, *chain.from_iterable(self.sizes.values())]
        if not (all(is_real(number) and 0 <= number < math.inf for number in numbers) and self.factor >= 1):
            raise ValueError(f"{self} has a number out of range")
        lists = self.settings, self.chips, self.timed_chips
        if not (all(isinstance(names, list) for names in lists) and all(self.sizes.values())):
            raise ValueError(f"{self} lacks a list")
        if not set(self.timers) <= set(TIMERS):
            raise ValueError(f"unknown timer in {self.timers}")


@dataclass(frozen=True, repr=False)
class Calibration:
    """Constants for each chip family, and evidence for each of its kernels that was timed.

    `timer` is the default timer of its predictions. A kernel or chip that it has no evidence for is
    predicted from the published calibration. `covariances` has the ranges of the constants that were fitted.
    `uncalibrated_factor` is like `Evidence.factor`, for a prediction that no timing supports. `shape_factor`
    is the part of such a factor that differs between the shapes of one kernel on one machine.
    `model_version` is 1 if the constants were fitted to the terms in `version_1.py`.
    """

    source: str
    timer: str | None
    constants: dict[str, dict[str, float]]
    evidence: dict[str, dict[str, Evidence]]
    covariances: dict[str, Covariance] = field(default_factory=dict)
    uncalibrated_factor: float = WIDE
    shape_factor: float = WIDE
    model_version: int = VERSION

    @classmethod
    @functools.cache
    def published(cls) -> Self:
        """Return the calibration that perfkit ships, fitted to timings that others have published."""
        return cls.load(PUBLISHED_PATH)

    @functools.cached_property
    def _by_family(self) -> dict[str, Constants]:
        return {
            family: Constants(str(family), self.constants.get(family, {}), self.covariances.get(family, {}))
            for family in Family
        }

    def evidence_for(self, plan: Plan) -> Evidence | None:
        """Return the evidence for a plan's kernel and chip, or None.

        Args:
            plan: What `pk.plan` returned.
        """
        evidence = self.evidence.get(plan.chip.family, {}).get(plan.kernel)
        return evidence if evidence and (not evidence.chips or plan.chip.name in evidence.chips) else None

    def shape_factor_for(self, plan: Plan) -> float:
        """Return `shape_factor`, or the kernel's own on any family if that is larger.

        Args:
            plan: What `pk.plan` returned.
        """
        own = [kernels[plan.kernel] for kernels in self.evidence.values() if plan.kernel in kernels]
        return max([self.shape_factor, *(evidence.shape_factor for evidence in own)])

    def constants_for(self, plan: Plan) -> Constants:
        """Return the constants of a plan's chip family, with their ranges.

        Args:
            plan: What `pk.plan` returned.
        """
        return self._by_family[plan.chip.family]

    def terms_for(self, plan: Plan) -> list[Term]:
        """Return a plan's terms, in the form that the constants were fitted to.

        Args:
            plan: What `pk.plan` returned.
        """
        return version_1.terms_of(plan) if self.model_version == 1 else terms_of(plan)

    def work_for(self, plan: Plan) -> Work:
        """Return a plan's work, in the form that the constants were fitted to.

        Args:
            plan: What `pk.plan` returned.
        """
        work = work_of(plan, self.terms_for(plan))
        return version_1.work_from(work, plan, self.timer) if self.model_version == 1 else work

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
        if saved["format"] != FORMAT or saved["version"] not in (1, VERSION):
            raise ValueError(f"it is {saved['format']!r} version {saved['version']!r}, not version {VERSION}")
        if saved["version"] == 1:
            saved = _from_version_1(saved)
        if saved["model_version"] not in (1, VERSION):
            raise ValueError(f"its model_version is {saved['model_version']!r}")
        if saved["timer"] not in (None, *TIMERS):
            raise ValueError(f"its timer is {saved['timer']!r}")
        factors = {name: saved[name] for name in ("uncalibrated_factor", "shape_factor")}
        for name, factor in factors.items():
            if not (is_real(factor) and 1 <= factor < math.inf):
                raise ValueError(f"its {name} is {factor!r}")
        constants, evidence, covariances = {}, {}, {}
        for family, kernels in saved["evidence"].items():
            constants[family] = _checked_constants(Family(family), saved["constants"][family])
            if family in saved["covariances"]:
                covariances[family] = _checked_covariance(saved["covariances"][family])
            evidence[family] = {kernel: Evidence(**fields) for kernel, fields in kernels.items()}
            for kernel_evidence in evidence[family].values():
                for names in (kernel_evidence.chips, kernel_evidence.timed_chips):
                    names[:] = map(unmasked, names)
        source, version = unmasked(str(saved["source"])), saved["model_version"]
        return cls(source, saved["timer"], constants, evidence, covariances, model_version=version, **factors)

    def __repr__(self) -> str:
        lines = [
            f"  {kernel} on {family}: {evidence.rows} timed, left-out error ×/÷ {evidence.factor:.2f}"
            for family, kernels in self.evidence.items()
            for kernel, evidence in kernels.items()
        ]
        return "\n".join([f"Calibration from {self.source}", *lines])


def _from_version_1(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The ranges and the constants that version 1 lacks get the published values."""
    published, constants = Calibration.published(), {}
    for family, own in saved["constants"].items():
        constants[family] = published.constants[family] | own
        # A fit of that version did not know the lower limits that were added later.
        for name, prior in priors_of(family).items():
            if 0 < constants[family][name] < prior.least:
                constants[family][name] = prior.least
    return {
        **saved,
        "constants": constants,
        "covariances": published.covariances,
        "uncalibrated_factor": WIDE,
        "shape_factor": published.shape_factor,
        "model_version": 1,
    }


def _checked_constants(family: Family, saved: Mapping[str, Any]) -> dict[str, float]:
    """Return a file's constants. One that it lacks gets its prior, and one that the model lacks is kept."""
    priors = priors_of(family)
    for name, value in saved.items():
        is_positive = is_real(value) and 0 < value < math.inf
        if not is_positive or (name in priors and not priors[name].least <= value <= priors[name].most):
            raise ValueError(f"its {name} is {value!r}")
    return {name: prior.value for name, prior in priors.items()} | dict(saved)


def _checked_covariance(saved: Covariance) -> Covariance:
    for name, row in saved.items():
        if not (
            all(is_real(value) and abs(value) < MAX_COVARIANCE for value in row.values()) and row[name] >= 0
        ):
            raise ValueError(f"the range of its {name} is {row!r}")
    return saved


def calibrate(
    measurements: pd.DataFrame | Profile,
    soc: str | Chip | None = None,
    *,
    variants: str | Variant | Iterable[str | Variant] | None = None,
    kv_len: GivenLengths = None,
    q_len: GivenLengths = None,
    ratio: GivenRatio = None,
) -> Calibration:
    """Refit the model to your board, from a sweep of `vendor` or from a profile.

    Args:
        measurements: A results table or a `Profile`. Rows of an operator that has no vendor plan are ignored.
        soc: The chip. A profile needs it, and a results table already names its chip.
        variants: The vendor variants to fit, if you gave them other labels. For a profile, the build it ran.
        kv_len: For a profile, the real key lengths, as `Profile.cases` takes them.
        q_len: For a profile, the real query lengths, in the same form.
        ratio: For a profile, the ratios of compressed keys, as `Profile.cases` takes them.
    """
    vendor_variants = runnable_variants(variants)
    if isinstance(measurements, Profile):
        timings = timings_of_profile(measurements, soc, vendor_variants, kv_len, q_len, ratio)
    elif not isinstance(measurements, pd.DataFrame):
        reason = "expected the table of pk.sweep or pk.load, or the Profile of pk.read_profile"
        raise ContractError("calibrate", "measurements", type(measurements), reason)
    else:
        for argument, value in {"kv_len": kv_len, "q_len": q_len, "ratio": ratio}.items():
            if value is not None:
                reason = "expected None, since a sweep holds its lengths"
                raise ContractError("calibrate", argument, value, reason)
        timings = timings_of_results(measurements, soc, vendor_variants)
    if not (timings := [timing for timing in timings if timing.plan.block_dim]):
        raise ContractError("calibrate", "measurements", "empty cases", "expected one that launches a kernel")
    chips = ", ".join(dict.fromkeys(timing.plan.chip.label for timing in timings))
    timer = mode(timing.timer for timing in timings)
    by_family = _grouped(timings, lambda timing: str(timing.plan.chip.family))
    constants = []
    log_errors: dict[Timing, float] = {}
    for rows in by_family.values():
        result = fit(rows, Calibration.published().constants_for(rows[0].plan))
        constants.append(result.constants)
        log_errors |= dict(zip(rows, result.left_out_errors, strict=True))
    return _calibration(f"{len(timings)} timings on {chips}", timer, log_errors, constants)


def fitted_to_published(timings: Sequence[Timing], source: str) -> Calibration:
    """Fit a calibration from the priors. Its error is that of each publisher in a fit to the other ones.

    A timing whose plan is assumed sets only its own kernel's error. Its miss may be the plan's, so it must
    not move the constants that other kernels share.
    """
    constants, log_errors = [], {}
    timed_errors: list[float] = []
    untimed_errors: list[float] = []
    for family, rows in _grouped(timings, lambda timing: str(timing.plan.chip.family)).items():
        fitted = tuple(timing for timing in rows if not timing.plan.is_assumed)
        constants.append(_fitted_from_priors(fitted, family))
        for publisher, own in _grouped(rows, lambda timing: timing.publisher).items():
            others = tuple(timing for timing in fitted if timing.publisher != publisher)
            counts = Counter(timing.plan.kernel for timing in others)
            left_out = log_errors_of(own, _fitted_from_priors(others, family))
            for timing, log_error in zip(own, left_out, strict=True):
                log_errors[timing] = log_error
                if not timing.plan.is_assumed:
                    is_timed = counts[timing.plan.kernel] >= MIN_ROWS
                    (timed_errors if is_timed else untimed_errors).append(log_error)
    # Most kernels have too few publishers for a factor of their own. The error on kernels that the fit had no
    # timings of stands for that of every uncalibrated prediction.
    factor = _error_factor(timed_errors)
    uncalibrated_factor = max(factor, _error_factor(untimed_errors))
    return _calibration(source, None, log_errors, constants, factor, uncalibrated_factor)


# Judging the model leaves out every two publishers, in both orders.
@functools.lru_cache(maxsize=128)
def _fitted_from_priors(timings: tuple[Timing, ...], family: str) -> Constants:
    priors = Constants(family, {}, {})
    return fit(timings, priors).constants if timings else priors


def _grouped(timings: Iterable[Timing], key: Callable[[Timing], Any]) -> dict[Any, list[Timing]]:
    groups = defaultdict(list)
    for timing in timings:
        groups[key(timing)].append(timing)
    return groups


def _error_factor(log_errors: Sequence[float]) -> float:
    """Return the factor within which `COVERAGE` of new timings should be predicted."""
    if not (count := len(log_errors)):
        return WIDE
    # A new timing is one of count + 1, so the quantile of those seen has to be a little higher.
    log_factor = np.quantile(np.abs(log_errors), min(1, COVERAGE * (count + 1) / count))
    # A few timings can agree by chance, so the factor has a lower limit.
    return max(math.exp(log_factor), WIDE ** (1 / (count + 1)))


def _shape_factor(timings: Iterable[Timing], constants: Sequence[Constants]) -> float:
    """Return the factor by which an error differs from the mean of its kernel, machine and timer.

    These are the errors after the fit. The draws of the constants cover those that a fit removes.
    """
    by_family = {fitted.family: fitted for fitted in constants}
    deviations: list[float] = []
    by_setup = _grouped(
        timings, lambda timing: (timing.plan.kernel, timing.publisher, timing.plan.chip, timing.timer)
    )
    for rows in by_setup.values():
        if (count := len(rows)) > 1:
            errors = log_errors_of(rows, by_family[rows[0].plan.chip.family])
            # Each error pulls the mean towards itself, and the square root undoes that.
            deviations.extend((errors - errors.mean()) * math.sqrt(count / (count - 1)))
    return math.exp(np.quantile(np.abs(deviations), COVERAGE)) if deviations else WIDE


def _calibration(
    source: str,
    timer: str | None,
    log_errors: Mapping[Timing, float],
    constants: Sequence[Constants],
    common_factor: float | None = None,
    uncalibrated_factor: float = WIDE,
) -> Calibration:
    """`log_errors` are the left-out errors. `common_factor` is for the fitted kernels with enough rows."""
    evidence: dict[str, dict[str, Evidence]] = {fitted.family: {} for fitted in constants}
    fitted_timings: list[Timing] = []
    by_kernel = _grouped(log_errors, lambda timing: (str(timing.plan.chip.family), timing.plan.kernel))
    for (family, kernel), rows in by_kernel.items():
        factor = _error_factor([log_errors[timing] for timing in rows])
        if common_factor and rows[0].plan.is_assumed:
            # No constant follows these timings, so one that is missed by more than an untimed kernel's
            # error supports no case near it.
            met = [timing for timing in rows if abs(log_errors[timing]) <= math.log(uncalibrated_factor)]
            own_shape_factor = _shape_factor(rows, constants) if len(rows) >= MIN_ROWS else 1
            evidence[family][kernel] = replace(_evidence(met or rows, factor), shape_factor=own_shape_factor)
            continue
        if common_factor and len(rows) >= MIN_ROWS:
            factor = common_factor
        evidence[family][kernel] = _evidence(rows, factor)
        fitted_timings += rows
    values = {fitted.family: dict(fitted.by_name) for fitted in constants}
    covariances = {fitted.family: fitted.covariance for fitted in constants}
    shape_factor = _shape_factor(fitted_timings, constants)
    return Calibration(source, timer, values, evidence, covariances, uncalibrated_factor, shape_factor)


def _evidence(timings: Sequence[Timing], factor: float) -> Evidence:
    sizes = [timing.sizes for timing in timings]
    return Evidence(
        len(timings),
        factor,
        timers=sorted({timing.timer for timing in timings}),
        sizes={name: sorted({float(plan_sizes[name]) for plan_sizes in sizes}) for name in sizes[0]},
        settings=sorted({setting for timing in timings for setting in timing.settings}),
        chips=sorted({timing.plan.chip.name for timing in timings if timing.publisher is None}),
        timed_chips=sorted({timing.plan.chip.label for timing in timings}),
    )
