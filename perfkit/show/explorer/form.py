"""Controls made from the fields of a case or a tiling. What is typed into them is parsed, and never run."""

import ast
import copy
import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from typing import Any, TypeVar, get_origin

import ipywidgets as widgets
import torch

from perfkit.core.case import CHOICES, Automatic, Case
from perfkit.core.cells import read_cell
from perfkit.core.registry import is_users
from perfkit.core.text import dtype_named
from perfkit.core.tiling import has_default
from perfkit.errors import ContractError
from perfkit.show.explorer.controls import reason_of

LONGEST_MENU = 24
# The first values of fields that have no default. A user's sizes start small, since they may be multiplied.
FIRST_SHAPE = (256, 1024)
FIRST_SIZE = 8192
FIRST_USER_SIZE = 256
# Stands for None in a menu, where None itself means that nothing is selected.
_NONE = object()
_WIDTH_EM = 16.5
_LABEL_EM = 7.5
_CHARACTER_EM = 0.6

Values = dict[str, Any]
Made = TypeVar("Made")


class Form(widgets.Box):
    """A control for each field: a menu where there are few choices, and otherwise a text box."""

    def __init__(self, choices: Mapping[str, Collection[Any] | None], unset: Mapping[str, Any]) -> None:
        """Make the controls. A field in `unset` may stay empty, and then shows its default in grey."""
        self.controls = {name: _control(name, values, name in unset) for name, values in choices.items()}
        self.filled: Values = {}
        self.defaults: Values = {}
        self._accepted: Values = {}
        self._last_timed = self.entries
        super().__init__(list(self.controls.values()), layout={"flex_flow": "row wrap"})
        self.hint(unset)

    @property
    def entries(self) -> Values:
        """What the controls hold, before it is parsed."""
        return {name: control.value for name, control in self.controls.items()}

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
        self._accepted = self.filled
        self._last_timed = self.entries

    def copy_from(self, other: "Form") -> None:
        """Take what was typed into another form, as far as this one has the same fields and choices."""
        for name, entry in other.entries.items():
            control = self.controls.get(name)
            if isinstance(control, widgets.Text) and entry is not _NONE:
                control.value = str(entry)
            elif isinstance(control, widgets.Dropdown) and str(entry) in dict(control.options):
                control.label = str(entry)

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

    def checked(
        self, op: str, make: Callable[[Values], Made], parse: Callable[[str, str], Any] | None = None
    ) -> Made:
        """Return what `make` makes of the fields. An error names and outlines the field that causes it."""
        for control in self.controls.values():
            control.remove_class("perfkit-invalid")
        values = None
        try:
            values = self.read(parse)
            made = make(values)
        except Exception as error:
            argument = getattr(error, "argument", "")
            cause = self._cause(make, values, error) if values else None
            self.outline([argument, cause])
            if not values or cause in (None, argument):
                raise
            reason = reason_of(error)
            if argument:
                reason = f"for {getattr(error, 'op', op)}'s {argument}, {reason}"
            raise ContractError(op, str(cause), values.get(str(cause), ""), reason) from error
        self._accepted = values
        return made

    def outline(self, names: Collection[str | None]) -> None:
        for name, control in self.controls.items():
            if name in names:
                control.add_class("perfkit-invalid")

    def after_measuring(self, was_timed: bool) -> list[str]:
        """If nothing was timed, outline and return the fields that changed since something was."""
        if was_timed:
            self._last_timed = self.entries
        changed = [name for name, entry in self.entries.items() if entry != self._last_timed[name]]
        self.outline(changed)
        return changed

    def _cause(self, make: Callable[[Values], object], values: Values, error: Exception) -> str | None:
        """Return the field whose last accepted value, or else whose default, removes the error.

        An error may name something that is computed from the fields, such as one of the vendor's tensors.
        """
        uncovers_another_error = []
        for earlier in (self._accepted, self.defaults):
            for name in self.controls:
                if values.get(name) == earlier.get(name):
                    continue
                undone = {other: value for other, value in values.items() if other != name}
                if name in earlier:
                    undone[name] = earlier[name]
                try:
                    make(undone)
                except Exception as other_error:
                    if reason_of(other_error) != reason_of(error):
                        uncovers_another_error.append(name)
                else:
                    return name
        if getattr(error, "argument", "") in self.controls:
            return None
        return next(iter(uncovers_another_error), None)


