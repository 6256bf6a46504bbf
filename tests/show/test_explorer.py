import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.ascend.tools.compile_check import CompileCheck
from perfkit.core.registry import built_in_case_types
from perfkit.show.explorer import sections
from perfkit.show.explorer.form import case_form, read_case

CASE = pk.Polar((64, 8), (8,))
ODD = r"<img src=x>$\oops$"


def explore(case=CASE, variants=None, **options):
    return pk.explore(case, variants, "cpu", cache="warm", effort=pk.Effort(max_rounds=8), **options)


def fields(panel):
    return panel.fields.children[0].controls


def tiling(section, place=-1):
    row = section.controls.children[place]
    return getattr(row, "form", row).controls


def test_every_operator_opens_on_a_valid_case():
    panel = pk.explore(device="cpu")
    assert panel.case == pk.Polar((256, 1024), (256, 1024))
    for case_type in built_in_case_types():
        panel.operator.value = case_type
        assert type(panel.case) is case_type
        assert "reference" in [variant.name for variant in panel.variants]
        assert panel.prediction.plan.case == panel.case


def test_the_prediction_follows_shape_chip_build_and_what_ifs():
    panel = explore()
    fields(panel)["abs"].value = "4096x8"
    panel.chip.value = pk.chip("Ascend950DT_9582")
    panel.predicted.build.controls["build"].value = "simd"
    tiling(panel.predicted)["tile"].value = "128"
    variant = pk.Variant("vendor", build="simd", tile=128)
    expected = pk.predict(pk.Polar((4096, 8), (8,)), variant, "Ascend950DT_9582")
    assert expected._repr_html_() in panel.predicted.answer.value
    assert expected.plan._repr_html_() in panel.predicted.answer.value
    assert not any(variant.tiling for variant in panel.variants)
    panel.chip.value = pk.chip("Ascend910B4")
    assert panel.prediction.plan.build == "composite"


def test_an_error_shows_at_its_controls_and_loses_nothing():
    panel = explore(pk.Indexer(kv_len=4096))
    assert fields(panel)["quant"].label == "None"
    assert ("int8", "int8") in fields(panel)["quant"].options
    tiling(panel.predicted)["key_tile"].value = "17"
    assert "invalid key_tile (17)" in panel.predicted.notice.value
    assert not panel.predicted.answer.value
    assert not panel.measured.button.disabled

    fields(panel)["kv_len"].value = "8,192"
    assert "Indexer: invalid kv_len" in panel.notice.value
    assert "perfkit-invalid" in fields(panel)["kv_len"]._dom_classes
    assert panel.case is None
    assert panel.measured.button.disabled

    fields(panel)["kv_len"].value = "8192"
    panel.operator.value = pk.Polar
    panel.operator.value = pk.Indexer
    assert (panel.case, panel.notice.value) == (pk.Indexer(kv_len=8192), "")
    assert tiling(panel.predicted)["key_tile"].value == "17"

    tiling(panel.measured)["key_tile"].value = "0"
    assert "invalid key_tile (0)" in panel.measured.notice.value
    assert panel.measured.button.disabled


def test_the_chips_contract_applies():
    panel = explore(pk.Indexer(kv_len=4096, quant="fp8"))
    assert panel.case
    panel.chip.value = pk.chip("Ascend910B4")
    assert panel.case is None
    assert "quant_lightning_indexer: invalid" in panel.notice.value


def test_a_registered_variant_is_measured_and_pinned():
    @dataclass(frozen=True)
    class Tiling:
        size: int = pk.knob(range(1, 2**70), 4)
        scale: float = 1.0

    pk.register(pk.Polar, ODD, lambda abs, angle, tiling: torch.polar(abs * tiling.scale, angle), Tiling)
    panel = explore(variants=["vendor", ODD])
    assert panel.results.empty
    controls = tiling(panel.measured)
    controls["size"].value = "9"
    panel.measured.button.click()
    panel.measured.pin.click()
    controls["scale"].value = "2.5"
    panel.measured.button.click()
    results = panel.results
    assert list(results["status"]) == ["ok", "ok", "ok", "wrong", "ok"]
    assert results["tiling"][3] == {"size": 9, "scale": 2.5}
    assert set(results["origin"] + results["device"]) == {"measuredcpu"}
    assert pk.compare(results)["speedup"].notna().sum() == 4
    assert "&lt;img" in panel.measured.answer.value
    assert "<img" not in panel.measured.answer.value


