"""How a case is computed. Importing this registers the built-in variants."""

from perfkit.kernels import dense, vendor
from perfkit.kernels.cpu import attention, indexer, polar_simd, polar_simt
from perfkit.kernels.registry import KERNELS, Kernel, find_kernel, kernels_of, register
from perfkit.kernels.triton import attention as triton_attention
from perfkit.kernels.triton import indexer as triton_indexer
from perfkit.kernels.triton import polar as triton_polar
from perfkit.kernels.variant import Variant, knob
from perfkit.specs import Indexer, Pipeline, Polar, SparseAttention, polar
from perfkit.specs.attention.reference import reference as attention_reference
from perfkit.specs.indexer.reference import reference as indexer_reference
from perfkit.specs.pipeline import chain

__all__ = ["Kernel", "Variant", "find_kernel", "kernels_of", "knob", "register"]

_CPU, _NPU, _TRITON = ("cpu",), ("npu",), ("cuda", "npu")

KERNELS += [
    Kernel(Polar, "reference", polar.reference, scratch_bytes=lambda case, _: 12 * case.elements),
    Kernel(Polar, "vendor", vendor.polar),
    Kernel(Polar, "simd", polar_simd.simd, polar_simd.SimdTiling, _CPU, polar_simd.scratch_bytes),
    Kernel(Polar, "simd", triton_polar.simd, triton_polar.SimdTiling, _TRITON, polar_simd.scratch_bytes),
    Kernel(Polar, "simt", polar_simt.simt, polar_simt.SimtTiling, _CPU),
    Kernel(Polar, "simt", triton_polar.simt, triton_polar.SimtTiling, _TRITON),
    Kernel(Indexer, "reference", indexer_reference),
    Kernel(Indexer, "vendor", vendor.indexer, devices=_NPU),
    Kernel(Indexer, "tiled", indexer.tiled, indexer.IndexerTiling, _CPU, indexer.scratch_bytes),
    Kernel(
        Indexer, "tiled", triton_indexer.tiled, triton_indexer.Tiling, _TRITON, triton_indexer.scratch_bytes
    ),
    Kernel(SparseAttention, "reference", attention_reference),
    Kernel(SparseAttention, "vendor", vendor.attention, devices=_NPU),
    Kernel(SparseAttention, "tiled", attention.tiled, attention.AttentionTiling, _CPU),
    Kernel(
        SparseAttention,
        "tiled",
        triton_attention.tiled,
        triton_attention.Tiling,
        _TRITON,
        triton_attention.scratch_bytes,
    ),
    Kernel(
        SparseAttention,
        "dense",
        dense.dense,
        scratch_bytes=dense.dense_scratch_bytes,
        flops=dense.dense_flops,
    ),
]

# A pipeline has each of the indexer's variants, followed by the attention of that name.
KERNELS += [
    Kernel(
        Pipeline,
        select.name,
        chain(
            select.at_default_tiling,
            find_kernel(SparseAttention, select.name, select.devices[0], "pipeline").at_default_tiling,
        ),
        devices=select.devices,
    )
    for select in kernels_of(Indexer)
]
