import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import perfkit as pk
from perfkit.ascend.tools import toolchain
from perfkit.ascend.tools.compile_check import CompileCheck
from perfkit.ascend.tools.compiler import compile_launch
from perfkit.core.registry import built_in_case_types
from perfkit.show.explorer import sections
from perfkit.show.explorer.form import case_form, first_case, read_case

CASE = pk.Polar((64, 8), (8,))
ODD = r"<img src=x>$\oops$"


def explore(case=CASE, variants=None, **options):
    return pk.explore(case, variants, "cpu", cache="warm", effort=pk.Effort(max_rounds=8), **options)


def fields(panel):
    return panel.fields.children[0].controls


def tiling(section, place=-1):
    row = section.controls.children[place]
    return getattr(row, "form", row).controls


def outlined(controls):
    return {name for name, control in controls.items() if "perfkit-invalid" in control._dom_classes}


def row_of(panel, label):
    """Return the last row with this label, which is the pinned one if there is one."""
    return [row for row in panel.measured.controls.children if row.variant.label == label][-1]


def labels(panel):
    return [variant.label for variant in panel.variants]


def verdicts(panel):
    """Return the verdict of each variant in the newest table."""
    newest = panel.measured.answer.value.partition("<hr>")[0]
    return dict(re.findall("<tr><td>(.*?)</td><td>(.*?)</td>", newest))


@pytest.fixture
def in_process(monkeypatch):
    """Starting a worker takes most of the time of a short sweep."""
    monkeypatch.setattr(sections, "sweep", partial(pk.sweep, isolate=False))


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
    assert "Indexer: invalid quant" in panel.notice.value
    assert "quant_lightning_indexer" in panel.notice.value
    assert outlined(fields(panel)) == {"quant"}


@pytest.mark.parametrize("case_type", built_in_case_types())
@pytest.mark.parametrize("soc", ["Ascend910B4", "Ascend950PR_9589"])
def test_an_error_names_and_outlines_whichever_field_was_changed(case_type, soc, monkeypatch):
    monkeypatch.setattr(sections.Predicted, "refresh", lambda *_: None)
    panel = explore(first_case(case_type), soc=soc)
    refused = set()
    for name, control in fields(panel).items():
        before = control.value
        menu = [value for _, value in getattr(control, "options", ())]
        for value in menu or ["48", "100", "3000", "9001", "-1", "(3, 5)", "1x1x1x1x1x1x1x1x1", "a"]:
            control.value = value
            if panel.case is None:
                refused.add(name)
                assert f"invalid {name} (" in panel.notice.value
                assert name in outlined(fields(panel))
            control.value = before
            if "batch" in fields(panel):
                fields(panel)["batch"].value = "1"
            assert not outlined(fields(panel))
    assert refused >= fields(panel).keys() & {"abs", "angle", "heads", "topk", "page_size", "layout_kv"}


def test_of_two_bad_fields_each_is_named_in_turn():
    panel = explore(pk.Indexer(kv_len=4096))
    for name, typed in {"topk": "3000", "heads": "48", "q_len": "2"}.items():
        fields(panel)[name].value = typed
    assert outlined(fields(panel)) == {"topk"}
    fields(panel)["topk"].value = "1024"
    assert outlined(fields(panel)) == {"heads"}
    assert "invalid heads (48)" in panel.notice.value


