"""The panel's three kinds of evidence about a case: predicted, measured and compiled."""

import dataclasses
import html
from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets
import pandas as pd

from perfkit.ascend.model.predict import Prediction, predict
from perfkit.ascend.tools.compile_check import compile_check, may_use_triton
from perfkit.chips import Chip
from perfkit.core.case import Case
from perfkit.core.kernel import Kernel
from perfkit.core.registry import is_users, kernel_for, kernels_of
from perfkit.core.results import provenance, results_table
from perfkit.core.variant import BUILDS, Variant
from perfkit.devices import Device
from perfkit.display import as_html, without_maths
from perfkit.errors import ContractError, Refused, Unavailable
from perfkit.measure.sweep import sweep
from perfkit.show import findings
from perfkit.show.cases import tiling_fields
from perfkit.show.explorer.form import Form, Notice, bool_choices, tiling_form
from perfkit.stats.codes import why_withheld
from perfkit.stats.verdicts import compare
from perfkit.workers.settings import Effort

SHOWN_ROWS = 40
# A plan lists every request and query token, so its time grows with these counts, if a case has them.
PLANNED_COUNTS = ("batch", "query_tokens")
MAX_PLANNED_COUNT = 2**18
_COLUMNS = [
    "case",
    "variant",
    "status",
    "time_us",
    "time_lo_us",
    "time_hi_us",
    "baseline",
    "speedup",
    "verdict",
]


class Section(widgets.VBox):
    """Controls, their error, and an answer. `case` is None while the case's fields have an error."""

    case: Case | None = None
    chip: Chip

    def __init__(self, heading: str, *actions: widgets.Widget) -> None:
        self.controls = widgets.VBox()
        self.notice = Notice()
        self.answer = widgets.HTML().add_class("jp-RenderedHTMLCommon")
        title = widgets.HTML(without_maths(f"<b>{html.escape(heading)}</b>"))
        super().__init__([title, self.controls, widgets.HBox([*actions, self.notice]), self.answer])
        self.add_class("perfkit-section")

    @property
    def ticked(self) -> list["Choice"]:
        return [row for row in self.controls.children if row.tick.value]

    def say(self, sentence: str) -> None:
        self.answer.value = without_maths(html.escape(sentence))


class Predicted(Section):
    prediction: Prediction | None = None

    def __init__(self) -> None:
        super().__init__("Predicted: the vendor's kernel on the chip. Nothing runs")
        self.build = Form({"build": BUILDS}, {"build": None}).watch(self.refresh)
        self._forms: dict[object, Form] = {}

    def refresh(self, _: Any = None) -> None:
        self.prediction = None
        self.answer.value = self.notice.value = ""
        if self.case and is_users(type(self.case)):
            self.say(f"{self.case.op} is not a built-in operator, so it has no vendor plan or prediction.")
        elif self.case:
            with self.notice.catching():
                self.prediction = prediction = self._predict(self.case)
                self.answer.value = side_by_side(prediction._repr_html_(), prediction.plan._repr_html_())

    def _predict(self, case: Case) -> Prediction:
        try:
            prediction = self._with_vendors_tiling(case)
        except ContractError:
            self.controls.children = []
            raise
        builds = [self.build] if prediction.plan.build in BUILDS else []
        if builds and (chosen := self.build.read())["build"]:
            prediction = predict(case, Variant("vendor", **chosen), self.chip)
        tiling = prediction.plan.tiling
        if (key := (type(case), prediction.plan.build, *tiling)) not in self._forms:
            choices = {name: bool_choices(value) for name, value in tiling.items()}
            self._forms[key] = Form(choices, tiling).watch(self.refresh)
        self._forms[key].hint(tiling)
        self.controls.children = [*builds, self._forms[key]]
        with self._forms[key].marking_errors():
            variant = prediction.plan.variant.with_tiling(**self._forms[key].read())
            return predict(case, variant, self.chip) if variant.tiling else prediction

    def _with_vendors_tiling(self, case: Case) -> Prediction:
        if any(getattr(case, name, 0) > MAX_PLANNED_COUNT for name in PLANNED_COUNTS):
            reason = f"over {MAX_PLANNED_COUNT:,} queries plan too slowly; pass .case to pk.predict"
            raise Unavailable("explore", "case", case, reason)
        return predict(case, soc=self.chip)


