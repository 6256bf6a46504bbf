import torch

import perfkit as pk
from perfkit.operators.pipeline.quantisation_loss import recall


def test_recall_is_by_row_and_ignores_padding():
    exact = torch.tensor([[1, 2, 3], [4, -1, -1]])
    assert recall(torch.tensor([[3, 4, 1], [2, -1, -1]]), exact) == 0.5


def test_formats_are_compared_on_the_same_values():
    loss = pk.quantisation_loss(pk.Pipeline(q_len=4, kv_len=2000, topk=256, heads=8), device="cpu")
    exact, int8, fp8 = loss.itertuples()
    assert (exact.recall, exact.attention_error, exact.pipeline_error) == (1, 0, 0)
    assert 0.9 < fp8.recall < int8.recall < 1
    assert 0 < int8.attention_error < fp8.attention_error < 0.06
    assert pk.plot.bars(loss, "format", "recall", by="kv_len").get_title("left").endswith("measured on cpu")
    assert loss["indexer_bytes_per_token"].tolist() == [256, 130, 132]
    assert loss["attention_bytes_per_token"].tolist() == [1152, 656, 656]
