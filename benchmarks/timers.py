"""Compares perfkit's timers with each other and with Triton's `do_bench`, on an NPU or a GPU."""

import time
from functools import partial

import torch
from torch import Tensor

import perfkit as pk
from perfkit.devices import find_device

SIZES = (2**10, 2**20, 2**26)
EFFORT = pk.Effort(min_rounds=40)


@pk.operator(reference=lambda x: -x)
def Negate(elements: int) -> dict[str, Tensor]:
    return {"x": torch.randn(elements)}


def plain(x: Tensor) -> Tensor:
    return torch.neg(x)


def slow_launcher(x: Tensor) -> Tensor:
    """The same kernel, after 300 µs of Python."""
    end_s = time.perf_counter() + 300e-6
    while time.perf_counter() < end_s:
        pass
    return torch.neg(x)


def main() -> None:
    device = find_device()
    if device.kind == "cpu":
        print("Timers: not measured, since there is no NPU or GPU")
        return
    from triton.testing import do_bench

    print(f"Measured on {device.name} ({device.chip}), cold cache, in µs, {device.software()}")
    cases, variants = pk.grid(Negate, elements=list(SIZES)), [plain, slow_launcher]
    tables = {timer: pk.sweep(cases, variants, timer=timer, effort=EFFORT) for timer in device.timers}
    table = tables["event"][["elements", "variant", "end_to_end_us"]]
    table = table.assign(**{timer: rows["time_us"] for timer, rows in tables.items()})
    table["do_bench"] = [
        1e3 * do_bench(partial(variant, **case.inputs(device.name)), return_mode="median")
        for case in cases
        for variant in variants
    ]
    print(table.round(1).to_string(index=False))


if __name__ == "__main__":
    main()
