"""The corrected interpreter against torch, one construct at a time."""

import math

import pytest
import torch

from tests.doubles.interpreter import Launches, interpreting, tl

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore:tl.make_block_ptr is deprecated")
SIDE = 16
BF16 = torch.bfloat16


def jit(function):
    with interpreting():
        return triton.jit(function)


def launch(kernel, *arguments, grid=(1,)):
    with interpreting(), Launches().interpreted():
        kernel[grid](*arguments)


@jit
def apply(x_p, y_p, out_p, scale, flag, EXPRESSION: tl.constexpr):
    offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x, y = tl.load(x_p + offsets), tl.load(y_p + offsets)
    tl.store(out_p + offsets, EXPRESSION(x, y, scale, flag).to(tl.float32))


@jit
def larger(a, b):
    return tl.where(a > b, a, b)


def rounded(wide, like):
    return wide.to(like.dtype)


def towards_zero(wide):
    return (wide.view(torch.int32) & -(2**16)).view(torch.float32)


# Each pair is Triton's expression and torch's. Without a second, the same text serves both.
SCALE = 0.1234567
EXPRESSIONS = {
    "x + y": None,
    "x - y": None,
    "x * y": None,
    "-x": None,
    "x * 3 + 0.5": None,
    "x < y": None,
    "x >= -0.5": None,
    "x * 0 == 0": None,
    "x != y": None,
    "(x > 0) & (y <= 0)": None,
    "(x > 0) & (tl.sum(tl.abs(y)) > 0)": "x > 0",
    "x / y": "x.float() / y.float()",
    "x % y": "torch.fmod(x.float(), y.float())",
    "x * scale": "x.float() * SCALE",
    "tl.where(flag, x, y)": "x",
    "tl.abs(x)": "x.abs()",
    "tl.maximum(x, y)": "torch.maximum(x, y)",
    "tl.minimum(x, 0.25)": "x.clamp(max=0.25)",
    "tl.clamp(x, -1.0, 1.0)": "x.clamp(-1, 1)",
    "tl.fma(x, y, x)": "rounded(x.float() * y.float() + x.float(), x)",
    "tl.where(x > y, x, float('-inf'))": "torch.where(x > y, x, -math.inf)",
    "tl.full((16, 16), 0.3, x.dtype)": "torch.full_like(x, 0.3)",
    "tl.zeros_like(x) + y": "y",
    "(x.to(tl.float32) * scale).to(x.dtype)": "rounded(x.float() * SCALE, x)",
    "(x.to(tl.float32) * scale).to(tl.bfloat16, 'rtz')": "towards_zero(x.float() * SCALE)",
    "(x.to(tl.float64) / 3).to(x.dtype)": "rounded(x.double() / 3, x)",
    "x.to(tl.float16).to(tl.bfloat16)": "x.half().bfloat16()",
    "(x * 8).to(tl.int32)": "(x * 8).int()",
    "((x * 8).to(tl.int32) * 37).to(x.dtype)": "rounded((x * 8).int() * 37, x)",
    "(x > 0).to(x.dtype)": "x > 0",
    "(x * (x > 0)).to(tl.int1)": "x > 0",
    "x.to(tl.int16, bitcast=True)": "x.view(torch.int16)",
    "x.to(tl.float8e4nv)": "x.to(torch.float8_e4m3fn)",
    "(x * 1024).to(tl.float8e4nv).to(x.dtype)": "(x * 1024).clamp(-448, 448).to(torch.float8_e4m3fn)",
    "x.to(tl.float8e5)": "x.to(torch.float8_e5m2)",
    "tl.dot(x, tl.trans(y))": "x.float() @ y.float().T",
    "tl.sum(x, 0)[None, :]": "rounded(x.float().sum(0), x)",
    "tl.sum(x)": "rounded(x.float().sum(), x)",
    "x.max(1)[:, None]": "x.amax(1, keepdim=True)",
    "tl.min(x, 0)[None, :]": "x.amin(0)",
    "tl.max(x, 1, return_indices=True)[0][:, None]": "x.amax(1, keepdim=True)",
    "tl.argmin(x, 1)[:, None]": "x.argmin(1, keepdim=True)",
    "tl.reduce(x, 0, larger)[None, :]": "x.amax(0)",
    "tl.associative_scan(x, 1, larger)": "x.cummax(1).values",
    "tl.cumsum(x, 1).to(x.dtype)": "rounded(x.float().cumsum(1), x)",
    "tl.sort(x)": "x.sort().values",
    "tl.flip(x, 1)": "x.flip(1)",
    "tl.sigmoid(x.to(tl.float32))": "x.float().sigmoid()",
}


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("text", EXPRESSIONS)
def test_an_expression_has_torchs_value(text, dtype):
    x, y = torch.randn(2, SIDE, SIDE, generator=torch.Generator().manual_seed(0)).to(dtype)
    out = torch.zeros(SIDE, SIDE)
    launch(apply, x, y, out, SCALE, True, eval(f"lambda x, y, scale, flag: {text}"))
    expected = eval(EXPRESSIONS[text] or text).float().expand_as(out)
    # Far below one step of either dtype.
    torch.testing.assert_close(out, expected, rtol=1e-5, atol=1e-6)


