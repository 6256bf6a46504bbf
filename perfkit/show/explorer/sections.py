"""The panel's three kinds of evidence about a case: predicted, measured and compiled."""

import dataclasses
import html
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets
import pandas as pd

from perfkit.ascend.model.predict import Prediction, predict
from perfkit.ascend.tools.compile_check import compile_check, may_use_triton
from perfkit.chips import Chip
from perfkit.core.case import Case
from perfkit.core.kernel import Kernel
from perfkit.core.registry import is_users, kernel_for, kernels_of
from perfkit.core.results import ReasonCode, Status, results_table
from perfkit.core.variant import BUILDS, Variant
from perfkit.devices import Device
from perfkit.display import as_html, text, without_maths
from perfkit.errors import ContractError, Refused, Unavailable
from perfkit.measure.sweep import sweep
from perfkit.show import findings
from perfkit.show.cases import tiling_fields
from perfkit.show.explorer.controls import Action, Menu, Notice
from perfkit.show.explorer.form import Form, bool_choices, tiling_form
from perfkit.stats.codes import why_withheld
from perfkit.stats.verdicts import compare
from perfkit.workers.settings import Effort

SHOWN_PRESSES = 10
# A plan lists every request and query token, so its time grows with these counts, if a case has them.
PLANNED_COUNTS = ("batch", "query_tokens")
MAX_PLANNED_COUNT = 2**18
_COLUMNS = ["variant", "verdict", "speedup", "time_us", "interval_us", "status"]
_ADVICE = {
    ReasonCode.TOO_LARGE: "Make the case smaller.",
    ReasonCode.TOO_SLOW: "Make the case smaller, or give pk.explore a larger effort=pk.Effort(budget_s=...).",
}


class Section(widgets.VBox):
    """Controls, their error, and an answer. `case` is None while the case's fields have an error."""

    case: Case | None = None
    case_form: Form
    chip: Chip

    def __init__(self, heading: str, *actions: widgets.Widget) -> None:
        self.controls = widgets.VBox()
        self.notice = Notice()
        self.answer = widgets.HTML().add_class("jp-RenderedHTMLCommon")
        title = widgets.HTML(without_maths(f"<b>{html.escape(heading)}</b>"))
        action_row = widgets.Box([*actions, self.notice], layout={"flex_flow": "row wrap"})
        super().__init__([title, self.controls, action_row, self.answer])
        self.add_class("perfkit-section")
        self._choices: dict[object, Choice] = {}

    def refresh(self, _: Any = None) -> None:
        raise NotImplementedError

    @property
    def ticked(self) -> list["Choice"]:
        return [row for row in self.controls.children if row.tick.value]

    def say(self, sentence: str) -> None:
        self.answer.value = without_maths(html.escape(sentence))

    def choice(self, case: Case, variant: Variant, kernel: Kernel | None, is_ticked: bool = True) -> "Choice":
        """Return a variant's row. It keeps its tick and its text if the kernel is registered again."""
        key = type(case), variant, kernel is None
        old = self._choices.get(key)
        if old is None or old.kernel != kernel:
            row = Choice(variant, kernel, tiling_fields(case, kernel) if kernel else [])
            row.tick.value = old.tick.value if old else is_ticked
            if old:
                row.form.copy_from(old.form)
            row.tick.observe(self.refresh, "value")
            row.form.watch(self.refresh)
            self._choices[key] = row
        return self._choices[key]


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
        except ContractError as error:
            self.case_form.outline([error.argument])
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

        def with_what_ifs(values: dict[str, Any]) -> Prediction:
            variant = prediction.plan.variant.with_tiling(**values)
            return predict(case, variant, self.chip) if variant.tiling else prediction

        return self._forms[key].checked(case.op, with_what_ifs)

    def _with_vendors_tiling(self, case: Case) -> Prediction:
        if any(getattr(case, name, 0) > MAX_PLANNED_COUNT for name in PLANNED_COUNTS):
            reason = f"over {MAX_PLANNED_COUNT:,} queries plan too slowly; pass .case to pk.predict"
            raise Unavailable("explore", "case", case, reason)
        return predict(case, soc=self.chip)


