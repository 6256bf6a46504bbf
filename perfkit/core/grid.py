"""Every combination of some arguments."""

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar

from perfkit.errors import ContractError

Item = TypeVar("Item")

MAX_COMBINATIONS = 100_000


def grid(make: Callable[..., Item], /, **arguments: Any) -> list[Item]:
    """Return `make(...)` for each combination of the arguments.

    Args:
        make: A case class, `pk.Variant`, or any other function.
        arguments: Its keyword arguments. A list gives several values, and a tuple is one value.
    """
    axes = {name: value if isinstance(value, list) else [value] for name, value in arguments.items()}
    for name, values in axes.items():
        if not values:
            raise ContractError("grid", name, values, "expected at least one value")
    if (count := math.prod(map(len, axes.values()))) > MAX_COMBINATIONS:
        reason = f"expected at most {MAX_COMBINATIONS:,} combinations, got {count:,}"
        raise ContractError("grid", "arguments", {name: len(values) for name, values in axes.items()}, reason)
    return [make(**dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]
