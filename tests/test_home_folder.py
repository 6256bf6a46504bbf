"""Paths that start with `~`, and a user who has no home folder."""

import pwd
import shutil
from pathlib import Path

import perfkit as pk
from perfkit.ascend.published import read_published
from perfkit.ascend.tools import msprof, toolchain
from perfkit.devices.folders import capture_folder
from perfkit.suite.copying import copy_suite


def test_public_paths_expand_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    pk.write_cases(cases := [pk.Polar(4, 4)], "~/cases.csv")
    assert pk.read_cases("~/cases.csv") == pk.read_cases(tmp_path / "cases.csv") == cases
    assert pk.write_example("~/example") == tmp_path / "example"
    copy_suite(Path("~/suite"))
    shutil.copy(tmp_path / "suite/data/published/timings.csv", tmp_path)
    assert len(read_published("~/timings.csv"))
    assert len(pk.read_profile("~/example").kernels)
    with pk.profile("cpu", keep="~/kept"):
        pass
    assert list(tmp_path.glob("kept/*/trace.json"))
    pk.Calibration.published().save("~/calibration.json")
    assert pk.Calibration.load("~/calibration.json") == pk.Calibration.load(tmp_path / "calibration.json")
    assert not list(Path().iterdir())


def test_a_user_without_a_home_can_capture(monkeypatch):
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert not toolchain.is_installed()
    with capture_folder() as folder:
        assert folder.is_dir()


def test_a_variants_env_and_a_command_expand_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert pk.Variant("mine", env={"PATHS": "~/a:/b:~/c", "WORD": "~x"}).env == {
        "PATHS": f"{tmp_path}/a:/b:{tmp_path}/c",
        "WORD": "~x",
    }
    assert msprof._argv(["~/run", "~/data"], None) == [f"{tmp_path}/run", f"{tmp_path}/data"]
