"""Turning the text of a command's arguments into cases, variants, tags and a search space."""

import ast
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import perfkit as pk
from perfkit.errors import ContractError, Refused, format_choices
from perfkit.files import checked_path


def run_script(path: Path | None, op: str) -> ModuleType | None:
    """Run the `--kernels` script as a module. It stays in `sys.modules`, where workers and stores find it."""
    if path is None:
        return None
    path = checked_path(path, op, "kernels")
    name = path.stem
    is_taken = name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path)
    if is_taken or not name.isidentifier():
        name = "kernels_script"
    script = sys.modules[name] = ModuleType(name)
    script.__file__ = str(path)
    # As `python script.py` does, so that the script can import files in its folder.
    sys.path.insert(0, str(path.resolve().parent))
    try:
        # An import could run cached bytecode, which misses an edit that was made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(script))
    except Exception as error:
        reason = f"--kernels needs a script that runs, but {path} gave {type(error).__name__}: {error}"
        raise Refused(op, reason) from error
    return script


def parse_cases(text: str, only: str, op: str) -> "list[pk.Case]":
    """Return the case in `text`, or those of the file that it names. Keep those that contain `only`."""
    from perfkit.core.text import case_from_text

    cases = [case_from_text(text, op)] if text.rstrip().endswith(")") else pk.read_cases(text)
    if not (kept := [case for case in cases if only.lower() in repr(case).lower()]):
        raise ContractError(op, "only", only, f"expected part of a case's text, such as {cases[0]!r}")
    return kept


def parse_variant(text: str, cases: "list[pk.Case]", script: ModuleType | None, op: str) -> "pk.Variant":
    """Return the variant in text such as `blocked(rows=16)`. A registered name comes before the script's."""
    from perfkit.core.registry import kernels_of
    from perfkit.core.text import parse_call

    name, fields = parse_call(text, op, "variant", "blocked(rows=16)")
    if "name" in fields:
        raise ContractError(op, "variant", text, "expected the name before the brackets")
    registered = [kernel.name for case in cases for kernel in kernels_of(case)]
    if name in registered:
        return pk.Variant(name, **fields)
    function = getattr(script, name, None) if script else None
    if not callable(function) or isinstance(function, type):
        known = dict.fromkeys([*registered, *_kernel_names(cases, script)])
        choices = f" ({format_choices(known)})" if known else ""
        reason = f"expected a registered variant or a function of the --kernels script{choices}"
        raise ContractError(op, "variant", name, reason)
    variant = pk.Variant(function, **fields)
    # A lambda, a partial or a decorated function has another name than the one that the user typed.
    fields.setdefault("label", name + variant.definition.removeprefix(variant.name))
    return pk.Variant(function, **fields)


def variant_advice(cases: "list[pk.Case]", script: ModuleType | None) -> str:
    """Return how to measure the script's functions, for a sweep that had only the reference."""
    options = " ".join(f"-v {name}" for name in _kernel_names(cases, script) or ["FUNCTION"])
    return (
        f"Only the reference is registered. To time the script's functions, name them: -v reference {options}"
    )


def parse_tags(texts: list[str] | None, op: str) -> dict[str, str]:
    tags = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise ContractError(op, "tag", text, "expected NAME=VALUE, such as commit=a1b2c3d")
        tags[name] = value
    return tags


def parse_space(texts: list[str] | None) -> dict[str, list[Any]] | None:
    """Return each field's values, from texts such as `rows=16,64,256`."""
    space = {}
    for text in texts or ():
        name, _, values = (part.strip() for part in text.partition("="))
        if name in space:
            raise ContractError("tune", "space", text, "expected each field once, with all of its values")
        try:
            space[name] = ast.literal_eval(f"[{values.removeprefix('[').removesuffix(']')}]")
        except (SyntaxError, ValueError, TypeError):
            space[name] = []
        if not (name.removeprefix("options.").isidentifier() and space[name]):
            reason = "expected a field and Python values, such as rows=16,64,256 or \"mode='fast','exact'\""
            raise ContractError("tune", "space", text, reason)
    return space or None


def _kernel_names(cases: "list[pk.Case]", script: ModuleType | None) -> list[str]:
    """Return the names of the script's public functions, apart from the cases' references."""
    if script is None:
        return []
    references = [case.reference for case in cases]
    return [
        name
        for name, function in inspect.getmembers(script, inspect.isfunction)
        if function.__module__ == script.__name__
        and function not in references
        and name != "reference"
        and not name.startswith("_")
    ]
