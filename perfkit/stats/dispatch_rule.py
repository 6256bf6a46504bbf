"""A fitted dispatch rule: as a function, as a sentence, as Python and as C++."""

import keyword
import math
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import pandas as pd

from perfkit.core.case import Case, field_text
from perfkit.errors import ContractError, is_integer, is_real
from perfkit.plain import plain
from perfkit.stats.contenders import cell_text

OP = "dispatch_rule"
Value = bool | float | str | None
_RELATIONS: dict[str, Any] = {"<": operator.lt, "<=": operator.le, "==": operator.eq}
# JSON has no infinity, so `plain` and a store make it text.
_INFINITIES: dict[Value, float] = {"inf": math.inf, "-inf": -math.inf}
# For `code`. These are the forms in which a table may have a dtype, an enum or a function.
_TEXTS_SOURCE = """\
def dispatch_texts(value):
    name = f"{getattr(value, '__module__', '')}.{getattr(value, '__name__', '')}"
    return value, str(value), repr(value), name.removeprefix("__main__.")

"""


def as_value(cell: Any) -> Value:
    """Return a cell or a field as a rule tests it: None, a bool, a number, or else text."""
    if pd.isna(cell) is True:
        return None
    value = field_text(cell) if callable(cell) else plain(cell)
    return value if isinstance(value, int | float | str) else str(value)


class Column(NamedTuple):
    """A column that a rule may test, with its value for each shape."""

    name: str
    values: tuple[Value, ...]

    @classmethod
    def of(cls, name: str, values: list[Value]) -> "Column":
        """Among numbers, "inf" is a number too."""
        is_numeric = cls(name, tuple(value for value in values if value not in _INFINITIES)).is_numeric
        return cls(name, tuple(_INFINITIES.get(value, value) if is_numeric else value for value in values))

    @property
    def cpp_type(self) -> str:
        """The type of the values other than None."""
        values = [value for value in self.values if value is not None]
        if values and all(isinstance(value, bool) for value in values):
            return "bool"
        if values and all(map(is_real, values)):
            return "std::int64_t" if all(map(is_integer, values)) else "double"
        return "std::string_view"

    @property
    def is_numeric(self) -> bool:
        return self.cpp_type in ("std::int64_t", "double")

    def read(self, cell: Any) -> Value:
        """Return a field or a keyword in the form that the table has."""
        # A column that the user added may have an enum's value, and not its text.
        is_by_value = isinstance(cell, Enum) and (self.is_numeric or cell.value in self.values)
        value = as_value(cell.value if is_by_value else cell)
        value = _INFINITIES.get(value, value) if self.is_numeric else value
        if self.is_numeric and not (is_real(value) or value in self.values):
            raise ContractError(OP, self.name, cell, "expected a number, as in the rule's table")
        return value


class Condition(NamedTuple):
    column: Column
    relation: str
    value: Any

    def holds(self, value: Value) -> bool:
        return self.value is None if value is None else _RELATIONS[self.relation](value, self.value)

    def words(self) -> str:
        name = self.column.name
        if self.relation == "==":
            return f"with {name}={cell_text(self.value)}"
        size = f"{self.value:,}"
        for suffix, unit in (("K", 2**10), ("M", 2**20), ("G", 2**30)):
            if self.value and self.value % unit == 0:
                size = f"{self.value // unit:,.0f}{suffix}"
        limit = f"{'below' if self.relation == '<' else 'up to'} {size}"
        return f"{limit} {name}" if name.endswith("s") else f"with {name} {limit}"

    def python(self, name: str) -> str:
        if self.value is None:
            return f"{name} is None"
        guard = f"{name} is not None and " if None in self.column.values else ""
        if isinstance(self.value, str):
            return f"{guard}{self.value!r} in dispatch_texts({name})"
        literal = "-float('inf')" if self.value == -math.inf else repr(self.value)
        return f"{guard}{name} {self.relation} {literal}"

    def cpp(self, name: str) -> str:
        if self.value is None:
            return f"!{name}.has_value()"
        guard = f"{name}.has_value() && *" if None in self.column.values else ""
        is_text = self.column.cpp_type == "std::string_view"
        literal = _cpp_text(cell_text(self.value)) if is_text else repr(self.value).lower()
        literal = "-HUGE_VAL" if self.value == -math.inf else literal
        return f"{guard}{name} {self.relation} {literal}"


class Leaf(NamedTuple):
    conditions: tuple[Condition, ...]
    label: str


