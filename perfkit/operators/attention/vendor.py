"""The vendor's attention, through torch_npu."""

from typing import Any, NamedTuple

from perfkit.chips import Family, family_of
from perfkit.core.rules import Arguments, soc_holding
from perfkit.errors import Unavailable
from perfkit.kernels.core_limit import CoreLimit
from perfkit.kernels.vendor import call_vendor
from perfkit.operators.attention.contract import QUANT_ATTENTION, attention_of
from perfkit.operators.attention.reference import has_rope


class AttentionCoreLimit(CoreLimit):
    @classmethod
    def group_size(cls, arguments: Arguments, family: Family) -> int:
        # On a 950, two cores share a token that has more than 64 heads.
        return 2 if family is Family.ASCEND_950 and arguments["query"].shape[-2] > 64 else 1


class Form(NamedTuple):
    name: str
    argument: str


def form_beyond_cann(arguments: Arguments, family: Family | None) -> Form | None:
    """Return what a call needs that vllm-ascend's builds have and CANN's lack, or None."""
    if not has_rope(arguments):
        return Form("attention without a rope part", "query_rope")
    if not arguments.get("return_softmax_lse"):
        return None
    if attention_of(arguments) is QUANT_ATTENTION:
        return Form("softmax statistics for an 8-bit cache", "return_softmax_lse")
    if family is Family.A2_A3 and arguments["layout_kv"] == "PA_BSND":
        return Form("softmax statistics for paged keys on A2 and A3", "return_softmax_lse")
    return None


def vendor(**arguments: Any) -> Any:
    operator = attention_of(arguments)
    # Asking for the chip takes time in every call, and only the statistics depend on it.
    soc = arguments.get("return_softmax_lse") and soc_holding(arguments["query"])
    if missing := form_beyond_cann(arguments, family_of(soc, operator.name) if soc else None):
        reason = (
            f"CANN's kernel has no {missing.name}. It needs vllm-ascend's build: as the variant, register "
            "a function that calls its operator in torch.ops._C_ascend"
        )
        raise Unavailable(operator.name, missing.argument, arguments.get(missing.argument), reason)
    return call_vendor(operator, arguments)