def test_an_interrupted_measurement_keeps_the_rows(monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    panel = explore(variants="vendor")
    panel.measured.button.click()
    monkeypatch.setattr(sections, "sweep", interrupted)
    panel.measured.button.click()
    assert "KeyboardInterrupt" in panel.measured.notice.value
    assert (len(panel.results), panel.measured.button.disabled) == (1, False)


def test_a_huge_case_is_neither_planned_nor_allocated():
    panel = explore(pk.Indexer(batch=2**22, kv_len=2**16), "tiled")
    assert "pk.predict" in panel.predicted.notice.value
    panel.measured.button.click()
    assert list(panel.results["status"]) == ["skipped"]
    assert "GB of memory" in panel.measured.answer.value


def test_the_compiler_runs_only_when_asked_and_its_verdict_expires(monkeypatch):
    asked = []

    def check(case, variant, chip):
        asked.append((case, variant))
        return CompileCheck(variant.label, chip.name, "UB overflows")

    monkeypatch.setattr(sections, "compile_check", check)
    panel = explore()
    panel.compiled.controls.children[0].tick.value = False
    tiling(panel.compiled)["cores"].value = "8"
    panel.compiled.button.click()
    assert asked == [(CASE, pk.Variant("simt", cores=8))]
    assert "UB overflows" in panel.compiled.answer.value
    fields(panel)["angle"].value = "1"
    assert not panel.compiled.answer.value


def test_a_users_own_tensors_are_kept_until_a_field_changes():
    case = pk.Case.from_inputs("polar", abs=torch.ones(3, 2), angle=torch.ones(()))
    panel = explore(case)
    assert panel.case is case
    fields(panel)["angle"].value = "2"
    assert panel.case == pk.Polar((3, 2), (2,))


def test_typed_text_is_never_run(tmp_path):
    panel = explore()
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for control in (
        tiling(panel.predicted)["cores"],
        tiling(panel.measured)["threads"],
        fields(panel)["abs"],
    ):
        control.value = code
    assert "invalid abs" in panel.notice.value
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def shared_panel():
    return explore(pk.Indexer(kv_len=4096))


@given(st.sampled_from(["batch", "kv_len", "topk"]), st.text("0129<b>(),x-. ") | st.integers().map(str))
def test_any_text_gives_a_case_or_a_contract_error(shared_panel, name, typed):
    control = fields(shared_panel)[name]
    before, control.value = control.value, typed
    notices = shared_panel.notice.value + shared_panel.predicted.notice.value
    assert (shared_panel.prediction is None) == (": invalid " in notices or " is not available: " in notices)
    assert "<b" not in notices
    control.value = before


@given(
    st.lists(st.integers(0, 10**6), min_size=1, max_size=5), st.sampled_from([None, "int8"]), st.booleans()
)
def test_a_form_gives_back_its_case(lengths, quant, causal):
    case = pk.SparseAttention(kv_len=tuple(lengths), quant=quant, causal=causal, name=ODD)
    form = case_form(type(case), case)
    assert read_case(type(case), form) == case
    # Now each text is parsed, as if it had been typed.
    form.filled.clear()
    assert read_case(type(case), form) == case


@pytest.mark.parametrize("argument", ["case", "variants", "device", "soc", "cache", "effort"])
def test_a_bad_argument_is_named(argument):
    with pytest.raises(pk.ContractError, match="nonsense") as caught:
        pk.explore(**{"device": "cpu", argument: "nonsense"})
    assert argument.startswith(caught.value.argument)


def test_measuring_needs_no_notebook_package():
    code = """
import sys
sys.modules.update(ipywidgets=None, IPython=None)
import perfkit as pk
pk.load_ipython_extension
print(*pk.sweep(pk.Polar(4, 4), "vendor", "cpu", "warm", isolate=False, progress=False)["status"])
pk.explore()
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ended.stdout == "ok\n"
    assert "pk.explore needs ipywidgets" in ended.stderr
