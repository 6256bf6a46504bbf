"""Two checks of the polar kernels that are too slow for the tests: every float32 angle, and 2^31 elements."""

import torch

import perfkit as pk

CHUNK = 2**22
INFINITY_BITS = 0x7F800000


def worst_error() -> float:
    """Return the largest error of both kernels over all finite float32 angles, relative to `|abs|`."""
    abs = torch.empty(CHUNK).uniform_(1, 2, generator=torch.Generator().manual_seed(0))
    worst = 0.0
    abs64 = abs.double()
    for start in range(0, INFINITY_BITS, CHUNK):
        angle = torch.arange(start, start + CHUNK, dtype=torch.int32).view(torch.float32)
        out = pk.ops.polar(abs, angle)
        angle64 = angle.double()
        if not torch.equal(pk.ops.polar(abs, -angle), out.conj()):
            raise pk.Mismatch(f"negative angles from {-angle[0]} do not mirror positive ones")
        error = torch.hypot(out.real / abs64 - angle64.cos(), out.imag / abs64 - angle64.sin())
        worst = max(worst, float(error.nan_to_num(torch.inf).max()))
    return worst


def main() -> None:
    print(f"largest error over every finite float32 angle: {worst_error():.2e} x |abs| (limit 4e-7)")
    case = pk.Polar((2**15 + 1, 1), (2**16 + 1,), preallocate=True)
    inputs = case.inputs()
    checker = case.checker(inputs)
    for variant in ("simd", "simt", pk.Variant("simd", reuse_trig=True)):
        inputs["out"].zero_()
        error = checker(pk.ops.polar(**inputs, variant=variant))
        print(f"{variant} on {case.elements:,} elements: error {error:.2e}")


if __name__ == "__main__":
    main()
