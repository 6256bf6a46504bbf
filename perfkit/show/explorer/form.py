"""Controls made from the fields of a case or a tiling. What is typed into them is parsed, and never run."""

import ast
import dataclasses
import html
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, get_origin

import ipywidgets as widgets

from perfkit.core.case import CHOICES, Case
from perfkit.core.cells import read_cell
from perfkit.display import short, without_maths
from perfkit.errors import ContractError, Unavailable

LONGEST_MENU = 24
# What a field without a default starts at.
FIRST_SHAPE, FIRST_SIZE = (256, 1024), 8192
# A menu takes None for "nothing is selected", and goes blank.
_NONE = object()


class Form(widgets.Box):
    """A control for each field: a menu where there are few choices, and otherwise a text box."""

    def __init__(self, choices: Mapping[str, Collection[Any] | None], unset: Mapping[str, Any]) -> None:
        """A field in `unset` may be left alone, and then shows what it would be."""
        self.controls = {name: _control(name, own, name in unset) for name, own in choices.items()}
        super().__init__(list(self.controls.values()), layout={"flex_flow": "row wrap"})
        self.hint(unset)

    def hint(self, unset: Mapping[str, Any]) -> None:
        for name, value in unset.items():
            if isinstance(self.controls[name], widgets.Text):
                self.controls[name].placeholder = "auto" if value is None else str(value)

    def fill(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            control = self.controls[name]
            is_text = isinstance(control, widgets.Text)
            control.value = str(value) if is_text else _NONE if value is None else value

    def read(self, parse: Callable[[str, str], Any] | None = None) -> dict[str, Any]:
        """The fields that are set."""
        values = {}
        for name, control in self.controls.items():
            if not isinstance(control, widgets.Text):
                values[name] = None if control.value is _NONE else control.value
            elif typed := control.value.strip():
                values[name] = parse(name, typed) if parse else _literal(typed)
        return values

    def watch(self, on_change: Callable[..., None]) -> "Form":
        for control in self.controls.values():
            control.observe(on_change, "value")
        return self

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """Outline the control that the block's error names."""
        blamed = None
        try:
            yield
        except ContractError as error:
            blamed = error.argument
            raise
        finally:
            for name, control in self.controls.items():
                (control.add_class if name == blamed else control.remove_class)("perfkit-blamed")


class Notice(widgets.HTML):
    """The place beside some controls where their error shows."""

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Show what the block raises, since a notebook hides errors from a widget's callback."""
        self.value = ""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            is_contract = isinstance(error, ContractError)
            words = short(str(error) if is_contract else f"{type(error).__name__}: {error}")
            colour = "#888888" if isinstance(error, Unavailable) else "#D55E00"
            style = f"border-left: 3px solid {colour}; padding: 0.3em 0.8em"
            self.value = without_maths(f'<span role="alert">{html.escape(words)}</span>', style)


def first_case(case_type: type[Case]) -> Case:
    required = (field for field in _fields(case_type).values() if field.default is dataclasses.MISSING)
    sizes: dict[str, Any] = {
        field.name: FIRST_SHAPE if get_origin(field.type) is tuple else FIRST_SIZE for field in required
    }
    return case_type(**sizes)


def case_form(case_type: type[Case], case: Case | None) -> Form:
    # A class that refuses the first sizes opens blank, and asks for them.
    with suppress(ContractError):
        case = case or first_case(case_type)
    form = Form({name: CHOICES.get((case_type, name)) for name in _fields(case_type)}, {})
    form.fill(case.fields() if case else {})
    return form


def read_case(case_type: type[Case], form: Form) -> Case:
    """Text is read as a workload file's cell is, so `8,192` is refused and not taken for two lengths."""
    fields, op = _fields(case_type), case_type.__name__
    try:
        values = form.read(lambda name, typed: read_cell(case_type, fields[name], typed))
    except ContractError as error:
        raise ContractError(op, error.argument, error.value, error.reason) from None
    for name, field in fields.items():
        if field.default is dataclasses.MISSING and name not in values:
            raise ContractError(op, name, "", "expected a value, since it has no default")
    return case_type(**values)


def tiling_form(tiling_type: type | None) -> Form:
    fields = dataclasses.fields(tiling_type) if tiling_type else ()
    return Form(
        {field.name: field.metadata.get("choices", switch(field.default)) for field in fields},
        {field.name: None if field.default is dataclasses.MISSING else field.default for field in fields},
    )


def switch(value: Any) -> tuple[bool, bool] | None:
    return (False, True) if isinstance(value, bool) else None


def _fields(case_type: type[Case]) -> dict[str, dataclasses.Field[Any]]:
    fields = {field.name: field for field in dataclasses.fields(case_type) if field.name != "given"}
    return dict(sorted(fields.items(), key=lambda item: item[0] == "name"))


def _control(name: str, choices: Collection[Any] | None, may_be_unset: bool) -> widgets.ValueWidget:
    look = {"description": name, "style": {"description_width": "7.5em"}, "layout": {"width": "16.5em"}}
    # A range may be too long even for len().
    if choices is None or (isinstance(choices, range) and choices[LONGEST_MENU:]):
        return widgets.Text(tooltip=repr(choices) if choices else name, **look)
    options = [(str(choice), _NONE if choice is None else choice) for choice in choices]
    return widgets.Dropdown(options=[("default", _NONE)] * may_be_unset + options, **look)


def _literal(typed: str) -> Any:
    """A number, a tuple or the like. Anything else stays text, for the tiling to take or refuse."""
    try:
        return ast.literal_eval(typed)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return typed