class Choice(widgets.HBox):
    """A variant to tick. It has a control for each of `fields`, which are fields of `kernel`."""

    def __init__(
        self,
        variant: Variant,
        kernel: Kernel | None,
        fields: Sequence[dataclasses.Field[Any]],
        is_ticked: bool,
        on_change: Any,
    ) -> None:
        self._variant = variant
        self._kernel = kernel
        self.tick = widgets.Checkbox(is_ticked, indent=False, layout={"flex": "0 0 1.6em"})
        # In a checkbox's description, a dollar sign would start a formula.
        label = widgets.HTML(without_maths(html.escape(variant.label)), layout={"flex": "0 0 auto"})
        label.layout.min_width = "6em"
        self.form = tiling_form(fields)
        super().__init__([self.tick, label, self.form.watch(on_change)])
        self.tick.observe(on_change, "value")

    def read(self, op: str) -> Variant:
        if self._kernel is None:
            return self._variant
        with self.form.marking_errors():
            variant = self._variant.with_tiling(**self.form.read())
            self._kernel.checked_tiling(variant, op)
        return variant


class Measured(Section):
    def __init__(
        self, case: Case, variants: Sequence[Variant] | None, device: Device, cache: str, effort: Effort
    ) -> None:
        self.button = action("Measure", self.measure, button_style="primary")
        self.pin = action(
            "Pin tilings", self._pin, tooltip="Keep these tilings, to measure others beside them"
        )
        super().__init__(
            f"Measured: kernels that run here, on {device.name} ({device.chip})", self.button, self.pin
        )
        self.results = results_table([])
        self.variants: list[Variant] = []
        self._device = device
        self._cache = cache
        self._effort = effort
        self._choices: dict[object, Choice] = {}
        self._pinned = {type(case): list(variants or ())}
        self._unticked: set[tuple[type[Case], Variant]] = set()
        if variants:
            self._unticked = {
                (type(case), variant) for variant in self._editable(case) if variant not in variants
            }

    def refresh(self, _: Any = None) -> None:
        self.variants = []
        self.notice.value = ""
        if case := self.case:
            with self.notice.catching():
                kernels = self._editable(case)
                listed = dict.fromkeys([*kernels, *self._pinned.get(type(case), ())])
                self.controls.children = [
                    self._choice(case, variant, kernels.get(variant)) for variant in listed
                ]
                if not listed:
                    raise Refused(
                        case.op, "it has no variant here; pass functions to pk.explore or pk.register"
                    )
                if not self.ticked:
                    raise Refused(case.op, "tick at least one variant")
                self.variants = list(dict.fromkeys(row.read(case.op) for row in self.ticked))
        self.button.disabled = self.pin.disabled = not self.variants

    def measure(self, _: Any = None) -> None:
        if not (self.case and self.variants):
            return
        self.button.disabled = True
        self.button.description = "Measuring…"
        with self.notice.catching():
            # On an NPU, the contract is that of the real chip.
            soc = None if self._device.kind == "npu" else self.chip.family.value
            new_rows = sweep(
                self.case,
                self.variants,
                self._device.name,
                self._cache,
                effort=self._effort,
                soc=soc,
                progress=False,
            )
            self.results = (
                pd.concat([self.results, new_rows], ignore_index=True) if len(self.results) else new_rows
            )
            runs = [compare(rows) for _, rows in self.results.groupby("run", sort=False)]
            heading = f"{len(self.results)} rows in .results, newest first: {provenance(new_rows)}"
            table = pd.concat(runs[::-1]).head(SHOWN_ROWS)[_COLUMNS]
            notes = [*f"Newest: {findings.status(new_rows)}".splitlines(), *why_withheld(runs[-1])]
            self.answer.value = as_html(heading, table, notes)
        self.button.disabled = False
        self.button.description = "Measure"

    def _pin(self, _: Any) -> None:
        if self.case:
            self._pinned.setdefault(type(self.case), []).extend(self.variants)
            self.refresh()

    def _editable(self, case: Case) -> dict[Variant, Kernel]:
        """Return the registered kernels, and the given functions that have tiling fields."""
        kernels = {Variant(kernel.name): kernel for kernel in kernels_of(type(case), self._device.kind)}
        for variant in self._pinned.get(type(case), ()):
            if variant.function is not None:
                kernel = kernel_for(case, variant, self._device.kind, "explore")
                if Variant(variant.function) == variant or tiling_fields(case, kernel):
                    kernels[Variant(variant.function)] = kernel
        return kernels

    def _choice(self, case: Case, variant: Variant, kernel: Kernel | None) -> Choice:
        key = type(case), variant, kernel
        if key not in self._choices:
            is_ticked = (type(case), variant) not in self._unticked
            fields = tiling_fields(case, kernel) if kernel else []
            self._choices[key] = Choice(variant, kernel, fields, is_ticked, self.refresh)
        return self._choices[key]


