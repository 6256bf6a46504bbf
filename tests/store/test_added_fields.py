"""A store whose operator has gained a field between two runs."""

import torch

import perfkit as pk

HOW = {"device": "cpu", "isolate": False, "progress": False, "effort": pk.Effort(budget_s=0.01, min_rounds=1)}


def test_an_older_row_does_not_get_the_default_of_a_field_that_a_user_added(tmp_path):
    store = tmp_path / "results.jsonl"

    @pk.operator(reference=lambda x: -x)
    def GainsAField(size: int):
        return {"x": torch.randn(size, 2)}

    pk.sweep(GainsAField(4), "reference", store=store, **HOW)

    @pk.operator(reference=lambda x: -x)
    def GainsAField(size: int, width: int = 8):
        return {"x": torch.randn(size, width)}

    pk.sweep(GainsAField(5), "reference", store=store, **HOW)
    assert pk.load(store)["width"].isna().tolist() == [True, False]
