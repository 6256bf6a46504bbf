"""A user's operator, with functions as variants, in figures, findings, the panel, reports and reviews."""

import base64
import functools
import html
import importlib
import json
import re
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit import findings, plot, review
from perfkit.core.case_data import CaseData
from perfkit.core.registry import CASE_TYPES
from perfkit.show.explorer import sections
from perfkit.show.report import render, reproduce
from perfkit.show.report.privacy import Mask
from perfkit.show.report.sources import parts_of

plt.switch_backend("agg")
SOC = "Ascend950PR_9589"
SOURCE = """
import torch
import perfkit as pk

calls = []

def eager(x, weight):
    return x * weight

def fused(x, weight):
    return torch.mul(x, weight)

def blocked(x, weight, rows=64):
    return torch.cat([block * weight for block in x.split(rows)])

@pk.operator(reference=eager)
def NormRope(batch, series=4, dtype=torch.float32, pad=(1, 2), mode="it's", scale=0.5):
    calls.append(batch)
    return {"x": torch.randn(batch, series, dtype=dtype), "weight": torch.randn(series, dtype=dtype)}
"""
REAL_SWEEP = pk.sweep


def sweep(cases, variants, *_, **options):
    quick = {"device": "cpu", "cache": "warm", "effort": pk.Effort(max_rounds=7), "progress": False}
    return REAL_SWEEP(cases, variants, **options | quick, isolate=False)


