"""Registers polar: its variants, its model, its profile rows and its examples."""

from perfkit.ascend.tools.upstream import RECIPES
from perfkit.core.built_in import BuiltIn, Examples, register_built_in
from perfkit.core.registry import register
from perfkit.core.variant import Variant
from perfkit.kernels.core_limit import VectorCoreLimit
from perfkit.kernels.triton.target import TRITON_DEVICES
from perfkit.operators.polar import cpu_simd, cpu_simt, triton_launch
from perfkit.operators.polar.case import Polar
from perfkit.operators.polar.costs import MODEL
from perfkit.operators.polar.profile_rows import read_launch
from perfkit.operators.polar.reference import reference
from perfkit.operators.polar.upstream import BUILDS
from perfkit.operators.polar.vendor import require_build, vendor

EXAMPLES = Examples(
    smallest={"torch": [Polar((8,), (8,))]},
    checked=[
        Polar((100_003,), (100_003,)),
        Polar((255, 1), (255, 257), preallocate=True),
        Polar((64, 8, 64), (64, 1, 64)),
        Polar((2, 1, 3, 1, 4, 1, 5, 1), (2, 2, 1, 3, 1, 4, 1, 5)),
    ],
    other_tilings=[Variant("simd", reuse_trig=True), Variant("simt", merge_axes=True)],
    timed=[(Polar((2**24,), (2**24,), preallocate=True), "simd")],
)


def register_operator() -> None:
    register(Polar, "reference", reference, scratch_bytes=lambda case, _: 12 * case.elements)
    register(Polar, "vendor", vendor, devices=["cpu", "cuda"], require_build=require_build)
    register(Polar, "vendor", vendor, VectorCoreLimit, devices=["npu"], require_build=require_build)
    for simd, devices in ((cpu_simd, ["cpu"]), (triton_launch, TRITON_DEVICES)):
        register(
            Polar, "simd", simd.simd, simd.SimdTiling, devices=devices, scratch_bytes=cpu_simd.scratch_bytes
        )
    for simt, devices in ((cpu_simt, ["cpu"]), (triton_launch, TRITON_DEVICES)):
        register(Polar, "simt", simt.simt, simt.SimtTiling, devices=devices)
    RECIPES.extend(BUILDS)
    register_built_in(
        BuiltIn(case_type=Polar, vendor_model=MODEL, read_launch=read_launch, examples=EXAMPLES)
    )