@dataclass(frozen=True, repr=False)
class DispatchRule:
    """The result of `pk.dispatch_rule`. Call it with a case to get the label of the variant to use.

    Attributes:
        leaves: The first leaf whose conditions all hold gives the label. The last leaf has none.
        regret: The mean of the chosen time over the best time, less 1, on shapes left out of the fit.
        source: Where the times came from.
        notes: What to know before shipping the rule.
    """

    columns: tuple[Column, ...]
    leaves: tuple[Leaf, ...]
    regret: float
    source: str
    notes: tuple[str, ...]

    def __call__(self, case: Case | Mapping[str, Any] | None = None, /, **values: Any) -> str:
        """Return the label of the variant to use.

        Args:
            case: A case, or a row of a results table.
            values: Values by column, such as those of a column that you added to the table.
        """
        names = [column.name for column in self.columns]
        if unknown := sorted(values.keys() - names):
            raise ContractError(OP, "keyword", unknown[0], f"expected one of the rule's columns {names}")
        if isinstance(case, Case):
            attributes = {name: getattr(case, name) for name in names if hasattr(case, name)}
            values = attributes | case.columns() | values
        elif isinstance(case, Mapping | pd.Series):
            values = dict(case) | values
        elif case is not None:
            raise ContractError(OP, "case", case, "expected a case, or a row of a results table")
        tested = {test.column.name: test.column for leaf in self.leaves for test in leaf.conditions}
        for name, column in tested.items():
            if name not in values:
                raise ContractError(OP, "case", case, f"expected a value for {name!r}; pass it as a keyword")
            values[name] = column.read(values[name])
        return next(
            label
            for conditions, label in self.leaves
            if all(condition.holds(values[condition.column.name]) for condition in conditions)
        )

    def __str__(self) -> str:
        sentence = ", else ".join(
            f"{label} {' and '.join(map(Condition.words, conditions))}" if conditions else label
            for conditions, label in self.leaves
        )
        sentence += "" if len(self.leaves) > 1 else " for every shape"
        return sentence if self.source.startswith("measured") else f"{sentence}; times were {self.source}"

    def __repr__(self) -> str:
        return "\n".join([f"Use {self}.", *self.notes])

    @property
    def code(self) -> str:
        """Python source of a function `dispatch`, which takes the columns and returns the label."""
        names = self._parameters()
        lines = [f"# Times: {self.source!r}", f"def dispatch({', '.join(names.values())}):"]
        for conditions, label in self.leaves[:-1]:
            tests = " and ".join(condition.python(names[condition.column.name]) for condition in conditions)
            lines += [f"    if {tests}:", f"        return {label!r}"]
        if any(isinstance(test.value, str) for leaf in self.leaves for test in leaf.conditions):
            lines.insert(0, _TEXTS_SOURCE)
        return "\n".join([*lines, f"    return {self.leaves[-1].label!r}", ""])

    @property
    def cpp(self) -> str:
        """The same function as C++17 source."""
        # With a prefix, no name can be a keyword or a macro.
        names = {column: f"case_{name}" for column, name in self._parameters().items()}
        parameters = []
        for column in self.columns:
            kind = f"std::optional<{column.cpp_type}>" if None in column.values else column.cpp_type
            parameters.append(f"[[maybe_unused]] {kind} {names[column.name]}")
        lines = [f"#include <{header}>" for header in ("cmath", "cstdint", "optional", "string_view")]
        lines += ["", f"// Times: {_cpp_text(self.source)}"]
        lines.append(f"inline const char* dispatch({', '.join(parameters)}) {{")
        for conditions, label in self.leaves[:-1]:
            tests = " && ".join(condition.cpp(names[condition.column.name]) for condition in conditions)
            lines.append(f"    if ({tests}) return {_cpp_text(label)};")
        return "\n".join([*lines, f"    return {_cpp_text(self.leaves[-1].label)};", "}", ""])

    def _parameters(self) -> dict[str, str]:
        """Return a different identifier for each column. A name that is one already stays as it is."""
        names: dict[str, str] = {}
        for column, _ in self.columns:
            name = re.sub(r"^(?=\d|__|$)", "x", re.sub(r"\W", "_", column, flags=re.ASCII))
            taken = {
                "float",
                "dispatch_texts",
                *names.values(),
                *(other for other, _ in self.columns if other != column),
            }
            while keyword.iskeyword(name) or name in taken:
                name += "_"
            names[column] = name
        return names


def _cpp_text(text: str) -> str:
    """Return a string literal. Octal escapes are used because a hexadecimal one has no fixed length."""
    characters = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(characters)}"'
