"""The pipeline's arguments and rules, which are those of its two stages."""

from collections.abc import Mapping

import torch

from perfkit.core.rules import Arguments, Operator, Rules
from perfkit.operators.attention.contract import attention_of
from perfkit.operators.attention.reference import has_rope
from perfkit.operators.indexer.contract import NAMES, indexer_of, is_compressed


def with_blank_indices(indexer: Arguments, attention: Arguments) -> Arguments:
    """Return attention's arguments with `sparse_indices` of -1, in the shape of the indexer's result."""
    query = indexer["query"]
    blank = torch.full((), -1, dtype=torch.int32, device=query.device)
    return {**attention, "sparse_indices": blank.expand(*query.shape[:-2], 1, indexer["sparse_count"])}


def _contract(rules: Rules) -> None:
    for name in ("indexer", "attention"):
        if not isinstance(rules.arguments[name], Mapping):
            rules.fail(name, type(rules.arguments[name]), "expected a dict of that stage's arguments")
    indexer, attention = rules.arguments["indexer"], rules.arguments["attention"]
    rules.stage(indexer_of(indexer), indexer)
    if is_compressed(indexer):
        rules.fail(
            NAMES.ratio, indexer[NAMES.ratio], "expected 1, since this attention has a key for each token"
        )
    attention = with_blank_indices(indexer, attention)
    rules.stage(attention_of(attention), attention)
    if not has_rope(attention):
        rules.fail("query_rope", None, "expected a tensor, since a pipeline's attention has a rope part")


PIPELINE = Operator("pipeline", ("indexer", "attention"), {}, _contract)
