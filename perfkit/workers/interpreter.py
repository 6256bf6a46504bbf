"""Workers that run Triton kernels in Triton's interpreter. They check results, and time nothing."""

import importlib.util
import math
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from perfkit import chips
from perfkit.core.case import Case
from perfkit.core.kernel import Kernel
from perfkit.core.registry import find_kernel
from perfkit.core.results import ReasonCode, with_remark
from perfkit.core.variant import Variant
from perfkit.devices import INTERPRETER, Device, find_device
from perfkit.errors import ContractError, Refused, Unavailable
from perfkit.kernels.triton.as_npu import AsNpu
from perfkit.kernels.triton.ascend_options import KNOWN_OPTIONS
from perfkit.kernels.triton.target import Step, Target, aiming_at
from perfkit.kernels.triton.tiling import CubeOptions
from perfkit.workers.handle import Env
from perfkit.workers.outcome import Outcome
from perfkit.workers.process import LocalLauncher, WorkerProcess
from perfkit.workers.settings import Settings
from perfkit.workers.worker import JobId, Worker

if TYPE_CHECKING:
    from perfkit.kernels.interpreter.launching import Launches

OP = "check"
DEFAULT_SOC = "Ascend950PR_9589"
INSTALL = "pip install 'triton>=3.7', in an environment without triton-ascend, which it would overwrite"


class InterpreterLauncher(LocalLauncher):
    """Its workers use the CPU, and run the variants that an NPU has."""

    def __init__(self, soc: str | None) -> None:
        super().__init__("cpu")
        if importlib.util.find_spec("triton") is None:
            raise Refused(OP, f"the interpreter needs Triton, which is not installed. To fix it: {INSTALL}")
        self.chip = _chip_for(soc or DEFAULT_SOC)

    @property
    def kind(self) -> str:
        return "npu"

    def launch(self, env: Env) -> WorkerProcess:
        # Triton reads this when it is imported, and a device's backend may import it as the worker starts.
        return super().launch((*env, ("TRITON_INTERPRET", "1")))

    def new_worker(self, settings: Settings, records_reads: bool) -> Worker:
        return InterpreterWorker(self.chip, settings)


def _chip_for(soc: str) -> chips.Chip:
    """Return the named chip. For a family such as `A2`, return the first chip that is known of it."""
    try:
        return chips.chip(soc, OP)
    except ContractError:
        return next(chip for chip in chips.known_chips() if chip.family == chips.family_of(soc, OP))


def launch_step(step: Step) -> None:
    step.function()[(step.programs,)](**step.arguments, **step.options)


def _launch_with_known_options(step: Step) -> None:
    """The interpreter ignores options, so a misspelt one would otherwise fail only on a board."""
    known = sorted({*KNOWN_OPTIONS, *CubeOptions.searched_options})
    for name in step.options:
        if name not in known:
            reason = f"options do not affect the {INTERPRETER}, and it knows only {', '.join(known)}"
            raise Unavailable(OP, "options", name, reason)
    launch_step(step)


def _is_users(kernel: Kernel) -> bool:
    return not kernel.built_in and kernel.name != "reference"


class InterpreterWorker(Worker):
    def __init__(self, chip: chips.Chip, settings: Settings) -> None:
        super().__init__("cpu", settings)
        self._chip = chip
        cores = chip.cube_cores, chip.vector_cores
        self._target = Target(chip.name, chip.family, *cores, _launch_with_known_options)
        self._launches: list[Launches] = []
        """Those of the last job, for each configuration of its autotuned kernels."""

    @cached_property
    def device(self) -> Device:
        try:
            from perfkit.kernels.interpreter.probe import require_right_values

            require_right_values()
        except Exception as error:
            reason = f"this Triton's interpreter cannot be used ({type(error).__name__}: {error})"
            raise Refused(OP, f"{reason}. To fix it: {INSTALL}") from None
        return find_device("cpu")

    def _parts_of(self, job: JobId) -> tuple[Case, Variant, Kernel]:
        case, (variant, kernel) = self._cases[job.case].value, self._variants[job.variant].value
        kernel = kernel or find_kernel(type(case), variant.name, "npu", case.op)
        if kernel.built_in and kernel.name == "vendor":
            raise Unavailable(OP, "variant", kernel.name, f"the {INTERPRETER} runs only Triton kernels")
        return case, variant, kernel

    def _check(self, job: JobId, warm: bool) -> Outcome:
        self._launches = []
        with aiming_at(self._target):
            outcome = super()._check(job, warm)
        if not self._launches:
            return outcome
        last, kernel = self._launches[-1], self._parts_of(job)[2]
        if not outcome.is_ok:
            configs = ", ".join(f"{name} had the configuration {used}" for name, used in last.configs.items())
            return replace(outcome, reason=with_remark(outcome.reason, configs))
        if _is_users(kernel) and not last.count:
            # A function may take another path where it finds no real device.
            reason = "it launched no Triton kernel, so none was checked. For other code, pass device='cpu'"
            return replace(outcome, code=ReasonCode.NO_KERNEL, reason=reason, max_error=math.nan)
        return outcome

    def _check_result(self, job: JobId) -> float:
        """Check the job once for each configuration of its autotuned kernels."""
        from perfkit.kernels.interpreter.launching import Launches

        is_users = _is_users(self._parts_of(job)[2])

        def interpreted(**inputs: Any) -> Any:
            as_npu = AsNpu(self._chip, "cpu").applied() if is_users else nullcontext()
            with self._launches[-1].interpreted(), as_npu:
                return self._functions[job](**inputs)

        errors: list[float] = []
        while len(errors) < max((launches.most_configs for launches in self._launches), default=1):
            self._launches.append(Launches(config_number=len(errors)))
            errors.append(
                self._loaded[job.case].check(partial(self._variants[job.variant].call, interpreted))
            )
        return max(errors)
