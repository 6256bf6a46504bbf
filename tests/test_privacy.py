import dataclasses
import json
import pwd
import re
from types import SimpleNamespace

import matplotlib.pyplot as plt
import nbformat
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nbformat.v4 import new_code_cell, new_notebook

import perfkit as pk
from perfkit import privacy
from perfkit.checkup.checks import Check
from perfkit.privacy import fully_masked, masked, unmasked
from perfkit.suite.executing import execute_suite

REAL_NAMES = privacy._private_names
CAPTURE = "_17_20250101120000123_ascend_pt"
# The usual home in an Ascend container, which has a masking rule of its own.
ROOT_HOME = pwd.getpwnam("root").pw_dir
ALICE, ROOT = ("alice", "lab7.corp.cn", "/home/alice"), ("root", "npu", ROOT_HOME)
MACHINES = [
    ALICE,
    ROOT,
    ("user", "host", "/home/user"),
    ("li", "li-pc", "/data/team a/lilei"),
    ("1000", "a1b2", "/"),
]


def names_on(user, host, home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", home)
        patch.setattr(privacy.socket, "gethostname", lambda: host)
        patch.setattr(privacy.psutil, "Process", lambda: SimpleNamespace(username=lambda: user))
        return REAL_NAMES.__wrapped__()


@pytest.fixture(scope="module")
def pretend():
    """Call it to be another user on another machine."""
    with pytest.MonkeyPatch.context() as patch:
        yield lambda *machine: patch.setattr(privacy, "_private_names", names_on(*machine).copy)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/alice", "~"),
        ("/home/alice/k.so of alice", "~/k.so of alice"),
        ("no file in /home/alice today", "no file in /home/<user> today"),
        ("/home/alice2/a /mnt/home/alice/a", "/home/alice2/a /mnt/home/<user>/a"),
        ("/tmp/pytest-of-alice/torchinductor_alice", "/tmp/pytest-of-<user>/torchinductor_<user>"),
        ("-I/home/alice/include -L/alice", "-I~/include -L/<user>"),
        ("PATH=/home/alice/bin:/home/alice/lib", "PATH=~/bin:~/lib"),
        ("simd(binary='/home/alice/a.o', alice=1)", "simd(binary='~/a.o', alice=1)"),
        ("../alice runs/alice/1 alice/k.so", "../<user> runs/<user>/1 <user>/k.so"),
        ("/data/my runs/alice", "/data/my runs/<user>"),
        ("/data/run(1)/by=alice", "/data/run(1)/by=<user>"),
        ("无法打开/home/alice不存在", "无法打开/home/<user>不存在"),
        ("\x1b[32m/data/alice\x1b[0m", "\x1b[32m/data/<user>\x1b[0m"),
        (r"b'a:\n/home/alice/a\nalice@lab7\talice'", r"b'a:\n~/a\n<user>@<host>\talice'"),
        ("<alice@lab7>", "<<user>@<host>>"),
        ("bob@lab7.corp.cn:22", "bob@<host.domain>:22"),
        ("lab7:/data http://lab7:8265", "<host>:/data http://<host>:8265"),
        (f"lab7{CAPTURE}", f"<host>{CAPTURE}"),
        ("lab7_17.1735732800.pt.trace.json", "<host>_17.1735732800.pt.trace.json"),
    ],
)
def test_names_in_paths_captures_and_addresses_are_masked(pretend, text, expected):
    pretend(*ALICE)
    assert masked(text) == masked(expected) == expected
    assert unmasked(expected) == text


@pytest.mark.parametrize(
    "text",
    [
        *("root", "square root", "fast_root", "fast_root@v2", "The root cause.", "a ~ b", "~5", "/tmp/a~/b"),
        *("1/root(x)", "(a+b)/root(x)", "x[0]/root", "1./root", "1//root", "1/root+2/root", "a / root"),
        *("npu", "npu:0", "cpu/npu", "npu-smi info", "pip install -U 'torch-npu==2.13.0.*'"),
        *("/usr/bin/npu-smi", "/lib/torch_npu/libtorch_npu.so", "/tmp/a: square root", "/rootfs/chroot"),
        "/srv/home/.config",
    ],
)
def test_ordinary_words_stay_as_typed(pretend, text):
    pretend(*ROOT)
    assert masked(text) == fully_masked(text) == unmasked(text) == text


def test_only_the_full_mask_hides_other_people(pretend):
    pretend(*ALICE)
    text = f"/nfs/home/bob/node4.corp{CAPTURE} '/Users/eve' {ROOT_HOME}/alice"
    assert masked(text) == text.replace("alice", "<user>")
    assert fully_masked(text) == f"~/<host>{CAPTURE} '~' ~/<user>"


