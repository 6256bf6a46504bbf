"""The cell magic, and what objects show in a notebook."""

import pytest
import torch
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import perfkit as pk


@pytest.fixture
def shell(tmp_path):
    config = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell(config=config, ipython_dir=str(tmp_path), user_ns={"torch": torch})
    shell.run_line_magic("load_ext", "perfkit")
    yield shell
    shell.restore_sys_module_state()


def test_the_magic_runs_a_cell_once_and_keeps_its_names(shell, tmp_path):
    shell.user_ns.update(runs=0, folder=tmp_path / "raw output")
    cell = "runs += 1\nproduct = torch.ones(8, 8) @ torch.ones(8, 8)"
    profile = shell.run_cell_magic("perfkit", 'kept --device cpu --keep "$folder"', cell)
    assert (shell.user_ns["runs"], shell.user_ns["product"][0, 0]) == (1, 8)
    assert shell.user_ns["kept"] is profile
    assert "aten::matmul" in profile._repr_html_()
    assert list(shell.user_ns["folder"].rglob("trace.json"))


@pytest.mark.parametrize(
    ("line", "cell", "error"),
    [
        ("kept -d cpu", "1 / 0", ZeroDivisionError),
        ("kept -d cpu", "ran = True\n(", SyntaxError),
        ("kept -d tpu", "ran = True", pk.ContractError),
        ("2fast -d cpu", "ran = True", pk.ContractError),
        ("kept --nonsense", "ran = True", UsageError),
    ],
)
def test_the_magic_raises_and_can_be_used_again(shell, line, cell, error):
    with pytest.raises(error):
        shell.run_cell_magic("perfkit", line, cell)
    assert not {"kept", "ran"} & shell.user_ns.keys()
    assert "no kernel launches" in shell.run_cell_magic("perfkit", "-d cpu", "pass")._repr_html_()


def test_the_magic_takes_a_comment_and_a_variable_that_is_none(shell, tmp_path):
    shell.user_ns.update(device=None, folder=tmp_path)
    line = "kept --device $device --keep $folder/run#1  # don't use $other"
    assert shell.run_cell_magic("perfkit", line, "torch.ones(1)") is shell.user_ns["kept"]
    assert (tmp_path / "run#1").is_dir()


@pytest.mark.parametrize("body", ["", "\nran = True"])
def test_the_magic_has_help(shell, capsys, body):
    assert shell.run_cell(f"%%perfkit --help{body}").success
    assert "--counters" in capsys.readouterr().out
    assert "ran" not in shell.user_ns


def test_a_case_shows_its_work_and_its_name_stays_text():
    case = pk.Indexer(kv_len=tuple(range(5000)), name="<script>")
    shown = case._repr_html_()
    assert f"{case.flops:,} FLOPs" in shown
    assert "<script>" not in shown
    assert "&lt;script&gt;" in shown
    assert len(shown) < 3000


def test_a_profile_shows_its_origin_and_costliest_kernels(tmp_path):
    profile = pk.read_profile(pk.write_example(tmp_path))
    shown = profile._repr_html_()
    assert "synthetic" in shown
    assert shown.index("LightningIndexer") < shown.index("Transpose")
    assert "<i>" not in pk.Profile(profile.kernels.assign(type="<i>", name="<i>"))._repr_html_()
    assert "no kernel launches" in pk.Profile()._repr_html_()


def test_a_capture_shows_its_profile_once_it_has_one():
    with pk.profile("cpu") as capture:
        assert ("no result yet" in repr(capture), capture._repr_html_()) == (True, None)
        torch.ones(4).sin()
    assert "aten::sin" in capture._repr_html_()
