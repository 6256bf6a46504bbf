"""Dispatch rules, fitted to tables with planted times and to real ones."""

import enum
import math
import subprocess

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import perfkit as pk
from perfkit.core.case_data import case_columns
from perfkit.core.results import NOT_AN_NPU, results_table
from perfkit.plain import plain
from tests.brief import sweep

SIZES = [4**power for power in range(4, 12)]


@pk.operator(reference=lambda x: x * 2)
def Scale(elements: int = 8, dtype=torch.float32, quant=None, window=None, causal=False, share=0.5):
    return {"x": torch.randn(elements, dtype=dtype)}


def table(cases, times, noise=0.01, rounds=12, seed=0):
    """`times(case)` gives each label's time, or the status of a row that has none."""
    rng = np.random.default_rng(seed)
    rows = []
    for case in cases:
        for label, time_us in times(case).items():
            row = case_columns(case) | {"variant": label, "status": time_us, "samples_us": []}
            if not isinstance(time_us, str):
                samples = time_us * rng.lognormal(0, noise, rounds)
                row |= {"status": "ok", "samples_us": list(samples), "time_us": np.median(samples)}
            row |= {"origin": "measured", "device": "cpu", "chip": "", "timer": "wall", "cache": "warm"}
            rows.append(row | {"run": repr(case)})
    return results_table(rows)


def winner_takes(best, labels="abc"):
    return lambda case: {label: 10 if label == best(case) else 20 for label in labels}


def crossing(case):
    return {"simt": 1 + case.elements / 2**15, "simd": 2 + case.elements / 2**16}


CASES = pk.grid(Scale, elements=[size for size in SIZES if size != 2**16])
CROSSING = table(CASES, crossing)


def test_a_crossing_gives_one_round_threshold():
    rule = pk.dispatch_rule(CROSSING, on=["elements"])
    assert str(rule) == "simt below 64K elements, else simd"
    assert [rule(Scale(2**16 - 1)), rule(Scale(2**16)), rule(elements=5)] == ["simt", "simd", "simt"]
    assert NOT_AN_NPU in repr(rule)
    assert "only 7 shapes" in repr(rule)
    shuffled = pk.dispatch_rule(CROSSING.sample(frac=1, random_state=0))
    assert (shuffled.code, shuffled.regret) == (rule.code, rule.regret)
    assert pk.dispatch_rule(CROSSING.convert_dtypes()).code == rule.code


@pytest.mark.parametrize(
    ("lo", "hi", "limit"),
    [(2, 3, "3"), (2**15, 2**16, "48K"), (1000, 100_000, "10,000"), (0.1, 0.5, "0.2"), (-7, 5, "0")],
)
def test_thresholds_are_round(lo, hi, limit):
    results = table(pk.grid(Scale, share=[lo, hi]), winner_takes(lambda case: "ab"[case.share == hi]))
    assert str(pk.dispatch_rule(results, max_leaves=2)) == f"a with share below {limit}, else b"


@settings(max_examples=8)
@given(st.sets(st.integers(1, 15), min_size=1, max_size=3), st.sampled_from(["abcd", "abab", "abca"]))
def test_planted_thresholds_are_recovered(cuts, order):
    def best(case):
        return order[sum(case.elements >= 2**cut for cut in cuts)]

    cases = pk.grid(Scale, elements=[2**power for power in range(16)])
    rule = pk.dispatch_rule(table(cases, winner_takes(best, "abcd"), noise=0.03, seed=sum(cuts)))
    assert list(map(rule, cases)) == list(map(best, cases))
    assert len(rule.leaves) == len(cuts) + 1


def test_a_middle_variant_is_found_although_the_best_first_split_is_inside_its_range():
    def times(case):
        return {"a": 1 + case.elements / 4, "b": 2.1 + case.elements / 8, "c": 4.7 + case.elements / 64}

    cases = pk.grid(Scale, elements=list(range(1, 60, 2)))
    rule = pk.dispatch_rule(table(cases, times, noise=0.0001), max_leaves=3)
    assert list(map(rule, cases)) == [min("abc", key=times(case).get) for case in cases]


