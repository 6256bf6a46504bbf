"""What a rebuild of upstream's attention may change (hicann/ops-transformer 0d8830c3 and 093c31e5)."""

import re
from dataclasses import dataclass
from typing import ClassVar

from perfkit.ascend.tools.checkout import Edit
from perfkit.ascend.tools.upstream import Recipe, SourceTiling
from perfkit.chips import Family
from perfkit.core.tiling import knob, refused_knob
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.attention.contract import ATTENTION, QUANT_ATTENTION, attention_of

# The function's later assignments lower the tile for short contexts, and must stay.
_FIRST_ASSIGNMENT = re.compile(
    r"::CalcInnerSize\([^)]*\)\s*\{(?:(?!^\}).)*?^[ \t]*sInnerSize_\s*=(?!=)\s*([^;]+);",
    re.DOTALL | re.MULTILINE,
)


@dataclass(frozen=True)
class _Tiling(SourceTiling):
    head_tile: None = refused_knob("several of the kernel's files and buffers depend on it")
    kv_splits: None = refused_knob("the host never turns splitting on, so it needs new code")


@dataclass(frozen=True)
class TilingOnA2(_Tiling):
    # The host and the kernel both size the gather's workspace for 512 keys.
    key_tile: int | None = knob((128, 256, 512))
    operator: ClassVar[str] = ATTENTION.name

    def edits(self) -> list[Edit]:
        host = f"attention/{self.operator}/op_host/**/{self.operator}_tiling.cpp"
        return [] if self.key_tile is None else [Edit(host, _FIRST_ASSIGNMENT, str(self.key_tile))]


class QuantTilingOnA2(TilingOnA2):
    operator = QUANT_ATTENTION.name


@dataclass(frozen=True)
class TilingOn950(_Tiling):
    key_tile: None = refused_knob(
        "on a 950 the kernel ignores the host's value, and its own is in four files"
    )


BUILDS = [
    Recipe(
        case_type=SparseAttention,
        operator=operator,
        operator_of=attention_of,
        family=family,
        folder=f"attention/{operator.name}",
        tiling=tiling,
    )
    for operator, family, tiling in (
        (ATTENTION, Family.A2_A3, TilingOnA2),
        (ATTENTION, Family.ASCEND_950, TilingOn950),
        (QUANT_ATTENTION, Family.A2_A3, QuantTilingOnA2),
        (QUANT_ATTENTION, Family.ASCEND_950, TilingOn950),
    )
]
