"""The panel's three kinds of evidence about a case: predicted, measured and compiled."""

import html
from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets
import pandas as pd

from perfkit.ascend.model.predict import Prediction, predict
from perfkit.ascend.tools.compile_check import TRITON_KERNELS, compile_check
from perfkit.chips import Chip
from perfkit.core.case import Case
from perfkit.core.kernel import Kernel
from perfkit.core.registry import kernels_of
from perfkit.core.results import provenance, results_table
from perfkit.core.tiling import build_tiling
from perfkit.core.variant import BUILDS, Variant
from perfkit.devices import Device
from perfkit.display import as_html, without_maths
from perfkit.errors import ContractError, Unavailable
from perfkit.measure.sweep import sweep
from perfkit.operators.batch.case import BatchCase
from perfkit.show import findings
from perfkit.show.explorer.form import Form, Notice, switch, tiling_form
from perfkit.stats.codes import why_withheld
from perfkit.stats.verdicts import compare
from perfkit.workers.settings import Effort

SHOWN_ROWS = 40
# A plan lists every request and query token.
LIVE_QUERIES = 2**18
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
    """Controls, their error, and an answer. `case` is None while the case's own controls are wrong."""

    case: Case | None = None
    chip: Chip

    def __init__(self, heading: str, *actions: widgets.Widget) -> None:
        self.controls, self.notice = widgets.VBox(), Notice()
        self.answer = widgets.HTML().add_class("jp-RenderedHTMLCommon")
        title = widgets.HTML(without_maths(f"<b>{html.escape(heading)}</b>"))
        super().__init__([title, self.controls, widgets.HBox([*actions, self.notice]), self.answer])
        self.add_class("perfkit-section")

    @property
    def ticked(self) -> list["Choice"]:
        return [row for row in self.controls.children if row.tick.value]


class Predicted(Section):
    prediction: Prediction | None = None

    def __init__(self) -> None:
        super().__init__("Predicted: the vendor's kernel on the chip. Its tiling fields are what-ifs")
        self.build = Form({"build": BUILDS}, {"build": None}).watch(self.refresh)
        self._forms: dict[object, Form] = {}

    def refresh(self, _: Any = None) -> None:
        self.prediction, self.notice.value = None, ""
        if self.case:
            with self.notice.catching():
                self.prediction = self._predict(self.case)
        found = self.prediction
        self.answer.value = side_by_side(found._repr_html_(), found.plan._repr_html_()) if found else ""

    def _predict(self, case: Case) -> Prediction:
        try:
            found = self._as_shipped(case)
        except ContractError:
            self.controls.children = []
            raise
        builds = [self.build] if found.plan.build in BUILDS else []
        if builds and (chosen := self.build.read())["build"]:
            found = predict(case, Variant("vendor", **chosen), self.chip)
        tiling = found.plan.tiling
        if (key := (type(case), found.plan.build, *tiling)) not in self._forms:
            choices = {name: switch(value) for name, value in tiling.items()}
            self._forms[key] = Form(choices, tiling).watch(self.refresh)
        self._forms[key].hint(tiling)
        self.controls.children = [*builds, self._forms[key]]
        with self._forms[key].blaming():
            variant = found.plan.variant.with_tiling(**self._forms[key].read())
            return predict(case, variant, self.chip) if variant.tiling else found

    def _as_shipped(self, case: Case) -> Prediction:
        if isinstance(case, BatchCase) and max(case.batch, case.query_tokens) > LIVE_QUERIES:
            reason = (
                f"over {LIVE_QUERIES:,} queries are too slow to plan as you type; pass .case to pk.predict"
            )
            raise Unavailable("explore", "case", case, reason)
        return predict(case, soc=self.chip)


