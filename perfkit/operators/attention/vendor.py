"""The vendor's attention, through torch_npu."""

from typing import Any

from perfkit.kernels.vendor import call_vendor
from perfkit.operators.attention.contract import attention_of


def vendor(**arguments: Any) -> Any:
    return call_vendor(attention_of(arguments), arguments)
