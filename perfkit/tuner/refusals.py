"""Asking Huawei's compiler about a tuning's tilings, so that those which it refuses can be tried last."""

from collections.abc import Sequence

from perfkit.ascend.tools import toolchain
from perfkit.ascend.tools.compile_check import refusals
from perfkit.core.case import Case
from perfkit.core.kernel import Kernel
from perfkit.core.variant import Variant
from perfkit.kernels.triton.target import TRITON_DEVICES
from perfkit.snapshot.caller import Caller
from perfkit.snapshot.contents import Snapshot
from perfkit.snapshot.placeholders import NotCopied
from perfkit.snapshot.restore import Copy
from perfkit.snapshot.take import Snapshotter
from perfkit.workers.handle import HOUSEKEEPING_S, RequestFailed, WorkerHandle
from perfkit.workers.process import WorkerProcess
from perfkit.workers.session import Session
from perfkit.workers.worker import Worker


class Refusals:
    """The check runs the variant's host code on tensors without values, so it gets a worker of its own."""

    def __init__(self, session: Session, cases: Sequence[Case], kernel: Kernel, chip_name: str) -> None:
        self._settings, self._cases, self._kernel, self._chip_name = (
            session.settings,
            cases,
            kernel,
            chip_name,
        )
        may_use_triton = not kernel.builder and (not kernel.built_in or kernel.devices == TRITON_DEVICES)
        self._can_check = session.kind == "npu" and may_use_triton and toolchain.is_installed()

    def among(self, variants: Sequence[Variant]) -> list[Variant]:
        """Return the variants that the check refuses. After it had no verdict on any, it is not asked."""
        verdicts = self._verdicts(variants) if self._can_check and variants else []
        if variants and all(verdict is None for verdict in verdicts):
            self._can_check = False
        return [variant for variant, is_refused in zip(variants, verdicts, strict=False) if is_refused]

    def _verdicts(self, variants: Sequence[Variant]) -> list[bool | None]:
        handle = WorkerHandle(Worker("cpu", self._settings), WorkerProcess((), lambda: True))
        try:
            snapshot = Snapshotter((self._cases, variants, self._kernel), Caller()).snapshot()
            return handle.call(HOUSEKEEPING_S, _refusals_in_worker, snapshot, self._chip_name)
        except (NotCopied, RequestFailed):
            return []
        finally:
            handle.stop()


def _refusals_in_worker(_worker: Worker, snapshot: Snapshot, chip_name: str) -> list[bool | None]:
    copy = Copy(snapshot)
    return copy.run(refusals, *copy.value, chip_name)
