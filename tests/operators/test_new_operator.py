"""An operator's registration is all that the rest of perfkit needs."""

import importlib.util
import subprocess
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

import perfkit as pk
from perfkit.checkup import doctor, selftest
from perfkit.core.built_in import built_ins
from perfkit.profiles.columns import kernel_table

ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(monkeypatch):
    name = "perfkit.operators.negate.registration"
    spec = importlib.util.spec_from_file_location(name, ROOT / "tests/doubles/sixth_operator.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    return module


def test_a_forgotten_registration_is_an_error(folder):
    with pytest.raises(pk.ContractError, match=r"Negate: .*register_built_in"):
        doctor.examine()


def test_it_is_planned_predicted_read_from_a_profile_and_calibrated(folder):
    folder.register_operator()
    case = folder.Negate(4096, name="Neg")
    assert pk.plan(case).cores["units"].sum() == 4096
    assert pk.predict(case).timer == "kernel"
    launch = {"type": "NEG", "input_shapes": "4096", "input_dtypes": "float32", "duration_us": 9.0}
    profile = pk.Profile(kernel_table(pd.DataFrame([launch | {"origin": "profile", "core": "AI_CORE"}])))
    assert profile.cases() == [case]
    calibration = pk.calibrate(profile, "Ascend950PR_9589")
    assert pk.predict(case, calibration=calibration).time_us == pytest.approx(9, rel=0.05)


def test_the_doctor_and_the_selftest_run_it(folder, monkeypatch):
    folder.register_operator()
    assert ("ok", "torch.neg") in [check[:2] for check in doctor.examine()]
    # Another test runs the other operators, which take a minute.
    registered = [built_in for built_in in built_ins() if built_in.case_type is folder.Negate]
    monkeypatch.setattr(selftest, "built_ins", lambda: registered)
    monkeypatch.setattr(selftest, "sweep", partial(pk.sweep, isolate=False))
    checks = {check.subject: check for check in selftest.self_test("cpu")}
    for subject in ("neg reference", "neg vendor", "neg again"):
        assert checks[subject].detail.startswith("2 of 2 right")
    assert checks["cold sweep of reference"].state == "ok"
    assert "by the host's clock" in checks["wall timer"].detail
    assert checks["capture"].detail.endswith("aten::neg")


def test_every_worker_can_afford_to_load_the_registrations():
    code = (
        "import sys; from perfkit.core.built_in import built_ins; built_ins(); "
        "print(*{'scipy.optimize', 'scipy.stats', 'matplotlib', 'triton'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).split() == []