class Choice(widgets.HBox):
    """A variant to tick. It has a control for each of `fields`. Without a kernel, its tiling is fixed."""

    def __init__(
        self, variant: Variant, kernel: Kernel | None, fields: Sequence[dataclasses.Field[Any]]
    ) -> None:
        self.variant = variant
        self.kernel = kernel
        self.tick = widgets.Checkbox(indent=False, layout={"flex": "0 0 1.6em"})
        # In a checkbox's description, a dollar sign would start a formula.
        label = widgets.HTML(without_maths(html.escape(variant.label)), layout={"flex": "0 0 auto"})
        label.layout.min_width = "6em"
        self.form = tiling_form(fields)
        self.button: widgets.Button | None = None
        self._parts = [self.tick, label, self.form]
        super().__init__(self._parts)

    def add_button(self, description: str, tooltip: str, on_click: Callable[["Choice"], None]) -> None:
        if self.button is None:
            layout = {"flex": "0 0 auto", "width": "auto"}
            self.button = widgets.Button(description=description, tooltip=tooltip, layout=layout)
            self.button.on_click(lambda _: on_click(self))
            self.children = [*self._parts, self.button]

    def read(self, op: str) -> Variant:
        def with_tiling(values: dict[str, Any]) -> Variant:
            variant = self.variant.with_tiling(**values) if values else self.variant
            if self.kernel:
                self.kernel.checked_tiling(variant, op)
            return variant

        return self.form.checked(op, with_tiling)


class Measured(Section):
    def __init__(
        self, case: Case, variants: Sequence[Variant] | None, device: Device, cache: str, effort: Effort
    ) -> None:
        self.button = Action("Measure", "Measuring…", self.measure, button_style="primary")
        self.baseline = Menu(self._choose_baseline, description="baseline", layout={"flex": "0 0 auto"})
        heading = f"Measured: kernels that run here, on {device.name} ({device.chip})"
        super().__init__(heading, self.baseline, self.button)
        self.answer.add_class("perfkit-presses")
        self.results = results_table([])
        self.variants: list[Variant] = []
        self._device = device
        self._cache = cache
        self._effort = effort
        self._presses: list[str] = []
        self._baselines: dict[type[Case], Variant] = {}
        self._given = {type(case): list(variants or ())}
        editable = self._editable(case)
        self._pinned = {type(case): [variant for variant in variants or () if variant not in editable]}
        for variant, kernel in editable.items():
            self.choice(case, variant, kernel, is_ticked=not variants or variant in variants)

    def refresh(self, _: Any = None) -> None:
        self.variants = []
        self.notice.value = ""
        if case := self.case:
            with self.notice.catching():
                self.controls.children = self._rows(case)
                if not self.controls.children:
                    raise Refused(
                        case.op, "it has no variant here; pass functions to pk.explore or pk.register"
                    )
                if not self.ticked:
                    raise Refused(case.op, "tick at least one variant")
                typed = [row.read(case.op) for row in self.ticked]
                baseline = self._baselines.get(type(case)) or self._default_baseline()
                offered = [*(row.variant for row in self.controls.children), *typed, baseline]
                self.baseline.offer({variant.label: variant for variant in offered}, baseline)
                self.variants = list(dict.fromkeys([baseline, *typed]))
        self.button.disabled = self.baseline.disabled = not self.variants

    def measure(self) -> None:
        if not (case := self.case) or not self.variants:
            return
        baseline = self.baseline.value
        with self.notice.catching():
            # On an NPU, the contract is that of the real chip.
            soc = None if self._device.kind == "npu" else self.chip.family.value
            rows = sweep(
                case,
                self.variants,
                self._device.name,
                self._cache,
                effort=self._effort,
                soc=soc,
                progress=False,
            )
            rows = rows.assign(press=len(self._presses) + 1)
            self.results = pd.concat([self.results, rows], ignore_index=True) if len(self.results) else rows
            self._presses.insert(0, _verdicts(case, rows, baseline))
            self.answer.value = "<hr>".join(self._presses[:SHOWN_PRESSES])
            self._outline_causes(case, set(rows.loc[rows["status"] == Status.OK, "variant"]))

    def _outline_causes(self, case: Case, timed_labels: set[str]) -> None:
        """Name the fields that may be why a row has no time. Some errors show only when a kernel runs."""
        names = self.case_form.after_measuring(bool(timed_labels))
        if not names:
            for row in self.ticked:
                names += row.form.after_measuring(row.read(case.op).label in timed_labels)
        if names:
            self.notice.say(f"Check {', '.join(dict.fromkeys(names))}. The reason is under the table.")

    def _rows(self, case: Case) -> list[Choice]:
        editable = [self.choice(case, variant, kernel) for variant, kernel in self._editable(case).items()]
        pinned = [self.choice(case, variant, None) for variant in self._pinned.get(type(case), ())]
        for row in editable:
            if row.form.controls:
                row.add_button("Pin", "Keep this tiling, to measure others beside it", self._pin)
        for row in pinned:
            row.add_button("Remove", "Remove this pinned tiling", self._remove)
        return [*editable, *pinned]

    def _default_baseline(self) -> Variant:
        """Choose among the ticked rows as `pk.compare` does, but without what was typed."""
        variants = {row.variant.label: row.variant for row in self.ticked}
        return variants.get("vendor") or variants.get("reference") or self.ticked[0].variant

    def _choose_baseline(self, change: Any) -> None:
        if self.case:
            self._baselines[type(self.case)] = change.new
            self.refresh()

    def _pin(self, row: Choice) -> None:
        if case := self.case:
            with self.notice.catching():
                variant = row.read(case.op)
                if variant not in self._pinned.setdefault(type(case), []):
                    self._pinned[type(case)].append(variant)
                self.choice(case, variant, None).tick.value = True
                self._baselines.setdefault(type(case), variant)
                self.refresh()

    def _remove(self, row: Choice) -> None:
        # The second click of a double-click comes after the row is gone.
        if (case := self.case) and row.variant in self._pinned[type(case)]:
            self._pinned[type(case)].remove(row.variant)
            if self._baselines.get(type(case)) == row.variant:
                del self._baselines[type(case)]
            self.refresh()

    def _editable(self, case: Case) -> dict[Variant, Kernel]:
        """Return the registered kernels, and the given functions that have tiling fields."""
        kernels = {Variant(kernel.name): kernel for kernel in kernels_of(type(case), self._device.kind)}
        for variant in self._given.get(type(case), ()):
            if variant.function is not None:
                kernel = kernel_for(case, variant, self._device.kind, "explore")
                if Variant(variant.function) == variant or tiling_fields(case, kernel):
                    kernels[Variant(variant.function)] = kernel
        return kernels


