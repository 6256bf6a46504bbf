"""Arithmetic on sizes, for integers and for arrays of them."""

from typing import Any


def ceil_div(count: Any, size: Any) -> Any:
    return -(-count // size)
