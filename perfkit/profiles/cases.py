"""Turning a capture's launches of built-in operators into cases."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from perfkit.core.built_in import built_ins
from perfkit.core.case import Case
from perfkit.errors import ContractError, Refused, require_integer
from perfkit.profiles.columns import SUPER_KERNEL, mapped, operators

OP = "Profile.cases"
LAUNCH_COLUMNS = ["type", "input_shapes", "input_dtypes", "output_shapes"]
"""Launches that agree in these columns are of one case."""

GivenLengths = int | tuple[int, ...] | Mapping[int, int | tuple[int, ...]] | None
"""Lengths for every launch, or for each launch by its number of query tokens."""
GivenRatio = int | Mapping[str, int] | None
"""The tokens that one compressed key stands for, or that number for each mode of layer."""


# Words that other builds add to an operator's type. They may also change the order of its words.
_BUILD_WORDS = {"vllm", "ascend", "custom", "npu", "sgl"}


class OtherOperatorError(Refused):
    """A launch has the type of a built-in operator, but the inputs of another operator."""


class CapturedLaunch(NamedTuple):
    """What a profile records of one launch, and the lengths that the user gave."""

    type: str
    input_shapes: list[tuple[int, ...]]
    input_dtypes: list[str]
    output_shapes: list[tuple[int, ...]]
    given_lengths: dict[str, GivenLengths]
    given_ratio: GivenRatio = None

    def ratio_of(self, mode: str, is_default: bool) -> int:
        """Return the user's ratio for this mode. A single number is for the mode that `is_default`."""
        given = self.given_ratio
        ratio = given.get(mode) if isinstance(given, Mapping) else given if is_default else None
        if ratio is None:
            reason = f"a profile does not record the ratio of DeepSeek-V4's {self.type}"
            raise OtherOperatorError(OP, f"{reason}; pass ratio={{{mode!r}: ...}} to cases() or headroom()")
        return int(ratio)

    def missing_shapes(self, inputs: str) -> ContractError:
        """Return the error for a launch whose shapes lack these inputs."""
        reason = f"expected {self.type}'s {inputs} among the recorded shapes"
        return ContractError(OP, "profile", self.input_shapes, reason)

    def other_operator(self, reason: str) -> OtherOperatorError:
        """Return the error for a launch that only shares this operator's name."""
        return OtherOperatorError(OP, f"a launch named {self.type} is another operator: {reason}")


def cases_of(
    kernels: pd.DataFrame, kv_len: GivenLengths, q_len: GivenLengths, ratio: GivenRatio
) -> list[Case]:
    """Return one case for each distinct launch of a built-in operator."""
    if kernels["type"].isna().all():
        advice = "use Level1 in torch_npu, or --task-time=l1 in msprof"
        raise Refused(OP, f"the capture has no operator types and shapes: {advice}")
    found = list(built_in_launches(kernels, kv_len, q_len, ratio))
    if assumed_count := sum(bool(assumed) for _, assumed, _ in found):
        message = f"A profile has no sequence lengths, so {assumed_count} case(s) assume them"
        warnings.warn(f"{message}. Pass kv_len= and q_len=", stacklevel=3)
    return list(dict.fromkeys(case for case, _, _ in found))


def built_in_launches(
    kernels: pd.DataFrame, kv_len: GivenLengths, q_len: GivenLengths, ratio: GivenRatio = None
) -> Iterator[tuple[Case, list[str], pd.DataFrame]]:
    """Yield each distinct launch's case, its assumed lengths and its rows. Warns of any that is left out."""
    if ratio is not None:
        for value in ratio.values() if isinstance(ratio, Mapping) else [ratio]:
            require_integer(OP, "ratio", value, 1)
    rows = kernels.assign(type=mapped(kernels["type"], _built_in_type))
    others = kernels[rows["type"].isna() & (kernels["role"] == "compute")]
    for op in operators(others).dropna().unique():
        if reason := _why_left_out(op):
            warnings.warn(f"{op} is left out: {reason}", stacklevel=4)
    for _, group in rows.dropna(subset="type").groupby(LAUNCH_COLUMNS, dropna=False, sort=False):
        row = group.iloc[0]
        if pd.isna(row["input_shapes"]) or pd.isna(row["input_dtypes"]):
            warnings.warn(f"{row['type']} is left out: the capture has no shapes for it", stacklevel=4)
            continue
        try:
            yield *_case_of_row(row, kv_len, q_len, ratio), group
        except OtherOperatorError as error:
            warnings.warn(f"{error}. It is left out", stacklevel=4)


def _case_of_row(
    row: pd.Series, kv_len: GivenLengths, q_len: GivenLengths, ratio: GivenRatio
) -> tuple[Case, list[str]]:
    """Return the case of a built-in operator's launch, and the names of the lengths that were assumed."""
    readers = _readers()
    kernel_type = row["type"]
    launch = CapturedLaunch(
        kernel_type,
        _shapes(row["input_shapes"]),
        row["input_dtypes"].split(";"),
        _shapes(row["output_shapes"]),
        {"q_len": q_len, "kv_len": kv_len},
        ratio,
    )
    case, assumed = readers[kernel_type](launch)
    name = f"{kernel_type} (assumed {' and '.join(assumed)})" if assumed else kernel_type
    return dataclasses.replace(case, name=name), assumed


def _built_in_type(kernel_type: str) -> str | None:
    """Return the built-in operator's type that this one stands for. One type can be part of another."""
    words = [word for word in _words(kernel_type) if word not in _BUILD_WORDS]
    for name in _readers():
        if sorted(words) == sorted(_words(name)) or "".join(words) == name.lower():
            return name
    return None


def _why_left_out(op: str) -> str:
    """Return why an operator that may be or hold a built-in one gives no case, or "" for any other."""
    if op.startswith(SUPER_KERNEL):
        return "a super kernel does not record the shapes of the kernels in it. Capture without super kernels"
    words = set(_words(op))
    similar = [name for name in _readers() if set(_words(name)) <= words]
    if not similar or words & {"grad", "backward", "metadata"}:
        return ""
    return f"it is named like {max(similar, key=len)}, but its type is missing or is not known to be the same"


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


def _readers() -> dict[str, Callable[[CapturedLaunch], tuple[Case, list[str]]]]:
    """Return the function that reads a launch, for each kernel type."""
    return {
        kernel_type: built_in.read_launch
        for built_in in built_ins()
        if built_in.read_launch is not None
        for operator in built_in.case_type.operators
        for kernel_type in (operator.kernel_type, *operator.other_kernel_types)
    }


def _shapes(cell: Any) -> list[tuple[int, ...]]:
    """Return the shapes in a cell such as `8,64;8`. A missing cell has none."""
    if pd.isna(cell):
        return []
    return [tuple(int(size) for size in shape.split(",") if size.strip()) for shape in cell.split(";")]
