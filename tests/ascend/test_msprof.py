"""The msprof collectors, end to end against a stand-in."""

import json
import os
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import perfkit as pk
from perfkit.ascend.tools import msprof
from perfkit.devices.folders import capture_folder, is_accepted

STAND_IN = Path(__file__).parents[1] / "doubles/msprof.py"
CASE, TRUE = pk.Polar((8, 4), (4,)), [sys.executable, "-V"]


@pytest.fixture(autouse=True)
def calls(tmp_path, monkeypatch):
    program = tmp_path / "bin/msprof"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(STAND_IN)])} "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("MSPROF_CALLS", str(tmp_path / "calls"))
    return lambda: [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]


def test_a_case_names_its_kernel_and_its_output_can_be_kept(calls, tmp_path):
    keep = tmp_path / "kept $here"
    profile = pk.profile_kernel(CASE, device="cpu", keep=keep)
    assert profile.kernels["name"].tolist() == ["Polar_1a2b_0"]
    # The stand-in's kernel has one block, whose vector pipe is busy.
    [finding] = profile.diagnose().itertuples()
    assert (finding.limit, "aiv_vec_ratio 0.80" in finding.evidence) == ("core imbalance", True)
    ((_, name, output, *_),) = calls()
    assert name == "--kernel-name=Polar"
    assert not Path(output.removeprefix("--output=")).exists()
    assert pk.read_profile(keep).cores["time_us"].tolist() == [6]
    assert not list(keep.rglob("*.pickle"))


@pytest.mark.parametrize("options", [{}, {"kernel": "Polar"}, {"mode": "simulator", "soc": "Ascend910B3"}])
def test_a_kernel_that_the_chip_lacks_is_refused_before_msprof_runs(options, monkeypatch, tmp_path):
    monkeypatch.setattr(msprof, "find_device", lambda *_: SimpleNamespace(soc="Ascend910B4"))
    with pytest.raises(pk.ContractError, match=r"'Sin', 'Cos', 'Mul' or 'Complex'.*mode='app'"):
        pk.profile_kernel(CASE, **options)
    assert not (tmp_path / "calls").exists()


@pytest.mark.parametrize(
    ("soc", "kernel", "packages"),
    [("Ascend950PR_9589", None, ""), ("Ascend910B4", "Sin", ""), ("Ascend910B4", None, "/x/own_math")],
)
def test_a_kernel_that_may_run_is_not_refused(soc, kernel, packages, monkeypatch):
    monkeypatch.setattr(msprof, "find_device", lambda *_: SimpleNamespace(soc=soc))
    monkeypatch.setattr(msprof, "_collect", lambda options, *_: options)
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", packages)
    assert pk.profile_kernel(CASE, kernel=kernel) == ["op", f"--kernel-name={kernel or 'Polar'}"]


def test_a_registered_variant_runs_in_the_child_and_is_checked_there():
    pk.register(pk.Polar, "mirrored", lambda abs, angle: torch.polar(abs, -angle))
    with pytest.raises(pk.CaptureError, match=r"case failed.*Mismatch"):
        pk.profile_kernel(CASE, "mirrored", "Polar", device="cpu")


def test_the_child_has_the_variants_env_and_the_callers_settings(tmp_path):
    def telling(abs, angle):
        (tmp_path / "seen").write_text(f"{os.environ.get('BUILD')} {torch.is_grad_enabled()}")
        return torch.ops.aten.polar(abs, angle)

    pk.register(pk.Polar, "telling", telling)
    with torch.no_grad():
        pk.profile_kernel(CASE, pk.Variant("telling", env={"BUILD": "simd"}), "Polar", device="cpu")
    assert (tmp_path / "seen").read_text() == "simd False"
    with pytest.raises(pk.ContractError, match="built-in operator would run"):
        pk.profile_kernel(CASE, pk.Variant("vendor", env={"ASCEND_CUSTOM_OPP_PATH": tmp_path}), device="cpu")


def test_arguments_reach_a_script_as_they_are(tmp_path):
    script, odd = tmp_path / "my script.py", ["two words", "$HOME; 'x'", ""]
    script.write_text("import json, sys; json.dump(sys.argv[2:], open(sys.argv[1], 'w'))")
    pk.profile_kernel([script, tmp_path / "seen", *odd], kernel="Cast")
    assert json.loads((tmp_path / "seen").read_text()) == odd


