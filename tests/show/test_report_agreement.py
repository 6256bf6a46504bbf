"""A report's headline, table and script come from one comparison, and the script measures its rows."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import perfkit as pk
from perfkit.core.registry import KERNELS
from perfkit.show.report import render
from perfkit.show.report.parts import Code
from perfkit.show.report.privacy import Mask
from perfkit.show.report.sources import parts_of
from tests.show.test_report import CASES, CROSSING, STORED, invented

IN_PROCESS = partial(pk.sweep, isolate=False, progress=False)
sweep = partial(IN_PROCESS, device="cpu", cache="warm", effort=pk.Effort(max_rounds=1))
OPERATOR = """
import torch
import perfkit as pk

FACTOR = {factor}

def plain(x):
    return x * FACTOR

def mine(x, rows=1):
    return {kernel}

@pk.operator(reference=plain)
def Scale(size):
    return {{"x": torch.randn(size)}}
"""


@pytest.fixture(autouse=True, scope="module")
def without_workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(pk), "sweep", IN_PROCESS)
        yield


def parts(source, baseline=None):
    return parts_of([source], baseline, Mask())


def script(part):
    return next(block.source for block in part.code if isinstance(block, Code))


def run(part, **names):
    exec(script(part), names)
    return names["results"]


def defined(factor=2, kernel="FACTOR * x"):
    exec(OPERATOR.format(factor=factor, kernel=kernel), names := {"__name__": "__main__"})
    return names


def measured(table):
    """Each run's rows, with all that decides what they measure and what they are compared with."""
    columns = ["case", "variant", "definition", "tiling", "status", "settings_json", "cache", "timer"]
    compared = table.reindex(columns=["baseline", "min_effect", "baseline_row"])
    is_judged = table.reindex(columns=["speedup"])["speedup"].notna()
    cells = table[[*columns, "tolerance"]].join(compared.astype(object).where(is_judged))
    texts = cells.map(str).agg(" ".join, axis="columns")
    return sorted(sorted(rows) for _, rows in texts.groupby(table["run"]))


def some(values, most):
    return st.lists(st.sampled_from(values), min_size=1, max_size=most, unique=True)


SWEEPS = st.fixed_dictionaries(
    {
        "cases": some(pk.grid(pk.Polar, abs=[(1,), (4,)], angle=[(1,), (4,)]), 3),
        "variants": st.builds(
            lambda tile, label, others: [*others, pk.Variant("simd", tile=tile, label=label), "vendor"],
            st.sampled_from([0, 8, 64]),
            st.sampled_from([None, "tuned", "优化\u3000后\xa0'\n"]),
            st.sampled_from([[], ["reference"]]),
        ),
        "interleave": st.sampled_from([False, True, "abs"]),
        "effort": st.sampled_from([pk.Effort(max_rounds=1), pk.Effort(np.inf, max_rounds=2)]),
        "seed": st.integers(0, 2),
        "soc": st.sampled_from([None, "950"]),
        "tolerance": st.sampled_from([None, 1e-3]),
    }
)


@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.lists(SWEEPS, min_size=1, max_size=2), st.booleans(), st.randoms(use_true_random=False), st.data())
def test_the_script_measures_and_compares_the_reported_rows(
    tmp_path_factory, sweeps, is_stored, random, data
):
    store = tmp_path_factory.mktemp("report") / "store.jsonl"
    results = pd.concat(sweep(**call, store=store, tags=str(number)) for number, call in enumerate(sweeps))
    results = pk.load(store) if is_stored else results.reset_index(drop=True)
    baseline = data.draw(st.sampled_from([None, results["variant"][0]]))
    comparison = pk.compare(results, baseline, data.draw(st.sampled_from([0.02, 0.5])))
    is_kept = [random.random() < 0.7 for _ in range(len(comparison))]
    filters = [comparison, comparison[is_kept], comparison.query("variant != baseline")]
    reported = data.draw(st.sampled_from(filters))
    if len(reported):
        (part,) = parts(reported)
        assert measured(run(part)) == measured(reported)


def test_interleaved_operators_keep_their_own_baselines():
    names = defined()
    pk.register(names["Scale"], "registered", names["mine"])
    results = sweep([names["Scale"](4), pk.Polar(4, 4, name="a\u3000b")], interleave=True)
    assert measured(run(*parts(results), **names)) == measured(pk.compare(results))
    assert "name='a\u3000b'" in parts(results.tail(1))[0].title


