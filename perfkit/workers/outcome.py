"""Whether a variant may be timed, and if not, why."""

import math
from dataclasses import dataclass, field
from typing import Any

from perfkit.core.checker import Mismatch
from perfkit.core.results import ReasonCode, Status
from perfkit.devices.accelerator import GraphRefused
from perfkit.errors import CaptureError, ContractError, TooLarge, Unavailable
from perfkit.snapshot.placeholders import NotCopied

_STATUS_OF = {
    ReasonCode.NONE: Status.OK,
    ReasonCode.WRONG_RESULT: Status.WRONG,
    ReasonCode.INVALID: Status.REJECTED,
    ReasonCode.UNAVAILABLE: Status.SKIPPED,
    ReasonCode.TOO_LARGE: Status.SKIPPED,
    ReasonCode.TOO_SLOW: Status.SKIPPED,
    ReasonCode.NO_KERNEL: Status.SKIPPED,
    ReasonCode.NOT_TRIED: Status.SKIPPED,
}
_CODE_OF = {
    Mismatch: ReasonCode.WRONG_RESULT,
    TooLarge: ReasonCode.TOO_LARGE,
    Unavailable: ReasonCode.UNAVAILABLE,
    ContractError: ReasonCode.INVALID,
    NotCopied: ReasonCode.NOT_COPIED,
    CaptureError: ReasonCode.CAPTURE_FAILED,
}


@dataclass(frozen=True)
class Outcome:
    code: ReasonCode = ReasonCode.NONE
    reason: str = ""
    tiling: dict[str, Any] = field(default_factory=dict)
    max_error: float = math.nan
    call_us: float | None = None
    """One call's end-to-end time. It is measured only on an accelerator."""
    moved_bytes: int | None = None
    needs_new_worker: bool = False
    kernel_file: str = ""
    """The file from which an NPU's runtime took the kernel, if a custom package was in use."""

    @property
    def status(self) -> Status:
        return _STATUS_OF.get(self.code, Status.FAILED)

    @property
    def is_ok(self) -> bool:
        return self.code == ReasonCode.NONE


def outcome_of(error: BaseException, tiling: dict[str, Any] | None = None) -> Outcome:
    for kind, code in _CODE_OF.items():
        if isinstance(error, kind):
            return Outcome(code, str(error), tiling or {}, needs_new_worker=isinstance(error, GraphRefused))
    return Outcome(ReasonCode.RAISED, f"{type(error).__name__}: {error}", tiling or {})
