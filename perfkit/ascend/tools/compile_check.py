"""Whether a variant's Triton kernels compile for a chip and fit in its buffers, and what their loops do."""

import itertools
import json
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple, overload

import pandas as pd

from perfkit import chips
from perfkit.ascend.tools.compiler import Compiled, compile_launch
from perfkit.ascend.tools.host_runner import HostRunner
from perfkit.ascend.tools.recording import Recorded, Recording
from perfkit.ascend.tools.triton_source import OP
from perfkit.chips import Chip, Family
from perfkit.core.case import Case
from perfkit.core.case_data import case_columns
from perfkit.core.kernel import Kernel
from perfkit.core.registry import kernel_for
from perfkit.core.tiling import require_fields
from perfkit.core.variant import Variant, VariantLike, as_variant
from perfkit.display import progress_bar
from perfkit.errors import ContractError, Refused, ToolchainError, as_list, require_among, require_real
from perfkit.kernels.triton.ascend_options import Options, translated
from perfkit.kernels.triton.target import TRITON_DEVICES
from perfkit.kernels.triton.tiling import PROGRAM_COUNTS

DEFAULT_SOC = "Ascend950PR_9589"
NO_SIZE_VERDICT = "The compiler gives no size verdict for a SIMT kernel."
CAVEAT = "This is evidence, not a guarantee: your CANN has another compiler release, and nothing has run."
REFUSAL_CAVEAT = "Your CANN has another compiler release, which may accept it."
AUTOTUNE_SKIPS = "Triton's autotuner can still use the configurations that pass."
REFUSAL_TIMEOUT_S = 30
ALL_BLOCKS = "TRITON_ALL_BLOCKS_PARALLEL"
# The variables that change what compiles, and that a real launch would also see.
VARIABLES = (ALL_BLOCKS, "TRITON_ALLOW_NON_CONSTEXPR_GLOBALS")
STEP_COLUMNS = (
    *("core", "loop", "depth", "copies", "copy_bytes", "scalar_loads", "scalar_stores"),
    *("scalar_ub_accesses", "handshakes", "is_complete"),
)


@dataclass(frozen=True, repr=False)
class CompileCheck:
    """The verdict, the tiling with its defaults filled in, and the compiler's result for each kernel."""

    variant: str
    soc: str
    reason: str
    tiling: dict[str, Any] = field(default_factory=dict)
    kernels: tuple[Compiled, ...] = ()
    size_checked: bool = False
    """Whether the compiler checks that the buffers are large enough. For a SIMT kernel it does not."""

    @property
    def ok(self) -> bool:
        return not self.reason

    @property
    def verdict(self) -> str:
        """One of "fits", "fails", and "compiles" for a pass that says nothing about size."""
        if not self.ok:
            return "fails"
        return "fits" if self.size_checked else "compiles"

    @property
    def can_launch(self) -> bool:
        """Like `ok`, but a kernel under `triton.autotune` needs only one configuration that passes."""
        tuned = {kernel.kernel for kernel in self.kernels if kernel.config and not kernel.reason}
        failed = [kernel for kernel in self.kernels if kernel.reason]
        return self.ok or (
            bool(failed) and all(kernel.config and kernel.kernel in tuned for kernel in failed)
        )

    @property
    def needed_bytes(self) -> int | None:
        """The bytes needed in the buffer that overflowed, if the compiler reports them."""
        return next((kernel.needed_bytes for kernel in self.kernels if kernel.reason), None)

    @property
    def available_bytes(self) -> int | None:
        """The size of the buffer that overflowed, if the compiler reports it."""
        return next((kernel.available_bytes for kernel in self.kernels if kernel.reason), None)

    @property
    def loops(self) -> pd.DataFrame:
        """What one step of each loop does: a row for each kernel, kind of core and loop."""
        rows = [
            [
                kernel.kernel,
                kernel.config,
                *attrgetter(*STEP_COLUMNS)(step),
                ", ".join(map(str, step.transfers)),
            ]
            for kernel in self.kernels
            for step in kernel.loops
        ]
        return pd.DataFrame(rows, columns=["kernel", "config", *STEP_COLUMNS, "transfers"])

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok and self.size_checked:
            lines = [f"{self.variant} compiles and fits on {self.soc}"]
        elif self.ok:
            lines = [f"{self.variant} compiles on {self.soc}. {NO_SIZE_VERDICT}"]
        elif self.can_launch:
            lines = [f"{self.variant} fails on {self.soc} in some configurations. {AUTOTUNE_SKIPS}"]
        else:
            lines = [f"{self.variant} fails on {self.soc}"]
        if self.tiling:
            lines.append(", ".join(f"{name}={value}" for name, value in self.tiling.items()))
        if not self.kernels:
            return "\n  ".join([*lines, self.reason])
        for kernel in self.kernels:
            lines.append(str(kernel))
            for step in filter(lambda step: step.summary(), kernel.loops):
                place = f"each step of `{step.loop}`" if step.depth else step.loop
                lines.append(f"  {step.core}, {place}: {step.summary()}")
        return "\n  ".join([*lines, CAVEAT if self.ok else REFUSAL_CAVEAT])


