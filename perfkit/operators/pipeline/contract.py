"""The pipeline's arguments and rules, which are those of its two stages."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from perfkit.core.rules import Arguments, Operator, Rules
from perfkit.errors import ContractError
from perfkit.operators.attention.contract import attention_of
from perfkit.operators.compressed_attention.contract import COMPRESSED_ATTENTION
from perfkit.operators.indexer.contract import NAMES, indexer_of, is_compressed


class StageNames(NamedTuple):
    """What an attention operator calls its query and its indices."""

    query: str
    indices: str


def second_stage(indexer: Arguments) -> StageNames:
    """Return the names of the attention that follows this indexer: compressed or sparse attention."""
    if is_compressed(indexer):
        return StageNames("q", "cmp_sparse_indices")
    return StageNames("query", "sparse_indices")


def with_blank_indices(indexer: Arguments, attention: Arguments) -> Arguments:
    """Return attention's arguments with indices of -1, in the shape of the indexer's result."""
    query = indexer["query"]
    blank = torch.full((), -1, dtype=torch.int32, device=query.device)
    indices = blank.expand(*query.shape[:-2], 1, indexer["sparse_count"])
    return {**attention, second_stage(indexer).indices: indices}


def _attention_after(indexer: Arguments, attention: Arguments) -> Operator:
    return COMPRESSED_ATTENTION if is_compressed(indexer) else attention_of(attention)


def _contract(rules: Rules) -> None:
    indexer, attention = rules.arguments["indexer"], rules.arguments["attention"]
    rules.stage(indexer_of(indexer), indexer)
    ratio = indexer.get(NAMES.ratio) or 1
    if (attention_ratio := attention.get(NAMES.ratio, 1)) != ratio:
        reason = f"expected the same in both stages, got {ratio} for the indexer and {attention_ratio!r}"
        rules.fail(NAMES.ratio, ratio, f"{reason} for attention")
    attention = with_blank_indices(indexer, attention)
    rules.stage(_attention_after(indexer, attention), attention)


class _Pipeline(Operator):
    def completed(self, arguments: Arguments) -> Arguments:
        """Also fill in each stage's defaults, if its kernels read them."""
        arguments = super().completed(arguments)
        for name, stage in arguments.items():
            if not isinstance(stage, Mapping):
                raise ContractError(self.name, name, type(stage), "expected a dict of that stage's arguments")
        indexer, attention = arguments["indexer"], arguments["attention"]
        return {
            "indexer": _with_defaults(indexer_of(indexer), indexer),
            "attention": _with_defaults(_attention_after(indexer, attention), attention),
        }


def _with_defaults(operator: Operator, arguments: Arguments) -> Arguments:
    missing = {
        name: value
        for name, value in operator.defaults.items()
        if value is not None and value is not False and name not in (*arguments, *operator.ignored)
    }
    return {**arguments, **missing}


PIPELINE = _Pipeline("pipeline", ("indexer", "attention"), {}, _contract)
