"""Profiling a case or a program under `msprof`, `msprof op` or `msprof op simulator`."""

import dataclasses
import os
import pickle
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from perfkit.ascend.tools import child
from perfkit.ascend.tools.process import run_msprof
from perfkit.builds.builds import Builds
from perfkit.chips import family_of
from perfkit.core.case import Case
from perfkit.core.registry import kernel_for, kernels_of
from perfkit.core.variant import Variant, VariantLike, as_variant
from perfkit.devices import find_device
from perfkit.devices.folders import capture_folder
from perfkit.devices.logs import cause
from perfkit.errors import CaptureError, ContractError, Refused, format_choices, require_among, require_real
from perfkit.files import with_home
from perfkit.kernels.core_limit import core_limit_of
from perfkit.measure.rows import without_env_values
from perfkit.profiles.passes import Counters, counter_groups, merge_passes
from perfkit.profiles.profile import Profile
from perfkit.profiles.read import read_profile
from perfkit.snapshot.caller import Caller
from perfkit.software import custom_op_path
from perfkit.workers.handle import RequestFailed
from perfkit.workers.operator_packages import PATH_VARIABLE, variables_with
from perfkit.workers.process import LocalLauncher, search_path
from perfkit.workers.settings import checked_settings
from perfkit.workers.snapshots import Snapshots, env_of

MODES = ("app", "op", "simulator")
# `msprof op` repeats a launch itself. Under plain msprof, several calls give a median.
APP_CALLS = 10

_OP = "profile_kernel"
# What a build adds to a kernel's name: a hash, a dtype or a tiling key, or the kind of core.
_BUILD_SUFFIX = r"_([^_]*\d[^_]*|[a-f]+|mix_ai[cv]|high_performance|high_precision)(_.*)?"


class _Job(NamedTuple):
    pickled: bytes
    variables: dict[str, str]


def profile_kernel(
    case_or_argv: Case | Sequence[str | os.PathLike[str]],
    variant: VariantLike | None = None,
    kernel: str | None = None,
    mode: str = "op",
    keep: str | os.PathLike[str] | None = None,
    *,
    counters: Counters = None,
    soc: str | None = None,
    device: str = "npu",
    timeout_s: float = 600,
) -> Profile:
    """Run a case, or a command given as a list, under msprof, and read what it wrote.

    Args:
        case_or_argv: A case, or a command such as `["python", "run.py"]`.
        variant: What runs the case. Unset, `vendor` if it has one, and else `reference`. Its `env` is set for
            the whole run.
        kernel: The name of the kernel to capture. The vendor's variant of a built-in case knows its own.
        mode: `"op"` and `"simulator"` capture one launch of `kernel`, and `"app"` every launch.
        keep: A folder in which to keep the raw output and the log.
        counters: The groups of counters to collect.
        soc: The chip to simulate. Only the simulator takes it.
        device: The device that runs the case.
        timeout_s: The time limit of each run of msprof.
    """
    require_among(_OP, "mode", mode, MODES)
    require_real(_OP, "timeout_s", timeout_s, 0)
    job = limit = None
    if isinstance(case_or_argv, Case):
        case, chosen = (
            case_or_argv,
            as_variant(_default_variant(case_or_argv) if variant is None else variant, case_or_argv.op),
        )
        job = _job(case, chosen, device, APP_CALLS if mode == "app" else 1)
        limit = core_limit_of(case, chosen, device.partition(":")[0])
        if chosen.name == "vendor" and case.operators:
            if kernel is None and mode != "app":
                kernel = case.operator.kernel_type
            # A custom package may bring the kernel that CANN lacks.
            if kernel == case.operator.kernel_type and not (PATH_VARIABLE in chosen.env or custom_op_path()):
                _require_own_kernel(case, mode, soc, device)
    argv = [] if job else _argv(case_or_argv, variant)
    passes = [
        _collect(options, argv, job, kernel, keep, timeout_s)
        for options in _options(mode, kernel, counter_groups(counters, _OP), soc)
    ]
    if limit and (reason := limit.why_exceeded(passes[0].kernels.to_dict("records"))):
        raise CaptureError(reason)
    if len(passes) == 1:
        return passes[0]
    return dataclasses.replace(passes[0], kernels=merge_passes([profile.kernels for profile in passes]))


def _default_variant(case: Case) -> str:
    return "vendor" if any(kernel.name == "vendor" for kernel in kernels_of(case)) else "reference"


def _require_own_kernel(case: Case, mode: str, soc: str | None, device: str) -> None:
    if not case.composite_kernels:
        return
    try:
        soc = soc if mode == "simulator" else find_device(device, _OP).soc
        names = case.composite_kernels.get(family_of(soc, _OP)) if soc else None
    except ContractError:
        return  # The run itself reports a missing device or an unknown chip.
    if names:
        reason = (
            f"expected a kernel that {soc} runs for {case.op}: {format_choices(dict.fromkeys(names))}. "
            "mode='app' with no kernel captures them all"
        )
        raise ContractError(_OP, "kernel", case.operator.kernel_type, reason)


