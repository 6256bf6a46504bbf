"""The vendor's polar, which torch calls, and its two builds."""

import torch
from torch import Tensor

from perfkit.chips import Family, family_of
from perfkit.core.rules import Arguments, soc_holding
from perfkit.core.variant import Variant
from perfkit.errors import Unavailable


def vendor(abs: Tensor, angle: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.polar(abs, angle) if out is None else torch.polar(abs, angle, out=out)


def require_build(variant: Variant, arguments: Arguments) -> None:
    """Raise unless the variant's build is the one that will run. A build is fixed when it is compiled."""
    soc = soc_holding(arguments["abs"])
    if soc is None:
        raise Unavailable("polar", "build", variant.build, "upstream's builds run only on an NPU")
    is_installed = variant.build == "simt" and family_of(soc, "polar") == Family.ASCEND_950
    if not (is_installed or "ASCEND_CUSTOM_OPP_PATH" in variant.env):
        reason = (
            f"CANN does not include it for {soc}; pass its package as env={{'ASCEND_CUSTOM_OPP_PATH': ...}}"
        )
        raise Unavailable("polar", "build", variant.build, reason)
