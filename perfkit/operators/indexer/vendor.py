"""The vendor's indexer, through torch_npu."""

from typing import Any

from perfkit.kernels.vendor import call_vendor
from perfkit.operators.indexer.contract import indexer_of


def vendor(**arguments: Any) -> Any:
    return call_vendor(indexer_of(arguments), arguments)