def test_an_interpreter_that_escapes_a_correction_is_noticed(monkeypatch):
    with interpreting():
        from perfkit.kernels.interpreter import floats, probe

        probe.require_right_values()
        monkeypatch.setattr(floats, "_is_held_as_bits", lambda value: False)
        with pytest.raises(ArithmeticError, match="wrong values for bfloat16"):
            probe.require_right_values()


def test_loads_and_stores_convert():
    @jit
    def kernel(narrow_p, wide_p, out_p):
        offsets = tl.arange(0, 8)
        tl.store(wide_p + offsets, tl.load(narrow_p + offsets, offsets < 4, other=-2.5))
        tl.store(out_p + offsets, offsets * 0.7)

    narrow, wide, out = (
        torch.tensor([1, -3, math.inf, 2**-130], dtype=BF16),
        torch.zeros(8),
        torch.zeros(8, dtype=BF16),
    )
    launch(kernel, narrow, wide, out)
    assert wide.tolist() == [*narrow.tolist(), *[-2.5] * 4]
    assert torch.equal(out, (torch.arange(8) * 0.7).bfloat16())


def test_a_loop_counts_as_on_a_device():
    @jit
    def kernel(out_p, stop):
        for number in range(-3, stop):
            tl.store(out_p + 3 + number.to(tl.int64), number // 2)
        for number in tl.range(4, 8, step=2, num_stages=2):
            tl.store(out_p + number, number.to(tl.bfloat16))

    launch(kernel, out := torch.zeros(7), 1)
    assert out.tolist() == [-1, -1, 0, 0, 4, 0, 6]


def test_atomic_addition_with_repeated_addresses():
    @jit
    def kernel(x_p, out_p):
        offsets = tl.arange(0, 8)
        tl.atomic_add(out_p + offsets % 2, tl.load(x_p + offsets), offsets < 6)

    out = torch.zeros(2, dtype=BF16)
    launch(kernel, torch.arange(8, dtype=BF16) - 1.5, out, grid=(2,))
    assert out.tolist() == [3, 9]


def test_a_block_pointer_and_an_imported_function():
    exp = tl.exp

    @jit
    def kernel(x_p, out_p, size):
        x = tl.load(tl.make_block_ptr(x_p, (size,), (1,), (0,), (8,), (0,)), boundary_check=(0,))
        tl.store(out_p + tl.arange(0, 8), exp(x.to(tl.float32)), tl.arange(0, 8) < size)

    launch(kernel, torch.zeros(4, dtype=BF16), out := torch.zeros(4), 4)
    assert out.tolist() == [1] * 4
    with pytest.raises(RuntimeError, match="a load is out of bounds"):
        launch(kernel, torch.zeros(4, dtype=BF16), torch.zeros(5), 5)


def test_what_has_no_correction_is_refused():
    @jit
    def kernel(x_p):
        tl.load(
            tl.make_block_ptr(x_p, (4,), (1,), (0,), (8,), (0,)), boundary_check=(0,), padding_option="nan"
        )

    with pytest.raises(RuntimeError, match="cannot pad bf16 with NaN"):
        launch(kernel, torch.ones(4, dtype=BF16))


@pytest.mark.parametrize(
    ("read_at", "write_at", "message"),
    [
        (1, 0, "a load is out of bounds, at 0 bytes past the end of x_p"),
        (0, -1, "a store is out of bounds, at 4 bytes before the start of out_p"),
    ],
)
def test_an_access_outside_the_tensors_names_its_line(read_at, write_at, message):
    @jit
    def kernel(x_p, out_p, read_at, write_at):
        tl.store(out_p + write_at + tl.arange(0, 8), tl.load(x_p + read_at + tl.arange(0, 8)))

    with pytest.raises(
        RuntimeError, match=f"in kernel, line {kernel.fn.__code__.co_firstlineno + 2}.*{message}"
    ):
        launch(kernel, torch.ones(8), torch.ones(8), read_at, write_at)


def test_an_address_from_a_table_is_allowed():
    @jit
    def kernel(table_p):
        tl.store(tl.load(table_p).to(tl.pointer_type(tl.float32)), 3.0)

    target = torch.zeros(1)
    launch(kernel, torch.tensor([target.data_ptr()]))
    assert target.item() == 3


@pytest.mark.parametrize("dtype", [BF16, torch.float32, torch.complex64, torch.float8_e4m3fn], ids=str)
def test_new_tensors_hold_nan(dtype):
    with Launches().interpreted():
        assert torch.ones(4).new_empty(64, dtype=dtype).to(torch.complex64).isnan().all()
    assert not torch.are_deterministic_algorithms_enabled()