def _job(case: Case, variant: Variant, device: str, calls: int) -> _Job:
    """The program under msprof gets the same copy of the caller's code and settings as a worker."""
    kernel = kernel_for(case, variant, device.partition(":")[0], case.op)
    kernel.checked_tiling(variant, case.op)
    variant = Builds(_OP).one(case, variant, device.partition(":")[0])
    variables = variables_with(variant.env)
    settings = checked_settings(_OP, "warm", None, None, None, 0, None)
    snapshots = Snapshots(LocalLauncher(device), settings, Caller())
    try:
        copies = (
            snapshots.case_to_send(case),
            snapshots.variant_to_send(variant, None if kernel.built_in else kernel),
        )
    except RequestFailed as failure:
        raise Refused(
            _OP, f"{variant.label}: {without_env_values(failure.outcome.reason, variant)}"
        ) from None
    return _Job(pickle.dumps((search_path(env_of(variant)), *copies, device, calls)), variables)


def _argv(argv: object, variant: object) -> list[str]:
    if not (
        isinstance(argv, list | tuple) and argv and all(isinstance(part, str | os.PathLike) for part in argv)
    ):
        reason = "expected a case, or a command as a list such as ['python', 'run.py']"
        raise ContractError(_OP, "case_or_argv", argv, reason)
    if variant is not None:
        raise ContractError(
            _OP, "variant", variant, "expected None with a command, which chooses its own kernels"
        )
    # No shell reads the command, so `~` is expanded here.
    program, *arguments = (with_home(os.fspath(part)) for part in argv)
    if program.startswith("-"):
        raise ContractError(
            _OP, "case_or_argv", argv, "expected a program first; msprof would read this as an option"
        )
    return [sys.executable, program, *arguments] if program.endswith(".py") else [program, *arguments]


def _options(mode: str, kernel: str | None, groups: list[str], soc: str | None) -> list[list[str]]:
    """Return msprof's options for each pass."""
    if mode == "simulator" and not re.fullmatch(r"Ascend\w[\w-]*", str(soc)):
        raise ContractError(
            _OP, "soc", soc, "expected a folder name in CANN's tools/simulator, such as 'Ascend910B3'"
        )
    if mode != "simulator" and soc is not None:
        raise ContractError(
            _OP, "soc", soc, "expected None: only the simulator can stand in for another chip"
        )
    if kernel is not None or mode != "app":
        _require_kernel_name(kernel)
    if mode == "app":
        return [
            ["--task-time=l1", "--ai-core=on", f"--aic-metrics={group}"]
            for group in groups or ["PipeUtilization"]
        ]
    refused = {"MemoryAccess"} if mode == "op" else set(groups) - {"PipeUtilization", "ResourceConflictRatio"}
    if missing := sorted(refused.intersection(groups)):
        reason = f"expected a group that the mode {mode!r} has; 'app' has this one"
        raise ContractError(_OP, "counters", missing[0], reason)
    tool = ["op"] if mode == "op" else ["op", "simulator", f"--soc-version={soc}"]
    options = [*tool, f"--kernel-name={kernel}"]
    if groups:
        options.append(f"--aic-metrics={','.join(groups)}")
    return [options]


def _require_kernel_name(kernel: object) -> None:
    if not (isinstance(kernel, str) and re.fullmatch(r"[\w*|]{1,1024}", kernel, re.ASCII)):
        reason = "expected the kernel's name, in letters, digits, _, * and |"
        raise ContractError(
            _OP,
            "kernel",
            kernel,
            f"{reason}. Unnamed, msprof op takes the first launch; mode='app' lists them",
        )


def _collect(
    options: list[str],
    argv: list[str],
    job: _Job | None,
    kernel: str | None,
    keep: str | os.PathLike[str] | None,
    timeout_s: float,
) -> Profile:
    # The job may hold the user's tensors, so it has a folder of its own, which is never kept.
    with capture_folder(keep) as folder, capture_folder() as job_folder:
        if job:
            (job_folder / child.JOB_FILE).write_bytes(job.pickled)
            argv = [sys.executable, "-m", child.__name__, str(job_folder)]
        try:
            log = run_msprof([*options, f"--output={folder}"], argv, folder, timeout_s, job and job.variables)
        except CaptureError as error:
            raise CaptureError(f"{_child_failure(job_folder)}\n{error}".strip()) from None
        if failure := _child_failure(job_folder):
            raise CaptureError(failure)
        try:
            profile = read_profile(folder)
        except ContractError as error:
            raise CaptureError(f"msprof wrote no readable profile ({error.reason}). {cause(log)}") from error
        if options[0] == "op" and profile.cores.empty and profile.instructions.empty:
            raise CaptureError(f"msprof op wrote no counter tables. {cause(log)}")
    if kernel:
        _require_captured(profile, kernel)
    return profile


def _child_failure(job_folder: Path) -> str:
    report = job_folder / child.REPORT_FILE
    text = report.read_text() if report.exists() else child.FINISHED
    return "" if text == child.FINISHED else f"The case failed under msprof: {text}"


def _require_captured(profile: Profile, kernel: str) -> None:
    """msprof matches a prefix, so asking for LightningIndexer can capture LightningIndexerGrad."""
    tables = [table for table in (profile.kernels, profile.cores) if len(table)]
    names = {
        name
        for table in tables
        for column in ("name", "type")
        if column in table
        for name in table[column].dropna()
    }
    wanted = f"({kernel.replace('*', '.*')})({_BUILD_SUFFIX})?"
    # The simulator's tables for one kernel do not record its name.
    if profile.instructions.empty and not any(re.fullmatch(wanted, name) for name in names):
        captured = ", ".join(sorted(names)[:10]) or "no named kernel"
        raise CaptureError(
            f"expected the kernel {kernel}, but msprof captured {captured}. End a prefix with *"
        )