class _Launch(NamedTuple):
    recorded: Recorded
    options: Options
    text: str
    """What the compiler's process reads. Launches with the same text are compiled once."""
    reason: str
    """Why the chip would refuse it, whatever the compiler says."""


class _Plan(NamedTuple):
    """A check before the compiler has run. With no launches, it is already the verdict."""

    check: CompileCheck
    launches: list[_Launch]


Job = tuple[Case, Variant, Chip]


def may_use_triton(kernel: Kernel) -> bool:
    """The reference must run on a CPU, and the vendor's operators are not written in Triton."""
    if kernel.built_in:
        return kernel.devices == TRITON_DEVICES
    return kernel.name != "reference" and "npu" in kernel.devices and not kernel.builder


@overload
def compile_check(
    case: Case, variant: VariantLike, soc: str | Chip = ..., *, timeout_s: float = ..., isolate: bool = ...
) -> CompileCheck: ...
@overload
def compile_check(
    case: Any, variant: Any, soc: Any = ..., *, timeout_s: float = ..., isolate: bool = ...
) -> Any: ...
def compile_check(
    case: Case | Iterable[Case],
    variant: VariantLike | Iterable[VariantLike],
    soc: str | Chip | Iterable[str | Chip] = DEFAULT_SOC,
    *,
    timeout_s: float = 300,
    isolate: bool = True,
) -> CompileCheck | pd.DataFrame:
    """Compile each Triton kernel that `variant` would launch for `case` on `soc`, with Huawei's compiler.

    It needs `perfkit toolchain install` and no NPU. Verdicts are cached on disk. If any of the three is a
    list, the result is a table with a row for each combination, and the compilers run in parallel.

    Args:
        case: A case, or a list of them.
        variant: A name, a function or a `Variant` that launches Triton kernels, or a list of them.
        soc: The chip's full name or a `pk.Chip`, or a list of them.
        timeout_s: The longest time that the compiler may take for one kernel. Your host code has the
            same limit, but at least a minute.
        isolate: False runs your host code in this process and not in a worker, for a debugger. It then
            keeps what it has cached, such as tensors without values.
    """
    require_real(OP, "timeout_s", timeout_s, 0)
    require_among(OP, "isolate", isolate, (True, False))
    given = {"case": case, "variant": variant, "soc": soc}
    lists = {name: as_list(value) for name, value in given.items()}
    for name, items in lists.items():
        if not items:
            raise ContractError(OP, name, items, "expected at least one")
    for item in lists["case"]:
        if not isinstance(item, Case):
            raise ContractError(OP, "case", item, "expected a case, or a list such as pk.grid returns")
    variants = [as_variant(item, OP) for item in lists["variant"]]
    jobs = list(itertools.product(lists["case"], variants, [chips.chip(item, OP) for item in lists["soc"]]))
    is_table = any(lists[name][0] is not value for name, value in given.items())
    outcomes = _outcomes(jobs, timeout_s, isolate, show_progress=is_table)
    if isinstance(outcomes[0], Exception) and all(isinstance(outcome, Exception) for outcome in outcomes):
        raise outcomes[0]
    if is_table:
        return _table(jobs, outcomes)
    assert isinstance(outcomes[0], CompileCheck)
    return outcomes[0]


def refusals(cases: Sequence[Case], variants: Sequence[Variant], soc: str) -> list[bool | None]:
    """Return whether the check refuses each variant on some case, or None if it has no verdict."""
    jobs = [(case, variant, chips.chip(soc, OP)) for case in cases for variant in variants]
    answers: dict[Variant, bool | None] = dict.fromkeys(variants)
    for (_, variant, _), outcome in zip(jobs, _outcomes(jobs, REFUSAL_TIMEOUT_S), strict=True):
        if isinstance(outcome, CompileCheck):
            answers[variant] = answers[variant] or not outcome.can_launch
    return [answers[variant] for variant in variants]