@settings(max_examples=6)
@given(st.integers(0, 10**6), st.sampled_from([0.02, 0.1, 0.3]))
def test_noise_gives_no_split(seed, noise):
    cases = pk.grid(Scale, elements=SIZES)
    twins = table(cases, lambda case: dict.fromkeys("abcde", 10), noise, seed=seed)
    assert len(pk.dispatch_rule(twins).leaves) == 1
    pairs = table(
        cases,
        lambda case: {
            f"{a}{b}": (10, 100)[(a == "a") != (case.elements < 2**15)] for a in "ab" for b in "12"
        },
        noise,
        30,
        seed,
    )
    assert [leaf.label[0] for leaf in pk.dispatch_rule(pairs).leaves] == ["a", "b"]


def test_a_split_needs_a_verdict():
    few_rounds = pk.dispatch_rule(table(CASES, crossing, rounds=6))
    assert len(few_rounds.leaves) == 1
    assert "no verdict supports" in repr(few_rounds)
    assert len(pk.dispatch_rule(CROSSING.assign(waits_us=CROSSING["samples_us"])).leaves) == 1
    assert len(pk.dispatch_rule(CROSSING, min_effect=1.5).leaves) == 1


def test_regret_is_of_shapes_that_the_fit_did_not_see():
    times = winner_takes(lambda case: "ab"[case.elements > 1], "ab")
    # Each shape gets the other's variant, which takes twice as long.
    assert pk.dispatch_rule(table([Scale(1), Scale(2)], times, noise=0)).regret == pytest.approx(1)
    cases = pk.grid(Scale, elements=[1, 2, 3, 4])
    assert pk.dispatch_rule(table(cases, times, noise=0)).regret == pytest.approx(1 / 4)
    assert math.isnan(pk.dispatch_rule(table([Scale(1)], times)).regret)


def test_weights_change_the_choice_and_the_regret():
    cases = pk.grid(Scale, elements=[1, 2, 3, 4, 5, 6])
    results = table(cases, winner_takes(lambda case: "ab"[case.elements > 2]), noise=0)
    assert str(pk.dispatch_rule(results, max_leaves=1)) == "b for every shape"
    calls = {case: 8 if case.elements <= 2 else 1 for case in cases}
    in_column = results.assign(calls=np.where(results["elements"] <= 2, 8, 1))
    for weights in (calls, "calls"):
        rule = pk.dispatch_rule(in_column, max_leaves=1, weights=weights)
        assert (str(rule), rule.regret) == ("a for every shape", pytest.approx(4 / 20))


@pytest.mark.parametrize("status", ["wrong", "failed", "skipped", "rejected", "missing"])
def test_a_variant_gets_no_region_where_it_does_not_work(status):
    results = table(CASES, lambda case: {"fast": 1 if case.elements <= 4096 else status, "slow": 9})
    results = results[results["status"] != "missing"]
    rule = pk.dispatch_rule(results, max_leaves=2)
    assert str(rule) == "fast up to 4K elements, else slow"
    assert [rule(Scale(4096)), rule(Scale(4097))] == ["fast", "slow"]
    weights = {case: int(case.elements <= 4096) for case in CASES}
    assert str(pk.dispatch_rule(results, max_leaves=1, weights=weights)) == "slow for every shape"


def test_variants_that_work_on_alternate_shapes_need_enough_leaves():
    def times(case):
        return {"even": 1, "odd": "wrong"} if case.elements % 2 == 0 else {"even": "wrong", "odd": 1}

    cases = pk.grid(Scale, elements=[1, 2, 3, 4, 5])
    results = table(cases, times)
    with pytest.raises(pk.ContractError, match=r"found no rule.*raise max_leaves"):
        pk.dispatch_rule(results)
    assert "got an unusable variant when left out" in repr(pk.dispatch_rule(results, max_leaves=5))
    rule = pk.dispatch_rule(results.assign(rest=results["elements"] % 2), on="rest")
    assert [rule(Scale(7), rest=1), rule({"rest": 0})] == ["odd", "even"]
    with pytest.raises(pk.ContractError, match="a value for 'rest'"):
        rule(Scale(7))


@pytest.mark.parametrize("device_us", [5, 11])
def test_time_on_the_host_does_not_win(device_us):
    results = table(
        CASES,
        lambda case: winner_takes(lambda case: "ab"[case.elements > 4096], "ab")(case) | {"host": device_us},
    )
    assert pk.dispatch_rule(results, max_leaves=1)(CASES[0]) == "host"
    results["end_to_end_us"] = results["time_us"] + np.where(results["variant"] == "host", 900, 20)
    assert pk.dispatch_rule(results, max_leaves=1)(CASES[0]) == "b"
    assert str(pk.dispatch_rule(results, max_leaves=2)) == "a below 8K elements, else b"


