"""Turning a capture's launches of perfkit's operators into cases."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import pandas as pd

from perfkit.core.case import Case
from perfkit.errors import ContractError
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.batch.case import BatchCase, Lengths
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.polar.case import Polar
from perfkit.operators.polar.contract import Shape
from perfkit.profiles.columns import mapped

GivenLengths = Lengths | Mapping[int, Lengths] | None
"""Lengths for every launch, or for each by its number of query tokens."""

_QUANTS = {"int8": "int8", "float8_e4m3fn": "fp8", "hifloat8": "hifloat8"}


def cases_of(kernels: pd.DataFrame, kv_len: GivenLengths, q_len: GivenLengths) -> list[Case]:
    """One case for each distinct launch. Types match exactly: `LightningIndexer` is part of other names."""
    types = {op.kernel_type: kind for kind in (Polar, Indexer, SparseAttention) for op in kind.operators}
    spelt = {name.lower(): name for name in types}
    rows = kernels.assign(type=mapped(kernels["type"], lambda kind: spelt.get(kind.lower()))).dropna(
        subset="type"
    )
    rows = rows.drop_duplicates(["type", "input_shapes", "input_dtypes", "output_shapes"])
    if rows.empty and kernels["type"].isna().all():
        reason = (
            "expected a capture with types and shapes: use Level1 in torch_npu, or --task-time=l1 in msprof"
        )
        raise ContractError("Profile.cases", "profile", "no operator types", reason)
    cases: list[Case] = []
    for row in rows.itertuples():
        if pd.isna(row.input_shapes) or pd.isna(row.input_dtypes):
            warnings.warn(f"{row.type} is left out: the capture has no shapes for it", stacklevel=3)
        elif types[row.type] is Polar:
            abs, angle = _shapes(row.input_shapes)[:2]
            cases.append(Polar(abs, angle, name=row.type))
        else:
            cases.append(_batch_case(types[row.type], row, q_len=q_len, kv_len=kv_len))
    if assumed := sum("assumed" in case.name for case in cases):
        message = (
            f"A profile has no sequence lengths, so {assumed} case(s) assume them. Pass kv_len= and q_len="
        )
        warnings.warn(message, stacklevel=3)
    return list(dict.fromkeys(cases))


def _shapes(listed: str) -> list[Shape]:
    return [tuple(int(size) for size in shape.split(",") if size.strip()) for shape in listed.split(";")]


class _Launch:
    """What the recorded shapes of an indexer or attention kernel say of its batch."""

    def __init__(self, case_type: type[BatchCase], row: Any) -> None:
        shapes, dtypes = _shapes(row.input_shapes), row.input_dtypes.split(";")
        outputs = [] if pd.isna(row.output_shapes) else _shapes(row.output_shapes)
        # An absent optional input may have an empty slot or none, so these are known by dtype and rank.
        integers = [shape for shape, dtype in zip(shapes, dtypes, strict=False) if dtype == "int32"]
        lengths, table = (next((shape for shape in integers if len(shape) == rank), ()) for rank in (1, 2))
        query, key = [*shapes, ()][:2]
        indices = outputs[:1] if case_type is Indexer else shapes[3:4]
        self.batch = query[0] if len(query) == 4 else next(iter(table or lengths), 0)
        if not (self.batch and any(indices) and {len(query), len(key)} <= {3, 4}):
            reason = f"expected {row.type}'s query, key, lengths and indices among the recorded shapes"
            raise ContractError("Profile.cases", "profile", row.input_shapes, reason)

        self.tokens, slots = math.prod(query[:-2]), math.prod(key[:-2])
        self.longest = table[1] * key[1] if table else key[-3]
        # Queries fill their tensor evenly, and keys their share of the cache, as far as a table row reaches.
        self.guesses = {
            "q_len": _even_split(self.tokens, self.batch),
            "kv_len": max(1, min(self.longest, slots // self.batch)),
        }
        splits_one_way = len(query) == 3 and self.batch in (1, self.tokens)
        self.uncertain = [] if not lengths else ["kv_len"] if splits_one_way else ["q_len", "kv_len"]
        quant, layout = _QUANTS.get(dtypes[1]), "TND" if len(query) == 3 else "BSND"
        self.fields: dict[str, Any] = {
            "batch": self.batch,
            "heads": query[-2],
            "topk": indices[0][-1],
            "dtype": dtypes[2 if case_type is Indexer and quant else 0],
            "quant": quant,
            "layout_query": layout,
            **({"page_size": key[1]} if table else {"layout_kv": layout}),
        }


def _batch_case(case_type: Any, row: Any, **lengths: GivenLengths) -> Case:
    launch, given = _Launch(case_type, row), dict[str, Lengths]()
    for name, value in lengths.items():
        own = value.get(launch.tokens) if isinstance(value, Mapping) else value
        if isinstance(own, tuple | list) and len(own) != launch.batch:
            reason = f"expected {launch.batch} lengths for {launch.tokens} tokens; pass a dict by tokens"
            raise ContractError("Profile.cases", name, own, reason)
        given |= {} if own is None else {name: own}
    assumed = " and ".join(name for name in launch.uncertain if name not in given)
    label = f"{row.type} (assumed {assumed})" if assumed else row.type
    case: BatchCase = case_type(name=label, **launch.fields | launch.guesses | given)

    sizes = ("q_len", case.query_tokens, launch.tokens), ("kv_len", case.longest_kv_len, launch.longest)
    for name, wanted, room in sizes:
        if wanted > room:
            reason = f"expected what fits the captured {row.type}'s {room} tokens, got {wanted}"
            raise ContractError("Profile.cases", name, given[name], reason)
    if 2 * case.query_tokens < launch.tokens:
        message = f"q_len fills {case.query_tokens} of a captured {row.type}'s {launch.tokens} tokens"
        warnings.warn(message, stacklevel=4)
    return case


def _even_split(total: int, parts: int) -> Lengths:
    each, spare = divmod(total, parts)
    return tuple(each + (part < spare) for part in range(parts)) if spare else each