@pytest.fixture(autouse=True)
def quickly(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(vars(pk), "sweep", sweep)
    monkeypatch.setattr(sections, "sweep", sweep)
    monkeypatch.setattr(render, "_png", lambda figure: b"")
    yield
    plt.close("all")


@pytest.fixture
def user():
    """The user's code, as in a notebook."""
    exec(SOURCE, names := {"__name__": "__main__"})
    return SimpleNamespace(**names)


def scripts(source):
    page = pk.report(source, "report.html").read_text()
    return [html.unescape(code) for code in re.findall(r"<pre><code>(.*?)</code>", page, re.DOTALL)]


def run(script, **names):
    exec(script, names)
    return names


def measured(results):
    return results[["case", "variant", "tiling", "status"]].to_dict("records")


def test_rows_with_no_flop_count_are_named_and_never_shown_as_nan(user):
    results = sweep(pk.grid(user.NormRope, batch=[2, 4]), user.fused)
    both = pd.concat([results, sweep(pk.Polar(4, 4), "vendor")])
    for table in (results, both):
        texts = [
            plot.scaling(table, "batch", "tflops").get_title("left"),
            plot.bars(table, "case", "tflops").get_title("left"),
            plot.roofline(table, SOC).get_title("left"),
            findings.extremes(table, "case", "tflops"),
        ]
        for words in texts:
            assert "no FLOP count: NormRope" in words
            assert "was timed" not in words
    ax = plot.scaling(results, "batch")
    assert (ax.get_xlabel(), "FLOP" in ax.get_title("left")) == ("batch", False)
    page = pk.report(both, "report.html").read_text()
    sheets = [base64.b64decode(sheet).decode() for sheet in re.findall(r'csv;base64,([^"]*)', page)]
    assert not re.search(r"\bnan\b|case.json", "".join([re.sub('base64,[^"]*', "", page), *sheets]))


def test_two_operators_are_never_one_curve_and_keep_their_own_fields(user):
    @pk.operator(reference=user.eager)
    def Other(batch):
        return {"x": torch.ones(batch), "weight": torch.ones(batch)}

    results = sweep([*pk.grid(user.NormRope, batch=[2, 4]), Other(8), Other(16)], ["reference", user.fused])
    fused = results[results["variant"] == "fused"]
    assert [line.get_label() for line in plot.scaling(fused, "batch").lines] == [
        "NormRope, fused",
        "Other, fused",
    ]
    assert [label.get_text() for label in plot.bars(fused.iloc[1:], "dtype").get_yticklabels()] == [
        "torch.float32"
    ]
    assert "for Other, fused" in findings.growth(results, "batch")
    assert "Against reference, fused is" in findings.verdicts(pk.compare(results), user.fused)
    assert [script.count("Other(batch=8)") for script in scripts(results)] == [0, 1]


@pytest.mark.parametrize("is_defined", [True, False])
def test_a_report_has_curves_and_maps_and_makes_no_inputs(user, is_defined):
    variants = ["reference", user.fused]
    sweep(pk.grid(user.NormRope, batch=2, series=[2, 4, 8]), variants, store="curve.jsonl")
    sweep(
        pk.grid(user.NormRope, batch=[2, 4], dtype=[torch.float32, torch.half]), variants, store="map.jsonl"
    )
    user.calls.clear()
    if not is_defined:
        del CASE_TYPES["NormRope"]
    curve, grid = (part.figures[-1].draw() for part in parts_of(["curve.jsonl", "map.jsonl"], None, Mask()))
    assert list(curve.lines[0].get_xdata()) == [2, 4, 8]
    assert (len(grid.texts), grid.get_ylabel()) == (4, "dtype")
    assert not user.calls


@pytest.mark.parametrize("has_function_column", [True, False])
def test_a_script_stops_until_the_users_code_is_defined_and_then_measures_the_same(user, has_function_column):
    mine = pk.register(user.NormRope, "mine", user.fused)
    variants = [pk.Variant("reference"), pk.Variant(user.fused), pk.Variant(user.blocked, rows=16), mine]
    results = sweep(user.NormRope(4, dtype=torch.bfloat16, name="a\n'b"), variants)
    if not has_function_column:
        results = results.drop(columns="function")
    (script,) = scripts(results)
    assert "Variant(blocked, rows=16)" in script
    with pytest.raises(NameError, match="Define NormRope, fused, blocked under YOUR CODE"):
        run(script)
    assert measured(run(script, **vars(user))["results"]) == measured(results)


def test_a_script_imports_from_a_real_module(tmp_path, monkeypatch):
    (tmp_path / "show_kernels.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("show_kernels")
    results = sweep(module.NormRope(4), module.fused)
    del sys.modules["show_kernels"], CASE_TYPES["NormRope"]
    (script,) = scripts(results)
    assert measured(run(script)["results"]) == measured(results)
    del sys.modules["show_kernels"]


def test_a_function_that_its_name_does_not_identify_gets_a_new_name(user):
    variants = [
        pk.Variant(lambda x, weight: x * weight),
        pk.Variant(user.fused),
        pk.Variant(functools.partial(user.fused), label="wrapped"),
        pk.Variant(functools.partial(user.blocked, rows=2)),
    ]
    results = sweep(user.NormRope(4), variants)
    (script,) = scripts(results)
    with pytest.raises(NameError, match="function_1"):
        run(script, **vars(user))
    functions = {f"function_{number}": variant.function for number, variant in enumerate(variants, 1)}
    again = run(script, NormRope=user.NormRope, **functions)
    assert again["variants"] == variants


def test_a_script_never_falls_back_on_another_variant(user):
    results = sweep(user.NormRope(4), user.fused).assign(definition="fused(env=<0123abcd>)")
    with pytest.raises(NameError, match="Define env_1 under YOUR CODE"):
        run(*scripts(results), **vars(user))


@pytest.mark.parametrize(
    "changes",
    [
        {"type": "mkdir", "module": "os", "fields": {"path": "ran"}},
        {"type": "open", "module": "__main__", "fields": {"file": "ran", "mode": "w"}},
        {"module": "json; open('ran', 'w'); from json"},
        {"fields": {"batch=open('ran', 'w'), series": 1}},
        {"fields": {"batch": {"text": "open('ran', 'w')"}}},
    ],
)
def test_a_script_takes_only_literals_from_a_file(user, tmp_path, changes):
    results = sweep(user.NormRope(4), "reference")
    results["case_json"] = json.dumps(json.loads(results["case_json"][0]) | changes)
    for script in scripts(results):
        with pytest.raises((NameError, TypeError)):
            run(script, open=open)
    assert not (tmp_path / "ran").exists()


@given(
    st.recursive(
        st.none() | st.integers() | st.text() | st.floats(-1e9, 1e9) | st.just(torch.int8),
        lambda values: st.lists(values, max_size=3).map(tuple),
    )
)
def test_a_fields_value_is_written_exactly(value):
    code = reproduce.case_code(CaseData("Mine", "__main__", {"size": value}))
    assert eval(code, {"Mine": dict, "torch": torch}) == {"size": value}


def test_a_tunings_script_runs_the_function(user):
    options = {
        "space": {"rows": [1, 64]},
        "budget_s": 0.3,
        "cache": "warm",
        "isolate": False,
        "progress": False,
    }
    tuning = pk.tune(user.NormRope(64), user.blocked, "cpu", **options)
    tuning.save("tuning.json")
    for source in (tuning, "tuning.json"):
        (script,) = scripts(source)
        assert review.finding(source).startswith("pk.Variant(blocked")
        with pytest.raises(NameError, match="NormRope, blocked"):
            run(script)
        assert run(script, **vars(user))["variants"] == list(dict.fromkeys([tuning.default, tuning.best]))


def test_a_review_makes_no_inputs_to_choose_cases_and_its_script_runs_the_functions(user):
    cases = pk.grid(user.NormRope, batch=[2, 4, 10**12])
    variants = review.rivals(user.fused, {"name": user.blocked, "rows": 2})
    tried = review.affordable(cases, 2**20, 2)
    assert (tried, user.calls) == (cases[:2], [])
    comparison = pk.compare(sweep(tried, variants, store="run.jsonl"))
    predicted = review.predicted(tried, variants, SOC)
    answer = review.answer(comparison, review.compiled(tried, variants, SOC), predicted, SOC)
    assert "fused launches no Triton kernel" in answer
    assert not re.search(r"\bnan\b", answer)
    for reviewed in ((tried, variants), review.stored_runs("run.jsonl", "run.jsonl")[1:]):
        names = run(review.settling_run(*reviewed).source.partition("results =")[0], **vars(user))
        assert (names["cases"], names["variants"]) == (tried, variants)
    del CASE_TYPES["NormRope"]
    with pytest.warns(match="NormRope cannot be rebuilt"):
        review.stored_runs("run.jsonl", "run.jsonl")


def test_the_panel_edits_keyword_arguments_and_allocates_only_to_measure(user):
    panel = pk.explore(user.NormRope(4), [user.fused, user.blocked], "cpu")
    fields = panel.fields.children[0].controls
    assert [list(row.form.controls) for row in panel.measured.controls.children] == [[], [], ["rows"]]
    assert "no vendor plan or prediction" in panel.predicted.answer.value
    assert [list(row.form.controls) for row in panel.compiled.controls.children] == [[], ["rows"]]
    for name, typed in {"batch": "1000000000000", "dtype": "bfloat16", "scale": "0.25"}.items():
        fields[name].value = typed
    assert panel.case == user.NormRope(10**12, dtype=torch.bfloat16, scale=0.25)
    fields["batch"].value = "8"
    panel.measured.controls.children[-1].form.controls["rows"].value = "2"
    assert not user.calls
    panel.measured.button.click()
    assert list(panel.results["variant"] + " " + panel.results["status"]) == [
        "fused ok",
        "blocked(rows=2) ok",
    ]
    assert not re.search(r"\bnan\b|case_json", panel.measured.answer.value)


def test_the_menu_has_a_subclass_and_keeps_values_that_text_cannot_hold():
    @dataclass(frozen=True)
    class Apply(pk.Case):
        size: int
        functions: tuple = (torch.relu,)

        def make_inputs(self, generator):
            return {"x": torch.randn(self.size, generator=generator)}

        def reference(self, x):
            return self.functions[0](x)

    panel = pk.explore(device="cpu")
    panel.operator.value = Apply
    panel.fields.children[0].controls["size"].value = "8"
    panel.measured.button.click()
    assert (panel.case, list(panel.results["status"])) == (Apply(8), ["ok"])
    assert not panel.measured.controls.children[0].form.controls
    assert "case_1: the case" in pk.report(panel.results, "report.md").read_text()