def test_the_code_gives_the_same_labels(tmp_path):
    labels = ['say "a"\\', "中文\n1??/", "it's {b}", "simd(tile=4)"]
    fields = {
        "dtype": [torch.float32, torch.float16],
        "quant": [None, 'int"8'],
        "window": [None, 16, 1024],
        "causal": [False, True],
        "share": [0.25, 0.75],
        "elements": [64, 4096],
    }
    names = {"dtype": "str", "quant": "class", "window": "a b", "causal": "a_b", "share": "2 长度\n"}
    plans = [
        (["dtype", "elements"], lambda case: 2 * (case.dtype == torch.float16) + (case.elements > 64)),
        (["quant", "causal"], lambda case: 2 * (case.quant is None) + case.causal),
        (["window", "causal"], lambda case: [None, 16, 1024].index(case.window) if case.causal else 3),
        (["share", "quant"], lambda case: 0 if case.quant else 1 + (case.share > 0.5)),
    ]
    source, calls, expected = "", "", []
    for number, (on, best) in enumerate(plans):
        cases = pk.grid(Scale, **{name: fields[name] for name in on})
        results = table(cases, winner_takes(lambda case, best=best: labels[best(case)], labels))
        assert list(map(pk.dispatch_rule(results), cases)) == [labels[best(case)] for case in cases]
        columns = [names.get(name, name) for name in on]
        rule = pk.dispatch_rule(results.rename(columns=names), on=columns)
        exec(rule.code, namespace := {})
        source += rule.cpp.replace("dispatch(", f"dispatch{number}(")
        more = {"elements": [511, 512], "window": [127, 128], "share": [0.39, 0.4], "quant": ["new"]}
        for case in pk.grid(Scale, **{name: fields[name] + more.get(name, []) for name in on}):
            values = [getattr(case, name) for name in on]
            expected.append(rule(dict(zip(columns, values, strict=True))))
            assert namespace["dispatch"](*values) == expected[-1]
            calls += f'std::printf("%s|", dispatch{number}({", ".join(map(as_cpp, values))}));\n'
    (tmp_path / "rule.cpp").write_text(f"{source}#include <cstdio>\nint main() {{\n{calls}}}\n")
    subprocess.run(["c++", "-std=c++17", "-Wall", "-Wextra", "-Werror", "rule.cpp"], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "a.out").decode().split("|")[:-1] == expected


Level = enum.IntEnum("Level", "LOW HIGH")
Layout = enum.Enum("Layout", {"ROWS": "rows", "COLUMNS": "columns"}, type=str)
Mode = enum.Enum("Mode", "EXACT FAST")


@pytest.mark.parametrize("kind", [Level, Layout, Mode])
@pytest.mark.parametrize("is_stored", [False, True])
def test_an_enum_gives_the_same_label_everywhere(kind, is_stored):
    cases = pk.grid(Scale, quant=list(kind))
    results = table(cases, winner_takes(lambda case: "ab"[case == cases[1]], "ab"))
    if is_stored:
        results["quant"] = [plain(case.quant) for case in cases for _ in "ab"]
    rule = pk.dispatch_rule(results)
    exec(rule.code, namespace := {})
    for row, case, label in zip((0, 2), cases, "ab", strict=True):
        assert rule(case) == rule(results.iloc[row]) == namespace["dispatch"](case.quant) == label


def test_a_function_is_the_same_as_a_field_and_as_a_keyword():
    cases = pk.grid(Scale, quant=[torch.relu, torch.tanh])
    rule = pk.dispatch_rule(table(cases, winner_takes(lambda case: "ab"[case == cases[1]])))
    assert list(map(rule, cases)) == [rule(quant=case.quant) for case in cases] == ["a", "b"]


def test_the_code_takes_a_function_or_its_text():
    functions = [torch.relu, torch.nn.functional.gelu, crossing, lambda x: x]
    cases = pk.grid(Scale, quant=functions)
    results = table(cases, winner_takes(lambda case: "abcd"[cases.index(case)], "abcd"))
    exec(pk.dispatch_rule(results).code, namespace := {})
    for values in (functions, results["quant"].unique()):
        assert list(map(namespace["dispatch"], values)) == list("abcd")


