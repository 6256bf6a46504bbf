"""Reports: what they say, what they must not hold, and that their code runs."""

import base64
import csv
import dataclasses
import html
import io
import re
from pathlib import Path

import matplotlib.pyplot as plt
import mistune
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit import privacy
from perfkit.core.results import results_table
from perfkit.show.report import files, recorded, render, reproduce
from perfkit.show.report.parts import Table
from perfkit.show.report.privacy import Mask
from perfkit.stats.intervals import estimate

STORED = Path(__file__).parents[1] / "stored"
CASES = [pk.Polar((4**n,), (4**n,)) for n in range(1, 5)]
LABEL = "=cmd|<script>$x^$ *a* ``` [b](http://c)"
TEXTS = st.lists(
    st.sampled_from([*"=+-@ \t\n\r\"',;|`*_~$#<>&[]()!\\.1a:/", "www.", "&lt;"]), min_size=1
).map("".join)


def invented(times_us, cases=CASES, **columns):
    """A table whose truth is known. `times_us` gives each label's time as a function of the case."""
    rng, rows = np.random.default_rng(0), []
    for number, case in enumerate(cases):
        for label, time_of in times_us.items():
            samples_us = list(time_of(case) * rng.lognormal(0, 0.002, 12))
            row = {"case": repr(case), "op": case.op, "variant": label, **case.columns(), "status": "ok"}
            row |= dict(zip(("time_us", "time_lo_us", "time_hi_us"), estimate(samples_us), strict=True))
            row |= {
                "samples_us": samples_us,
                "tiling": {},
                "reason": "",
                "max_error": 1e-7,
                "run": str(number),
            }
            where = {"device": "cpu", "chip": "X", "origin": "measured", "timer": "wall", "cache": "warm"}
            rows.append(row | where | columns)
    return results_table(rows)


CROSSING = invented({"vendor": lambda case: 32, "simd": lambda case: case.elements})


@pytest.fixture
def undrawn(monkeypatch):
    """Figures take most of a report's time."""
    monkeypatch.setattr(render, "_png", lambda figure: b"")


@pytest.fixture
def written(tmp_path):
    return lambda sources, name="r.md", **options: pk.report(sources, tmp_path / name, **options).read_text()


def scripts(page):
    return [html.unescape(code) for code in re.findall(r"<pre><code>(.*?)</code>", page, re.DOTALL)]


def sheets(page):
    encoded = re.findall(r"data:text/csv;base64,([^\"]*)", page)
    return [base64.b64decode(sheet).decode("utf-8-sig") for sheet in encoded]


def test_it_opens_with_what_wins_where_and_loads_nothing(written):
    page = written(CROSSING, "r.html")
    assert re.findall("<h2>(.*?)</h2>", page) == list(render.SECTIONS.values())
    opening = re.search("<p>(.*?)</p>", page)[1]
    assert "simd is the fastest in 2 of 4 cases (those with elements of 16 or less)" in opening
    assert re.search(r"vendor is the fastest in 2 of 4.*\d\.\d\d× over simd \(95% interval", opening)
    assert "not evidence of how an NPU" in page
    assert page.count("<img") == 2
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert len(pd.read_csv(io.StringIO(sheets(page)[0]))) == len(CROSSING)
    assert not plt.get_fignums()


def test_beating_the_baseline_is_not_yet_winning(written, undrawn):
    page = written(invented({"vendor": lambda _: 9, "simd": lambda _: 3, "simt": lambda _: 3}))
    assert "is the fastest" not in page
    assert "equally fast in 4 of 4" in page
    assert "Against vendor, simt is faster in 4 of 4" in page


def test_the_baseline_comes_from_the_argument_or_the_table(written, undrawn):
    assert "Against simd, vendor" in written(CROSSING, baseline=pk.Variant("simd"))
    assert "Against simd, vendor" in written(pk.compare(CROSSING, "simd"))


