"""A worker runs the code that the caller has now, under the variant's own variables, and leaks none."""

import importlib
import sys

import numba
import numpy as np
import pytest
import torch

import perfkit as pk
from perfkit.workers.identity import code_digest
from tests.brief import sweep


@pytest.fixture
def module(tmp_path, monkeypatch):
    """A kernel that is right only where SIGN is 1."""
    (tmp_path / "signed.py").write_text(
        "import os, torch\nSIGN = int(os.environ.get('SIGN', 1))\n"
        "def kernel(abs, angle):\n    return torch.polar(abs, SIGN * angle)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("signed")
    del sys.modules["signed"]


def test_a_module_reads_its_variants_env(module):
    pk.register(pk.Polar, "mine", module.kernel)
    assert sweep(variants=["mine", pk.Variant("mine", env={"SIGN": "-1"})])["status"].tolist() == [
        "ok",
        "wrong",
    ]


def test_a_constant_set_from_outside_its_module_is_seen(module, tmp_path):
    names = {"signed": module, "__name__": "__main__"}
    pk.register(pk.Polar, "mine", eval("lambda abs, angle: signed.kernel(abs, angle)", names))
    for module.SIGN, status in ((1, "ok"), (-1, "wrong")):
        assert sweep(variants="mine", store=tmp_path / "run.jsonl")["status"].tolist() == [status]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes and imports modules, in order."""

    def write(**sources):
        for name, source in sources.items():
            file = tmp_path / f"{name.replace('__', '/')}.py"
            file.parent.mkdir(exist_ok=True)
            file.write_text(source)
        importlib.invalidate_caches()
        return [importlib.import_module(name.replace("__", ".")) for name in sources]

    monkeypatch.syspath_prepend(tmp_path)
    yield write
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in repr(vars(module).get("__spec__")):
            del sys.modules[name]
    pk.stop_workers()


def register_signed(project, top, inside, sign):
    """A kernel that is right where `sign` is 1."""
    body = f"    {inside}\n    return torch.polar(abs, {sign} * angle)"
    source = f"import torch\n{top}\ndef kernel(abs, angle):\n{body}"
    (kernels,) = project(kernels=source)
    pk.register(pk.Polar, "mine", kernels.kernel)
    return kernels


def status(variant="mine", **options):
    return sweep(variants=variant, **options)["status"].item()


@pytest.mark.parametrize("isolate", [True, False])
@pytest.mark.parametrize(
    "route",
    [
        ("from helper import sign", "", "sign()"),
        ("", "import helper", "helper.sign()"),
        ("", "from ours import config", "config.SIGN * config.OPTIONS['sign']"),
        ("import ours.config", "", "ours.config.SIGN * ours.config.OPTIONS['sign']"),
    ],
)
def test_a_setting_is_seen_however_the_kernel_reaches_it(project, route, isolate, tmp_path):
    config, _ = project(
        ours__config="SIGN, OPTIONS = 1, {'sign': 1}",
        helper="from ours import config\ndef sign():\n    return config.SIGN * config.OPTIONS['sign']",
    )
    register_signed(project, *route)
    runs = []
    for config.SIGN, config.OPTIONS["sign"] in ((1, 1), (np.int64(-1), 1), (1, -1), (1, 1)):
        row = sweep(variants="mine", store=tmp_path / "run.jsonl", isolate=isolate).iloc[0]
        assert row["status"] == ("ok" if config.OPTIONS["sign"] == config.SIGN else "wrong")
        runs.append(row["run"])
    assert runs[0] == runs[3]


def test_a_setting_that_was_undone_before_the_worker_used_it_is_gone(project):
    config, _ = project(config="SIGN = 1", helper="import config\ndef sign():\n    return config.SIGN")
    pk.register(pk.Polar, "other", lambda abs, angle: torch.polar(abs, angle))
    config.SIGN = -1
    assert status("other") == "ok"
    config.SIGN = 1
    register_signed(project, "import helper", "", "helper.sign()")
    assert status() == "ok"


def test_what_a_worker_derived_from_an_old_setting_does_not_stay(project):
    config, _ = project(config="SIGN = 1", helper="import config\ndef sign(own=config.SIGN):\n    return own")
    register_signed(project, "", "import helper", "helper.sign()")
    config.SIGN = -1
    status()
    config.SIGN = 1
    assert status() == "ok"


def test_an_env_variant_gets_the_settings_that_its_variables_cannot_affect(project):
    (config,) = project(
        config="import os\nSIGN = 2 - 1\nOWN = {'sign': 1}\nOWN['sign'] = int(os.environ.get('OWN', 2))"
    )
    register_signed(project, "import config", "", "config.SIGN * config.OWN['sign']")
    config.SIGN = -1
    assert status(pk.Variant("mine", env={"OWN": "-1"})) == "ok"


def test_a_worker_loads_for_itself_what_the_caller_has_loaded(project):
    source = """
lib, loaded, _is_used = None, False, False
def sign():
    global lib, loaded
    if not loaded:
        lib, loaded = abs, True
    return -1 if _is_used else lib(1)
"""
    (backend,) = project(backend=source)
    register_signed(project, "", "import backend", "backend.sign()")
    backend.sign()
    backend._is_used = True
    assert status() == "ok"


def test_old_constants_do_not_meet_edited_code(project, tmp_path):
    project(helper="SIGN = 1\ndef sign():\n    return SIGN")
    register_signed(project, "from helper import sign", "", "sign()")
    (tmp_path / "helper.py").write_text("SIGN = -1\ndef sign():\n    return -SIGN")
    assert status() == "ok"


def test_in_the_callers_process_a_reload_or_a_new_tensor_is_measured_again(project, tmp_path):
    (helper,) = project(helper="def sign():\n    return 1")
    kernels = register_signed(project, "WEIGHT = torch.ones(())", "import helper", "WEIGHT * helper.sign()")
    options = {"store": tmp_path / "run.jsonl", "isolate": False}
    (tmp_path / "helper.py").write_text("def sign():\n    return -1")
    assert status(**options) == "ok"
    importlib.reload(helper)
    assert status(**options) == "wrong"
    kernels.WEIGHT = -torch.ones(())
    assert status(**options) == "ok"


def test_an_edit_is_measured_again_once_it_is_reloaded(module, tmp_path):
    names = {"signed": module, "__name__": "__main__"}
    pk.register(pk.Polar, "mine", eval("lambda abs, angle: signed.kernel(abs, angle)", names))
    source = tmp_path / "signed.py"
    source.write_text(source.read_text().replace("SIGN * angle", "-SIGN * angle"))
    for status in ("ok", "wrong"):
        assert sweep(variants="mine", store=tmp_path / "run.jsonl")["status"].tolist() == [status]
        importlib.reload(module)


def test_a_numba_helper_is_compiled_with_todays_constants():
    names = {"torch": torch, "__name__": "__main__"}
    names["sign"] = numba.njit(eval("lambda: SIGN", names))
    pk.register(pk.Polar, "mine", eval("lambda abs, angle: torch.polar(abs, sign() * angle)", names))
    for names["SIGN"], status in ((1, "ok"), (-1, "wrong")):
        assert sweep(variants="mine")["status"].tolist() == [status]


def test_a_functions_attribute_and_a_build_folder_are_part_of_its_code(tmp_path):
    def kernel():
        return tmp_path / "libk.so"

    digests = {code_digest(kernel)}
    kernel.repeats = 10
    digests.add(code_digest(kernel))
    (tmp_path / "libk.so").write_bytes(b"rebuilt")
    assert len(digests | {code_digest(kernel)}) == 3


def test_a_variant_cannot_change_torchs_settings_for_the_others():
    def careless(abs, angle):
        torch.set_default_dtype(torch.float64)
        return torch.polar(abs, angle)

    pk.register(pk.Polar, "careless", careless)
    pk.register(pk.Polar, "innocent", lambda abs, angle: torch.polar(abs, angle + torch.zeros(angle.shape)))
    assert sweep(variants=["careless", "innocent"])["status"].tolist() == ["ok", "ok"]


def test_a_reason_never_quotes_an_envs_value(tmp_path):
    def telling(abs, angle):
        raise ValueError(f"refused {importlib.import_module('os').environ['TOKEN']}")

    pk.register(pk.Polar, "telling", telling)
    results = sweep(variants=pk.Variant("telling", env={"TOKEN": "hunter2"}), store=tmp_path / "run.jsonl")
    assert results["reason"].tolist() == ["ValueError: refused $TOKEN"]
    assert "hunter2" not in (tmp_path / "run.jsonl").read_text()