def test_groups_are_passes_under_msprof_and_one_run_under_msprof_op(calls):
    for mode, kernel, runs in (("app", None, 2), ("op", "Polar", 3)):
        kernels = pk.profile_kernel(TRUE, kernel=kernel, mode=mode, counters=["pipe", "l2"]).kernels
        assert kernels[["aiv_vec_ratio", "aiv_write_cache_hit"]].iloc[-1].tolist() == [0.8, 0.8]
        assert len(calls()) == runs


def test_the_simulator():
    profile = pk.profile_kernel(TRUE, kernel="Polar", mode="simulator", soc="Ascend910B3")
    assert profile.instructions[["core", "cycles", "origin"]].to_numpy().tolist() == [
        ["core0.veccore0", 64, "simulated"]
    ]


@pytest.mark.parametrize(
    ("environment", "argv", "options", "words"),
    [
        ({"MSPROF_FAULT": "no driver"}, TRUE, {"mode": "app"}, "status 255.*driver version"),
        ({"MSPROF_FAULT": "no driver"}, TRUE, {"kernel": "Polar"}, "no readable profile.*driver version"),
        ({"MSPROF_FAULT": "export"}, TRUE, {"mode": "app"}, "--export.*no python3"),
        ({}, TRUE, {"kernel": "Softmax"}, "No kernel matched"),
        ({}, TRUE, {"kernel": "Softmax", "mode": "app"}, "captured Cast"),
        ({}, [sys.executable, "-c", "1/0"], {"mode": "app"}, "program failed.*ZeroDivisionError"),
        (
            {"MSPROF_KERNELS": "LightningIndexerGrad_0"},
            TRUE,
            {"kernel": "LightningIndexer"},
            "captured LightningIndexerGrad",
        ),
        ({}, TRUE, {"kernel": "Polar", "mode": "simulator", "soc": "Ascend999"}, "invalid value Ascend999"),
        ({}, ["false"], {"kernel": "Polar"}, "program failed"),
        ({"MSPROF_FAULT": "replay"}, TRUE, {"kernel": "Polar"}, "no counter tables.*Replay failed"),
        ({"MSPROF_KERNELS": "add_rms_norm_0"}, TRUE, {"kernel": "add"}, "captured add_rms_norm"),
        ({"PATH": ""}, TRUE, {"mode": "app"}, "set_env.sh"),
    ],
)
def test_failures_give_their_cause(environment, argv, options, words, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(pk.CaptureError, match=f"(?s){words}"):
        pk.profile_kernel(argv, **options)


def test_a_timeout_stops_the_program_too_and_keeps_the_log(tmp_path):
    with pytest.raises(pk.CaptureError, match="timeout of 3 s"):
        pk.profile_kernel(
            ["sh", "-c", "echo $$; exec sleep 600"], mode="app", timeout_s=3, keep=tmp_path / "kept"
        )
    for pid in map(int, next(tmp_path.glob("kept/*/msprof.log")).read_text().split()):
        assert not psutil.pid_exists(pid) or psutil.wait_procs([psutil.Process(pid)], timeout=10)[0]


@pytest.mark.parametrize(
    ("arguments", "options", "argument"),
    [
        (["python run.py"], {"mode": "app"}, "case_or_argv"),
        ([["--output=/x"]], {"mode": "app"}, "case_or_argv"),
        ([TRUE], {}, "kernel"),
        ([TRUE], {"kernel": "a b"}, "kernel"),
        ([CASE, "reference"], {}, "kernel"),
        ([CASE, "smid"], {}, "variant"),
        ([CASE], {"mode": "simulator"}, "soc"),
        ([CASE], {"mode": "trace"}, "mode"),
        ([CASE], {"counters": "memory_access"}, "counters"),
        ([CASE], {"counters": "pipes"}, "counters"),
    ],
)
def test_bad_arguments_are_named_before_anything_runs(arguments, options, argument, tmp_path):
    with pytest.raises(pk.ContractError) as caught:
        pk.profile_kernel(*arguments, **options)
    assert caught.value.argument == argument
    assert not (tmp_path / "calls").exists()


def test_a_cache_folder_that_msprof_would_refuse_is_passed_over(tmp_path, monkeypatch):
    tmp_path.chmod(0o775)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with capture_folder() as folder:
        assert tmp_path not in folder.parents
        assert is_accepted(folder)


def test_a_users_in_place_operator_runs_in_the_child():
    @pk.operator(reference=lambda x: x.mul_(2))
    def Double(size):
        return {"x": torch.randn(size)}

    assert len(pk.profile_kernel(Double(8), lambda x: x.add_(x), mode="app", device="cpu").kernels)
    with pytest.raises(pk.CaptureError, match="updated x"):
        pk.profile_kernel(Double(8), lambda x: x * 2, mode="app", device="cpu")
