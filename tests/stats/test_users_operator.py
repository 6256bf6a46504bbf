"""Comparisons on the rows of a user's own operator."""

import numpy as np
import pytest
import torch

import perfkit as pk
from tests.brief import sweep


def eager(x):
    return x * 2


def added(x):
    return x + x


def make_kernel():
    return lambda x: x + x


@pk.operator(reference=eager)
def Doubled(tokens: int, dtype=torch.float32, layout_version: int = 1):
    return {"x": torch.randn(tokens, dtype=dtype)}


def with_times(results, times_us):
    """Replace the samples, so that no verdict depends on the machine."""
    noise = np.random.default_rng(0).lognormal(0, 0.001, (len(results), 20))
    return results.assign(samples_us=(noise * np.array(times_us)[:, None]).tolist(), waits_us=None)


@pytest.fixture(scope="module")
def results():
    """`added` takes half the time of `reference`, float64 3 times that of float32, and layout 2 5 times."""
    cases = pk.grid(Doubled, tokens=8, dtype=[torch.float32, torch.float64], layout_version=[1, 2])
    table = sweep(cases, [added, "reference"], isolate=False, interleave=True)
    assert set(table["status"]) == {"ok"}
    assert table["flops"].isna().all()
    factors = {"added": 1, "reference": 2, "torch.float32": 1, "torch.float64": 3, 1: 1, 2: 5}
    return with_times(table, table[["variant", "dtype", "layout_version"]].map(factors.get).prod(axis=1))


def speedups(table, column):
    return {name: set(rows["speedup"].round(1)) for name, rows in table.groupby(column)}


def test_the_baseline_is_the_reference_or_a_function(results):
    assert speedups(pk.compare(results), "variant") == {"added": {2}, "reference": {1}}
    for baseline in (added, "added", pk.Variant(added)):
        assert speedups(pk.compare(results, baseline), "variant") == {"added": {1}, "reference": {0.5}}
    with pytest.raises(pk.ContractError, match="'added' or 'reference'"):
        pk.compare(results, eager)


@pytest.mark.parametrize("baseline", [torch.float64, "torch.float64"])
def test_dtypes_are_compared_at_equal_other_fields(results, baseline):
    table = pk.compare(results, baseline, by="dtype")
    assert speedups(table, "dtype") == {"torch.float32": {3}, "torch.float64": {1}}


def test_a_baseline_of_two_columns_may_hold_a_function_and_a_dtype(results):
    table = pk.compare(results, (added, torch.float64), by=["variant", "dtype"])
    assert set(table["baseline"]) == {"added (torch.float64)"}
    assert set(table["speedup"].round(1)) == {3, 1.5, 1, 0.5}


@pytest.mark.parametrize(
    "change",
    [
        lambda texts: texts.str.replace(__name__, "__main__"),
        lambda texts: texts.where(texts.index % 3 == 0),
        lambda texts: np.nan,
    ],
    ids=["another module", "partly version 1", "version 1"],
)
def test_case_json_is_neither_a_field_nor_a_condition(results, change):
    other = results.assign(case_json=change(results["case_json"]), run="another")
    assert not other["case_json"].equals(results["case_json"])
    for by in ("variant", "dtype", "layout_version"):
        assert pk.compare(other, by=by)["speedup"].equals(pk.compare(results, by=by)["speedup"])
    table = pk.compare_runs(results, other)
    assert table[["verdict", "differences"]].to_numpy().tolist() == [["same", ""]] * len(results)


def test_two_functions_of_one_name_are_two_variants():
    variants = [pk.Variant(make_kernel(), label=label) for label in ("first", "second")]
    old = with_times(sweep(Doubled(8), variants, isolate=False), [1, 2])
    assert old["definition"].nunique() == 1
    assert pk.compare(old)["verdict"].tolist() == ["same", "slower"]
    assert pk.compare(old, variants[1])["verdict"].tolist() == ["faster", "same"]
    table = pk.compare_runs(old, with_times(old, [1, 6]).assign(run="another"))
    assert table[["variant", "regression"]].to_numpy().tolist() == [["first", False], ["second", True]]


def test_two_operators_are_compared_at_their_shared_fields():
    @pk.operator(reference=eager)
    def Halved(tokens: int):
        return {"x": torch.randn(tokens // 2)}

    cases = [Doubled(8), Doubled(16), Halved(16), Halved(8)]
    table = with_times(sweep(cases, added, isolate=False, interleave=True), [6, 8, 2, 3])
    assert pk.compare(table, by="op")["speedup"].round(1).tolist() == [1, 1, 4, 2]


def test_two_runs_show_that_an_operators_inputs_have_changed():
    runs = []
    sizes = {}
    for size in (4, 400):
        sizes["x"] = size

        @pk.operator(reference=lambda x: x + 1)
        def Edited():
            return {"x": torch.randn(sizes["x"])}

        runs.append(
            pk.sweep(Edited(), device="cpu", cache="warm", effort=pk.Effort(max_rounds=2), isolate=False)
        )
    assert pk.compare_runs(*runs)["differences"].tolist() == ["bytes: 32 -> 3200"]
