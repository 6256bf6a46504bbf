"""The vendor's attention, through torch_npu."""

from typing import Any

from perfkit.chips import Family
from perfkit.core.rules import Arguments
from perfkit.kernels.core_limit import CoreLimit
from perfkit.kernels.vendor import call_vendor
from perfkit.operators.attention.contract import attention_of


class AttentionCoreLimit(CoreLimit):
    @classmethod
    def group_size(cls, arguments: Arguments, family: Family) -> int:
        # On a 950, two cores share a token that has more than 64 heads.
        return 2 if family is Family.ASCEND_950 and arguments["query"].shape[-2] > 64 else 1


def vendor(**arguments: Any) -> Any:
    return call_vendor(attention_of(arguments), arguments)
