import subprocess
import sys
import warnings

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

import perfkit as pk
from perfkit import cli
from perfkit.errors import ToolchainError
from perfkit.suite.pages import Page

CASE = "Polar(abs=(64, 8), angle=(8,))"
SCRIPT = """
import torch
import perfkit as pk

SCALE = 2

def eager(x):
    return x * 2

@pk.operator(reference=eager)
def Double(tokens: int):
    return {"x": torch.randn(tokens, 8)}

def fused(x):
    return x * SCALE

def blocked(x, rows=4):
    return torch.cat([block * 2 for block in x.split(rows)])

def reference(x):
    return -x

added = lambda x: x + x

if __name__ == "__main__":
    raise SystemExit("not for --kernels")
"""


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """The command's exit status, output and errors, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name in ("TQDM_DISABLE", "JUPYTER_PREFER_ENV_PATH"):
        monkeypatch.setenv(name, "1")

    monkeypatch.setenv("HOME", str(tmp_path))

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["perfkit", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    yield command
    sys.modules.pop("mine", None)


def test_help_loads_nothing_heavy():
    code = "import sys, perfkit.cli; print({'torch', 'pandas', 'numpy', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.filterwarnings("ignore:q_len fills")
def test_an_engineers_whole_job(run, shared, tmp_path):
    status, out, _ = run(
        "read", shared / "profiles/dsa-910c-rows", "--cases", "cases.csv", "--kv-len", 4096, "--q-len", 1
    )
    assert status == 0
    assert out.startswith("The capture takes 49.3 ms")
    assert "LightningIndexer" in out
    assert {case.kv_len for case in pk.read_cases("cases.csv")} == {4096}

    pk.write_cases(pk.grid(pk.Polar, abs=(64, 8), angle=[(8,), (64, 1)]), "small.csv")
    sweep = [
        "sweep",
        "small.csv",
        "-v",
        "vendor",
        "-v",
        "simd(tile=64)",
        "--device",
        "cpu",
        "--budget-s",
        0.2,
    ]
    status, out, _ = run(*sweep, "--only", "(8,)", "--store", "run.jsonl")
    assert (status, pk.load("run.jsonl")["variant"].tolist()) == (0, ["vendor", "simd(tile=64)"])
    assert "measured on cpu" in out
    assert run("compare", "run.jsonl", "run.jsonl")[0] == 2

    status, out, _ = run(
        "tune",
        CASE,
        "simd(cores=1)",
        "--device",
        "cpu",
        "--budget-s",
        1,
        "--save",
        "best.json",
        "--store",
        "run.jsonl",
    )
    assert (status, pk.Tuning.load("best.json").best.tiling["cores"]) == (0, 1)
    assert "pk.Variant('simd'" in out
    assert run("report", "run.jsonl", "best.json", shared / "profiles/dsa-910c-rows")[0] == 0
    finding = (tmp_path / "report.html").read_text().partition("Figures</h2>")[0]
    assert "Against vendor, simd(tile=64)" in finding


def test_a_kernel_that_turns_wrong_is_a_regression(run, tmp_path):
    for store, angle, status in (("old.jsonl", "angle", 0), ("new.jsonl", "-angle", 1)):
        (tmp_path / "mine.py").write_text(
            "import torch, perfkit as pk\n"
            f"pk.register(pk.Polar, 'mine', lambda abs, angle: torch.polar(abs, {angle}))"
        )
        options = ["--kernels", "mine.py", "--device", "cpu", "--budget-s", 0.2, "--store", store]
        assert run("sweep", CASE, "-v", "mine", *options)[0] == status
    status, out, _ = run("compare", "old.jsonl", "new.jsonl")
    assert (status, out.split()[0]) == (1, "REGRESSION")


def test_a_scripts_operator_and_plain_functions(run, tmp_path):
    (tmp_path / "mine.py").write_text(SCRIPT)
    (tmp_path / "cases.csv").write_text("op,tokens\nDouble,64\n")
    options = ["--kernels=~/mine.py", "--device", "cpu", "--cache", "warm", "--budget-s", 0.1]
    status, out, _ = run("sweep", "Double(tokens=64)", *options)
    assert status == 0
    assert "-v reference -v added -v blocked -v fused" in out
    assert (
        "'reference', 'added', 'blocked' or 'fused'" in run("sweep", "cases.csv", "-v", "fusd", *options)[2]
    )

    labels = ["reference", "fused", "blocked(rows=16)", "added"]
    sweep = [
        "sweep",
        "~/cases.csv",
        *(f"--variant={label}" for label in labels),
        "--store=~/run.jsonl",
        "--reuse",
    ]
    assert run(*sweep, *options)[0] == 0
    assert pk.load("run.jsonl")["variant"].tolist() == labels
    stored = (tmp_path / "run.jsonl").read_bytes()
    assert run(*sweep, *options)[0] == 0
    assert (tmp_path / "run.jsonl").read_bytes() == stored
    (tmp_path / "mine.py").write_text(SCRIPT.replace("SCALE = 2", "SCALE = 3"))
    assert run(*sweep, *options)[0] == 1
    assert pk.load("run.jsonl")["status"].tolist()[4:] == ["ok", "wrong", "ok", "ok"]

    tune = ["tune", "cases.csv", "blocked", "--space", "rows=16,64", "--save=~/best.json"]
    assert run(*tune, *options, "--budget-s", 1)[0] == 0
    assert set(pk.Tuning.load("best.json").trials["variant"]) == {
        "blocked",
        "blocked(rows=16)",
        "blocked(rows=64)",
    }
    assert run("report", "~/run.jsonl", "~/best.json", "--output=~/out/report.md")[0] == 0
    assert (tmp_path / "out/report.md").exists()
    assert not (tmp_path / "~").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["read", "nowhere"], "nowhere"),
        (["sweep", "nowhere.csv"], "No such file"),
        (["sweep", "Polar(8, 8)"], "named, literal values"),
        (["sweep", "Indexer(kv=8)"], "'kv'"),
        (["sweep", "Indexer(kv_len=__import__('os').getpid())"], "literal"),
        (["sweep", CASE, "-v", "simd(tile=)"], "such as blocked(rows=16)"),
        (["sweep", CASE, "-v", "fast", "--device", "cpu"], "'simd'"),
        (["sweep", CASE, "--only", "GLM"], "invalid only ('GLM')"),
        (["tune", CASE, "vendor", "--device", "cpu"], "tiling fields"),
        (["tune", CASE, "simd", "--space", "tile"], "such as rows=16,64,256"),
        (["tune", CASE, "simd", "--space", "tile=big"], "such as rows=16,64,256"),
        (["tune", CASE, "simd", "--space", "tile=64", "--space", "tile=128"], "each field once"),
        (["tune", CASE, "simd", "--save", "."], "is a folder"),
        (["sweep", CASE, "-v", "simd(tile=([1],))"], "expected one value"),
        (["sweep", CASE, "-v", "simd(self=1)", "--device", "cpu"], "no tiling field 'self'"),
        (["sweep", "Indexer(kv_len=8, given=1)"], "cannot hold tensors"),
        (["sweep", CASE, "--kernels", pk.__path__[0] + "/chips.toml"], "a script that runs"),
        (["report", "~no-such-user/run.jsonl"], "no-such-user"),
        (["compare", "old.jsonl", "new.jsonl"], "old.jsonl"),
        (["report", "nowhere"], "nowhere"),
        (["selftest", "--device", "tpu"], "invalid device ('tpu')"),
        (["notebooks"], "perfkit init"),
        (["notebooks", "--preset", "slow"], "'quick' or 'full'"),
        (["init", "/dev/null/x"], "Not a directory"),
    ],
    ids=str,
)
def test_an_expected_error_is_one_message(run, arguments, message):
    status, out, errors = run(*arguments)
    assert (status, out, errors.count("\n")) == (2, "", 1)
    assert errors.startswith("error: ")
    assert message in errors


def test_init_overwrites_nothing(run, tmp_path):
    assert run("init", "suite")[0] == 0
    edited, deleted = (
        tmp_path / "suite/notebooks/03_read_a_profile.ipynb",
        tmp_path / "suite/data/workloads/glm5.csv",
    )
    edited.write_text("mine")
    deleted.unlink()
    assert "Copied 1 files" in run("init", "suite")[1]
    assert (edited.read_text(), deleted.exists()) == ("mine", True)


def test_a_failing_notebook_is_listed_and_the_rest_go_on(run, tmp_path):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    parameters = new_code_cell("preset = 'quick'", metadata={"tags": ["parameters"]})
    books = {
        "a": [new_markdown_cell("# <b>First</b>"), new_code_cell("raise ValueError('<i>no</i>')")],
        "b": [new_markdown_cell("[back](a.ipynb)"), parameters, new_code_cell("preset.upper()")],
        "a_crash": [new_code_cell("import os; os._exit(1)")],
    }
    for name, cells in books.items():
        nbformat.write(new_notebook(cells=cells, metadata=kernel), f"{name}.ipynb")
    assert run("notebooks", "-o", ".")[0] == 2
    assert run("notebooks", "--preset", "full")[0] == 1
    index, second = ((tmp_path / f"reports/{name}.html").read_text() for name in ("index", "b"))
    assert '<a href="a.html">&lt;b&gt;First' in index
    assert "ValueError: &lt;i&gt;no" in index
    assert "Kernel died" in (tmp_path / "reports/a_crash.html").read_text()
    assert "FULL" in second
    assert 'href="a.html"' in second


def test_notebooks_go_on_where_the_compiler_cannot_be_installed(run, monkeypatch):
    events = []

    def pages(*_):
        for name in "ab":
            events.append(name)
            yield Page(name, name)

    def install():
        events.append("install")
        raise ToolchainError("pip could not fetch the compiler")

    monkeypatch.setattr("perfkit.suite.executing.execute_suite", pages)
    monkeypatch.setattr("perfkit.ascend.tools.toolchain.install", install)
    status, output, _ = run("notebooks", "--toolchain")
    assert (status, events) == (0, ["a", "install", "b"])
    assert "no compiled evidence: pip could not" in output
