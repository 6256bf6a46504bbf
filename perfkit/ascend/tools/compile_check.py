"""Whether a tiling of perfkit's own kernels compiles for a chip and fits in its buffers, without the chip."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from perfkit.ascend.tools.compiler import Compiled, compile_launch, describe
from perfkit.chips import Chip, chip
from perfkit.core.case import Case
from perfkit.core.registry import kernels_of
from perfkit.core.tiling import require_fields
from perfkit.core.variant import Variant, as_variant
from perfkit.errors import ContractError, require_real
from perfkit.kernels.triton.target import Step, Target, aiming_at

OP = "compile_check"
TRITON_KERNELS = ("simd", "simt", "tiled")
NO_SIZE_VERDICT = "The compiler gives no size verdict for a SIMT kernel."
CAVEAT = "This is evidence, not a guarantee: your CANN has another compiler release, and nothing has run."


@dataclass(frozen=True, repr=False)
class CompileCheck:
    """The verdict, the tiling with its defaults filled in, and what the compiler said of each kernel."""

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
        """Of the buffer that overflowed, where the compiler says."""
        return next((own.needed_bytes for own in self.kernels if own.reason), None)

    @property
    def available_bytes(self) -> int | None:
        return next((own.available_bytes for own in self.kernels if own.reason), None)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if not self.ok:
            lines = [f"{self.variant} fails on {self.soc}"]
        elif self.size_checked:
            lines = [f"{self.variant} compiles and fits on {self.soc}"]
        else:
            lines = [f"{self.variant} compiles on {self.soc}. {NO_SIZE_VERDICT}"]
        lines += [", ".join(f"{name}={value}" for name, value in self.tiling.items())] if self.tiling else []
        lines += map(str, self.kernels or [self.reason])
        return "\n  ".join([*lines, CAVEAT] if self.ok else lines)


def compile_check(
    case: Case, variant: str | Variant, soc: str | Chip = "Ascend950PR_9589", *, timeout_s: float = 300
) -> CompileCheck:
    """Compile each kernel that `variant` would launch for `case` on `soc`, with Huawei's compiler.

    It needs `perfkit toolchain install` and no NPU, and allocates no input. Verdicts are cached on disk.
    """
    if not isinstance(case, Case):
        raise ContractError(OP, "case", case, "expected a case, such as pk.Polar(...)")
    require_real(OP, "timeout_s", timeout_s, 0)
    variant, where = as_variant(variant, OP), chip(soc, OP)
    built_in = [kernel for kernel in kernels_of(type(case), "npu") if kernel.built_in]
    choices = {kernel.name: kernel for kernel in built_in if kernel.name in TRITON_KERNELS}
    if variant.name not in choices:
        reason = f"expected one of perfkit's Triton kernels; {case.op} has {', '.join(choices) or 'none'}"
        raise ContractError(OP, "variant", variant.name, reason)
    require_fields(choices[variant.name].fields(), variant, OP)

    steps: list[Step] = []
    try:
        arguments = case.check_inputs(case.outline(), where.family.value, contents=False)
        with aiming_at(Target(where.name, where.family, where.cube_cores, where.vector_cores, steps.append)):
            launch = choices[variant.name].launch(variant, case.op, arguments)
            launch.function(**arguments)
    except ContractError as error:
        return CompileCheck(variant.label, where.name, str(error))
    if not steps:
        reason = f"it launches no Triton kernel for {case!r}, so there is nothing to compile"
        raise ContractError(OP, "variant", variant.label, reason)
    launches = dict.fromkeys(describe(step, where) for step in steps)
    with ThreadPoolExecutor() as pool:
        kernels = tuple(pool.map(partial(compile_launch, timeout_s=timeout_s), launches))
    reason = "; ".join(str(kernel) for kernel in kernels if kernel.reason)
    size_checked = all(step.options.get("compile_mode") != "simt_only" for step in steps)
    return CompileCheck(variant.label, where.name, reason, launch.tiling, kernels, size_checked)
