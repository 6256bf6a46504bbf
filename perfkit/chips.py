"""Ascend chip families. All chips of a family share one set of operator rules."""

import re
from enum import StrEnum

from perfkit.errors import ContractError


class Family(StrEnum):
    A2_A3 = "A2/A3"
    ASCEND_950 = "950"


_NAMES = {
    Family.A2_A3: r"(ascend ?)?(910b(\dc?(-1)?)?|910c|910_93(\d\d)?)|a2|a3|a2/a3",
    Family.ASCEND_950: r"(ascend ?)?(950((pr|dt)(_95\w\w)?)?|910_95(\w\w)?)|a5",
}


def family_of(soc: str, op: str = "family_of") -> Family:
    """The family of a SoC name such as `Ascend910B4`, or of a product name such as `A3`."""
    for family, pattern in _NAMES.items():
        if isinstance(soc, str) and re.fullmatch(pattern, soc, re.IGNORECASE):
            return family
    known = "'Ascend910B4', 'Ascend910_9391' or 'Ascend950PR_9589', or the family 'A2', 'A3' or '950'"
    raise ContractError(op, "soc", soc, f"expected a chip such as {known}, got {soc!r}")