def test_errors_in_a_users_code_point_at_the_field(in_process):
    @pk.operator(reference=lambda x: x + 1, flops=lambda size, groups: size // groups)
    def Grouped(size: int, groups: int = 2):
        return {"x": torch.ones(size).view(groups, -1)}

    @dataclass
    class Tiling:
        rows: int = 1
        parts: int = 1

        def __post_init__(self):
            if self.rows > 8:
                raise ValueError("too many rows")

    pk.register(Grouped, "split", lambda x, tiling: x.view(tiling.parts, -1).view_as(x) + 1, Tiling)
    panel = explore(Grouped(8))
    fields(panel)["groups"].value = "0"
    assert "invalid groups (0): ZeroDivisionError" in panel.notice.value
    fields(panel)["groups"].value = "3"
    panel.measured.button.click()
    assert outlined(fields(panel)) == {"groups"}
    assert "Check groups" in panel.measured.notice.value

    fields(panel)["groups"].value = "4"
    controls = tiling(panel.measured)
    controls["rows"].value = "9"
    assert "invalid rows (9)" in panel.measured.notice.value
    assert "too many rows" in panel.measured.notice.value
    controls["rows"].value = ""
    controls["parts"].value = "3"
    panel.measured.button.click()
    assert (outlined(fields(panel)), outlined(controls)) == (set(), {"parts"})
    assert verdicts(panel) == {"reference": "baseline", "split(parts=3)": "none"}


def test_the_batch_follows_a_list_of_lengths():
    panel = explore(pk.Indexer(batch=8, kv_len=4096))
    box = fields(panel)["kv_len"]
    for typed, batch in {"(4096, 8192,1024)": 3, "(4096,8192,512, 64)": 4, str((4096,) * 12): 12}.items():
        box.value = typed
        assert (panel.case.batch, fields(panel)["batch"].value) == (batch, str(batch))
    assert float(box.layout.width.removesuffix("em")) > len(box.value) / 2
    box.value = "(4,096, 512)"
    assert "thousands mark" in panel.notice.value


def test_a_pipeline_is_predicted():
    case = pk.Pipeline(kv_len=4096)
    assert pk.predict(case)._repr_html_() in explore(case).predicted.answer.value


def test_a_typed_tiling_is_compared_with_the_baseline(in_process):
    panel = explore(variants="simd")
    tile = row_of(panel, "simd").form.controls["tile"]
    tile.value = "256"
    assert labels(panel) == ["simd", "simd(tile=256)"]
    row_of(panel, "vendor").tick.value = True
    assert labels(panel) == ["vendor", "simd(tile=256)"]
    panel.measured.button.click()
    panel.measured.baseline.label = "simd(tile=256)"
    tile.value = "512"
    panel.measured.button.click()
    shown = verdicts(panel)
    assert list(shown) == ["simd(tile=256)", "vendor", "simd(tile=512)"]
    assert [label for label in shown if shown[label] == "baseline"] == ["simd(tile=256)"]

    assert list(panel.results["press"]) == [1, 1, 2, 2, 2]
    figure = Figure()
    bars = pk.plot.bars(panel.results, "variant", ax=figure.subplots()).patches
    assert sorted(bar.get_width() for bar in bars) == sorted(panel.results["time_us"][2:])


def test_a_pinned_tiling_becomes_the_baseline_until_it_is_removed():
    panel = explore(variants=["vendor", "simd"])
    simd = row_of(panel, "simd")
    simd.button.click()
    simd.form.controls["tile"].value = "256"
    assert labels(panel) == ["simd", "vendor", "simd(tile=256)"]
    remove = row_of(panel, "simd").button
    remove.click()
    remove.click()
    assert labels(panel) == ["vendor", "simd(tile=256)"]
    assert row_of(panel, "simd") is simd


def test_a_kernel_with_a_builder_is_built_for_the_typed_tiling(in_process, monkeypatch, tmp_path):
    def builder(tiling, folder):
        if tiling["unroll"] > 4:
            raise RuntimeError("out of registers")
        (folder / "unroll").write_text(str(tiling["unroll"]))

    def unrolled(abs, angle, built, unroll=1):
        assert (built / "unroll").read_text() == str(unroll)
        return torch.polar(abs, angle)

    monkeypatch.setenv("PERFKIT_BUILD_DIR", str(tmp_path))
    pk.register(pk.Polar, "unrolled", unrolled, builder=builder)
    panel = explore(variants="unrolled")
    assert list(tiling(panel.measured)) == ["unroll"]
    for typed in "28":
        tiling(panel.measured)["unroll"].value = typed
        panel.measured.button.click()
    assert list(panel.results["reason_code"]) == ["", "", "", "build_failed"]
    older = pk.compare(panel.results).set_index("variant").loc["unrolled(unroll=2)"]
    assert older["baseline"] == "unrolled" and older["pairs"] > 0
    assert "out of registers" in panel.measured.answer.value
    assert outlined(tiling(panel.measured)) == {"unroll"}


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
    row_of(panel, ODD).button.click()
    controls["scale"].value = "2.5"
    panel.measured.button.click()
    results = panel.results
    assert list(results["status"]) == ["ok", "ok", "ok", "ok", "wrong"]
    assert results["tiling"][4] == {"size": 9, "scale": 2.5}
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
    assert "Stopped." in panel.measured.notice.value
    assert (len(panel.results), panel.measured.button.disabled) == (1, False)


def test_a_huge_case_is_neither_planned_nor_allocated(monkeypatch):
    panel = explore(pk.Indexer(batch=2**22, kv_len=2**16), "tiled")
    assert "pk.predict" in panel.predicted.notice.value
    panel.measured.button.click()
    assert list(panel.results["status"]) == ["skipped"]
    assert verdicts(panel) == {"tiled": "none"}
    fields(panel)["batch"].value = "4194305"
    monkeypatch.setattr(sections, "sweep", partial(pk.sweep, isolate=False))
    panel.measured.button.click()
    for words in ("GB of memory", "Make the case smaller"):
        assert panel.measured.answer.value.count(words) == 2


def test_a_missing_compiler_gives_a_command_for_this_python(monkeypatch):
    def check(*_):
        return compile_launch("{}", 1)

    monkeypatch.setattr(toolchain, "is_installed", lambda: False)
    monkeypatch.setattr(sections, "compile_check", check)
    panel = explore()
    panel.compiled.button.click()
    assert f"`{shlex.quote(sys.executable)} -m perfkit toolchain install`" in panel.compiled.notice.value


def test_the_compiler_runs_only_when_asked_and_its_verdict_expires(monkeypatch):
    asked = []

    def check(case, variant, chip):
        asked.append((case, variant))
        return CompileCheck(variant.label, chip.name, "UB overflows")

    monkeypatch.setattr(sections, "compile_check", check)
    panel = explore()
    panel.compiled.controls.children[0].tick.value = False
    tiling(panel.compiled)["cores"].value = "0"
    assert (outlined(tiling(panel.compiled)), panel.compiled.button.disabled) == ({"cores"}, True)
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
    fields(shared_panel)["batch"].value = "1"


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