@pytest.mark.parametrize(
    ("b_from", "loser", "sentence"),
    [
        (8, 20, "a with share below 4, else b"),
        (math.inf, 20, "a with share up to 8, else b"),
        (2, 20, "a with share below 2, else b"),
        (2, "wrong", "a with share up to -inf, else b"),
    ],
)
def test_infinity_is_a_number(b_from, loser, sentence):
    shares = [-math.inf, 2, 8, math.inf]
    results = table(
        pk.grid(Scale, share=shares),
        lambda case: {"a": 10, "b": loser} if case.share < b_from else {"a": loser, "b": 10},
    )
    for rows in (results, results.assign(share=results["share"].map(plain))):
        rule = pk.dispatch_rule(rows, max_leaves=2)
        assert str(rule) == sentence
        exec(rule.code, namespace := {})
        for share in [*shares, 100]:
            assert rule(Scale(share=share)) == namespace["dispatch"](share) == "ab"[share >= min(b_from, 100)]
    if loser == "wrong":
        subprocess.run(
            ["c++", "-std=c++17", "-fsyntax-only", "-xc++", "-"], input=rule.cpp.encode(), check=True
        )


def test_the_order_of_the_columns_has_no_effect():
    cases = [pk.Polar((size,), (size,), max_angle=angle) for size in (8, 4096) for angle in (1, 9)]
    results = table(cases, crossing).assign(calls=range(8))
    codes = {
        pk.dispatch_rule(rows).code for rows in (results, results.iloc[:, ::-1], results.sort_index(axis=1))
    }
    assert len(codes) == 1
    assert "def dispatch(max_angle, elements):" in codes.pop()


@pytest.mark.parametrize("kind", [Level, Layout, Mode])
def test_an_enum_is_the_same_in_a_sweep_and_in_its_store(kind, tmp_path):
    def mine(x):
        return x * 2

    results = sweep(pk.grid(Scale, quant=list(kind)), mine, isolate=False, store=tmp_path / "runs.jsonl")
    loaded = pk.load(tmp_path / "runs.jsonl")
    assert results["quant"].tolist() == loaded["quant"].tolist() == list(map(str, kind))


def test_a_field_may_be_named_like_a_software_version():
    @pk.operator(reference=lambda x: x)
    def Versioned(api_version: int):
        return {"x": torch.ones(1)}

    results = table(
        pk.grid(Versioned, api_version=[1, 2]), winner_takes(lambda case: "abc"[case.api_version])
    )
    assert str(pk.dispatch_rule(results)) == "b with api_version below 2, else c"


def test_a_rule_has_no_leaf_without_an_effect():
    cases = pk.grid(Scale, elements=[16, 64], causal=[False, True])
    results = table(cases, winner_takes(lambda case: "ba"[case.elements == 16 and not case.causal]))
    assert [leaf.label for leaf in pk.dispatch_rule(results).leaves] == ["a", "b"]


def test_a_missing_or_misspelled_column_is_refused_for_every_case():
    cases = pk.grid(Scale, elements=[16, 64], causal=[False, True])
    results = table(cases, winner_takes(lambda case: "a" if case.elements == 16 else "bc"[case.causal]))
    rule = pk.dispatch_rule(results.assign(masked=results["causal"]), on=["elements", "masked"])
    for case in cases:
        with pytest.raises(pk.ContractError, match="a value for 'masked'"):
            rule(case)
        with pytest.raises(pk.ContractError, match="one of the rule's columns"):
            rule(case, masked=True, element=8)


@pytest.mark.parametrize("other_weight", [0, 1e-12])
def test_one_shape_with_all_the_weight_has_a_true_regret(other_weight):
    results = table(CASES, winner_takes(lambda case: "c"), noise=0)
    weights = dict.fromkeys(CASES, other_weight) | {CASES[0]: 1}
    assert pk.dispatch_rule(results, weights=weights).regret == 0


def as_cpp(value):
    if value is None:
        return "std::nullopt"
    return str(value).lower() if isinstance(value, int | float) else f'R"({value})"'


@pytest.mark.parametrize(
    "column", ["origin", "device", "chip", "timer", "cache", "definition", "torch_version"]
)
def test_different_conditions_are_not_pooled(column):
    with pytest.raises(pk.ContractError, match=f"more than one {column}"):
        pk.dispatch_rule(CROSSING.assign(**{column: np.where(CROSSING["elements"] > 4096, "x", "y")}))


