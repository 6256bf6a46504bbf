"""Whether a tiling of perfkit's Triton kernels compiles for a chip and fits in its buffers."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from perfkit import chips
from perfkit.ascend.tools.compiler import Compiled, compile_launch, describe
from perfkit.chips import Chip
from perfkit.core.case import Case
from perfkit.core.kernel import Kernel
from perfkit.core.registry import kernels_of
from perfkit.core.tiling import require_fields
from perfkit.core.variant import Variant, as_variant
from perfkit.errors import ContractError, require_real
from perfkit.kernels.triton.target import TRITON_DEVICES, Step, Target, aiming_at

OP = "compile_check"
NO_SIZE_VERDICT = "The compiler gives no size verdict for a SIMT kernel."
CAVEAT = "This is evidence, not a guarantee: your CANN has another compiler release, and nothing has run."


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
    def needed_bytes(self) -> int | None:
        """The bytes needed in the buffer that overflowed, if the compiler reports them."""
        return next((kernel.needed_bytes for kernel in self.kernels if kernel.reason), None)

    @property
    def available_bytes(self) -> int | None:
        """The size of the buffer that overflowed, if the compiler reports it."""
        return next((kernel.available_bytes for kernel in self.kernels if kernel.reason), None)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if not self.ok:
            lines = [f"{self.variant} fails on {self.soc}"]
        elif self.size_checked:
            lines = [f"{self.variant} compiles and fits on {self.soc}"]
        else:
            lines = [f"{self.variant} compiles on {self.soc}. {NO_SIZE_VERDICT}"]
        if self.tiling:
            lines.append(", ".join(f"{name}={value}" for name, value in self.tiling.items()))
        lines += map(str, self.kernels or [self.reason])
        return "\n  ".join([*lines, CAVEAT] if self.ok else lines)


def triton_kernels(case: Case | type[Case]) -> list[Kernel]:
    """Return the kernels that `compile_check` accepts for a case: perfkit's Triton kernels."""
    return [kernel for kernel in kernels_of(case) if kernel.built_in and kernel.devices == TRITON_DEVICES]


def compile_check(
    case: Case, variant: str | Variant, soc: str | Chip = "Ascend950PR_9589", *, timeout_s: float = 300
) -> CompileCheck:
    """Compile each kernel that `variant` would launch for `case` on `soc`, with Huawei's compiler.

    It needs `perfkit toolchain install` and no NPU, and allocates no input. Verdicts are cached on disk.

    Args:
        case: One case of a built-in operator.
        variant: The name of one of perfkit's Triton kernels, or a `Variant` of it with tiling values.
        soc: The chip's full name, or a `pk.Chip`.
        timeout_s: The longest time that the compiler may take for one kernel.
    """
    if not isinstance(case, Case):
        raise ContractError(OP, "case", case, "expected one case, such as an item of what pk.grid returns")
    require_real(OP, "timeout_s", timeout_s, 0)
    variant = as_variant(variant, OP)
    chip = chips.chip(soc, OP)
    choices = {kernel.name: kernel for kernel in triton_kernels(case)}
    if variant.function is not None or variant.name not in choices:
        reason = (
            "expected one of perfkit's Triton kernels, since the compile check does not apply to other "
            f"functions; {case.op} has {', '.join(choices) or 'none'}"
        )
        raise ContractError(OP, "variant", variant.name, reason)
    require_fields(choices[variant.name].fields(), variant, OP)

    steps: list[Step] = []
    try:
        arguments = case.check_inputs(case.outline(), chip.family.value, contents=False)
        with aiming_at(Target(chip.name, chip.family, chip.cube_cores, chip.vector_cores, steps.append)):
            launch = choices[variant.name].launch(variant, case.op, arguments)
            launch.function(**arguments)
    except ContractError as error:
        return CompileCheck(variant.label, chip.name, str(error))
    if not steps:
        reason = f"it launches no Triton kernel for {case!r}, so there is nothing to compile"
        raise ContractError(OP, "variant", variant.label, reason)
    launches = dict.fromkeys(describe(step, chip) for step in steps)
    with ThreadPoolExecutor() as pool:
        kernels = tuple(pool.map(partial(compile_launch, timeout_s=timeout_s), launches))
    reason = "; ".join(str(kernel) for kernel in kernels if kernel.reason)
    size_checked = all(step.options.get("compile_mode") != "simt_only" for step in steps)
    return CompileCheck(variant.label, chip.name, reason, launch.tiling, kernels, size_checked)
