"""Asking Huawei's compiler about a tuning's tilings, so that those which it refuses can be tried last."""

from collections.abc import Sequence

from perfkit.ascend.tools import toolchain
from perfkit.ascend.tools.compile_check import may_use_triton, refusals
from perfkit.core.case import Case
from perfkit.core.kernel import Kernel
from perfkit.core.variant import Variant
from perfkit.workers.session import Session


class Refusals:
    def __init__(self, session: Session, cases: Sequence[Case], kernel: Kernel, chip_name: str) -> None:
        self._cases, self._chip_name = cases, chip_name
        self._can_check = session.kind == "npu" and may_use_triton(kernel) and toolchain.is_installed()

    def among(self, variants: Sequence[Variant]) -> list[Variant]:
        """Return the variants that the check refuses. After it had no verdict on any, it is not asked."""
        verdicts = refusals(self._cases, variants, self._chip_name) if self._can_check and variants else []
        if variants and all(verdict is None for verdict in verdicts):
            self._can_check = False
        return [variant for variant, is_refused in zip(variants, verdicts, strict=False) if is_refused]
