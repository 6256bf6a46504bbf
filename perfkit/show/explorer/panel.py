"""The panel: a case and a chip at the top, and the three sections below them."""

from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets
import pandas as pd
from IPython import get_ipython
from IPython.display import display

from perfkit.ascend.model.predict import Prediction
from perfkit.chips import Chip, known_chips
from perfkit.core import registry
from perfkit.core.case import Case
from perfkit.core.registry import is_users
from perfkit.core.variant import Variant
from perfkit.devices import Device
from perfkit.show.explorer.controls import Menu, Notice
from perfkit.show.explorer.form import Form, case_form, read_case
from perfkit.show.explorer.sections import Compiled, Measured, Predicted
from perfkit.workers.settings import Effort

_STYLE = """
.perfkit-section { border-top: 1px solid #8888; margin-top: 0.6em; padding-top: 0.3em }
.perfkit-section .jp-RenderedHTMLCommon * { line-height: 1.35 }
.perfkit-section .jp-RenderedHTMLCommon :is(td, th) { padding: 0.25em 0.5em }
.perfkit-presses { max-height: 32em; overflow: auto; margin-top: 0.6em }
.perfkit-presses table { margin-bottom: 0.6em !important }
.perfkit-presses td:first-child { overflow-wrap: anywhere; min-width: 10em }
.perfkit-invalid :is(input, select) { box-shadow: inset 0 0 0 2px #D55E00 }
"""


class Explorer(widgets.VBox):
    """What `pk.explore` returns. `case` and `prediction` are None while their controls show an error."""

    def __init__(
        self,
        case: Case,
        variants: Sequence[Variant] | None,
        device: Device,
        chip: Chip,
        cache: str,
        effort: Effort,
    ) -> None:
        super().__init__()
        chips = [(known.label, known) for known in dict.fromkeys([*known_chips(), chip])]
        look = {"style": {"description_width": "7.5em"}}
        self.operator = Menu(self._refresh, description="operator", **look)
        self.operator.offer(_operators(type(case)), type(case))
        self.chip = widgets.Dropdown(description="chip", options=chips, value=chip, **look)
        self.fields = widgets.VBox()
        self.notice = Notice()
        self.predicted = Predicted()
        self.compiled = Compiled(case, variants)
        self.measured = Measured(case, variants, device, cache, effort)
        self._first = case
        self._forms: dict[type[Case], Form] = {}
        self._registered = list(registry.KERNELS), registry.case_types()
        style = widgets.HTML(f"<style>{_STYLE} .static-{self.model_id} {{ display: none }}</style>")
        top = widgets.HBox([self.operator, self.chip, style])
        self.children = [top, self.fields, self.notice, self.predicted, self.measured, self.compiled]
        self.chip.observe(self._refresh, "value")
        self._refresh()
        if shell := get_ipython():
            shell.events.register("post_run_cell", self._follow_registry)

    @property
    def results(self) -> pd.DataFrame:
        """Every row that was measured so far, as a results table. The column `press` counts from 1."""
        return self.measured.results.copy()

    @property
    def variants(self) -> list[Variant]:
        return list(self.measured.variants)

    @property
    def prediction(self) -> Prediction | None:
        return self.predicted.prediction

    def _refresh(self, _: Any = None) -> None:
        case_type = self.operator.value
        first = self._first
        if case_type not in self._forms:
            self._forms[case_type] = case_form(case_type, first if case_type is type(first) else None)
            self._forms[case_type].watch(self._refresh)
        form = self._forms[case_type]
        sections = (self.predicted, self.measured, self.compiled)
        if form not in self.fields.children:
            self.fields.children = [form]
            for section in sections:
                section.controls.children = []
        self.case: Case | None = None
        with self.notice.catching():
            self.case = read_case(case_type, form, self._checked)
        for section in sections:
            section.case = self.case
            section.case_form = form
            section.chip = self.chip.value
            section.refresh()

    def _checked(self, case: Case) -> Case:
        # A case made from the user's tensors keeps them until a field changes.
        if type(case) is type(self._first) and case.fields() == self._first.fields():
            case = self._first
        # The outline of a user's operator would allocate its inputs. Measuring checks those.
        if not is_users(type(case)):
            case.check_inputs(case.outline(), self.chip.value.family, contents=False)
        return case

    def _follow_registry(self, _: Any = None) -> None:
        """Show the kernels and operators that a cell has just defined."""
        registered = list(registry.KERNELS), registry.case_types()
        if registered != self._registered:
            self._registered = registered
            self.operator.offer(_operators(type(self._first), self.operator.value), self.operator.value)
            self._refresh()

    def _ipython_display_(self) -> None:
        """Show the panel, and a static copy for an exported page. A live panel hides the copy."""
        display(self._repr_mimebundle_() | {"text/plain": "pk.explore()"}, raw=True)
        answers = self.notice.value + self.predicted.answer.value + self.measured.answer.value
        remark = "The panel's controls need a running notebook. This is what it opens on."
        static = f'<div class="static-{self.model_id}"><p><i>{remark}</i></p>{answers}</div>'
        display({"text/html": static}, raw=True)


def _operators(*in_use: type[Case]) -> dict[str, type[Case]]:
    return registry.case_types() | {case_type.__name__: case_type for case_type in in_use}
