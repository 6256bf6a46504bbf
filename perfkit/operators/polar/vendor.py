"""The vendor's polar, which torch calls, and its two builds."""

import torch
from torch import Tensor

from perfkit.chips import Family, family_of
from perfkit.core.rules import Arguments, soc_holding
from perfkit.core.variant import Variant
from perfkit.errors import Unavailable
from perfkit.software import custom_op_path

# torch_npu gives these ranks the formats NCL, NCHW and NCDHW, and all others ND.
_RANKS_WITH_A_FORMAT = frozenset((3, 4, 5))


def vendor(abs: Tensor, angle: Tensor, out: Tensor | None = None) -> Tensor:
    if abs.ndim != angle.ndim and abs.device.type == "npu" and _RANKS_WITH_A_FORMAT & {abs.ndim, angle.ndim}:
        # A 950 refuses inputs of different formats. A view launches no kernel.
        abs, angle = abs[(None,) * (angle.ndim - abs.ndim)], angle[(None,) * (abs.ndim - angle.ndim)]
    return torch.polar(abs, angle) if out is None else torch.polar(abs, angle, out=out)


def require_build(variant: Variant, arguments: Arguments) -> None:
    """Raise unless the variant's build is the one that will run. A build is fixed when it is compiled."""
    soc = soc_holding(arguments["abs"])
    if soc is None:
        raise Unavailable("polar", "build", variant.build, "upstream's builds run only on an NPU")
    if "ASCEND_CUSTOM_OPP_PATH" in variant.env:
        return
    advice = "pass the build's package as env={'ASCEND_CUSTOM_OPP_PATH': ...}"
    if not (variant.build == "simt" and family_of(soc, "polar") == Family.ASCEND_950):
        raise Unavailable("polar", "build", variant.build, f"CANN does not include it for {soc}; {advice}")
    if packages := custom_op_path():
        reason = (
            f"a custom package may replace CANN's build ({packages}). Remove it from ASCEND_CUSTOM_OPP_PATH "
            f"or from load_priority in opp/vendors/config.ini, or {advice}"
        )
        raise Unavailable("polar", "build", variant.build, reason)