def test_equal_devices_and_a_build_for_each_variant_are_accepted():
    results = CROSSING.assign(
        device=np.where(CROSSING["elements"] > 4096, "cuda:0", "cuda:1"), custom_op_path=CROSSING["variant"]
    )
    assert len(pk.dispatch_rule(results, max_leaves=2).leaves) == 2


@pytest.mark.parametrize(
    ("results", "options", "message"),
    [
        ([], {}, "expected a DataFrame"),
        (CROSSING[:0], {}, "expected `ok` rows"),
        (CROSSING.assign(time_us=math.nan), {}, "a time above 0"),
        (CROSSING.assign(samples_us="[1]"), {}, "a CSV file"),
        (pd.concat([CROSSING, CROSSING]), {}, "several times"),
        (CROSSING.assign(run=CROSSING["variant"]), {}, "more than one run"),
        (pd.concat([CROSSING, table([pk.Polar(8, 8)], crossing)]), {}, "more than one op"),
        (pd.concat([CROSSING, table([Scale(1)], lambda case: {"simd": "failed"})]), {}, "no variant is `ok`"),
        (CROSSING.drop(columns="elements"), {}, "differ in no number or category"),
        (CROSSING, {"on": []}, "at least one column"),
        (CROSSING, {"on": "size"}, "one of the columns"),
        (CROSSING, {"on": [["elements"]]}, "one of the columns"),
        (CROSSING, {"on": "variant"}, "one value for each shape"),
        (CROSSING, {"max_leaves": 9}, "1 to 8"),
        (CROSSING, {"max_leaves": True}, "1 to 8"),
        (CROSSING, {"min_effect": -1}, "at least 0"),
        (CROSSING, {"weights": [1]}, "a dict by case"),
        (CROSSING, {"weights": {CASES[0]: 1}}, "at least 0 for Scale"),
        (CROSSING, {"weights": dict.fromkeys(CASES, -1)}, "at least 0 for Scale"),
        (CROSSING, {"weights": dict.fromkeys(CASES, 0)}, "above 0"),
        (table(pk.grid(Scale, quant=list(map(str, range(33)))), crossing), {}, "at most 32"),
    ],
)
def test_bad_input(results, options, message):
    with pytest.raises(pk.ContractError, match=message):
        pk.dispatch_rule(results, **options)


def test_too_much_work_and_a_bad_case_are_refused(monkeypatch):
    rule = pk.dispatch_rule(CROSSING, max_leaves=2)
    for case in ("Scale(8)", {"elements": None}, {"elements": "8"}):
        with pytest.raises(pk.ContractError):
            rule(case)
    monkeypatch.setattr("perfkit.stats.dispatch.MAX_WORK", 55)
    with pytest.raises(pk.ContractError, match="is 56, over 55"):
        pk.dispatch_rule(CROSSING)


def test_a_real_sweep_and_its_store_give_the_same_rule(tmp_path):
    def only_small(x):
        return x + x if len(x) < 100 else x

    def only_large(x):
        return x if len(x) < 100 else x + x

    cases = pk.grid(Scale, elements=[8, 512])
    results = sweep(cases, [only_small, only_large], isolate=False, store=tmp_path / "runs.jsonl")
    for rows in (results, pk.load(tmp_path / "runs.jsonl")):
        assert str(pk.dispatch_rule(rows)) == "only_small up to 8 elements, else only_large"


def test_predictions_say_what_they_are():
    cases = [pk.Polar((rows, 256), (256,)) for rows in (4, 2**12, 2**16)]
    results = pk.predictions(cases, [pk.Variant("vendor", build=build) for build in ("simd", "simt")])
    rule = pk.dispatch_rule(results, on=["elements", "rank"])
    assert all("predicted" in text for text in (str(rule), rule.code, rule.cpp))
    assert rule(cases[-1]) == results.tail(2).sort_values("time_us")["variant"].iloc[0]
    for width, leaves in ((1.05, 2), (2, 1)):
        times_us = CROSSING["time_us"]
        planted = CROSSING.assign(
            origin="predicted", time_lo_us=times_us / width, time_hi_us=times_us * width
        )
        assert len(pk.dispatch_rule(planted, max_leaves=2).leaves) == leaves
