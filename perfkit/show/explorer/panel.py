"""The panel: a case and a chip at the top, and the sections that follow them."""

from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets
import pandas as pd
from IPython.display import display

from perfkit.ascend.model.predict import Prediction
from perfkit.chips import Chip, known_chips
from perfkit.core import registry
from perfkit.core.case import Case
from perfkit.core.variant import Variant
from perfkit.devices import Device
from perfkit.show.explorer.form import Form, Notice, case_form, read_case
from perfkit.show.explorer.sections import Compiled, Measured, Predicted
from perfkit.workers.settings import Effort

_STYLE = """
.perfkit-section { border-top: 1px solid #8888; margin-top: 0.6em; padding-top: 0.3em }
.perfkit-section .jp-RenderedHTMLCommon * { line-height: 1.35 }
.perfkit-section .jp-RenderedHTMLCommon :is(td, th) { padding: 0.25em 0.5em }
.perfkit-blamed :is(input, select) { box-shadow: inset 0 0 0 2px #D55E00 }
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
        case_types = dict.fromkeys([*registry.case_types().values(), type(case)])
        operators = [(own.__name__, own) for own in case_types]
        chips = [(own.label, own) for own in dict.fromkeys([*known_chips(), chip])]
        look = {"style": {"description_width": "7.5em"}}
        self.operator = widgets.Dropdown(description="operator", options=operators, value=type(case), **look)
        self.chip = widgets.Dropdown(description="chip", options=chips, value=chip, **look)
        self.fields, self.notice = widgets.VBox(), Notice()
        self.predicted, self.compiled = Predicted(), Compiled()
        self.measured = Measured(case, variants, device, cache, effort)
        self._first, self._forms = case, dict[type[Case], Form]()
        style = widgets.HTML(f"<style>{_STYLE} .still-{self.model_id} {{ display: none }}</style>")
        top = widgets.HBox([self.operator, self.chip, style])
        self.children = [top, self.fields, self.notice, self.predicted, self.measured, self.compiled]
        for menu in (self.operator, self.chip):
            menu.observe(self._refresh, "value")
        self._refresh()

    @property
    def results(self) -> pd.DataFrame:
        """Every row measured so far, as `pk.sweep` gives them."""
        return self.measured.results.copy()

    @property
    def variants(self) -> list[Variant]:
        return list(self.measured.variants)

    @property
    def prediction(self) -> Prediction | None:
        return self.predicted.prediction

    def _refresh(self, _: Any = None) -> None:
        case_type, chip, first = self.operator.value, self.chip.value, self._first
        if case_type not in self._forms:
            self._forms[case_type] = case_form(case_type, first if case_type is type(first) else None)
            self._forms[case_type].watch(self._refresh)
        form, sections = self._forms[case_type], (self.predicted, self.measured, self.compiled)
        if form not in self.fields.children:
            self.fields.children = [form]
            for section in sections:
                section.controls.children = []
        self.case: Case | None = None
        with self.notice.catching(), form.blaming():
            case = read_case(case_type, form)
            # A case made from the user's tensors keeps them for as long as its fields are left alone.
            case = first if (case_type, case.fields()) == (type(first), first.fields()) else case
            case.check_inputs(case.outline(), chip.family, contents=False)
            self.case = case
        for section in sections:
            section.case, section.chip = self.case, chip
            section.refresh()

    def _ipython_display_(self) -> None:
        """The panel, then a still of it for an exported page. A panel that is drawn hides its still."""
        display(self._repr_mimebundle_() | {"text/plain": "pk.explore()"}, raw=True)
        answers = self.notice.value + self.predicted.answer.value + self.measured.answer.value
        remark = "The panel's controls need a running notebook. This is what it opens on."
        still = f'<div class="still-{self.model_id}"><p><i>{remark}</i></p>{answers}</div>'
        display({"text/html": still}, raw=True)
