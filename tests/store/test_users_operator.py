"""Storing, reusing and resuming the rows of a user's own operator."""

import json
from pathlib import Path

import pytest

import perfkit as pk
from perfkit import privacy
from tests.brief import sweep

CELL = """
import torch, perfkit as pk
SPREAD = 1
def eager(x):
    return x * 2
def mine(x):
    return x + x
@pk.operator(reference=eager)
def Twice(tokens: int, dtype=torch.float32, shape=(2, 3), scale=0.1, source=None):
    return {"x": torch.randn(tokens, dtype=dtype) * SPREAD}
"""


@pytest.fixture
def store(tmp_path):
    return tmp_path / "run.jsonl"


def defined(cell=CELL):
    exec(cell, names := {"__name__": "__main__"})
    return names


def stored_sweep(store, cell=CELL, sizes=(4,), isolate=False, **options):
    names = defined(cell)
    cases = pk.grid(names["Twice"], tokens=list(sizes))
    effort = pk.Effort(max_rounds=2)
    results = sweep(cases, names["mine"], store=store, isolate=isolate, effort=effort, **options)
    assert set(results["status"]) == {"ok"}
    return results


def test_rows_come_back_as_they_were_measured(store):
    results = stored_sweep(store, sizes=(4, 8))
    assert results["flops"].isna().all()
    assert pk.load(store).equals(results)
    assert stored_sweep(store, sizes=(4, 8), reuse=True).equals(results)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("randn", "rand"),
        ("SPREAD = 1", "SPREAD = 3"),
        ("x * 2", "2 * x"),
        ("x + x", "x.add(x)"),
        ("scale=0.1", "scale=0.2"),
        ("reference=eager", "reference=eager, rtol=0.1"),
        ("reference=eager", "reference=eager, flops=9"),
    ],
)
def test_an_edit_is_measured_again(store, old, new):
    assert CELL.count(old) == 1
    first = stored_sweep(store)["run"].item()
    assert stored_sweep(store, reuse=True)["run"].item() == first
    assert stored_sweep(store, CELL.replace(old, new), reuse=True)["run"].item() != first


@pytest.mark.parametrize("isolate", [True, False])
def test_an_interrupted_sweep_resumes_unless_its_code_was_edited(store, isolate):
    def runs(cell=CELL):
        return stored_sweep(store, cell, (4, 8), isolate)["run"].tolist()

    first = runs()
    interrupted = store.read_text().splitlines(keepends=True)[0]
    store.write_text(interrupted)
    resumed = runs()
    assert resumed[0] == first[0]
    assert resumed[1] != first[1]
    store.write_text(interrupted)
    assert not set(runs(CELL.replace("randn", "rand"))) & set(first)


def test_two_functions_of_one_name_keep_their_own_rows(store):
    names = defined()
    right, wrong = names["mine"], defined(CELL.replace("x + x", "x - x"))["mine"]

    def statuses(*functions):
        variants = [
            pk.Variant(function, label=label) for function, label in zip(functions, "ab", strict=True)
        ]
        return sweep(names["Twice"](4), variants, store=store, isolate=False, reuse=True)["status"].tolist()

    assert statuses(right, wrong) == ["ok", "wrong"]
    assert statuses(wrong, right) == ["wrong", "ok"]
    assert pk.load(store)["status"].tolist() == ["ok", "wrong", "wrong", "ok"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("/home/nina/数据.pt", "~/数据.pt"),
        (Path("/home/nina/x.pt"), {"text": "~/x.pt"}),
        (("/home/nina", 'of "/home/nina"'), ["~", 'of "~"']),
        # In JSON, this line break and the letters after it read as the user's name.
        ("/data/\nina/x.pt", "/data/\nina/x.pt"),
    ],
)
def test_a_path_in_a_field_is_masked_in_case_json(store, monkeypatch, source, expected):
    monkeypatch.setattr(privacy, "_private_names", {"/home/nina": "~", "nina": "<user>"}.copy)
    names = defined()
    sweep(names["Twice"](4, source=source), names["mine"], store=store, isolate=False)
    assert "/nina" not in store.read_text()
    assert json.loads(pk.load(store)["case_json"].item())["fields"]["source"] == expected
