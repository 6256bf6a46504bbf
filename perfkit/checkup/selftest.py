"""The first thing to run on new hardware: every variant's result, the timers, and a profiler capture."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import pandas as pd

from perfkit import ops
from perfkit.bench.rounds import Effort
from perfkit.bench.sweep import sweep
from perfkit.checkup.checks import FAILED, OK, SKIPPED, Check, Summary
from perfkit.checkup.doctor import versions
from perfkit.devices import Device, find_device
from perfkit.devices.capture import profile
from perfkit.errors import ContractError
from perfkit.kernels import Variant, kernels_of
from perfkit.profiles.columns import counter_names
from perfkit.results import Status
from perfkit.specs import Case, Indexer, Pipeline, Polar, SparseAttention

# Long enough that launching it is a small part of its time, on any device.
_TIMED = Polar((2**24,), (2**24,), preallocate=True)
# A timer that is further than this from the host's clock has the wrong unit, or does not wait.
_CLOCK_FACTOR = 4
# The paths that no default tiling takes at these sizes.
_OTHER_TILINGS: dict[type, list[Variant]] = {
    Polar: [Variant("simd", reuse_trig=True), Variant("simt", merge_axes=True)],
    SparseAttention: [Variant("tiled", kv_splits=3)],
}


def self_test(device: str | None = None) -> Summary:
    where, start_s = find_device(device, "selftest"), time.perf_counter()
    checks = [*versions(), Check(OK, "device", f"{where.name}: {where.chip}")]
    software = where.software().items()
    checks += [Check(OK, name, found or "none") for name, found in software if name != "torch_version"]
    checks += _variants(where)
    checks += [_attempt(f"{timer} timer", partial(_timer, where, timer)) for timer in where.timers]
    checks.append(_attempt("capture", partial(_capture, where)))
    failed, skipped = (sum(check.state == state for check in checks) for state in (FAILED, SKIPPED))
    verdict = f"{failed} failed: please put all of this in a bug report" if failed else "Nothing failed"
    return Summary(checks, f"{verdict}. {skipped} skipped. It took {time.perf_counter() - start_s:.0f} s.")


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
        case.operator.check(case.outline(), device.soc, contents=False)
    except ContractError:
        return False
    return True


def _variants(device: Device) -> Iterator[Check]:
    # Not the kernel timer: a profiler that fails must not hide whether the results are right.
    timer = next(timer for timer in device.timers if timer != "kernel")
    cases, effort, tables = cases_for(device), Effort(budget_s=30, max_rounds=1), []
    for kind in dict.fromkeys(map(type, cases)):
        own = [case for case in cases if type(case) is kind]
        names = [kernel.name for kernel in kernels_of(kind, device.kind)]
        variants: list[str | Variant] = [*names, *_OTHER_TILINGS.get(kind, [])]
        tables.append(sweep(own, variants, device.name, "warm", timer=timer, effort=effort))
    for (op, variant), rows in pd.concat(tables).groupby(["op", "variant"], sort=False):
        yield _outcome(f"{op} {variant}", rows)


def _outcome(subject: str, rows: pd.DataFrame) -> Check:
    passed, others = rows[rows["status"] == Status.OK], rows[rows["status"] != Status.OK]
    lines = [f"{len(passed)} of {len(rows)} right"]
    lines[0] += f", largest scaled error {passed['max_error'].max():.1e}" if len(passed) else ""
    for row in others.drop_duplicates("reason").itertuples():
        lines.append(f"{row.status} on {row.case}: {row.reason}")
    state = OK if others.empty else SKIPPED if (others["status"] == Status.SKIPPED).all() else FAILED
    return Check(state, subject, "\n".join(lines))


def _attempt(subject: str, check: Callable[[], tuple[bool, str]]) -> Check:
    try:
        passed, found = check()
    except Exception as error:
        passed, found = False, f"{type(error).__name__}: {error}"
    return Check(OK if passed else FAILED, subject, found)


def _timer(device: Device, timer: str) -> tuple[bool, str]:
    effort = Effort(budget_s=30, max_rounds=5)
    row = sweep(_TIMED, "vendor", device.name, "warm", timer=timer, effort=effort, progress=False).iloc[0]
    if row["status"] != Status.OK:
        return False, f"{row['status']}: {row['reason']}"
    inputs, clock_us = _TIMED.inputs(device.name), []
    for _ in range(5):
        device.synchronise()
        start_s = time.perf_counter()
        ops.polar(**inputs, variant="vendor")
        device.synchronise()
        clock_us.append((time.perf_counter() - start_s) * 1e6)
    timer_us = min(row["samples_us"])
    agrees = 1 / _CLOCK_FACTOR < timer_us / min(clock_us) < _CLOCK_FACTOR
    return agrees, f"{timer_us:,.0f} µs for a call that takes {min(clock_us):,.0f} µs by the host's clock"


def _capture(device: Device) -> tuple[bool, str]:
    call = partial(ops.polar, **_TIMED.inputs(device.name), variant="vendor")
    call()
    kernels = profile(device.name).run(call).kernels
    counters = kernels[counter_names(kernels)].notna().any().sum()
    passed = kernels["duration_us"].sum() > 0 and (counters > 0 or not device.has_counters)
    return passed, f"{len(kernels)} kernel(s) with {counters} counters: {', '.join(kernels['name'].unique())}"
