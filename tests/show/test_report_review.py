"""The design review, pointed at other things than it ships with."""

import inspect
import shutil
from pathlib import Path

import papermill
import pytest

import perfkit as pk
from perfkit.core.registry import find_kernel
from perfkit.operators.polar import upstream
from perfkit.show.report import review
from tests.doubles.operator_tree import make_checkout

ROOT = Path(__file__).parents[2]
STORE = ROOT / "tests/stored/results_v1.jsonl"
CASE, SOC = pk.Polar((64, 8), (8,)), "Ascend950PR_9589"


@pytest.fixture
def reviewed(tmp_path, monkeypatch):
    """Runs the notebook where there is no compiler, and gives all that it shows as text."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (folder := tmp_path / "notebooks").mkdir()

    def run(**parameters):
        source, out = ROOT / "notebooks/06_design_review.ipynb", tmp_path / "out.ipynb"
        cells = papermill.execute_notebook(source, out, parameters, progress_bar=False, cwd=folder).cells
        assert not list(folder.iterdir())
        return "".join(
            str(out.get("data", {}).get("text/plain")) for c in cells for out in c.get("outputs", ())
        )

    return run


def test_two_other_variants(reviewed, tmp_path):
    (workload := tmp_path / "cases.csv").write_text("op,abs,angle\nPolar,64x8,8\n")
    shown = reviewed(workload=str(workload), baseline="vendor", challenger={"name": "simd", "tile": 64})
    assert "Against vendor, simd(tile=64)" in shown
    assert "compiled evidence is missing" in shown
    assert "perfkit toolchain install" in shown
    assert "Not settled" in shown
    assert "builds" not in shown


def test_two_stored_runs(reviewed, tmp_path):
    after = shutil.copy(STORE, tmp_path)
    shown = reviewed(before=str(STORE), after=str(after), report_path=str(tmp_path / "review.html"))
    assert "0 of 6 rows regressed" in shown
    assert "pk.compare_runs" in shown
    assert "measured on cpu" in (tmp_path / "review.html").read_text()


def test_the_run_on_a_board_gives_each_build_its_own_package(monkeypatch, tmp_path):
    swept = []
    monkeypatch.setenv("HOME", str(tmp_path))
    make_checkout(tmp_path / "ops-math")
    real = pk.sweep
    monkeypatch.setattr(pk, "sweep", lambda *given, **options: swept.append((given, options)), False)
    monkeypatch.setattr(pk, "report", lambda results, path: None, False)
    exec(review.settling_run([CASE], review.rivals("simt", "simd")).source, {})
    (cases, builds), options = swept[0]
    assert inspect.signature(real).bind(cases, builds, **options).arguments["device"] == "npu"
    assert cases == [CASE]
    kernels = [find_kernel(CASE, variant.name, "npu", "test") for variant in builds]
    assert [kernel.tiling for kernel in kernels] == [upstream.SimtTiling, upstream.SimdTiling]


def test_only_a_measurement_on_the_chip_decides():
    measured, predicted = pk.compare(pk.load(STORE)), pk.predictions(CASE)
    on_board = measured.assign(device="npu:0", chip=SOC)
    assert "evidence decides" in review.answer(on_board, "", predicted, SOC)
    for table in (
        measured,
        on_board.assign(chip="Ascend910B4"),
        on_board.query("variant == 'vendor'"),
        predicted,
    ):
        assert review.answer(table, "", predicted, SOC).startswith("Not settled")


def test_unclear_verdicts_decide_nothing():
    on_board, predicted = pk.compare(pk.load(STORE)).assign(device="npu:0", chip=SOC), pk.predictions(CASE)
    unclear = on_board.assign(verdict="unclear")
    assert review.answer(unclear, "", predicted, SOC).startswith("Not settled")
    unclear.loc[unclear.query("variant != baseline and speedup > 0").index[0], "verdict"] = "faster"
    assert "decides 1 of " in review.answer(unclear, "", predicted, SOC)


def test_perfkits_kernels_do_not_decide_between_upstreams_builds():
    variants = review.rivals("simt", "simd")
    predicted = review.predicted([CASE], variants, SOC)
    builds = pk.compare(pk.load(STORE)).assign(device="npu:0", chip=SOC, verdict="faster")
    assert review.answer(builds, "", predicted, SOC).startswith("Not settled for upstream's builds")
    is_baseline = builds["variant"] == builds["baseline"]
    builds["definition"] = is_baseline.map({True: "vendor(build='simt')", False: "vendor(build='simd')"})
    assert "evidence decides." in review.answer(builds, "", predicted, SOC)
    builds["definition"] = is_baseline.map({True: "upstream_simt(threads=512)", False: "upstream_simd"})
    assert "evidence decides." in review.answer(builds, "", predicted, SOC)


def test_the_script_asks_for_an_envs_values():
    variants = review.rivals("simd", {"name": "simd", "env": {"TOKEN": "hunter2"}})
    source = review.settling_run([CASE], variants).source
    assert "hunter2" not in source
    with pytest.raises(pk.ContractError, match="write the value of TOKEN"):
        exec(source, {})


def test_a_preset_keeps_the_largest_cases_that_it_can_afford():
    cases = [pk.Polar(size, size) for size in (64, 4, 16, 256)]
    assert review.affordable(cases, cases[0].bytes, 2) == [cases[0], cases[2]]
    assert review.affordable(cases, 0, 2) == [cases[1]]
