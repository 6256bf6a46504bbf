"""What can be known of a case without making its inputs, which may be huge."""

import dataclasses
import inspect
from typing import Any

from perfkit.core.case import Case
from perfkit.core.kernel import Kernel
from perfkit.core.registry import is_users
from perfkit.core.tiling import is_refused

# `Variant` uses these names itself, and `self` is in a reference that is a method.
_NOT_TILING = ("name", "label", "build", "env", "self")


def tiling_fields(case: Case, kernel: Kernel) -> list[dataclasses.Field[Any]]:
    """Return the kernel's fields, without the parameters that are the case's inputs."""
    fields = [field for field in kernel.fields() if not is_refused(field)]
    if kernel.tiling or not fields:
        return fields
    # The outline of a user's operator would run its input maker. Its reference takes the same inputs.
    inputs = _parameters_of(case.reference) if is_users(type(case)) else list(case.outline())
    if not inputs:
        inputs = [field.name for field in fields if field.default is dataclasses.MISSING]
    return [field for field in fields if field.name not in (*inputs, *_NOT_TILING)]


def _parameters_of(function: Any) -> list[str]:
    """Return the names that a function takes, or an empty list if its signature does not list them all."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return []
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return [] if takes_any else list(parameters)