TWO = {"vendor": lambda _: 2, "simd": lambda _: 1}
SHAPES = {
    "one case": (CROSSING.head(2), 2, "simd is the fastest at this case"),
    "one variant": (CROSSING.query("variant == 'simd'"), 1, "none is ranked"),
    "nothing timed": (CROSSING.assign(status="failed", time_us=np.nan, reason="boom"), 0, "8 failed"),
    "no rows": (CROSSING.head(0), 0, "Nothing was timed"),
    "two runs": (pd.concat([CROSSING, CROSSING.assign(run="b")]), 2, "4 of 8 comparisons"),
    "a row twice": (pd.concat([CROSSING.head(2)] * 2), 2, "2 of 2 rows"),
    "runs apart": (CROSSING.assign(run=CROSSING["variant"]), 1, "none is ranked"),
    "two chips": (pd.concat([CROSSING.head(1), CROSSING.head(1).assign(chip="Y")]), 2, "cpu (Y)"),
    "a grid": (invented(TWO, pk.grid(pk.Polar, abs=[(1,), (4,)], angle=[(1,), (4,)])), 2, "4 of 4"),
    "many": (invented(TWO, [pk.Polar((n % 30, 1), (n // 30,)) for n in range(300)]), 2, "300 of 300"),
    "predicted": (pk.predictions([CASES[0], pk.Indexer(kv_len=4096)]), 2, "predicted for Ascend950"),
    "a change": (pk.compare_runs(CROSSING, invented(TWO)), 1, "0 of 8 rows regressed"),
    "a store": (STORED / "results_v1.jsonl", 2, "2 rejected"),
    "a tuning": (STORED / "tuning_v1.json", 2, "as fast as the default"),
}


def test_it_says_why_there_is_no_verdict(written, undrawn):
    waited = CROSSING.assign(waits_us=CROSSING["samples_us"])
    assert "is the fastest" not in (page := written(waited))
    assert "waiting for a core" in page
    assert "absent from the new run: 2" in written(pk.compare_runs(CROSSING, CROSSING.head(6)))
    tuning = dataclasses.replace(pk.Tuning.load(STORED / "tuning_v1.json"), reason_code="noise")
    assert "inconclusive: there was too much noise" in written(tuning)


def test_a_comparison_of_cases_is_reported_and_its_code_runs(written, monkeypatch, capsys):
    cases = pk.grid(pk.Indexer, kv_len=[4096, 8192], quant=[None, "int8"])
    results = invented({"tiled": lambda case: case.kv_len / (2 if case.quant else 1)}, cases, run="one")
    page = written(pk.compare(results, by="quant"), "r.html")
    assert "Against quant=None, int8 is faster in 2 of 2, by 2.00×" in page
    assert (page.count("<img"), "could not be drawn" in page) == (1, False)
    monkeypatch.setattr(pk, "sweep", lambda *_, **__: results, False)
    exec(scripts(page)[0], {})
    assert capsys.readouterr().out.count("faster") == 2


@pytest.mark.parametrize(("source", "figures", "words"), SHAPES.values(), ids=SHAPES)
def test_any_source_gets_its_figures(written, tmp_path, source, figures, words):
    page = written(source)
    assert words in page
    assert "could not be drawn" not in page
    assert page.count("![Figure]") == figures
    assert all((tmp_path / link).is_file() for link in re.findall(r"\]\((.*?)\)", page))


@pytest.mark.parametrize(
    "folder", ["op-910b-mix-gemv", "sim-910b-gemv", "app-310b-no-kernel", "torch-910a-db"]
)
def test_real_profiles(written, shared, folder):
    page = written(shared / "profiles" / folder, "r.html")
    assert "Evidence" in page
    assert "could not be drawn" not in page
    exec(scripts(page)[0], names := {})
    assert repr(names["profile"]) == repr(pk.read_profile(shared / "profiles" / folder))


def test_a_capture_and_an_invented_profile_say_what_they_are(written, undrawn, tmp_path):
    with pk.profile("cpu") as capture:
        pk.ops.polar(**CASES[0].inputs(), variant="vendor")
    page = written([capture, pk.write_example(tmp_path / "example")], "r.html")
    assert "not from an NPU" in page
    assert "SYNTHETIC" in page
    exec(scripts(page)[0], {})


def test_a_figure_that_fails_costs_only_itself(written, monkeypatch):
    monkeypatch.setattr(pk.plot, "scaling", lambda *_: plt.figure() and 1 / 0)
    plt.close("all")
    page = written(CROSSING)
    assert "could not be drawn (ZeroDivisionError" in page
    assert "## Reproduce" in page
    assert not plt.get_fignums()


def test_labels_stay_text(written):
    results = invented({"vendor": lambda _: 2, LABEL: lambda _: 1})
    page = written(results, "r.html", title=LABEL)
    assert "could not be drawn" not in page
    assert f"'{LABEL}" in sheets(page)[0]
    for shown in (page, mistune.create_markdown(escape=False, plugins=["table"])(written(results))):
        assert not re.search('<script|<em>|href="http', shown)
        assert f"{LABEL} is the fastest" in html.unescape(shown)


@given(TEXTS)
def test_any_text_survives_markdown_and_a_spreadsheet(words):
    words = Mask().text(words)
    cells = render._csv(Table("t", pd.DataFrame({words: [words], "n": [-1]})), Mask()).decode("utf-8-sig")
    (name, _), (cell, number) = csv.reader(io.StringIO(cells))
    assert cell in (words, f"'{words}")
    assert number == "-1"
    assert not any(value.lstrip().startswith(tuple("=+-@")) for value in (name, cell))
    shown = mistune.create_markdown(escape=False, plugins=["strikethrough", "math"])(
        render._markdown_text(words)
    )
    # A reader does not see the empty comment that stops GitHub's mentions.
    assert html.unescape(re.sub(r"^<p>|</p>\n$|<!---->", "", shown)) == words.strip()


def test_nothing_private_reaches_the_page_the_sheets_or_the_figures(written, monkeypatch, tmp_path):
    monkeypatch.setattr(privacy, "_private_names", lambda: {"lab7": "<host>", "quokka": "<user>"})
    drawn, real = [], plt.Text.set_text
    monkeypatch.setattr(
        plt.Text, "set_text", lambda self, words: drawn.append(str(words)) or real(self, words)
    )
    labels = {"/home/wombat/a": lambda _: 2, "/home/quokka/a": lambda _: 1}
    results = invented(
        labels, [pk.Polar(4, 4, name="/data/quokka")], reason="on me@lab7", tiling={"p": "/Users/wombat"}
    )
    tuning = pk.Tuning.load(STORED / "tuning_v1.json")
    secret = pk.Variant("simd", tile=1, env={"TOKEN": "hunter2"})
    tuning = dataclasses.replace(tuning, best=secret, default=secret)
    tuning.save(tmp_path / "t.json")
    kernels = pk.read_profile(pk.write_example(tmp_path / "quokka")).kernels
    profile = pk.Profile(kernels.assign(capture="node42_17_20250101120000123_ascend_pt"))
    page = written([results, tuning, tmp_path / "t.json", profile], "r.html", title="By quokka@lab7")
    everything = "\n".join([re.sub('base64,[^"]*', "", page), *sheets(page), *drawn])
    assert not re.findall("quokka|wombat|lab7|hunter2|node42", everything)
    assert "~/a #2 is the fastest" in page
    assert "~/a #2" in drawn


def test_a_name_that_is_an_ordinary_word_stays(written, undrawn, monkeypatch):
    monkeypatch.setattr(privacy, "_private_names", lambda: {"/root": "~", "root": "<user>", "cpu": "<host>"})
    results = invented(
        {"vendor": lambda _: 2, "1/root(x)": lambda _: 1}, [pk.Polar(4, 4, name="square root")]
    )
    page = written(results, title="The root cause")
    for words in ("# The root cause", "1/root(x) is the fastest", "name='square root'", "device='cpu'"):
        assert words in page


def test_the_code_measures_the_same_rows_again(written, undrawn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mine = pk.register(pk.Polar, "mine", lambda abs, angle: pk.ops.polar(abs, angle, variant="vendor"))
    variants = ["vendor", pk.Variant("simd", tile=8), pk.Variant("simt", threads=4, label=LABEL), mine]
    cases = [pk.Polar(4, 4, name="it's\n"), pk.Case.from_inputs("polar", **CASES[1].inputs())]
    quick = {"effort": pk.Effort(max_rounds=7), "isolate": False, "progress": False}
    results = pk.sweep(cases, variants, "cpu", "warm", **quick)
    predicted = pk.predictions(cases[0], soc=pk.chip("Ascend950PR_9589", cube_cores=8))
    page = written(
        [results, predicted, STORED / "tuning_v1.json", pk.compare_runs(results, results)], "r.html"
    )
    assert "Variant('mine')" in html.unescape(page)
    real = pk.sweep
    monkeypatch.setattr(pk, "sweep", lambda *arguments, **options: real(*arguments, **quick | options), False)
    measuring, predicting, tuning, changing = scripts(page)
    with pytest.raises(NameError, match="Define case_1 under YOUR CODE"):
        exec(measuring, {})
    exec(measuring, names := {"case_1": cases[1]})
    same = ["case", "variant", "tiling", "status", "name", "abs", "cache"]
    assert names["results"][same].equals(results[same])
    exec(predicting, names)
    assert names["results"]["time_us"].equals(predicted["time_us"])
    for code in (tuning, changing, changing):
        exec(code, names)
    assert "regressed" in (tmp_path / "change.html").read_text()


@given(st.text(), st.sampled_from([pk.Indexer, pk.SparseAttention, pk.Pipeline]))
def test_a_case_is_read_back_from_its_text(name, kind):
    case = kind(name=name, kv_len=(4096, 8192))
    texts = [repr(case), f"Polar(abs=print({name!r}), angle=4)"]
    readable, code = recorded.cases_in(pd.DataFrame({"case": texts}))
    assert readable.build("test") == case
    assert reproduce.case_code(readable) == repr(case)
    assert code is None


@pytest.mark.parametrize("name", ["r.md", "r.html"])
def test_a_failed_write_loses_nothing(written, undrawn, tmp_path, monkeypatch, name):
    def contents():
        return {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    def full(draft, path):
        if path.name == name:
            raise OSError(28, "No space left on device")
        return draft.rename(path)

    written(CROSSING, name)
    before = contents()
    monkeypatch.setattr(files.Path, "replace", full)
    with pytest.raises(pk.ContractError, match="No space"):
        written(CROSSING.head(2), name)
    assert contents() == before


def test_writing_again_removes_only_its_own_old_files(written, undrawn, tmp_path):
    written(CROSSING)
    (mine := tmp_path / "r_files/20250101-notes.csv").write_text("keep")
    links = re.findall(r"\]\((.*?)\)", written(CROSSING.head(2)))
    assert set((tmp_path / "r_files").iterdir()) == {mine, *(tmp_path / link for link in links)}


def test_bad_input_is_named(tmp_path):
    (store := tmp_path / "run.html").write_bytes(stored := (STORED / "results_v1.jsonl").read_bytes())
    good = tmp_path / "r.md"
    for argument, sources, path, options in [
        ("sources", [], good, {}),
        ("sources", 3, good, {}),
        ("sources", tmp_path / "absent", good, {}),
        ("results", pd.DataFrame({"a": [1]}), good, {}),
        ("results", CROSSING.astype({"samples_us": str}), good, {}),
        ("path", CROSSING, tmp_path / "r.pdf", {}),
        ("path", CROSSING, None, {}),
        ("path", store, store, {}),
        ("path", CROSSING, store, {}),
        ("baseline", CROSSING, good, {"baseline": "absent"}),
        ("title", CROSSING, good, {"title": 1}),
    ]:
        with pytest.raises(pk.ContractError) as raised:
            pk.report(sources, path, **options)
        assert raised.value.argument == argument
    assert list(tmp_path.iterdir()) == [store]
    assert store.read_bytes() == stored


def test_a_change_of_device_is_not_passed_off_as_a_change_of_code(written, undrawn):
    page = written(pk.compare_runs(CROSSING, CROSSING.assign(device="npu:0")))
    assert "not made in the same place (device: cpu -&gt; npu:0)" in page
    assert "measured on npu" not in page
