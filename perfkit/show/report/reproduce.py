"""Cases and variants read back from a table's text, and scripts that measure them again.

The text is parsed and never run, since a store may be someone else's.
"""

import re
from collections.abc import Iterable, Sequence

import pandas as pd

from perfkit.chips import known_chips
from perfkit.core.case import Case
from perfkit.core.case_data import case_data_of
from perfkit.core.registry import built_in_case_types, kernels_of
from perfkit.core.text import parse_call
from perfkit.core.variant import Variant
from perfkit.errors import ContractError
from perfkit.show.report.parts import Code, count

_OWN_INPUTS = re.compile(r"(, )?inputs=<[0-9a-f]{8}>")
ENV_MARK = re.compile(r"(, )?env=<[0-9a-f]{8}>")


def case_of(text: str) -> Case | None:
    """None unless it is of a class that perfkit ships."""
    try:
        case = case_data_of({"case": text}, "report").build("report")
    except ContractError:
        return None
    return case if type(case) in _shipped().values() else None


def cases_in(rows: pd.DataFrame) -> list[Case]:
    return list(dict.fromkeys(filter(None, map(case_of, rows["case"].unique()))))


def variants_in(rows: pd.DataFrame, cases: Sequence[Case]) -> dict[str, Variant | None]:
    """By label. A table holds neither a registered function nor an `env`, so those give None."""
    built_in = {
        kernel.name for kind in set(map(type, cases)) for kernel in kernels_of(kind) if kernel.built_in
    }
    found: dict[str, Variant | None] = {}
    for row in rows.drop_duplicates("variant").to_dict("records"):
        label, definition = row["variant"], row.get("definition")
        try:
            name, fields = parse_call(definition if isinstance(definition, str) else label, "report", "", "")
            found[label] = Variant(name, label=label, **fields) if name in built_in else None
        except (ContractError, TypeError):
            found[label] = None
    return found


def script(cases: Sequence[Case], lines: Iterable[str], imports: Sequence[str] = ()) -> Code:
    listed = listing("cases", map(repr, cases))
    classes = sorted(name for name in _shipped() if f"{name}(" in listed)
    head = [*imports, "import perfkit as pk", f"from perfkit import {', '.join([*classes, 'Variant'])}"]
    return Code("\n".join([*head, "", listed, *lines]))


def listing(name: str, items: Iterable[str]) -> str:
    return "\n".join([f"{name} = [", *(f"    {item}," for item in items), "]"])


def settings_of(rows: pd.DataFrame) -> str:
    """The device, cache mode, timer and tolerance as arguments, where the table has them."""
    known = {name: rows[name].dropna().unique() for name in ("device", "cache", "timer") if name in rows}
    known = {name: str(values[0]).partition(":")[0] for name, values in known.items() if len(values)}
    arguments = [f", {name}={value!r}" for name, value in known.items() if value]
    if "tolerance" in rows and rows["tolerance"].notna().any():
        arguments.append(f", tolerance={float(rows['tolerance'].max())!r}")
    return "".join(arguments)


def rerun(rows: pd.DataFrame, *lines: str, imports: Sequence[str] = ()) -> list[str | Code]:
    """A script that names the rows' `cases` and `variants` and goes on with `lines`, after what it lacks."""
    cases = cases_in(rows)
    variants = variants_in(rows, cases)
    known = [repr(variant) for variant in variants.values() if variant]
    notes = shortfalls(rows)
    if lost := [label for label, variant in variants.items() if not variant]:
        notes.append(
            f"A table records no registered function or env, so define and add these: {', '.join(lost)}."
        )
    if not cases:
        return [*notes]
    return [*notes, script(cases, [listing("variants", known or ["'reference'"]), *lines], imports)]


def shortfalls(rows: pd.DataFrame) -> list[str]:
    """Where a script's cases differ from the table's."""
    texts, notes = rows["case"].unique(), []
    if own := sum(bool(_OWN_INPUTS.search(text)) for text in texts):
        notes.append(f"Seeded inputs stand in for the tensors that were given to {count(own, 'case')}.")
    if lost := sum(case_of(text) is None for text in texts):
        notes.append(f"The script leaves out {count(lost, 'case')} that perfkit cannot rebuild.")
    return notes


def chip_code(label: str) -> str | None:
    """A chip's label is its name and the figures that were changed. None if the name is the user's own."""
    name, _, figures = label.partition(", ")
    if name not in [chip.name for chip in known_chips()] or not re.fullmatch(r"(\w+=[\d.]+(, )?)*", figures):
        return None
    return f"pk.chip({name!r}, {figures})" if figures else repr(name)


def _shipped() -> dict[str, type[Case]]:
    kinds = built_in_case_types()
    return {kind.__name__: kind for kind in kinds if kind.__module__.startswith("perfkit.")}
