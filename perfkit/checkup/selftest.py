"""The first thing to run on new hardware: every variant's result, the timers, and a profiler capture."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import pandas as pd

from perfkit import ops
from perfkit.checkup.checks import FAILED, OK, SKIPPED, Check
from perfkit.checkup.doctor import versions
from perfkit.core.case import Case
from perfkit.core.registry import kernels_of
from perfkit.core.results import Status
from perfkit.core.variant import Variant
from perfkit.devices import Device, find_device
from perfkit.devices.capture import profile
from perfkit.errors import CaptureError, ContractError
from perfkit.measure.sweep import sweep
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.pipeline.case import Pipeline
from perfkit.operators.polar.case import Polar
from perfkit.profiles.columns import counter_names
from perfkit.workers.settings import Effort

# Long enough that launching it is a small part of its time, on any device.
_TIMED = Polar((2**24,), (2**24,), preallocate=True)
_ONCE = Effort(budget_s=30, max_rounds=1)
# A timer that is further than this from the host's clock has the wrong unit, or does not wait.
_CLOCK_FACTOR = 4
# The paths that no default tiling takes at these sizes.
_OTHER_TILINGS: dict[type, list[Variant]] = {
    Polar: [Variant("simd", reuse_trig=True), Variant("simt", merge_axes=True)],
    SparseAttention: [Variant("tiled", kv_splits=3)],
}


def self_test(device: str | None = None) -> Iterator[Check]:
    """Checks come one by one, so that those before a crash are not lost with it."""
    where = find_device(device, "selftest")
    yield from versions()
    yield Check(OK, "device", f"{where.name}: {where.chip}")
    for name, found in where.software().items():
        if name != "torch_version":
            yield Check(OK, name, found or "none")
    if not (cases := cases_for(where)):
        yield Check(FAILED, "chip", "perfkit knows the operators of Ascend A2, A3 and 950 only")
    for kind in dict.fromkeys(map(type, cases)):
        own = [case for case in cases if type(case) is kind]
        yield from _attempt(kind.__name__, partial(_variants, where, own))
    for timer in where.timers:
        yield from _attempt(f"{timer} timer", partial(_timer, where, timer))
    yield from _attempt("default sweep", partial(_default_sweep, where))
    yield from _attempt("capture", partial(_capture, where))


def cases_for(device: Device) -> list[Case]:
    """Production heads and top-k on each layout and format that the chip's contract allows."""
    cases: list[Case] = [
        Polar((100_003,), (100_003,)),
        Polar((255, 1), (255, 257), preallocate=True),
        Polar((64, 8, 64), (64, 1, 64)),
        Polar((2, 1, 3, 1, 4, 1, 5, 1), (2, 2, 1, 3, 1, 4, 1, 5)),
        Pipeline(kv_len=4096),
    ]
    for kind in (Indexer, SparseAttention):
        cases += [kind(q_len=(2, 1), kv_len=(4100, 300), quant=quant) for quant in (None, "int8", "fp8")]
        cases += [
            kind(
                q_len=(9, 0, 5), kv_len=(2500, 7, 3), heads=32, dtype=dtype, layout_query=each, layout_kv=each
            )
            for each, dtype in (("BSND", "float16"), ("TND", "bfloat16"))
        ]
    return [case for case in cases if _is_allowed(case, device)]


def _is_allowed(case: Case, device: Device) -> bool:
    try:
        case.check_inputs(case.outline(), device.soc, contents=False)
    except ContractError:
        return False
    return True


def _variants(device: Device, cases: list[Case]) -> Iterator[Check]:
    # Not the kernel timer: a profiler that fails must not hide whether the results are right.
    timer = next(timer for timer in device.timers if timer != "kernel")
    variants = [Variant(kernel.name) for kernel in kernels_of(type(cases[0]), device.kind)]
    variants += _OTHER_TILINGS.get(type(cases[0]), [])
    results = sweep(cases, variants, device.name, "warm", timer=timer, effort=_ONCE, progress=False)
    for (op, variant), rows in results.groupby(["op", "variant"], sort=False):
        yield _outcome(f"{op} {variant}", rows)


def _default_sweep(device: Device) -> Iterator[Check]:
    """The path that users take: a cold cache, and perfkit's own kernels under the device's own timer."""
    for case, variant in ((_TIMED, "simd"), (SparseAttention(kv_len=4096), "tiled")):
        rows = sweep(case, variant, device.name, effort=_ONCE, progress=False)
        yield _outcome(f"cold sweep of {variant}", rows)


def _outcome(subject: str, rows: pd.DataFrame) -> Check:
    passed, others = rows[rows["status"] == Status.OK], rows[rows["status"] != Status.OK]
    lines = [f"{len(passed)} of {len(rows)} right"]
    lines[0] += f", largest scaled error {passed['max_error'].max():.1e}" if len(passed) else ""
    for row in others.drop_duplicates("reason").itertuples():
        lines.append(f"{row.status} on {row.case}: {row.reason}")
    state = OK if others.empty else SKIPPED if (others["status"] == Status.SKIPPED).all() else FAILED
    return Check(state, subject, "\n".join(lines))


def _attempt(subject: str, checks: Callable[[], Iterator[Check]]) -> Iterator[Check]:
    try:
        yield from checks()
    except Exception as error:
        yield Check(FAILED, subject, f"{type(error).__name__}: {error}")


def _timer(device: Device, timer: str) -> Iterator[Check]:
    effort = Effort(budget_s=30, max_rounds=5)
    row = sweep(_TIMED, "vendor", device.name, "warm", timer=timer, effort=effort, progress=False).iloc[0]
    if row["status"] != Status.OK:
        raise CaptureError(row["reason"])
    inputs, clock_us = _TIMED.inputs(device.name), []
    for _ in range(5):
        device.synchronise()
        start_s = time.perf_counter()
        ops.polar(**inputs, variant="vendor")
        device.synchronise()
        clock_us.append((time.perf_counter() - start_s) * 1e6)
    timer_us = min(row["samples_us"])
    agrees = 1 / _CLOCK_FACTOR < timer_us / min(clock_us) < _CLOCK_FACTOR
    found = f"{timer_us:,.0f} µs for a call that takes {min(clock_us):,.0f} µs by the host's clock"
    yield Check(OK if agrees else FAILED, f"{timer} timer", found)


def _capture(device: Device) -> Iterator[Check]:
    call = partial(ops.polar, **_TIMED.inputs(device.name), variant="vendor")
    call()
    kernels = profile(device.name).run(call).kernels
    counters = kernels[counter_names(kernels)].notna().any().sum()
    passed = kernels["duration_us"].sum() > 0 and (counters > 0 or not device.has_counters)
    found = f"{len(kernels)} kernel(s) with {counters} counters: {', '.join(kernels['name'].unique())}"
    yield Check(OK if passed else FAILED, "capture", found)
