"""What a rebuild of upstream's indexers may change (hicann/ops-transformer 31713256 and 69090d68)."""

import re
from dataclasses import dataclass

from perfkit.ascend.tools.checkout import Edit
from perfkit.ascend.tools.upstream import Recipe, SourceTiling, set_value
from perfkit.chips import Family
from perfkit.core.tiling import knob, refused_knob
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.indexer.contract import INDEXER, QUANT_INDEXER, indexer_of

_KERNEL_ON_950 = "attention/{0}/op_kernel/arch35/{0}_kernel*.h"


@dataclass(frozen=True)
class _Tiling(SourceTiling):
    split_keys: None = refused_knob("the kernel has no step that merges the parts of a row")


@dataclass(frozen=True)
class TilingOnA2(_Tiling):
    query_tile: None = refused_knob("the sort's cache lies inside a buffer that is sized for 8 queries")
    key_tile: None = refused_knob("the sort keeps four tiles of 512 keys in one slot of 2048")


@dataclass(frozen=True)
class QuantTilingOnA2(_Tiling):
    query_tile: None = refused_knob("it is not known what else in the kernel depends on it")
    key_tile: None = refused_knob("it is not known what else in the kernel depends on it")


@dataclass(frozen=True)
class TilingOn950(_Tiling):
    # The source has 4, or 2 above a top-k of 2048. More outgrows the workspace that the host reserves.
    query_tile: int | None = knob((2,))
    key_tile: None = refused_knob("the scores of 128 keys already take 128 KiB of UB")

    def edits(self) -> list[Edit]:
        if self.query_tile is None:
            return []
        kernel = _KERNEL_ON_950.format(INDEXER.name)
        # With 64 heads, this flag fixes the product at the rows of 4 queries.
        flag_edits = set_value(kernel, "constInfo.splitMFlag", "false")
        return set_value(kernel, "S1_BASE_SIZE", self.query_tile) + flag_edits


@dataclass(frozen=True)
class QuantTilingOn950(_Tiling):
    small_tile_tokens: int | None = knob(range(0, 2**31), search=(0, 16, 64, 256, 2**31 - 1))
    """A batch with at most this many query tokens has a query tile of 2, and a larger one of 4."""
    query_tile: None = refused_knob("the kernel chooses 2 or 4, and small_tile_tokens moves that choice")
    key_tile: None = refused_knob("the host and the kernel size their buffers for 128 keys")

    def edits(self) -> list[Edit]:
        if self.small_tile_tokens is None:
            return []
        threshold = re.compile(r"\bconstInfo\.tSize\s*<=\s*(\w+)")
        return [Edit(_KERNEL_ON_950.format(QUANT_INDEXER.name), threshold, str(self.small_tile_tokens))]


BUILDS = [
    Recipe(
        case_type=Indexer,
        operator=operator,
        operator_of=indexer_of,
        family=family,
        folder=f"attention/{operator.name}",
        tiling=tiling,
    )
    for operator, family, tiling in (
        (INDEXER, Family.A2_A3, TilingOnA2),
        (INDEXER, Family.ASCEND_950, TilingOn950),
        (QUANT_INDEXER, Family.A2_A3, QuantTilingOnA2),
        (QUANT_INDEXER, Family.ASCEND_950, QuantTilingOn950),
    )
]