def _outcomes(
    jobs: list[Job], timeout_s: float, isolate: bool = True, show_progress: bool = False
) -> list[CompileCheck | Exception]:
    """Return each job's verdict, or the error that says why it has none."""
    with closing(HostRunner(isolate, timeout_s)) as host:
        plans = [_or_error(_plan, *job, host) for job in jobs]
    launches = [launch for plan in plans if isinstance(plan, _Plan) for launch in plan.launches]
    texts = list(dict.fromkeys(launch.text for launch in launches if not launch.reason))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(lambda text: _or_error(compile_launch, text, timeout_s), texts)
        shown = progress_bar(show_progress, iterable=results, desc="compiling", total=len(texts), leave=False)
        compiled = dict(zip(texts, shown, strict=True))
    return [_or_error(_finished, plan, compiled) if isinstance(plan, _Plan) else plan for plan in plans]


def _or_error(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (ContractError, ToolchainError) as error:
        return error


def _plan(case: Case, variant: Variant, chip: Chip, host: HostRunner) -> _Plan:
    kernel = kernel_for(case, variant, "npu", OP)
    if kernel.builder:
        raise Refused(
            OP, f"{variant.label} has a builder, and the check takes only Triton kernels that need none"
        )
    require_fields(kernel.fields(variant.tiling), variant, OP)
    recording = host.record(case, variant, kernel, chip) if may_use_triton(kernel) else Recording({}, [])
    tiling, recorded, refusal = recording
    if refusal:
        return _Plan(CompileCheck(variant.label, chip.name, refusal), [])
    if not recorded:
        reason = f"it launches no Triton kernel for {case!r}, so there is nothing to compile"
        raise ContractError(OP, "variant", variant.label, reason)
    variables = {name: value for name, value in (os.environ | variant.env).items() if name in VARIABLES}
    launches = [_launch(launch, chip, variables) for launch in recorded]
    size_checked = not any(launch.options.is_simt for launch in launches)
    return _Plan(CompileCheck(variant.label, chip.name, "", tiling, (), size_checked), launches)


def _launch(recorded: Recorded, chip: Chip, variables: dict[str, str]) -> _Launch:
    options = translated(OP, recorded.options, chip)
    flags, reason = options.flags, ""
    if variables.get(ALL_BLOCKS, "").lower() in ("1", "true"):
        flags = flags if options.is_simt else [*flags, "--enable-auto-blockify-loop"]
    elif recorded.programs > PROGRAM_COUNTS[-1]:
        reason = (
            f"its grid has {recorded.programs:,} programs, and at most {PROGRAM_COUNTS[-1]:,} are allowed"
        )
    if options.is_simt and chip.family != Family.ASCEND_950:
        reason = f"{chip.name} has no SIMT unit"
    settings = {"soc": chip.name, "options": options.front_end, "flags": flags, "env": variables}
    return _Launch(
        recorded, options, json.dumps({"name": recorded.kernel} | recorded.code | settings), reason
    )


def _finished(plan: _Plan, compiled: dict[str, Compiled | Exception]) -> CompileCheck:
    results = []
    for recorded, options, text, reason in plan.launches:
        result = Compiled(recorded.kernel, reason) if reason else compiled[text]
        if isinstance(result, Exception):
            raise result
        results.append(replace(result, config=recorded.config, ignored_options=options.ignored))
    kernels = tuple(dict.fromkeys(results))
    reason = "; ".join(str(kernel) for kernel in kernels if kernel.reason)
    return replace(plan.check, reason=plan.check.reason or reason, kernels=kernels)


def _table(jobs: list[Job], outcomes: list[CompileCheck | Exception]) -> pd.DataFrame:
    table = pd.DataFrame(list(map(_row, jobs, outcomes)))
    sizes = ("ub_bytes", "needed_bytes", "available_bytes")
    first, last = ["case", "op", "variant", "soc", "verdict", "ok", "reason", *sizes], ["tiling", "check"]
    case_fields = table.columns.drop([*first, *last, "case_json"], errors="ignore")
    return table.reindex(columns=[*first, *case_fields, *last]).astype(dict.fromkeys(sizes, "Int64"))


def _row(job: Job, outcome: CompileCheck | Exception) -> dict[str, Any]:
    case, variant, chip = job
    row = case_columns(case) | {"variant": variant.label, "soc": chip.name}
    if isinstance(outcome, Exception):
        return row | {"verdict": "error", "ok": False, "reason": str(outcome), "tiling": {}, "check": None}
    used_bytes = [kernel.ub_bytes for kernel in outcome.kernels if kernel.ub_bytes is not None]
    verdict = {
        name: getattr(outcome, name)
        for name in ("verdict", "ok", "reason", "needed_bytes", "available_bytes", "tiling")
    }
    return row | verdict | {"ub_bytes": max(used_bytes, default=None), "check": outcome}
