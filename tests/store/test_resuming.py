"""A store finishes an interrupted call, and otherwise measures the user's code again."""

import os
import signal
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import perfkit as pk
from tests import brief
from tests.brief import CASE, CASES


@pytest.fixture
def store(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture
def runs(store):
    """Sweeps two cases, and returns the id of each one's run."""

    def swept(variants=("vendor", "mine"), cases=CASES[:2], **options):
        results = brief.sweep(cases, variants, store=store, effort=pk.Effort(max_rounds=2), **options)
        return results["run"].unique().tolist()

    return swept


def interrupt(store):
    """Leave the store as if the last call had been killed in its last case."""
    store.write_text("".join(store.read_text().splitlines(keepends=True)[:-1]))


def register(source="pass", **names):
    body = f"    {source}\n    return torch.polar(abs, angle)"
    cell = f"import subprocess, torch\ndef kernel(abs, angle):\n{body}"
    exec(cell, names := {"__name__": "__main__", **names})
    pk.register(pk.Polar, "mine", names["kernel"])
    return names


@pytest.mark.parametrize("isolate", [True, False])
def test_only_an_interrupted_call_is_resumed_and_it_says_so(runs, store, capsys, isolate):
    register()
    first, second = runs(isolate=isolate), runs(isolate=isolate)
    assert not set(first) & set(second)
    assert capsys.readouterr().err == ""
    interrupt(store)
    resumed = runs(isolate=isolate)
    assert resumed[0] == second[0]
    assert resumed[1] not in first + second
    message = capsys.readouterr().err
    assert "reused 2 of 4 rows from run.jsonl" in message
    assert repr(CASES[0]) in message
    assert runs(isolate=isolate, reuse=True) == resumed
    assert not set(runs(isolate=isolate)) & set(resumed)


def test_another_call_does_not_take_an_interrupted_calls_rows(runs, store):
    register()
    first = runs()
    interrupt(store)
    assert runs(cases=CASES[:1]) != first[:1]


def test_a_call_whose_last_case_is_reused_is_finished(runs, store):
    register()
    last = runs(cases=CASES[1])
    both = runs(reuse=True)
    assert both[1:] == last
    assert len(pk.load(store, history=True)) == 4
    assert not set(runs()) & set(both)


def test_built_in_kernels_are_reused_unless_they_run_the_users_code(runs, tmp_path, monkeypatch):
    assert runs("vendor") == runs("vendor")
    own_class = type("Mine", (pk.Polar,), {"__module__": "__main__"})
    assert runs("vendor", own_class((4,), (4,))) != runs("vendor", own_class((4,), (4,)))
    (tmp_path / "vendors").mkdir()
    (tmp_path / "vendors/libcust_opapi.so").touch()
    monkeypatch.setenv("ASCEND_OPP_PATH", str(tmp_path))
    assert runs("vendor", isolate=False) != runs("vendor", isolate=False)


@pytest.mark.parametrize(
    "source",
    [
        "open(FOLDER / 'helper.py').read()",
        "(FOLDER / 'helper.py').read_bytes()",
        "__import__('numpy').loadtxt(FOLDER / 'helper.py', str)",
        "import helper",
        "torch.from_file(f'{FOLDER}/helper.py', size=1, dtype=torch.uint8)",
        "(FOLDER / 'helper.py').exists() and len(abs) > 1 and open(FOLDER / 'helper.py')",
    ],
)
def test_a_file_that_the_kernel_read_must_be_unchanged(runs, tmp_path, monkeypatch, source):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "helper.py").write_text("A = 1")
    register(source, FOLDER=tmp_path)
    first = runs()
    assert runs(reuse=True) == first
    (tmp_path / "helper.py").write_text("A = 22")
    assert runs(reuse=True)[1] != first[1]


def test_a_file_that_the_kernel_looked_for_must_still_be_missing(runs, tmp_path):
    register("(FOLDER / 'tuned.json').exists()", FOLDER=tmp_path)
    first = runs()
    assert runs(reuse=True) == first
    (tmp_path / "tuned.json").write_text("{}")
    assert not set(runs(reuse=True)) & set(first)


