"""The vendor's calls against older installs. `tests/devices/test_torch_npu.py` binds them to a real wheel."""

import sys
from types import SimpleNamespace

import pytest
import torch

import perfkit as pk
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
    inputs, variant = pk.Polar(4, 4).inputs(), pk.Variant("vendor", build=build, env=env)
    kernel = find_kernel(pk.Polar, "vendor", "npu", "polar")
    if runs:
        assert kernel.launch(variant, "polar", inputs).function is polar.vendor
    else:
        with pytest.raises(Unavailable, match="build"):
            kernel.launch(variant, "polar", inputs)
