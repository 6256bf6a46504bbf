"""Registers polar's variants."""

from perfkit.core.registry import register
from perfkit.kernels.triton.target import TRITON_DEVICES
from perfkit.operators.polar import cpu_simd, cpu_simt, triton_launch
from perfkit.operators.polar.case import Polar
from perfkit.operators.polar.reference import reference
from perfkit.operators.polar.vendor import require_build, vendor


def register_operator() -> None:
    register(Polar, "reference", reference, scratch_bytes=lambda case, _: 12 * case.elements)
    register(Polar, "vendor", vendor, require_build=require_build)
    for simd, devices in ((cpu_simd, ["cpu"]), (triton_launch, TRITON_DEVICES)):
        register(
            Polar, "simd", simd.simd, simd.SimdTiling, devices=devices, scratch_bytes=cpu_simd.scratch_bytes
        )
    for simt, devices in ((cpu_simt, ["cpu"]), (triton_launch, TRITON_DEVICES)):
        register(Polar, "simt", simt.simt, simt.SimtTiling, devices=devices)