def test_a_kernel_that_starts_a_program_is_never_reused_and_one_that_writes_a_log_is(runs, tmp_path):
    register("subprocess.run(['true'])")
    assert not set(runs()) & set(runs(reuse=True))
    assert pk.load(tmp_path / "run.jsonl")["run"].nunique() == 4
    register("print(1, file=open(LOG, 'a'))", LOG=tmp_path / "log")
    assert runs() == runs(reuse=True)


def test_a_module_that_is_imported_by_a_computed_name_must_be_unchanged(runs, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_config", config := types.ModuleType("my_config"))
    config.TILE = 1
    register("__import__('MY_CONFIG'.lower()).TILE")
    first = runs()
    assert runs(reuse=True) == first
    config.TILE = 2
    assert not set(runs(reuse=True)) & set(first)


def test_a_changed_global_setting_or_variable_is_measured_again(runs, monkeypatch):
    names, options = register("TILE", TILE=1), {"reuse": True, "isolate": False, "cases": CASE}
    seen = runs(**options)
    names["TILE"] = 2
    seen += runs(**options)
    with torch.no_grad():
        seen += runs(**options)
    monkeypatch.setenv("READ_BY_C_CODE", "1")
    seen += runs(**options)
    monkeypatch.setenv("JPY_PARENT_PID", "1")
    assert len(set(seen)) == 4
    assert runs(**options) == seen[-1:]


def test_a_failed_row_is_tried_again(store, tmp_path):
    def flaky(abs, angle):
        if (tmp_path / "busy").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.polar(abs, angle)

    def swept(**options):
        return brief.sweep(CASE, ["vendor", "flaky"], store=store, reuse=True, **options)

    pk.register(pk.Polar, "flaky", flaky)
    (tmp_path / "busy").touch()
    first = swept()
    assert first["reason_code"].tolist() == ["", "crashed"]
    assert swept()["run"][0] == first["run"][0] != swept(retry=True)["run"][0]
    (tmp_path / "busy").unlink()
    assert pk.compare(swept())["pairs"].tolist() == [8, 8]


CELL = """
import dataclasses, enum, functools, numba, numpy, torch
import perfkit as pk
from perfkit.snapshot.caller import Caller
from perfkit.snapshot.take import Snapshotter
SCALE, TABLE, NAMES = 1, torch.ones(3), {"a", "b", "c"}
WEIGHTS = numpy.arange(4)
class Order(enum.Enum):
    FORWARD = 60
@dataclasses.dataclass
class Tiling:
    rows: int = pk.knob(range(1, 9), 4)
    order: Order = Order.FORWARD
    def resolved(self, arguments):
        return Tiling(self.rows + 0)
@numba.njit(fastmath=False)
def compiled(x):
    return x + 10
@functools.cache
def cached():
    return 20
def helper(x, times=30):
    return [helper(compiled(x) * SCALE) for _ in NAMES] and cached()
def closing_over(offset):
    return lambda abs, angle, sign: helper(abs + offset) * TABLE * WEIGHTS
kernel = functools.partial(closing_over(40), sign=50)
fingerprint = Snapshotter((kernel, Tiling), Caller()).fingerprint().digest
"""
EDITS = [
    *(("= 1,", "= 2,"), ("ones", "zeros"), ('"c"', '"d"'), ("arange(4)", "arange(5)"), ("9), 4", "9), 5")),
    *(("+ 0", "+ 1"), ("False", "True"), ("abs + offset", "abs - offset")),
    *((str(number), str(number + 1)) for number in range(10, 70, 10)),
]


def fingerprint_of(cell):
    exec(cell, names := {"__name__": "__main__"})
    return names["fingerprint"]


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_an_edit_to_anything_that_a_kernel_uses_changes_its_fingerprint(old, new):
    assert CELL.count(old) == 1
    assert fingerprint_of(CELL) == fingerprint_of(CELL) != fingerprint_of(CELL.replace(old, new))


def test_a_fingerprint_is_the_same_in_another_process_and_on_other_lines():
    scripts = CELL, "# moved\n\nunrelated = 1" + CELL.replace("fingerprint =", "compiled(1)\nfingerprint =")
    folder = Path(pk.__file__).parents[1]
    first, second = (
        subprocess.check_output([sys.executable, "-c", f"{script}print(fingerprint)"], cwd=folder)
        for script in scripts
    )
    assert first == second
