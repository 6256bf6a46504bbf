"""Write scripts that measure a table's rows again.

A store may be someone else's, so a script takes only names and literals from it.
"""

import re
from collections.abc import Iterable, Sequence

from perfkit.chips import known_chips
from perfkit.core.case_data import CaseData
from perfkit.core.registry import built_in_case_types, is_built_in, kernels_of
from perfkit.core.results import Row
from perfkit.core.variant import Variant
from perfkit.errors import ContractError
from perfkit.show.report.parts import Code
from perfkit.show.report.recorded import (
    ENV_MARK,
    Recorded,
    are_literals,
    case_of,
    class_of,
    is_name,
    registered_names,
    variant_of,
)
from perfkit.show.report.user_code import UserCode

# The names that scripts use themselves.
_TAKEN = (
    *(
        "pk",
        "pd",
        "torch",
        "os",
        "Variant",
        "kernels_of",
        "print",
        "globals",
        "issubclass",
        "float",
        "NameError",
    ),
    *("cases", "variants", "tables", "results", "store", "missing", "registered", "builds", "vendors"),
)
# What masking leaves of a private path. The value that was measured is then not in the table.
_MASKED = re.compile(r"(?<!\w)~/|<(user|host|host\.domain|home-name)>")


class Writer:
    """Writes a script for these cases and variants, and collects what it needs from the user."""

    def __init__(
        self, cases: Sequence[CaseData], variants: Sequence[Recorded], redefined: Sequence[str] = ()
    ) -> None:
        self._user = UserCode(redefined)
        self._class_names = sorted({case.type_name for case in cases if _is_free(case.type_name)})
        self._built_in = sorted({case.type_name for case in cases if _is_built_in(case)})
        self._users_classes = [name for name in self._class_names if name not in self._built_in]
        for name in self._users_classes:
            self._user.add(name, {case.module for case in cases if case.type_name == name}, "the operator")
        self._symbols = dict(zip(variants, function_symbols(variants, self._class_names), strict=True))
        kernels = [kernel for case_type in built_in_case_types() for kernel in kernels_of(case_type)]
        built_in_names = {"reference", *(kernel.name for kernel in kernels if kernel.built_in)}
        for (variant, path, digest), symbol in self._symbols.items():
            if symbol:
                module = path.rpartition(".")[0] if symbol == variant.name else ""
                self._user.add(symbol, {module}, f"the function of the variant {variant.label!r}")
            elif digest or variant.name not in built_in_names or not self._built_in:
                self._user.kernels[variant.name] = None
        self._user.kernels.pop("reference", None)

    def code_of(self, recorded: Recorded) -> str:
        return variant_code(recorded.variant, self._symbols[recorded])

    def script(self, lines: Sequence[str], imports: Sequence[str]) -> Code:
        head = [*imports]
        if re.search(r"[=( ]torch\.", "\n".join(lines)):
            head.append("import torch")
        head += ["import perfkit as pk", f"from perfkit import {', '.join([*self._built_in, 'Variant'])}"]
        checks = [f"assert issubclass({name}, pk.Case)" for name in self._users_classes]
        return Code("\n".join([*head, *self._user.lines(self._class_names), "", *checks, *lines]))


class RowWriter(Writer):
    """Writes the cases and variants of rows. What a row does not hold gets a name for the user to define."""

    def __init__(
        self, case_rows: Sequence[Row], variant_rows: Sequence[Row], redefined: Sequence[str]
    ) -> None:
        cases = list(filter(None, map(case_of, case_rows)))
        self._registered = registered_names(cases)
        variants = dict.fromkeys(filter(None, map(self._recorded, variant_rows)))
        super().__init__(cases, list(variants), redefined)

    def case(self, row: Row) -> str:
        case = case_of(row)
        if case and case.has_given_inputs:
            meaning = f"pk.Case.from_inputs with your tensors, which gave {row['case']!r}"
        elif case and (code := case_code(case)) and not _MASKED.search(repr(case.fields | {"name": ""})):
            return code
        else:
            meaning = f"the case {row['case']!r}, which the table does not hold in full"
        return self._user.new_name("case", row["case"], meaning)

    def variant(self, row: Row) -> str:
        definition = str(row.get("definition", row["variant"]))
        if not (recorded := self._recorded(row)):
            meaning = f"the pk.Variant {definition!r} with the label {row['variant']!r}"
            return self._user.new_name("variant", (row["variant"], definition), meaning)
        code = self.code_of(recorded)
        if not (mark := ENV_MARK.search(definition)):
            return code
        names = row.get("env_names")
        values = f" with the values of {list(names)!r}" if isinstance(names, tuple) else ""
        meaning = f"the env of the variant {row['variant']!r}, as a dict{values}"
        return f"{code[:-1]}, env={self._user.new_name('env', mark[0].lstrip(', '), meaning)})"

    def _recorded(self, row: Row) -> Recorded | None:
        recorded = variant_of(row, self._registered)
        return None if recorded is None or _MASKED.search(repr(recorded.variant.tiling)) else recorded


def script(
    cases: Sequence[CaseData], variants: Sequence[Recorded], lines: Iterable[str], imports: Sequence[str] = ()
) -> Code:
    """Return a script that defines `cases` and `variants`, and goes on with `lines`."""
    writer = Writer(cases, variants)
    body = [listing("cases", map(case_code, cases)), listing("variants", map(writer.code_of, variants))]
    return writer.script([*body, *lines], imports)


def function_symbols(variants: Sequence[Recorded], class_names: Sequence[str] = ()) -> list[str]:
    """Return the Python name of each variant's function, or "" for a registered variant.

    A function whose name is not valid, or may mean another function, becomes `function_1` and so on.
    """
    symbols = []
    numbers: dict[tuple[str, ...], int] = {}
    for variant, path, digest in variants:
        has_label = variant.label != variant.definition
        # Two lambdas or two closures have one name. In older rows only their labels differ.
        is_ambiguous = any(
            other.name == variant.name
            and (
                other_path != path
                or ("." not in path and other_digest != digest)
                or (
                    "." not in path
                    and has_label
                    and other.label != variant.label
                    and other.tiling == variant.tiling
                )
            )
            for other, other_path, other_digest in variants
        )
        is_free = _is_free(variant.name) and variant.name not in class_names
        if not path:
            symbols.append("")
        elif is_free and path.rpartition(".")[2] == variant.name and not is_ambiguous:
            symbols.append(variant.name)
        else:
            key = path, digest, variant.label if has_label else variant.name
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
    if not (_is_free(case.type_name) and are_literals(case.fields)):
        return ""
    # Defaults are written too, since the user may have edited them.
    fields = [f"{name}={value!r}" for name, value in case.fields.items() if (name, value) != ("name", "")]
    return f"{case.type_name}({', '.join(fields)})"


def listing(name: str, items: Iterable[str]) -> str:
    return "\n".join([f"{name} = [", *(f"    {item}," for item in items), "]"])


def chip_code(label: str) -> str | None:
    """Return code for the chip with this label: a name and changed figures. None if the name is unknown."""
    name, _, figures = label.partition(", ")
    if name not in [chip.name for chip in known_chips()] or not re.fullmatch(r"(\w+=[\d.]+(, )?)*", figures):
        return None
    return f"pk.chip({name!r}, {figures})" if figures else repr(name)


def _is_free(name: str) -> bool:
    return is_name(name) and name not in _TAKEN


def _is_built_in(case: CaseData) -> bool:
    case_type = class_of(case)
    return case_type is not None and is_built_in(case_type)
