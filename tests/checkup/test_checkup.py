import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

import perfkit as pk
from perfkit import cli, software
from perfkit.checkup import doctor, selftest
from perfkit.checkup.checks import Check
from perfkit.devices import find_device
from perfkit.devices.npu import Npu


def line(checks, subject):
    return next(check for check in checks if check.subject == subject)


@pytest.fixture
def cann(tmp_path, monkeypatch):
    record = tmp_path / "x86_64-linux/ascend_toolkit_install.info"
    record.parent.mkdir()
    record.write_text("package_name=Ascend-cann-toolkit\ninnerversion=V100\nversion=8.5.0\n")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))


def test_doctor_gives_a_fix_for_each_thing_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    checks = doctor.examine()
    missing = {check.subject: check.fix for check in checks if check.state == "missing"}
    assert {"npu", "CANN", "torch_npu", "npu_kv_quant_sparse_flash_attention"} <= set(missing)
    assert all(missing.values())
    assert line(checks, "torch.polar").state == "ok"
    shown = CliRunner().invoke(cli.app, ["doctor"])
    assert (shown.exit_code, shown.output.count("Fix:")) == (0, len(missing))


def test_doctor_tells_a_torch_npu_that_cannot_load_from_none(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    monkeypatch.setattr(software, "version_of", lambda name: "2.9.0")
    check = line(doctor.examine(), "torch_npu")
    assert "2.9.0 does not load" in check.detail
    assert "set_env.sh" in check.fix
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD=0" in check.fix


def test_doctor_wants_triton_ascend_where_there_is_an_npu(monkeypatch, cann):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    monkeypatch.setitem(sys.modules, "triton.backends.ascend", None)
    monkeypatch.setattr(doctor, "has_npu", lambda: True)
    checks = doctor.examine()
    assert line(checks, "CANN").detail == "8.5.0"
    assert "triton-ascend" in line(checks, "Triton").fix


@pytest.mark.parametrize(
    ("chip", "failure", "detail"),
    [("", RuntimeError("aclInit\nmore"), "fails: aclInit"), ("Ascend310P3", None, "not supported")],
)
def test_doctor_blames_an_unusable_npu_and_not_its_operators(monkeypatch, chip, failure, detail):
    monkeypatch.setattr(doctor, "_devices", lambda kind: [SimpleNamespace(name="npu:0", chip=chip)])
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=failure))
    check, usable = doctor._npus(Check("ok", "torch_npu", "2.9.0"))
    assert (check.state, usable) == ("missing", [])
    assert check.detail.endswith(detail)


@pytest.mark.parametrize(
    ("mode", "foreign", "words"),
    [
        (0o755, "", ""),
        (None, "", "there is no"),
        (0o775, "", "others can write"),
        (0o755, "msprof", "msprof belongs to another user"),
        (0o755, "msprof.py", "msprof.py belongs to another user"),
    ],
)
def test_doctor_checks_msprof_as_an_export_does(tmp_path, monkeypatch, mode, foreign, words):
    program = tmp_path / "tools/profiler/bin/msprof"
    script = tmp_path / "tools/profiler/profiler_tool/analysis/msprof/msprof.py"
    for path, path_mode in [(program, 0o755), (script, mode)]:
        path.parent.mkdir(parents=True)
        if path_mode:
            path.touch()
            path.chmod(path_mode)
    (tmp_path / "msprof").symlink_to(program)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(software, "has_trusted_owner", lambda path: path.name != foreign)
    check = doctor._msprof()
    assert (check.state, bool(check.fix)) == (("missing", True) if words else ("ok", False))
    assert words in check.detail


def test_a_check_prints_no_home_path():
    assert str(Check("ok", "msprof", f"{Path.home()}/bin/msprof")).endswith(" ~/bin/msprof")


def test_an_npus_rows_get_its_versions(monkeypatch, cann):
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(__version__="2.9.0"))
    monkeypatch.setattr(torch, "npu", None, raising=False)
    monkeypatch.setattr(software, "version_of", {"triton-ascend": "3.2.0"}.get)
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", "/opt/simd")
    assert Npu("npu", 0).software() == {
        "torch_version": torch.__version__,
        "triton_version": "triton-ascend 3.2.0",
        "torch_npu_version": "2.9.0",
        "cann_version": "8.5.0",
        "custom_op_path": "/opt/simd",
    }


@pytest.mark.parametrize(
    ("chip", "reported", "mib"), [("Ascend910B4", 0, 96), ("Ascend910B4", 2**25, 32), ("Ascend999", 0, 192)]
)
def test_the_flush_is_sized_to_the_chip(monkeypatch, chip, reported, mib):
    properties = SimpleNamespace(L2_cache_size=reported)
    backend = SimpleNamespace(get_device_name=lambda _: chip, get_device_properties=lambda _: properties)
    monkeypatch.setattr(torch, "npu", backend, raising=False)
    assert Npu("npu", 0).cache_bytes == mib * 2**20


def test_selftest_passes_the_built_in_variants_and_fails_a_wrong_one(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(selftest, "_timer", lambda *_: 1 / 0)
    pk.register(
        pk.Polar, "swapped", lambda abs, angle, out=None: torch.polar(angle.expand_as(abs * angle), abs)
    )
    pk.register(pk.Polar, "crashing", lambda **inputs: os.abort())
    shown = CliRunner().invoke(cli.app, ["selftest", "--device", "cpu"])
    states = [text.split()[:3] for text in shown.stdout.splitlines() if text[:1].isalpha()]
    assert shown.exit_code == 1
    assert [rest for state, *rest in states if state != "ok"] == [
        ["polar", "swapped"],
        ["polar", "crashing"],
        ["wall", "timer"],
    ]
    assert {("polar", "simt"), ("kv_quant_sparse_flash_attention", "dense"), ("capture", "1")} <= {
        tuple(rest) for _, *rest in states
    }
    assert "wrong on Polar(" in shown.stdout
    assert "ZeroDivisionError" in shown.stdout
    (file,) = tmp_path.iterdir()
    assert file.name in shown.stdout
    assert "wrong on Polar(" in file.read_text()
    assert "3 failed" in file.read_text()
    again = CliRunner().invoke(cli.app, ["selftest", "--device", "cpu", "-o", file.name])
    assert "expected a new file" in str(again.exception) + again.output


@pytest.mark.parametrize(("timer_us", "agrees"), [(1, False), (900, True), (1e6, False)])
def test_a_timer_in_the_wrong_unit_fails(monkeypatch, timer_us, agrees):
    row = {"status": "ok", "samples_us": [timer_us], "time_us": timer_us}
    monkeypatch.setattr(selftest, "_long_case", lambda: pk.Polar(8, 8))
    monkeypatch.setattr(selftest, "sweep", lambda *_, **__: SimpleNamespace(iloc=[row]))
    monkeypatch.setattr(type(find_device("cpu")), "time_us", lambda *_: 1000)
    assert (next(selftest._timer(find_device("cpu"), "wall", {})).state == "ok") == agrees


def test_selftest_leaves_out_only_what_a_chips_contract_refuses():
    everywhere, on_a2 = (selftest.cases_for(SimpleNamespace(soc=soc)) for soc in (None, "Ascend910B4"))
    assert selftest.cases_for(SimpleNamespace(soc="Ascend950PR_9589")) == everywhere
    assert {case.quant for case in set(everywhere) - set(on_a2)} == {"fp8"}
