"""The operators' public functions and cases describe every parameter."""

import inspect
import re

import pytest

import perfkit as pk

PUBLIC = [
    *(getattr(pk.ops, name) for name in pk.ops.__all__),
    *(pk.quantise, pk.dequantise, pk.pack_kv, pk.unpack_kv, pk.quantisation_loss),
    *(pk.Polar, pk.Indexer, pk.SparseAttention, pk.Pipeline, pk.DenseAttention, pk.CompressedAttention),
]


@pytest.mark.parametrize("function", PUBLIC, ids=lambda function: function.__name__)
def test_args_lists_each_parameter_once(function):
    section = inspect.getdoc(function).partition("Args:\n")[2]
    listed = ", ".join(re.findall(r"^    (\w[\w, ]*):", section, re.MULTILINE)).split(", ")
    assert sorted(listed) == sorted(inspect.signature(function).parameters)
