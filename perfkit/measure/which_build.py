"""Finding which build of an operator ran, from the runtime's log of one untimed call in a fresh process.

A kernel's name cannot show this, since two builds of an operator give their kernels the same name.
"""

import re
import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch

from perfkit.core.results import ReasonCode, with_remark
from perfkit.core.variant import BuildResult
from perfkit.workers.operator_packages import packages_in
from perfkit.workers.outcome import Outcome
from perfkit.workers.session import Job, Session

UNKNOWN = "which build ran is not known, since the runtime's log does not name its kernel"
_PATH = r"(/[^\s\]]*[^\s\].,])"
# The runtime's two engines have one wording each (hicann/opbase aa3cd74b).
_KERNEL = re.compile(rf"(?:Available bin for op (\w+) is |Op\[(\w+)\].* bin path is )\[?{_PATH}")
_FRONT_END = re.compile(rf"aclnn(\w+?)(?:GetWorkspaceSize)? is found in {_PATH}")


def with_build_checked(session: Session, job: Job, outcome: Outcome) -> Outcome:
    """Record the kernel's file if it may be from a custom package. Refuse a job that ran another build."""
    case, variant = job
    if not outcome.is_ok or (log := runtime_log(session, job)) is None:
        return outcome
    types = [operator.kernel_type for operator in case.operators]
    return judged(outcome, log, types, packages_in(variant.env))


def runtime_log(session: Session, job: Job) -> str | None:
    """Return the log of a call like this one, or None if no custom package could serve it."""
    case, variant = job
    if session.kind != "npu":
        return None
    is_replaceable = variant.name == "vendor" and session.description(variant).columns["custom_op_path"]
    if not (packages_in(variant.env) or is_replaceable):
        return None
    # Another dtype or layout may have another kernel file, which a package may lack. Sizes do not.
    fields = case.fields() | {"name": ""}
    modes = [(name, value) for name, value in fields.items() if isinstance(value, str | torch.dtype)]
    key = variant.with_tiling(), variant.build_result, case.op, *modes
    if key not in session.runtime_logs:
        session.runtime_logs[key] = _log_of_one_call(session, job)
    return session.runtime_logs[key]


def judged(outcome: Outcome, log: str, kernel_types: Collection[str], packages: Collection[str]) -> Outcome:
    """Add what a log says of the operator with these kernel types, which should come from `packages`."""

    def is_in_package(file: str) -> bool:
        return any(Path(file).resolve().is_relative_to(Path(folder).resolve()) for folder in packages)

    kernels = [(first or second, file) for first, second, file in _KERNEL.findall(log)]
    own = [file for name, file in kernels if name in kernel_types]
    front_ends = [file for name, file in _FRONT_END.findall(log) if name in kernel_types]
    # The log also names the kernels that make inputs, so only the package tells apart those of unknown type.
    files = own or [file for _, file in kernels if is_in_package(file)]
    outcome = replace(outcome, kernel_file=":".join(dict.fromkeys(files)))
    evidence = files or front_ends
    if packages and evidence and not any(map(is_in_package, evidence)):
        reason = (
            f"another build would be timed: the runtime took {evidence[0]}, and not this variant's package"
        )
        return replace(outcome, code=ReasonCode.UNAVAILABLE, reason=reason)
    if packages and not files:
        return replace(outcome, reason=with_remark(outcome.reason, UNKNOWN))
    return outcome


def _log_of_one_call(session: Session, job: Job) -> str:
    """Return the lines of the log that name a file. The runtime reads these variables only as it starts."""
    case, variant = job
    with tempfile.TemporaryDirectory(prefix="perfkit-") as folder:
        variables = ("ASCEND_GLOBAL_LOG_LEVEL", "1"), ("ASCEND_PROCESS_LOG_PATH", folder)
        build = variant.build_result or BuildResult()
        logging = variant.with_build_result(build._replace(env=(*build.env, *variables)))
        session.call_in_new_process((case, logging))
        logs = (file.read_text(errors="replace") for file in Path(folder).rglob("*") if file.is_file())
        lines = (line for log in logs for line in log.splitlines())
        return "\n".join(line for line in lines if _KERNEL.search(line) or _FRONT_END.search(line))
