"""The first thing to run on new hardware: every variant's result, the timers, and a profiler capture."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd

from perfkit.checkup import assumptions
from perfkit.checkup.checks import FAILED, OK, SKIPPED, Check
from perfkit.checkup.doctor import versions
from perfkit.core.built_in import built_ins
from perfkit.core.case import Case
from perfkit.core.registry import find_kernel, kernels_of
from perfkit.core.results import Status
from perfkit.core.variant import Variant
from perfkit.devices import Device, find_device
from perfkit.devices.capture import profile
from perfkit.errors import CaptureError, ContractError
from perfkit.kernels.core_limit import CoreLimit
from perfkit.measure.sweep import sweep
from perfkit.profiles.columns import counter_names
from perfkit.workers.settings import Effort

_ONCE = Effort(budget_s=30, max_rounds=1)
# A timer that differs from the host's clock by more than this factor has the wrong unit, or does not wait.
_CLOCK_FACTOR = 4


def self_test(device_name: str | None = None) -> Iterator[Check]:
    """Yield each check as soon as it is done, so that a crash does not lose the earlier ones."""
    device = find_device(device_name, "selftest")
    yield from versions()
    yield Check(OK, "device", f"{device.name}: {device.chip}")
    for name, version in device.software().items():
        if name != "torch_version":
            yield Check(OK, name, version or "none")
    if not (allowed := cases_for(device)):
        yield Check(FAILED, "chip", "perfkit knows the operators of Ascend A2, A3 and 950 only")
    for built_in in built_ins():
        if cases := [case for case in built_in.examples.checked if case in allowed]:
            checks = partial(_variants, device, cases, built_in.examples.other_tilings)
            yield from _attempt(built_in.case_type.__name__, checks)
    times_us: dict[str, float] = {}
    for timer in device.timers:
        yield from _attempt(f"{timer} timer", partial(_timer, device, timer, times_us))
    if len(times_us) > 1:
        yield assumptions.timer_agreement(times_us)
    yield from _attempt("default sweep", partial(_default_sweep, device))
    yield from _attempt("capture", partial(_capture, device))
    if device.kind == "npu":
        yield from _attempt("core limit", partial(_core_limit, device, allowed))
    if device.kind != "cpu":
        for check in (
            assumptions.markers,
            assumptions.lost_launches,
            assumptions.cache_flush,
            assumptions.copies,
        ):
            yield from _attempt(check.__name__.replace("_", " "), partial(check, device))


def cases_for(device: Device) -> list[Case]:
    """Return the operators' self-test cases that the chip's contract allows."""
    cases = [case for built_in in built_ins() for case in built_in.examples.checked]
    return [case for case in cases if _is_allowed(case, device)]


def _is_allowed(case: Case, device: Device) -> bool:
    try:
        case.check_inputs(case.outline(), device.soc, contents=False)
    except ContractError:
        return False
    return True


def _variants(device: Device, cases: list[Case], other_tilings: Sequence[Variant]) -> Iterator[Check]:
    # The kernel timer needs the profiler, whose failure must not hide whether the results are right.
    timer = next(timer for timer in device.timers if timer != "kernel")
    variants = [Variant(kernel.name) for kernel in kernels_of(type(cases[0]), device.kind)]
    variants += other_tilings
    results = sweep(cases, variants, device.name, "warm", timer=timer, effort=_ONCE, progress=False)
    for (op, variant), rows in results.groupby(["op", "variant"], sort=False):
        yield _outcome(f"{op} {variant}", rows)


def _default_sweep(device: Device) -> Iterator[Check]:
    """Sweep perfkit's kernels as a user does by default: with a cold cache and the device's timer."""
    for built_in in built_ins():
        for case, variant in built_in.examples.timed:
            rows = sweep(case, variant, device.name, effort=_ONCE, progress=False)
            yield _outcome(f"cold sweep of {variant}", rows)


def _core_limit(device: Device, allowed: Sequence[Case]) -> Iterator[Check]:
    """Run one case of each of the vendor's operators on two cores. The sweep checks the block counts."""
    first_cases = {case.op: case for case in reversed(allowed)}.values()
    tilings = {case: find_kernel(case, "vendor", "npu", case.op).tiling for case in first_cases}
    cases = [case for case, tiling in tilings.items() if tiling and issubclass(tiling, CoreLimit)]
    variant = Variant("vendor", cores=2)
    yield _outcome("core limit", sweep(cases, variant, device.name, "warm", effort=_ONCE, progress=False))


def _outcome(subject: str, rows: pd.DataFrame) -> Check:
    passed, others = rows[rows["status"] == Status.OK], rows[rows["status"] != Status.OK]
    lines = [f"{len(passed)} of {len(rows)} right"]
    if len(passed):
        lines[0] += f", largest scaled error {passed['max_error'].max():.1e}"
    for row in others.drop_duplicates("reason").itertuples():
        lines.append(f"{row.status} on {row.case}: {row.reason}")
    state = OK
    if len(others):
        state = SKIPPED if (others["status"] == Status.SKIPPED).all() else FAILED
    return Check(state, subject, "\n".join(lines))


def _attempt(subject: str, checks: Callable[[], Iterator[Check]]) -> Iterator[Check]:
    try:
        yield from checks()
    except Exception as error:
        yield Check(FAILED, subject, f"{type(error).__name__}: {error}")


def _long_case() -> Case:
    """Return a case whose vendor function runs on every device, and takes much longer than its launch."""
    examples = [built_in.examples for built_in in built_ins() if "torch" in built_in.examples.smallest]
    return next(case for example in examples for case, _ in example.timed)


def _vendor_call(case: Case, device: Device) -> Callable[[], Any]:
    return partial(find_kernel(case, "vendor", device.kind, "selftest").function, **case.inputs(device.name))


def _timer(device: Device, timer: str, times_us: dict[str, float]) -> Iterator[Check]:
    """Compare a timer with the host's clock, and add its time to `times_us`."""
    case = _long_case()
    effort = Effort(budget_s=30, max_rounds=5)
    row = sweep(case, "vendor", device.name, "warm", timer=timer, effort=effort, progress=False).iloc[0]
    if row["status"] != Status.OK:
        raise CaptureError(row["reason"])
    call = _vendor_call(case, device)
    clock_us = [device.time_us(call) for _ in range(5)]
    times_us[timer] = row["time_us"]
    timer_us = min(row["samples_us"])
    agrees = 1 / _CLOCK_FACTOR < timer_us / min(clock_us) < _CLOCK_FACTOR
    detail = f"{timer_us:,.0f} µs for a call that takes {min(clock_us):,.0f} µs by the host's clock"
    yield Check(OK if agrees else FAILED, f"{timer} timer", detail)


def _capture(device: Device) -> Iterator[Check]:
    call = _vendor_call(_long_case(), device)
    call()
    kernels = profile(device.name).run(call).kernels
    counters = kernels[counter_names(kernels)].notna().any().sum()
    passed = kernels["duration_us"].sum() > 0 and (counters > 0 or not device.has_counters)
    detail = f"{len(kernels)} kernel(s) with {counters} counters: {', '.join(kernels['name'].unique())}"
    yield Check(OK if passed else FAILED, "capture", detail)