def _verdicts(case: Case, rows: pd.DataFrame, baseline: Variant) -> str:
    """Return the HTML for one press of Measure: its table, and under it why a row has no time or verdict."""
    table = compare(rows, baseline)
    notes = findings.together(
        findings.status(rows),
        *(advice for code, advice in _ADVICE.items() if code in set(rows["reason_code"])),
        *why_withheld(table),
    )
    table.loc[table["variant"] == baseline.label, "verdict"] = "baseline"
    table.loc[table["status"] != Status.OK, "verdict"] = "none"
    timed = table[table["status"] == Status.OK]
    table["interval_us"] = pd.Series(
        {row.Index: f"{text(row.time_lo_us)} to {text(row.time_hi_us)}" for row in timed.itertuples()}
    )
    return as_html(repr(case), table[_COLUMNS], []) + notes._repr_html_()


class Compiled(Section):
    def __init__(self, case: Case, variants: Sequence[Variant] | None) -> None:
        tooltip = "Runs Huawei's compiler, which takes seconds"
        self.button = Action("Check fit", "Compiling…", self.check, tooltip=tooltip)
        super().__init__("Compiled: whether Triton kernels compile for the chip. Nothing runs", self.button)
        self._given = {type(case): variants or ()}

    def refresh(self, _: Any = None) -> None:
        # The last verdict was for other values, so remove it.
        self.answer.value = self.notice.value = ""
        if case := self.case:
            with self.notice.catching():
                registered = [Variant(kernel.name) for kernel in kernels_of(type(case), "npu")]
                given = [variant for variant in self._given.get(type(case), ()) if variant.function]
                rows = [self._row(case, variant) for variant in dict.fromkeys([*registered, *given])]
                self.controls.children = [row for row in rows if row]
                if not self.controls.children:
                    self.say(f"{case.op} has no Triton kernel. Pass yours to pk.explore or pk.register.")
                # Reading a row shows its error as the user types.
                for row in self.ticked:
                    row.read(case.op)
        self.button.disabled = not (self.case and self.ticked) or bool(self.notice.value)

    def check(self) -> None:
        if not (case := self.case):
            return
        with self.notice.catching():
            variants = [row.read(case.op) for row in self.ticked]
            verdicts = (findings.Finding(self._verdict(case, variant)) for variant in variants)
            self.answer.value = side_by_side(*(verdict._repr_html_() for verdict in verdicts))

    def _verdict(self, case: Case, variant: Variant) -> str:
        try:
            return repr(compile_check(case, variant, self.chip))
        except ContractError as error:
            # A function that launches no Triton kernel must not hide the verdicts of the others.
            return f"{variant.label} has no verdict: {error.reason}."

    def _row(self, case: Case, variant: Variant) -> Choice | None:
        kernel = kernel_for(case, variant, "npu", "explore")
        if not may_use_triton(kernel):
            return None
        # A variant with its own tiling or label is checked as it was given.
        is_editable = variant == Variant(variant.function or variant.name)
        return self.choice(case, variant, kernel if is_editable else None)


def side_by_side(*parts: str) -> str:
    style = "flex: 1 1 26em; min-width: 0; max-height: 34em; overflow: auto"
    columns = "".join(f'<div style="{style}">{part}</div>' for part in parts)
    return f'<div style="display: flex; flex-wrap: wrap; gap: 1.5em">{columns}</div>'
