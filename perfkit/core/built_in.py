"""What each folder of `operators/` gives to the rest of perfkit, besides its kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perfkit.core.case import Case
from perfkit.core.registry import built_in_case_types
from perfkit.core.variant import Variant
from perfkit.errors import Refused


@dataclass(frozen=True, kw_only=True)
class Examples:
    """The cases and variants that `perfkit doctor` and `perfkit selftest` run."""

    smallest: Mapping[str, Sequence[Case]]
    """One case for each of the vendor's functions, which the doctor calls, by the package that has it."""
    checked: Sequence[Case]
    """The self-test checks every variant's result on those of them that the chip allows."""
    other_tilings: Sequence[Variant]
    """Variants for the code that no default tiling reaches on the `checked` cases."""
    timed: Sequence[tuple[Case, str]]
    """Cases, each with a variant, that the self-test sweeps with the default cache and timer.

    A function of `torch` runs on every device, so its cases also check the timers. Such a call must take much
    longer than its launch.
    """


@dataclass(frozen=True, kw_only=True)
class BuiltIn:
    """A built-in operator. No field has a default, so that a new operator cannot leave one out by mistake."""

    case_type: type[Case]
    vendor_model: Any
    """A `VendorModel` from `ascend/model/costs.py`, or else text that tells the user why there is none."""
    read_launch: Callable[..., tuple[Case, list[str]]] | None
    """Takes a `CapturedLaunch` from `profiles/cases.py`, and returns its case and the names of the lengths
    that had to be assumed. None if the operator has no kernel of its own in a profile.
    """
    examples: Examples


_BUILT_INS: dict[type[Case], BuiltIn] = {}


def register_built_in(built_in: BuiltIn) -> None:
    _BUILT_INS[built_in.case_type] = built_in


def built_ins() -> list[BuiltIn]:
    """Return every built-in operator, in the order of their class names."""
    case_types = built_in_case_types()
    for case_type in case_types:
        if case_type not in _BUILT_INS:
            reason = "the registration.py in its folder must call register_built_in"
            raise Refused(case_type.__name__, reason)
    return [_BUILT_INS[case_type] for case_type in case_types]