@settings(max_examples=600)
@given(st.sampled_from(MACHINES), st.data())
def test_masking_is_idempotent_and_can_be_undone(pretend, machine, data):
    pretend(*machine)
    pieces = [*names_on(*machine), *"///@@.-_:,= '\"()\nx1", "\\n", "-I", ".so", CAPTURE]
    text = "".join(data.draw(st.lists(st.sampled_from(pieces), max_size=12)))
    assert masked(masked(text)) == masked(text)
    assert unmasked(masked(text)) == text


@settings(max_examples=300)
@given(st.sampled_from(MACHINES[:2]), st.data())
def test_no_name_is_left_in_a_path(pretend, machine, data):
    pretend(*machine)
    user, host, home = machine
    folders = [user, host, f"of-{user}", f"{host}_1", f"{user}.so", "my runs", "a(1)", "a=b", "a,b", "数据"]
    path = "/".join([data.draw(st.sampled_from(["", ".", "..", home])), "x"])
    path += "".join(f"/{name}" for name in data.draw(st.lists(st.sampled_from(folders), min_size=1))) + "/k"
    around = data.draw(st.sampled_from(["{}", "no {} here", "f('{}')", "-I{}", "a={}", "({})", "b'\\n{}'"]))
    assert not re.search(f"{user}|{host.split('.')[0]}", masked(around.format(path)))


@pytest.mark.parametrize("piece", ["a", "/a", "a/", "/", "a.", "_1", "1", "a@", "a:", "a,", " /", "<", "\\n"])
def test_a_long_text_is_masked(pretend, piece):
    # A search that took quadratic time would not end.
    pretend(*ALICE)
    assert fully_masked(f"{piece * 200_000} alice@lab7").endswith(" <user>@<host>")


def test_a_check_keeps_its_advice_and_masks_its_paths(pretend):
    pretend(*ROOT)
    text = str(Check("missing", "npu", f"not in {ROOT_HOME}/lib", "run `npu-smi info` as root"))
    assert " ".join(text.split()) == "missing npu not in ~/lib Fix: run `npu-smi info` as root"


def test_a_figure_is_masked_when_it_is_drawn(pretend, tmp_path):
    pretend(*ALICE)
    kernels = pk.read_profile(pk.write_example(tmp_path / "example")).kernels
    ax = pk.plot.timeline(pk.Profile(kernels.assign(capture=f"node4{CAPTURE}", device="alice@lab7")))
    plt.close(ax.figure)
    assert ax.get_yticklabels()[0].get_text().startswith("<user>@<host>")
    assert ax.get_title("left").startswith(f"<host>{CAPTURE}")


def test_a_workload_is_masked_and_loads_as_the_same_cases(pretend, tmp_path):
    pretend(*ALICE)
    cases = [pk.Polar(4, 4, name=name) for name in ("/home/alice/a", f"lab7{CAPTURE}", "~/b", "<user>", "")]
    pk.write_cases(cases, path := tmp_path / "cases.csv")
    assert not re.search("alice|lab7", path.read_text())
    assert pk.read_cases(path) == cases


def test_a_calibration_is_masked_and_loads_the_same(pretend, tmp_path):
    pretend(*ALICE)
    calibration = dataclasses.replace(pk.Calibration.published(), source="/home/alice/run.jsonl")
    calibration.save(path := tmp_path / "board.json")
    assert "alice" not in path.read_text()
    assert pk.Calibration.load(path) == calibration


def test_executed_notebooks_are_masked_and_their_pictures_are_not(pretend, tmp_path, monkeypatch):
    pretend("alice", "lab7", str(tmp_path))
    for name in ("JUPYTER_PREFER_ENV_PATH", "TQDM_DISABLE"):
        monkeypatch.setenv(name, "1")
    picture = "/ab/alice/cd"
    table = f'<td>Alice</td><td>/data/alice</td><img src="data:image/png;base64,{picture}">'
    (tmp_path / "shown.json").write_text(json.dumps({"text/html": table, "image/png": picture}))
    code = [
        "import json, os; print(os.getcwd() + '/a', 'alice@lab7')",
        "display(json.load(open('shown.json')), raw=True)",
        "open('/data/alice/absent')",
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(new_notebook(cells=list(map(new_code_cell, code)), metadata=kernel), tmp_path / "a.ipynb")
    list(execute_suite(tmp_path, tmp_path / "out", {}))
    texts = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert sorted(texts) == ["a.html", "a.ipynb", "index.html"]
    assert texts["a.ipynb"].count(picture) == 2
    for text in texts.values():
        assert not re.search(f"alice|lab7|{re.escape(str(tmp_path))}", text.replace(picture, ""))
        assert "/data/&lt;user&gt;" in text
