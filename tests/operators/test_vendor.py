"""The vendor's calls against older installs. `tests/devices/test_torch_npu.py` binds them to a real wheel."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import perfkit as pk
from perfkit import software
from perfkit.core.registry import find_kernel
from perfkit.errors import Unavailable
from perfkit.kernels import vendor
from perfkit.operators.attention.vendor import vendor as attention
from perfkit.operators.indexer.vendor import vendor as indexer
from perfkit.operators.polar import vendor as polar
from perfkit.workers.outcome import outcome_of

CASE = pk.Indexer(kv_len=16, heads=8, layout_query="BSND", layout_kv="BSND")
SCHEMA = (
    "npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *, int sparse_count=2048, "
    "Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None) -> Tensor"
)


@pytest.fixture
def install(monkeypatch):
    """A torch_npu with one operator, which has few arguments."""
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(__version__="2.7.1"))
    monkeypatch.setattr(vendor, "installed", vendor.installed.__wrapped__)

    def installed(function):
        function._schema = torch._C.parse_schema(SCHEMA)
        operators = SimpleNamespace(npu_lightning_indexer=SimpleNamespace(default=function))
        monkeypatch.setattr(torch.ops, "npu", operators)

    return installed


def test_a_missing_argument_is_left_out_only_at_its_default(install):
    install(lambda **passed: set(passed))
    assert indexer(**CASE.inputs()) == {
        *("query", "key", "weights", "sparse_count", "actual_seq_lengths_query", "actual_seq_lengths_key")
    }
    for name, value in {"sparse_mode": 0, "return_value": True, "block_table": torch.zeros(1, 1)}.items():
        with pytest.raises(Unavailable, match=f"torch_npu 2.7.1 has no argument {name}") as raised:
            indexer(**CASE.inputs() | {name: value})
        assert raised.value.argument == name


def test_a_missing_operator_makes_a_skipped_row(install):
    install(lambda: None)
    with pytest.raises(Unavailable, match="has no npu_sparse_flash_attention") as raised:
        attention(**pk.SparseAttention(kv_len=16, heads=8).inputs())
    assert outcome_of(raised.value).status == "skipped"


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ("aclnnLightningIndexer or aclnnLightningIndexerGetWorkspaceSize not in libopapi.so", Unavailable),
        ("call aclnnLightningIndexer failed", RuntimeError),
    ],
)
def test_an_operator_that_cann_lacks_is_told_from_one_that_fails(install, message, error):
    def failing(**passed):
        raise RuntimeError(message)

    install(failing)
    with pytest.raises(error, match="aclnnLightningIndexer"):
        indexer(**CASE.inputs())


@pytest.mark.parametrize(
    ("soc", "build", "env", "runs"),
    [
        (None, "simt", None, False),
        ("Ascend910B4", "simt", None, False),
        ("Ascend950PR_9589", "simd", None, False),
        ("Ascend950PR_9589", "simd", {"ASCEND_GLOBAL_LOG_LEVEL": "3"}, False),
        ("Ascend950PR_9589", "simt", None, True),
        ("Ascend950PR_9589", "simd", {"ASCEND_CUSTOM_OPP_PATH": "/opt/simd"}, True),
    ],
)
def test_a_named_build_never_runs_another(monkeypatch, soc, build, env, runs):
    monkeypatch.setattr(polar, "soc_holding", lambda tensor: soc)
    for name in ("ASCEND_CUSTOM_OPP_PATH", "ASCEND_OPP_PATH"):
        monkeypatch.delenv(name, raising=False)
    inputs, variant = pk.Polar(4, 4).inputs(), pk.Variant("vendor", build=build, env=env)
    kernel = find_kernel(pk.Polar, "vendor", "npu", "polar")
    if runs:
        assert kernel.launch(variant, "polar", inputs).function is polar.vendor
    else:
        with pytest.raises(Unavailable, match="build"):
            kernel.launch(variant, "polar", inputs)


@pytest.mark.parametrize(
    ("exported", "config", "visible"),
    [
        ("", None, ""),
        (":", "load_priority=\n", ""),
        ("", "#load_priority=a\nload_priority=removed\n", ""),
        ("/x/simd_math:", None, "/x/simd_math"),
        ("", "load_priority=a\n", "{0}/a"),
        ("/x/simd_math", "load_priority=b,a\n", "/x/simd_math:{0}/b:{0}/a"),
    ],
)
def test_canns_own_build_is_refused_beside_a_custom_package(monkeypatch, tmp_path, exported, config, visible):
    monkeypatch.setattr(polar, "soc_holding", lambda tensor: "Ascend950PR_9589")
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", exported)
    monkeypatch.setenv("ASCEND_OPP_PATH", str(tmp_path))
    for name in "ab":
        (tmp_path / "vendors" / name).mkdir(parents=True)
    if config:
        (tmp_path / "vendors/config.ini").write_text(config)
    assert software.custom_op_path() == visible.format(tmp_path / "vendors")
    inputs = pk.Polar(4, 4).inputs()
    polar.require_build(pk.Variant("vendor", build="simt", env={"ASCEND_CUSTOM_OPP_PATH": "/x"}), inputs)
    with pytest.raises(Unavailable, match="custom package may replace") if visible else nullcontext():
        polar.require_build(pk.Variant("vendor", build="simt"), inputs)


class OnNpu(torch.Tensor):
    device = SimpleNamespace(type="npu")


@pytest.mark.parametrize(
    ("abs", "angle", "ranks"),
    [
        ((2, 3, 4), (4,), (3, 3)),
        ((), (2, 1, 3, 4), (4, 4)),
        ((1,) * 6, (2, 3, 4), (6, 6)),
        ((3, 4), (4,), (2, 1)),
    ],
)
def test_an_npu_gets_polars_inputs_in_one_format(monkeypatch, abs, angle, ranks):
    inputs = pk.Polar(abs, angle).inputs()
    expected = torch.polar(**inputs)
    monkeypatch.setattr(torch, "polar", spy := mock.Mock(wraps=torch.polar))
    result = polar.vendor(*(tensor.as_subclass(OnNpu) for tensor in inputs.values()))
    assert torch.equal(result, expected)
    assert tuple(tensor.ndim for tensor in spy.call_args.args) == ranks
    assert [tensor.data_ptr() for tensor in spy.call_args.args] == [t.data_ptr() for t in inputs.values()]


def test_inputs_for_an_npu_load_torch_npu_or_say_why_not(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    for device, words in [("npu:0", "needs torch_npu.*set_env.sh"), ("gpu", "a device that torch can use")]:
        with pytest.raises(pk.ContractError, match=words) as raised:
            pk.Polar(4, 4).inputs(device)
        assert raised.value.argument == "device"
