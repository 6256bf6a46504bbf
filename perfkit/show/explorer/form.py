"""Controls made from the fields of a case or a tiling. What is typed into them is parsed, and never run."""

import ast
import copy
import dataclasses
import html
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import filterfalse
from typing import Any, get_origin

import ipywidgets as widgets
import torch

from perfkit.core.case import CHOICES, Case
from perfkit.core.cells import read_cell
from perfkit.core.registry import is_users
from perfkit.core.text import dtype_named
from perfkit.core.tiling import has_default
from perfkit.display import short, without_maths
from perfkit.errors import ContractError, Unavailable

LONGEST_MENU = 24
# The first values of fields that have no default. A user's sizes start small, since they may be multiplied.
FIRST_SHAPE = (256, 1024)
FIRST_SIZE = 8192
FIRST_USER_SIZE = 256
# Stands for None in a menu, where None itself means that nothing is selected.
_NONE = object()


class Form(widgets.Box):
    """A control for each field: a menu where there are few choices, and otherwise a text box."""

    def __init__(self, choices: Mapping[str, Collection[Any] | None], unset: Mapping[str, Any]) -> None:
        """Make the controls. A field in `unset` may stay empty, and then shows its default in grey."""
        self.controls = {name: _control(name, values, name in unset) for name, values in choices.items()}
        self.filled: dict[str, Any] = {}
        super().__init__(list(self.controls.values()), layout={"flex_flow": "row wrap"})
        self.hint(unset)

    def hint(self, unset: Mapping[str, Any]) -> None:
        for name, value in unset.items():
            if isinstance(self.controls[name], widgets.Text):
                if value is dataclasses.MISSING:
                    value = "required"
                self.controls[name].placeholder = "auto" if value is None else str(value)

    def fill(self, values: Mapping[str, Any]) -> None:
        self.filled = {name: value for name, value in values.items() if name in self.controls}
        for name, value in self.filled.items():
            if isinstance(self.controls[name], widgets.Text):
                self.controls[name].value = str(value)
            else:
                self.controls[name].value = _NONE if value is None else value

    def read(self, parse: Callable[[str, str], Any] | None = None) -> dict[str, Any]:
        """Return the fields that are set."""
        values = {}
        for name, control in self.controls.items():
            if not isinstance(control, widgets.Text):
                values[name] = None if control.value is _NONE else control.value
            elif name in self.filled and control.value == str(self.filled[name]):
                # Not every value can be read back from its text. A function cannot.
                values[name] = self.filled[name]
            elif typed := control.value.strip():
                values[name] = parse(name, typed) if parse else _literal(typed)
        return values

    def watch(self, on_change: Callable[..., None]) -> "Form":
        for control in self.controls.values():
            control.observe(on_change, "value")
        return self

    @contextmanager
    def marking_errors(self) -> Iterator[None]:
        """If the block raises a `ContractError`, outline the control of its argument."""
        invalid_name = None
        try:
            yield
        except ContractError as error:
            invalid_name = error.argument
            raise
        finally:
            for name, control in self.controls.items():
                if name == invalid_name:
                    control.add_class("perfkit-invalid")
                else:
                    control.remove_class("perfkit-invalid")


class Notice(widgets.HTML):
    """Shows an error beside the controls that caused it."""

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
    return case_type(**_first_values(case_type))


def case_form(case_type: type[Case], case: Case | None) -> Form:
    # A user's class may raise anything for these values. `read_case` then shows the error.
    with suppress(Exception):
        case = case or first_case(case_type)
    form = Form({name: CHOICES.get((case_type, name)) for name in _fields(case_type)}, {})
    form.fill(case.fields() if case else _first_values(case_type))
    return form


def read_case(case_type: type[Case], form: Form) -> Case:
    """Return the form's case. Text is read like a workload file's cell, so `8,192` is an error."""
    fields = _fields(case_type)
    op = case_type.__name__

    def parse(name: str, typed: str) -> Any:
        # A field with no annotation and no default takes its type from the value that the form opened with.
        field = copy.copy(fields[name])
        if not has_default(field):
            field.default = form.filled.get(name)
        return read_cell(case_type, field, typed)

    try:
        values = form.read(parse)
    except ContractError as error:
        raise ContractError(op, error.argument, error.value, error.reason) from None
    for name, field in fields.items():
        if not has_default(field) and name not in values:
            raise ContractError(op, name, "", "expected a value, since it has no default")
    return case_type(**values)


def tiling_form(fields: Collection[dataclasses.Field[Any]]) -> Form:
    return Form(
        {field.name: field.metadata.get("choices", bool_choices(field.default)) for field in fields},
        {
            field.name: field.default if field.default_factory is dataclasses.MISSING else None
            for field in fields
        },
    )


def bool_choices(value: Any) -> tuple[bool, bool] | None:
    return (False, True) if isinstance(value, bool) else None


def _first_values(case_type: type[Case]) -> dict[str, Any]:
    """Return a value for each field that has no default, unless it is text, which cannot be guessed."""
    values: dict[str, Any] = {}
    for field in filterfalse(has_default, _fields(case_type).values()):
        if (get_origin(field.type) or field.type) is tuple:
            values[field.name] = FIRST_SHAPE
        elif field.type is torch.dtype or field.name == "dtype":
            values[field.name] = torch.float32
        elif field.type is bool:
            values[field.name] = False
        elif field.type is not str:
            values[field.name] = FIRST_USER_SIZE if is_users(case_type) else FIRST_SIZE
    return values


def _fields(case_type: type[Case]) -> dict[str, dataclasses.Field[Any]]:
    fields = {
        field.name: field for field in dataclasses.fields(case_type) if field.init and field.name != "given"
    }
    return dict(sorted(fields.items(), key=lambda item: item[0] == "name"))


def _control(name: str, choices: Collection[Any] | None, may_be_unset: bool) -> widgets.ValueWidget:
    look = {"description": name, "style": {"description_width": "7.5em"}, "layout": {"width": "16.5em"}}
    # A range may be too long even for len().
    if choices is None or (isinstance(choices, range) and choices[LONGEST_MENU:]):
        return widgets.Text(tooltip=repr(choices) if choices else name, **look)
    options = [(str(choice), _NONE if choice is None else choice) for choice in choices]
    if may_be_unset:
        options.insert(0, ("default", _NONE))
    return widgets.Dropdown(options=options, **look)


def _literal(typed: str) -> Any:
    """Return typed text as a literal or a dtype. Anything else stays text, which the tiling checks."""
    if typed.startswith("torch."):
        return dtype_named(typed) or typed
    try:
        return ast.literal_eval(typed)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return typed