def first_case(case_type: type[Case]) -> Case:
    return case_type(**_first_values(case_type))


def case_form(case_type: type[Case], case: Case | None) -> Form:
    defaults = _first_values(case_type)
    # A user's class may raise anything for these values. `read_case` then shows the error.
    with suppress(Exception):
        first = first_case(case_type)
        defaults, case = first.fields(), case or first
    # These stay empty, so that they follow the fields that they depend on.
    unset = {name: None for name in _fields(case_type) if type(getattr(case, name, None)) is Automatic}
    form = Form({name: CHOICES.get((case_type, name)) for name in _fields(case_type)}, unset)
    form.defaults = defaults
    values = case.fields() if case else defaults
    form.fill({name: value for name, value in values.items() if name not in unset})
    return form.watch(partial(_follow_length, case_type, form))


def read_case(case_type: type[Case], form: Form, check: Callable[[Case], Case] = lambda case: case) -> Case:
    """Return the form's case, after `check` has accepted it."""
    op = case_type.__name__

    def make(values: Values) -> Case:
        for name, field in _fields(case_type).items():
            if not has_default(field) and name not in values:
                raise ContractError(op, name, "", "expected a value, since it has no default")
        return check(case_type(**values))

    return form.checked(op, make, partial(_parse, case_type, form))


def _parse(case_type: type[Case], form: Form, name: str, typed: str) -> Any:
    """Read text like a workload file's cell, so `8,192` is an error."""
    # A field with no annotation and no default takes its type from the value that the form opened with.
    field = copy.copy(_fields(case_type)[name])
    if not has_default(field):
        field.default = form.filled.get(name)
    # Uneven spaces after commas are refused only where a comma could be a thousands mark.
    if re.fullmatch(r"[(\[][\d\s,]+[)\]]", typed) and not re.search(r"\b\d{1,3},\d{3}\b", typed):
        typed = re.sub(r",\s*", ", ", typed)
    try:
        return read_cell(case_type, field, typed)
    except ContractError as error:
        raise ContractError(case_type.__name__, name, error.value, error.reason) from None


def _follow_length(case_type: type[Case], form: Form, change: Any) -> None:
    """After a list is typed, update the field that the case would set to its length, such as a batch size."""
    with suppress(ContractError):
        values = form.read(partial(_parse, case_type, form))
        typed = values.get(change.owner.description)
        if not isinstance(typed, tuple):
            return
        for name, field in _fields(case_type).items():
            if type(field.default) is int and field.default != len(typed):
                # A user's class may raise anything. `read_case` shows the error.
                with suppress(Exception):
                    others = {other: value for other, value in values.items() if other != name}
                    if getattr(case_type(**others), name) == len(typed):
                        form.controls[name].value = str(len(typed))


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
    layout = {"width": f"{_WIDTH_EM}em", "max_width": "98%"}
    look = {"description": name, "style": {"description_width": f"{_LABEL_EM}em"}, "layout": layout}
    # A range may be too long even for len().
    if choices is None or (isinstance(choices, range) and choices[LONGEST_MENU:]):
        box = widgets.Text(tooltip=repr(choices) if choices else name, **look)
        box.observe(_fit_text, "value")
        return box
    options = [(str(choice), _NONE if choice is None else choice) for choice in choices]
    if may_be_unset:
        options.insert(0, ("default", _NONE))
    return widgets.Dropdown(options=options, **look)


def _fit_text(change: Any) -> None:
    width_em = _LABEL_EM + _CHARACTER_EM * (len(change.new) + 4)
    change.owner.layout.width = f"{max(_WIDTH_EM, width_em):.1f}em"


def _literal(typed: str) -> Any:
    """Return typed text as a literal or a dtype. Anything else stays text, which the tiling checks."""
    if typed.startswith("torch."):
        return dtype_named(typed) or typed
    try:
        return ast.literal_eval(typed)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return typed