def test_one_label_with_two_tilings_and_the_counters(tmp_path):
    for case, tile in zip(CASES, (64, 16384), strict=False):
        sweep(case, pk.Variant("simd", tile=tile, label="tuned"), store=tmp_path / "s.jsonl")
    (part,) = parts(tmp_path / "s.jsonl")
    assert [tiling["tile"] for tiling in run(part)["tiling"]] == [64, 16384]
    rows = pk.load(tmp_path / "s.jsonl")
    rows["settings_json"] = rows["settings_json"].str.replace('"counters": null', '"counters": ["L2Cache"]')
    assert "counters=('L2Cache',)" in script(parts(rows)[0])


@pytest.mark.parametrize("name", ["results_v1.jsonl", "results_v2.jsonl", "tuning_v2.json"])
def test_an_older_file_says_which_settings_it_lacks(name):
    for part in parts(STORED / name):
        assert "does not record the effort, seed" in part.code[0]
        compile(script(part), name, "exec")


def test_interleaved_cases_get_their_verdicts_and_stay_interleaved():
    cases = pk.grid(pk.Indexer, kv_len=16, heads=8, topk=16, quant=[None, "int8"])
    results = sweep(cases, "reference", interleave="quant")
    (part,) = parts(results)
    assert part.finding[0].startswith("Against quant=None, int8 is")
    assert "interleave='quant')" in script(part)
    filtered = pk.compare(results, "lightning_indexer", 0.3, by="op").query("quant == 'int8'")
    assert measured(run(*parts(filtered))) == measured(filtered)


def test_a_script_stops_for_a_registered_kernel_and_for_an_env():
    names = defined()
    pk.register(names["Scale"], "registered", names["mine"])
    case, options = names["Scale"](4), {"cache": "warm", "isolate": False, "progress": False}
    tuning = pk.tune(case, "registered", "cpu", space={"rows": [1, 2]}, budget_s=0.05, seed=3, **options)
    (part,) = parts(tuning)
    assert set(run(part, **names)["variant"]) == {tuning.default.label, tuning.best.label}
    assert "seed=3" in script(part).partition("pk.tune")[2]
    KERNELS[:] = [entry for entry in KERNELS if entry[1].name != "registered"]
    with pytest.raises(NameError, match="Register registered under YOUR CODE"):
        run(part, **names)
    variant = pk.Variant("simd", tile=8, env={"TOKEN": "hunter2"})
    rows = CROSSING.head(1).assign(
        variant=variant.label, definition=variant.definition, env_names=[("TOKEN",)]
    )
    code = script(parts(rows)[0]).partition("results =")[0]
    assert "with the values of ['TOKEN']" in code
    exec(code, names := {"env_1": variant.env})
    assert names["variants"] == [variant]


@pytest.mark.parametrize(("change", "name"), [({"factor": 3}, "Scale"), ({"kernel": "x + x"}, "mine")])
def test_runs_of_redefined_code_are_not_pooled(change, name):
    versions = [defined(), defined(), defined(**change)]
    tables = [
        sweep(names["Scale"](size), ["reference", names["mine"]]) for size, names in enumerate(versions, 1)
    ]
    latest, earlier = parts(pd.concat(tables))
    assert f"version 1 of {name}" in earlier.title
    assert len(earlier.tables[-1].rows) == 4
    assert list(run(latest, **versions[-1])["size"]) == [3, 3]
    with pytest.raises(NameError, match="earlier code"):
        run(earlier, **versions[-1])


def test_two_runs_name_an_operator_that_changed_and_kept_its_work():
    old, new = (sweep(defined(factor)["Scale"](4), "reference") for factor in (2, 3))
    assert pk.compare_runs(old, new)["differences"][0].startswith("operator_digest: ")


def test_an_older_store_shows_a_redefined_operator_by_its_work():
    rows = sweep(defined()["Scale"](4), "reference").drop(columns="operator_digest")
    assert len(parts(pd.concat([rows, rows.assign(run="b")]))) == 1
    assert len(parts(pd.concat([rows, rows.assign(run="b", bytes=1)]))) == 2


