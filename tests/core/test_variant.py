"""What becomes of a variant's `env` outside a worker."""

import pytest

import perfkit as pk
from perfkit import Variant

ENV = {"TOKEN": "hunter2"}


def test_a_repr_hides_values_and_asks_for_them_when_pasted():
    text = repr(Variant("simd", tile=8, env=ENV, label="mine"))
    assert text == "Variant('simd', tile=8, env={'TOKEN': ...}, label='mine')"
    with pytest.raises(pk.ContractError, match="write the value of TOKEN"):
        eval(text)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Variant("simd", envs=ENV),
        lambda: Variant({"name": "simd", "env": ENV}),
        lambda: Variant("simd", env={"TOKEN=hunter2": ""}),
        lambda: Variant("simd").with_tiling(env=ENV),
        lambda: pk.plan(pk.Polar(4, 4), {"name": "vendor", "env": ENV}),
        lambda: pk.predictions(pk.Polar(4, 4), [Variant("vendor", env=ENV)] * 2),
    ],
)
def test_an_error_quotes_no_value(mistake):
    with pytest.raises(pk.ContractError) as raised:
        mistake()
    assert "hunter2" not in f"{raised.value} {raised.value!r}"


def test_an_operator_refuses_an_env_that_it_cannot_apply():
    with pytest.raises(pk.ContractError, match=r"TOKEN': \.\.\..*pk\.sweep or pk\.profile_kernel"):
        pk.ops.polar(**pk.Polar(4, 4).inputs(), variant=Variant("vendor", env=ENV))
