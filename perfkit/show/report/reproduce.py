"""Write scripts that measure a table's rows again.

A store may be someone else's, so a script takes only names and literals from it.
"""

import re
import sys
from collections.abc import Iterable, Sequence

import pandas as pd

from perfkit.chips import known_chips
from perfkit.core.case_data import CaseData
from perfkit.core.registry import is_built_in
from perfkit.core.variant import Variant
from perfkit.errors import ContractError
from perfkit.show.report.parts import Block, Code, count
from perfkit.show.report.recorded import Recorded, are_literals, cases_in, class_of, is_name, variants_in

# The names that scripts use themselves.
_TAKEN = (
    *(
        "pk",
        "torch",
        "os",
        "Variant",
        "cases",
        "variants",
        "results",
        "store",
        "missing",
        "builds",
        "vendors",
    ),
    *("print", "globals", "issubclass", "NameError"),
)
_GUARD = """
if missing := [name for name in {names!r} if name not in globals()]:
    raise NameError(f"Define {{', '.join(missing)}} under YOUR CODE, or run this where they are defined.")\
"""


def rerun(rows: pd.DataFrame, *lines: str, imports: Sequence[str] = ()) -> list[Block]:
    """Return notes on what a script cannot rebuild, and then the script. It ends with `lines`."""
    cases = cases_in(rows)
    known_cases = [case for case in cases if case and case_code(case)]
    variants = variants_in(rows)
    notes = []
    if given := sum(case.has_given_inputs for case in known_cases):
        notes.append(f"Seeded inputs stand in for the tensors that were given to {count(given, 'case')}.")
    if lost_count := len(cases) - len(known_cases):
        notes.append(f"The script leaves out {count(lost_count, 'case')} that perfkit cannot rebuild.")
    if lost := [label for label, variant in variants.items() if not variant]:
        notes.append(
            "A table records no env, and only literal tiling values, so define and add these: "
            f"{', '.join(lost)}."
        )
    if not known_cases:
        return [*notes]
    return [*notes, script(known_cases, list(filter(None, variants.values())), lines, imports)]


def script(
    cases: Sequence[CaseData], variants: Sequence[Recorded], lines: Iterable[str], imports: Sequence[str] = ()
) -> Code:
    """Return a script that defines `cases` and `variants`, and goes on with `lines`."""
    class_names = sorted({case.type_name for case in cases})
    built_in = sorted({case.type_name for case in cases if _is_built_in(case)})
    users_classes = [name for name in class_names if name not in built_in]
    names = _UserNames()
    for name in users_classes:
        names.add(name, {case.module for case in cases if case.type_name == name}, "the operator")
    symbols = function_symbols(variants, class_names)
    for (variant, path), symbol in zip(variants, symbols, strict=True):
        if symbol:
            module = path.rpartition(".")[0] if symbol == variant.name else ""
            names.add(symbol, {module}, f"the function of the variant {variant.label!r}")
    body = [
        *(f"assert issubclass({name}, pk.Case)" for name in users_classes),
        listing("cases", map(case_code, cases)),
        listing("variants", map(variant_code, (recorded.variant for recorded in variants), symbols)),
    ]
    head = [*imports]
    if re.search(r"[=( ]torch\.", "\n".join(body)):
        head.append("import torch")
    head += ["import perfkit as pk", f"from perfkit import {', '.join([*built_in, 'Variant'])}"]
    return Code("\n".join([*head, *names.lines(), "", *body, *lines]))


class _UserNames:
    """The user's classes and functions that a script needs. Each is imported, or the user must define it."""

    def __init__(self) -> None:
        self._imports: list[str] = []
        self._undefined: dict[str, str] = {}

    def add(self, name: str, modules: set[str], meaning: str) -> None:
        module = min(modules)
        if len(modules) == 1 and _can_import(module, name):
            self._imports.append(f"from {module} import {name}")
        else:
            self._undefined.setdefault(name, meaning)

    def lines(self) -> list[str]:
        lines = list(dict.fromkeys(self._imports))
        if self._undefined:
            lines += [
                "",
                "# YOUR CODE: define or import these here, or run this script where they are defined.",
            ]
            lines += [f"#   {name}: {meaning}" for name, meaning in self._undefined.items()]
            lines.append(
                "# For a variant from pk.register, register it here and write, for example, mine = 'mine'."
            )
            lines.append(_GUARD.format(names=list(self._undefined)))
        return lines