class Choice(widgets.HBox):
    """A variant to tick. With a kernel, it has that kernel's tiling fields."""

    def __init__(self, variant: Variant, kernel: Kernel | None, is_ticked: bool, on_change: Any) -> None:
        self._variant, self._tiling_type = variant, kernel.tiling if kernel else None
        self.tick = widgets.Checkbox(is_ticked, indent=False, layout={"flex": "0 0 1.6em"})
        # A checkbox's own description would be typeset as mathematics.
        label = widgets.HTML(without_maths(html.escape(variant.label)), layout={"flex": "0 0 auto"})
        label.layout.min_width, self.form = "6em", tiling_form(self._tiling_type)
        super().__init__([self.tick, label, self.form.watch(on_change)])
        self.tick.observe(on_change, "value")

    def read(self, op: str) -> Variant:
        if self._tiling_type is None:
            return self._variant
        with self.form.blaming():
            variant = self._variant.with_tiling(**self.form.read())
            build_tiling(self._tiling_type, variant, op)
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
        self.results, self.variants = results_table([]), list[Variant]()
        self._device, self._cache, self._effort = device, cache, effort
        self._choices: dict[object, Choice] = {}
        self._pinned = {type(case): list(variants or ())}
        left_out = {Variant(own.name) for own in kernels_of(type(case))} - {*variants} if variants else set()
        self._unticked = {(type(case), variant) for variant in left_out}

    def refresh(self, _: Any = None) -> None:
        self.variants, self.notice.value = [], ""
        if case := self.case:
            kernels = {Variant(own.name): own for own in kernels_of(type(case), self._device.kind)}
            listed = dict.fromkeys([*kernels, *self._pinned.get(type(case), ())])
            self.controls.children = [self._choice(type(case), own, kernels.get(own)) for own in listed]
            with self.notice.catching():
                if not self.ticked:
                    raise ContractError(case.op, "variants", [], "expected at least one to be ticked")
                self.variants = list(dict.fromkeys(row.read(case.op) for row in self.ticked))
        self.button.disabled = self.pin.disabled = not self.variants

    def measure(self, _: Any = None) -> None:
        if not (self.case and self.variants):
            return
        self.button.disabled, self.button.description = True, "Measuring…"
        with self.notice.catching():
            # An NPU applies its own chip's contract.
            soc = None if self._device.kind == "npu" else self.chip.family.value
            how: dict[str, Any] = {"effort": self._effort, "soc": soc, "progress": False}
            new = sweep(self.case, self.variants, self._device.name, self._cache, **how)
            self.results = pd.concat([self.results, new], ignore_index=True) if len(self.results) else new
            runs = [compare(rows) for _, rows in self.results.groupby("run", sort=False)]
            heading = f"{len(self.results)} rows in .results, newest first: {provenance(new)}"
            table = pd.concat(runs[::-1]).head(SHOWN_ROWS)[_COLUMNS]
            notes = [*f"Newest: {findings.status(new)}".splitlines(), *why_withheld(runs[-1])]
            self.answer.value = as_html(heading, table, notes)
        self.button.disabled, self.button.description = False, "Measure"

    def _pin(self, _: Any) -> None:
        if self.case:
            self._pinned.setdefault(type(self.case), []).extend(self.variants)
            self.refresh()

    def _choice(self, case_type: type[Case], variant: Variant, kernel: Kernel | None) -> Choice:
        key = case_type, variant, kernel and kernel.tiling
        if key not in self._choices:
            is_ticked = (case_type, variant) not in self._unticked
            self._choices[key] = Choice(variant, kernel, is_ticked, self.refresh)
        return self._choices[key]


class Compiled(Section):
    def __init__(self) -> None:
        self.button = action("Check fit", self.check, tooltip="Runs Huawei's compiler, which takes seconds")
        super().__init__(
            "Compiled: whether perfkit's own NPU kernels fit the chip. Nothing runs", self.button
        )
        self._choices: dict[Kernel, Choice] = {}

    def refresh(self, _: Any = None) -> None:
        # A verdict must not outlive the controls that it was for.
        self.answer.value = self.notice.value = ""
        if self.case:
            kernels = [own for own in kernels_of(type(self.case), "npu") if own.name in TRITON_KERNELS]
            for kernel in kernels:
                if kernel not in self._choices:
                    self._choices[kernel] = Choice(Variant(kernel.name), kernel, True, self.refresh)
            self.controls.children = [self._choices[kernel] for kernel in kernels]
        self.button.disabled = not (self.case and self.ticked)

    def check(self, _: Any = None) -> None:
        if not (case := self.case):
            return
        self.button.disabled, self.button.description = True, "Compiling…"
        with self.notice.catching():
            verdicts = (repr(compile_check(case, row.read(case.op), self.chip)) for row in self.ticked)
            self.answer.value = side_by_side(*(findings.Finding(own)._repr_html_() for own in verdicts))
        self.button.disabled, self.button.description = False, "Check fit"


def action(description: str, on_click: Any, **look: Any) -> widgets.Button:
    button = widgets.Button(description=description, layout={"flex": "0 0 auto"}, **look)
    button.on_click(on_click)
    return button


def side_by_side(*parts: str) -> str:
    style = "flex: 1 1 26em; min-width: 0; max-height: 26em; overflow: auto"
    columns = "".join(f'<div style="{style}">{part}</div>' for part in parts)
    return f'<div style="display: flex; flex-wrap: wrap; gap: 1.5em">{columns}</div>'