class Compiled(Section):
    def __init__(self, case: Case, variants: Sequence[Variant] | None) -> None:
        self.button = action("Check fit", self.check, tooltip="Runs Huawei's compiler, which takes seconds")
        super().__init__("Compiled: whether Triton kernels compile for the chip. Nothing runs", self.button)
        self._given = {type(case): variants or ()}
        self._choices: dict[object, Choice] = {}

    def refresh(self, _: Any = None) -> None:
        # The last verdict was for other values, so remove it.
        self.answer.value = self.notice.value = ""
        if case := self.case:
            with self.notice.catching():
                registered = [Variant(kernel.name) for kernel in kernels_of(type(case), "npu")]
                given = [variant for variant in self._given.get(type(case), ()) if variant.function]
                choices = [self._choice(case, variant) for variant in dict.fromkeys([*registered, *given])]
                self.controls.children = [choice for choice in choices if choice]
                if not self.controls.children:
                    self.say(f"{case.op} has no Triton kernel. Pass yours to pk.explore or pk.register.")
        self.button.disabled = not (self.case and self.ticked)

    def check(self, _: Any = None) -> None:
        if not (case := self.case):
            return
        self.button.disabled = True
        self.button.description = "Compiling…"
        with self.notice.catching():
            variants = [row.read(case.op) for row in self.ticked]
            verdicts = (findings.Finding(self._verdict(case, variant)) for variant in variants)
            self.answer.value = side_by_side(*(verdict._repr_html_() for verdict in verdicts))
        self.button.disabled = False
        self.button.description = "Check fit"

    def _verdict(self, case: Case, variant: Variant) -> str:
        try:
            return repr(compile_check(case, variant, self.chip))
        except ContractError as error:
            # A function that launches no Triton kernel must not hide the verdicts of the others.
            return f"{variant.label} has no verdict: {error.reason}."

    def _choice(self, case: Case, variant: Variant) -> Choice | None:
        kernel = kernel_for(case, variant, "npu", "explore")
        if not may_use_triton(kernel):
            return None
        if (key := (type(case), variant, kernel)) not in self._choices:
            # A variant with its own tiling or label is checked as it was given.
            editable = kernel if variant == Variant(variant.function or variant.name) else None
            fields = tiling_fields(case, kernel) if editable else []
            self._choices[key] = Choice(variant, editable, fields, True, self.refresh)
        return self._choices[key]


def action(description: str, on_click: Any, **look: Any) -> widgets.Button:
    button = widgets.Button(description=description, layout={"flex": "0 0 auto"}, **look)
    button.on_click(on_click)
    return button


def side_by_side(*parts: str) -> str:
    style = "flex: 1 1 26em; min-width: 0; max-height: 26em; overflow: auto"
    columns = "".join(f'<div style="{style}">{part}</div>' for part in parts)
    return f'<div style="display: flex; flex-wrap: wrap; gap: 1.5em">{columns}</div>'