def function_symbols(variants: Sequence[Recorded], class_names: Sequence[str] = ()) -> list[str]:
    """Return the Python name of each variant's function, or "" for a registered variant.

    A function whose name is not valid, or may mean another function, becomes `function_1` and so on.
    """
    symbols = []
    numbers: dict[tuple[str, str], int] = {}
    for variant, path in variants:
        has_label = variant.label != variant.definition
        # Two lambdas or two closures have one name, and only their labels differ.
        is_ambiguous = any(
            other.name == variant.name
            and other.label != variant.label
            and (other_path != path or (has_label and "." not in path and other.tiling == variant.tiling))
            for other, other_path in variants
        )
        is_free = is_name(variant.name) and variant.name not in (*_TAKEN, *class_names)
        if not path:
            symbols.append("")
        elif is_free and path.rpartition(".")[2] == variant.name and not is_ambiguous:
            symbols.append(variant.name)
        else:
            key = path, variant.label if has_label else variant.name
            symbols.append(f"function_{numbers.setdefault(key, len(numbers) + 1)}")
    return symbols


def variant_code(variant: Variant, symbol: str) -> str:
    """Return `Variant(blocked, rows=16)` for a function's symbol, or else `Variant('simd', tile=16)`."""
    if not symbol:
        return repr(variant)
    renamed = Variant(symbol, label=variant.label, env=variant.env, **variant.tiling)
    return repr(renamed).replace(repr(symbol), symbol, 1)


def case_code(case: CaseData) -> str:
    """Return the call that makes a case, or "" if it cannot be written with literals."""
    if _is_built_in(case):
        try:
            return repr(case.build("report"))
        except ContractError:
            return ""
    if not (is_name(case.type_name) and case.type_name not in _TAKEN and are_literals(case.fields)):
        return ""
    # Defaults are written too, since the user may have edited them.
    fields = [f"{name}={value!r}" for name, value in case.fields.items() if (name, value) != ("name", "")]
    return f"{case.type_name}({', '.join(fields)})"


def listing(name: str, items: Iterable[str]) -> str:
    return "\n".join([f"{name} = [", *(f"    {item}," for item in items), "]"])


def settings_of(rows: pd.DataFrame) -> str:
    """Return the device, cache mode, timer and tolerance as arguments, where the table has them."""
    known = {name: rows[name].dropna().unique() for name in ("device", "cache", "timer") if name in rows}
    known = {name: str(values[0]).partition(":")[0] for name, values in known.items() if len(values)}
    arguments = [f", {name}={value!r}" for name, value in known.items() if value]
    if "tolerance" in rows and rows["tolerance"].notna().any():
        arguments.append(f", tolerance={float(rows['tolerance'].max())!r}")
    return "".join(arguments)


def chip_code(label: str) -> str | None:
    """Return code for the chip with this label: a name and changed figures. None if the name is unknown."""
    name, _, figures = label.partition(", ")
    if name not in [chip.name for chip in known_chips()] or not re.fullmatch(r"(\w+=[\d.]+(, )?)*", figures):
        return None
    return f"pk.chip({name!r}, {figures})" if figures else repr(name)


def _is_built_in(case: CaseData) -> bool:
    case_type = class_of(case)
    return case_type is not None and is_built_in(case_type)


def _can_import(module: str, name: str) -> bool:
    """Return whether another process could run `from module import name`, as far as can be known here."""
    package = module.partition(".")[0]
    # No user's code is in the standard library, and a file must not make a script call `os.system`.
    if (
        not all(map(is_name, module.split(".")))
        or package.startswith("_")
        or package in sys.stdlib_module_names
    ):
        return False
    loaded = sys.modules.get(module)
    return loaded is None or (getattr(loaded, "__spec__", None) is not None and hasattr(loaded, name))
