"""Tiled compressed attention: sparse attention's kernel, given the keys of both caches."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from typing_extensions import Self

from perfkit.core.rules import Arguments
from perfkit.operators.attention.cpu import AttentionTiling, attend
from perfkit.operators.batch.cpu_gather import Cache
from perfkit.operators.batch.layout import Request
from perfkit.operators.compressed_attention.layout import max_keys
from perfkit.operators.compressed_attention.reference import CompressedCall


@dataclass(frozen=True)
class CompressedTiling(AttentionTiling):
    def resolved(self, arguments: Arguments) -> Self:
        return self.for_keys(arguments["q"], max_keys(arguments))


def tiled(*, tiling: CompressedTiling, **arguments: Any) -> Tensor | tuple[Tensor, ...]:
    call = CompressedCall(arguments)
    original = Cache(call.batch, call.key)
    compressed = Cache(call.compressed.batch, call.compressed.key) if call.compressed else None

    def addresses_of(request: Request, row: int) -> np.ndarray | None:
        window = call.window(request, row)
        addresses = original.addresses(request, np.arange(window.start, window.stop))
        if compressed:
            addresses = np.append(addresses, compressed.addresses(request, call.listed(request, row).numpy()))
        # In this operator, a row with no key gives zeros and does not count its sink.
        return addresses[None] if len(addresses) else None

    return attend(call, addresses_of, tiling)
