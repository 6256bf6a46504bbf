"""Compares the Triton kernels with their baselines, on an NPU or a GPU. The targets are for an H100."""

import perfkit as pk
from benchmarks.ratios import checked_call, paired_us, report
from perfkit.devices import Device, find_device
from perfkit.devices.sampling import copy_call

# The reference takes a second or more for a call, so enough pairs need a long budget.
EFFORT = pk.Effort(budget_s=30, max_rounds=20)
# Half of the 640 TFLOPS that DeepSeek's FlashMLA publishes for sparse prefill on an H800.
TARGET_TFLOPS = 320


def polar(device: Device, elements: int) -> None:
    print(f"simd polar, {elements:,} elements, out= given")
    case = pk.Polar((elements,), (elements,), preallocate=True)
    calls = {name: checked_call(case, name, device.name) for name in ("simd", "vendor")}
    us = paired_us(calls | {"copy": copy_call(case.bytes, device)}, device.name, EFFORT)
    report("bandwidth / a copy's", us["copy"] / us["simd"], at_least=0.9)
    report("speed-up over torch.polar", us["vendor"] / us["simd"], at_least=1)


def prefill(device: Device, case: pk.Case) -> None:
    print(f"tiled {case}")
    names = ["tiled", "reference", *(["vendor"] if device.kind == "npu" else [])]
    us = paired_us({name: checked_call(case, name, device.name) for name in names}, device.name, EFFORT)
    report("speed-up over reference", us["reference"] / us["tiled"], at_least=5)
    if "vendor" in us:
        report("speed-up over vendor", us["vendor"] / us["tiled"])
    report("TFLOPS", case.flops / us["tiled"] / 1e6, at_least=TARGET_TFLOPS)


def main() -> None:
    device = find_device()
    if device.kind == "cpu":
        print("Triton kernels: not measured, since there is no NPU or GPU")
        return
    print(f"Measured on {device.name} ({device.chip}) with device events, {device.software()}")
    print("The targets are for an H100. They say little about another device")
    polar(device, 2**28)
    for case_type in (pk.Indexer, pk.SparseAttention):
        prefill(device, case_type(q_len=4096, kv_len=8192))


if __name__ == "__main__":
    main()
