"""A worker runs the code that the caller has now, under the variant's own variables, and leaks none."""

import importlib
import sys

import numba
import pytest
import torch

import perfkit as pk
from perfkit.bench.identity import code_digest
from tests.bench.brief import sweep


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
def config(tmp_path, monkeypatch):
    """Kernels that reach their settings in each way but directly. They are right where both are 1."""
    sign = "config.SIGN * config.OPTIONS['sign']"
    sources = {
        "config": "SIGN, OPTIONS, _is_loaded = 1, {'sign': 1}, False",
        "helper": f"import config\ndef sign():\n    assert not config._is_loaded\n    return {sign}",
        "kernels": (
            "import torch\nfrom helper import sign\n"
            "def through_a_helper(abs, angle):\n    return torch.polar(abs, sign() * angle)\n"
            f"def importing(abs, angle):\n    import config\n    return torch.polar(abs, {sign} * angle)"
        ),
    }
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("kernels")
    yield sys.modules["config"]
    for name in sources:
        del sys.modules[name]


@pytest.mark.parametrize("kernel", ["through_a_helper", "importing"])
def test_a_setting_in_a_module_that_the_worker_imports_is_seen(config, kernel, tmp_path):
    pk.register(pk.Polar, "mine", getattr(sys.modules["kernels"], kernel))
    config._is_loaded, runs = True, []
    for config.SIGN, config.OPTIONS["sign"] in ((-1, 1), (1, 1), (1, -1), (1, 1)):
        row = sweep(variants="mine", store=tmp_path / "run.jsonl").iloc[0]
        assert row["status"] == ("ok" if config.OPTIONS["sign"] == config.SIGN else "wrong")
        runs.append(row["run"])
    assert runs[1] == runs[3]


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
