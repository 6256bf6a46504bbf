"""How a case is computed. Importing this registers the built-in variants."""

from perfkit.kernels import dense, vendor
from perfkit.kernels.cpu import attention, indexer, polar_simd, polar_simt
from perfkit.kernels.registry import KERNELS, Kernel, find_kernel, kernels_of, register
from perfkit.kernels.variant import Variant, knob
from perfkit.specs import Indexer, Pipeline, Polar, SparseAttention, polar
from perfkit.specs.attention.reference import reference as attention_reference
from perfkit.specs.indexer.reference import reference as indexer_reference
from perfkit.specs.pipeline import chain

__all__ = ["Kernel", "Variant", "find_kernel", "kernels_of", "knob", "register"]

_CPU, _NPU = ("cpu",), ("npu",)

KERNELS += [
    Kernel(Polar, "reference", polar.reference, scratch_bytes=lambda case, _: 12 * case.elements),
    Kernel(Polar, "vendor", vendor.polar),
    Kernel(
        Polar, "simd", polar_simd.simd, polar_simd.SimdTiling, _CPU, scratch_bytes=polar_simd.scratch_bytes
    ),
    Kernel(Polar, "simt", polar_simt.simt, polar_simt.SimtTiling, _CPU),
    Kernel(Indexer, "reference", indexer_reference),
    Kernel(Indexer, "vendor", vendor.indexer, devices=_NPU),
    Kernel(Indexer, "tiled", indexer.tiled, indexer.IndexerTiling, _CPU, scratch_bytes=indexer.scratch_bytes),
    Kernel(SparseAttention, "reference", attention_reference),
    Kernel(SparseAttention, "vendor", vendor.attention, devices=_NPU),
    Kernel(SparseAttention, "tiled", attention.tiled, attention.AttentionTiling, _CPU),
    Kernel(
        SparseAttention,
        "dense",
        dense.dense,
        flops=dense.dense_flops,
        scratch_bytes=dense.dense_scratch_bytes,
    ),
    Kernel(Pipeline, "reference", chain(indexer_reference, attention_reference)),
    Kernel(Pipeline, "vendor", chain(vendor.indexer, vendor.attention), devices=_NPU),
    Kernel(Pipeline, "tiled", chain(indexer.default_tiled, attention.default_tiled), devices=_CPU),
]