def test_the_headline_follows_the_tables_filter_and_min_effect():
    results = invented({"vendor": lambda _: 10, "simd": lambda _: 12, "simt": lambda _: 14})
    (part,) = parts(pk.compare(results).query("variant != 'vendor'"))
    assert part.finding[0].startswith("Against vendor, simd is slower in 4 of 4")
    assert "fastest" not in " ".join(part.finding)
    for baseline in (None, "simt"):
        (part,) = parts(pk.compare(results, min_effect=0.5), baseline)
        assert "equally fast in 4 of 4" in part.finding[0]
        assert "min_effect, which is 50%" in part.tables[0]
        assert "paired ratios" in part.tables[0]
    titles = [part.finding[0] for part in parts(pd.concat(pk.compare(results, None, e) for e in (0.02, 0.5)))]
    assert ["is the fastest" in title for title in titles] == [True, False]


def test_a_variant_that_the_table_does_not_call_faster_is_not_the_fastest():
    comparison = pk.compare(invented({"vendor": lambda _: 9, "simd": lambda _: 3, "simt": lambda _: 5}))
    assert "simd is the fastest in 4 of 4" in parts(comparison)[0].finding[0]
    for table in (comparison, pk.compare(comparison, "simd")):
        doubted = table.assign(verdict=table["verdict"].mask(table["variant"] != "simt", "unclear"))
        assert "simd and vendor, cannot be told apart in 4 of 4" in parts(doubted)[0].finding[0]


def test_each_cause_is_on_the_page_once_and_the_largest_error_is_a_wrong_rows(tmp_path, monkeypatch):
    def off(abs, angle):
        return torch.polar(abs * (1.01 if len(abs) > 1 else 1), angle)

    def raising(abs, angle):
        stack = "\n".join(["frame " * 20] * 9)
        raise RuntimeError(
            f"call of {abs.shape} failed\n{stack}\nEZ1001: the last line, with {len(abs)} blocks"
        )

    def cut(abs, angle):
        return torch.polar(abs, angle)[:1]

    monkeypatch.setattr(render, "_png", lambda figure: b"")
    cases = [pk.Polar(size, size, name=f"case {size}" + "x" * 80 * (size == 1)) for size in range(1, 5)]
    results = sweep(cases, ["vendor", off, raising, cut, pk.Variant("simd", tile=0)])
    page = pk.report(results, tmp_path / "r.html", title="a\u3000b\xa0c").read_text()
    for words in (
        "3 wrong (off)",
        "3 wrong (cut)",
        "the last line, with",
        "invalid tile",
        "<h1>a\u3000b\xa0c",
    ):
        assert page.count(words) == 1
    assert "The largest scaled error is 1.0e-02" in page
    (part,) = parts(results)
    errors = part.accuracy[1].rows.set_index("variant")["largest_error"]
    assert (errors["off"], np.isnan(errors["cut"])) == (pytest.approx(0.01), True)
    assert set(part.tables[-1].shown["at"]) == {case.name for case in cases}
    assert "(cut), such as case 2:" in page


def test_errors_with_other_codes_are_other_causes():
    reasons = [
        f"at 0x{n}f: error code is {507000 + n % 2}\n[ERROR] 10:0{n} (PID:{n}) ERR00100" for n in range(8)
    ]
    (part,) = parts(CROSSING.assign(status="failed", time_us=np.nan, reason=reasons))
    assert [cause[:8] for cause in part.untimed[:-1]] == ["4 failed"] * 2


def test_a_profile_has_one_total(shared):
    (part,) = parts(shared / "profiles/torch-910a-db")
    steps, note, kernels = part.tables[:3]
    assert f"takes {steps.rows['total_us'].sum() / 1e3:.1f} ms" in part.finding[0]
    assert "share_of_us" in note
    compute = kernels.rows.dropna(subset="share")
    assert compute["share_of_us"].tolist() == pytest.approx([compute["total_us"].sum()] * len(compute))
    assert kernels.rows["share"].sum() == pytest.approx(1)
    assert kernels.rows["total_us"].max() == pytest.approx(22_666, abs=1)


def test_a_cause_in_a_comparison_of_cases_names_the_value_that_failed():
    results = sweep([pk.Polar((size,), (size,)) for size in (8, 16)], "vendor", interleave=True)
    results.loc[1, ["status", "reason"]] = "failed", "too large"
    (part,) = parts(pk.compare(results, by="elements"))
    assert part.untimed[0] == "1 failed (vendor), at this case with elements=16: too large"
