"""Counting the FLOPs and bytes of one launch from its recorded shapes, without torch.

Where the work depends on values that a profile lacks, the count is the most that the shapes allow. A gain
that follows from it is then too small rather than too large.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

# The ratio from which a vector kernel of an unknown type counts as bound by its bytes.
COPYING = 0.7
# The fused attention kernels take a mask of this shape, whatever the lengths, in their causal modes.
CAUSAL_MASK = (2048, 2048)
MOST_HEADS = 128
LARGEST_HEAD_DIM = 576
LATENT_HEAD_DIM = 512


class Work(NamedTuple):
    """One launch's work. `note` is an assumption, or if `bytes` is NaN, the reason why it is unknown."""

    flops: float = math.nan
    bytes: float = math.nan
    cube_dtype: str = ""
    note: str = ""


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    format: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> float:
        """The bytes, or NaN if the dtype is unknown. A scalar or an absent input has none."""
        if not self.shape:
            return 0
        bits = re.search(r"\d+", self.dtype.replace("bool", "8"))
        return self.size * int(bits[0]) / 8 if bits else math.nan

    @property
    def matrix(self) -> tuple[int, ...]:
        """The rows and columns. The NZ format stores them in four dimensions, as padded blocks."""
        if self.format == "FRACTAL_NZ" and len(self.shape) >= 4:
            return self.shape[-3] * self.shape[-2], self.shape[-4] * self.shape[-1]
        return self.shape[-2:]


class Launch(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]
    kv_len: object

    @property
    def bytes(self) -> float:
        return _bytes(self.inputs + self.outputs)


_NO_OUTPUT = Work(note="the capture has no output shapes for it")
_UNEXPECTED = Work(note="its shapes do not have the expected form")
_NO_LENGTHS = Work(note="its work depends on sequence lengths, which a profile does not record")


def work_of(row: Mapping[Any, Any], kv_len: object = None) -> Work | None:
    """Return the work of a row of a kernel table, or None if no rule here knows its type."""
    if pd.isna(row["input_shapes"]) or pd.isna(row["type"]):
        return Work(note="the capture has no type or shapes for it")
    if row["core"] is not pd.NA and row["core"] == "AI_CPU":
        return Work(note="it runs on the AI CPU, which has other roofs")
    rule = _rule_of(row["type"])
    return _apply(rule, row, kv_len) if rule else None


@functools.cache
def _rule_of(kernel_type: str) -> Callable[[Launch], Work] | None:
    return next((rule for pattern, rule in _RULES if pattern.fullmatch(kernel_type)), None)


def work_by_counters(row: Mapping[Any, Any]) -> Work:
    """Return the bytes of a vector kernel of an unknown type, if its counters show that it mostly copies."""
    copying = max(row.get("aiv_mte2_ratio", 0), row.get("aiv_mte3_ratio", 0))
    is_vector = row["core"] is not pd.NA and row["core"] in ("AI_VECTOR_CORE", "MIX_AIV")
    if not (is_vector and copying >= max(COPYING, row.get("aiv_vec_ratio", 0))):
        return Work(note="perfkit has no formula for its work")
    if re.search("scatter|gather|slice|index|cache|embedding|attention|moe", row["type"], re.IGNORECASE):
        return Work(note="its bytes depend on indices, which a profile does not record")
    work = _apply(_whole_tensors, row, None)
    return work._replace(note=work.note or "it reads and writes each of its tensors once, in full")


def _apply(rule: Callable[[Launch], Work], row: Mapping[Any, Any], kv_len: object) -> Work:
    try:
        work = rule(Launch(_tensors(row, "input"), _tensors(row, "output"), kv_len))
    except (ValueError, IndexError, ZeroDivisionError):
        # A dimension is dynamic or empty, or there are fewer tensors or dimensions than this type has.
        return _UNEXPECTED
    if math.isnan(work.bytes) and not math.isnan(work.flops):
        return Work(note="the capture has no dtypes for it")
    return work if work.bytes != 0 else Work(note="it has only scalars or empty tensors")


def _tensors(row: Mapping[Any, Any], side: str) -> list[Tensor]:
    cells = [row.get(f"{side}_{detail}", pd.NA) for detail in ("shapes", "dtypes", "formats")]
    items: list[list[str]] = [[] if pd.isna(cell) else cell.split(";") for cell in cells]
    shapes, dtypes, formats = items
    if any("-" in shape for shape in shapes):
        raise ValueError("a dimension is dynamic")
    return [
        Tensor(tuple(int(size) for size in shape.split(",") if size.strip()), dtype, layout)
        for shape, dtype, layout in zip_longest(shapes, dtypes, formats, fillvalue="")
    ]


def recorded_bytes(row: Mapping[Any, Any], side: str) -> float:
    """Return the bytes of a row's inputs or outputs, or NaN if a size or a dtype is unknown."""
    try:
        return _bytes(_tensors(row, side))
    except ValueError:
        return math.nan


def _bytes(tensors: list[Tensor]) -> float:
    return sum(tensor.bytes for tensor in tensors)


def _whole_tensors(launch: Launch) -> Work:
    return Work(0, launch.bytes) if launch.outputs else _NO_OUTPUT


def _copy(launch: Launch) -> Work:
    return Work(0, 2 * launch.inputs[0].bytes)


def _part_of_input(launch: Launch) -> Work:
    """A slice or a gather reads only as much as it writes, and no more than its inputs hold."""
    written_bytes = _bytes(launch.outputs)
    return (
        Work(0, written_bytes + min(written_bytes, _bytes(launch.inputs))) if launch.outputs else _NO_OUTPUT
    )


def _fill(launch: Launch) -> Work:
    return Work(0, _bytes(launch.outputs)) if launch.outputs else _NO_OUTPUT


def _adam(launch: Launch) -> Work:
    """The weights and the two moments are updated in place."""
    return Work(0, _bytes(launch.inputs) + _bytes(launch.inputs[:3]))


def _matrix_product(launch: Launch) -> Work:
    if not launch.outputs:
        return _NO_OUTPUT
    left, right, output = launch.inputs[0], launch.inputs[1], launch.outputs[0]
    rows, columns = output.matrix
    # Either input may be transposed, so the depth is what the output's rows leave of the left one.
    depth = math.prod(left.matrix) / rows
    is_padded = "FRACTAL_NZ" in (left.format, right.format, output.format)
    # Eight 4-bit weights can be packed in an int32.
    right_size = math.prod(right.matrix) * (8 if right.dtype == "int32" and left.dtype != "int32" else 1)
    if not (depth.is_integer() and (right_size == depth * columns or is_padded)):
        return _UNEXPECTED
    if not output.dtype and left.dtype in ("float16", "bfloat16", "float32"):
        moved_bytes = _bytes([*launch.inputs, output._replace(dtype=left.dtype)])
        return Work(2 * output.size * depth, moved_bytes, left.dtype, "its output has its input's dtype")
    return Work(2 * output.size * depth, launch.bytes, left.dtype)


def _grouped_product(launch: Launch) -> Work:
    if not launch.outputs:
        return _NO_OUTPUT
    left, weights = launch.inputs[:2]
    (tokens, depth), (rows, columns) = left.shape, launch.outputs[0].shape
    if rows != tokens or len(weights.shape) not in (3, 5):
        return _UNEXPECTED
    unread_bytes = weights.bytes * max(0, 1 - tokens / weights.shape[0])
    note = "every row is used, and the rows go to as many experts as possible"
    return Work(2 * tokens * depth * columns, launch.bytes - unread_bytes, left.dtype, note)


def _training_attention(launch: Launch, query_products: int = 1, value_products: int = 1) -> Work:
    query, key = launch.inputs[:2]
    # The softmax's maximum has the shape [batch, heads, queries, 8] in every layout but TND.
    others = [tensor.shape for tensor in launch.outputs[:1] + launch.inputs[4:] if tensor.dtype == "float32"]
    statistics = next((shape for shape in others if len(shape) == 4 and shape[-1] == 8), None)
    if statistics is None:
        return _NO_LENGTHS if launch.outputs else _NO_OUTPUT
    batch, heads, q_len, _ = statistics
    axes = {(q_len, batch): 0, (batch, q_len): 1} if len(query.shape) == 3 else {(batch, q_len): 1}
    is_heads_first = len(query.shape) == 4 and query.shape[:3] == (batch, heads, q_len)
    if is_heads_first and heads == q_len and key.shape[1] != key.shape[2]:
        return Work(note="its shapes do not show its layout")
    axis = 2 if is_heads_first else axes.get((query.shape[0], query.shape[1]))
    if axis is None:
        return _UNEXPECTED
    return _attention(launch, q_len, key.shape[axis], query_products, value_products)


def _training_attention_gradient(launch: Launch) -> Work:
    """It computes the scores again, and then four gradients."""
    return _training_attention(launch, query_products=3, value_products=2)


def _inference_attention(launch: Launch) -> Work:
    query, key = launch.inputs[0].shape, launch.inputs[1].shape
    tables = [tensor for tensor in launch.inputs[3:] if tensor.dtype == "int32" and len(tensor.shape) == 2]
    if tables:
        return _paged_attention(launch, *tables[0].shape)
    if len(query) != len(key) or query[0] != key[0] or (len(query) == 3 and query[2] <= LARGEST_HEAD_DIM):
        return _NO_LENGTHS
    lengths = {(query[1], key[1])}
    if len(query) == 4:
        # The heads come before or after the tokens, and each key head serves a whole number of them.
        lengths = {
            (query[3 - axis], key[3 - axis])
            for axis in (1, 2)
            if query[axis] <= MOST_HEADS and query[axis] % key[axis] == 0
        }
    if len(lengths) != 1:
        return Work(note="its shapes do not show its layout")
    return _attention(launch, *lengths.pop())


def _attention(
    launch: Launch, q_len: int, kv_len: int, query_products: int = 1, value_products: int = 1
) -> Work:
    query, key, value = launch.inputs[:3]
    is_causal = q_len <= kv_len and _has_causal_mask(launch)
    keys_per_query = kv_len - (q_len - 1) / 2 if is_causal else kv_len
    flops = 2 * query.size * keys_per_query * (query_products + value_products * value.size / key.size)
    note = "its 2048×2048 mask is causal" if is_causal else "every query attends to every key"
    return Work(flops, launch.bytes, query.dtype, note)


def _has_causal_mask(launch: Launch) -> bool:
    masks = [tensor.shape[-2:] for tensor in launch.inputs[3:] if tensor.dtype in ("bool", "int8", "uint8")]
    return CAUSAL_MASK in masks


def _paged_attention(launch: Launch, requests: int, pages_per_request: int) -> Work:
    if not isinstance(launch.kv_len, int | np.integer) or launch.kv_len < 1:
        return Work(note="its keys are paged, so its work is unknown without one kv_len= for all requests")
    query, key, value = launch.inputs[:3]
    if key.format == "FRACTAL_NZ" or len(key.shape) not in (3, 4):
        return _UNEXPECTED
    page_size = key.shape[1] if len(key.shape) == 3 else max(key.shape[1:3])
    kv_len = int(launch.kv_len)
    if kv_len > pages_per_request * page_size:
        return Work(note=f"its block table holds fewer keys for a request than kv_len={kv_len}")
    used_share = requests * kv_len / (key.shape[0] * page_size)
    # A latent cache is passed twice, as the keys and as the values.
    is_latent = key.shape == value.shape and key.shape[-1] == query.shape[-1] == LATENT_HEAD_DIM
    is_cache = [tensor.shape[:-1] == key.shape[:-1] for tensor in launch.inputs]
    cache_bytes = _bytes([tensor for tensor, cached in zip(launch.inputs, is_cache, strict=True) if cached])
    read_bytes = (cache_bytes - (value.bytes if is_latent else 0)) * min(used_share, 1)
    # The positional parts of the queries and keys may be separate inputs.
    query_size = sum(tensor.size for tensor in launch.inputs if tensor.shape[:-1] == query.shape[:-1])
    keys_per_query, note = float(kv_len), f"every query attends to {kv_len:,} keys"
    # Only the TND layout has more rows than requests. An even split of its queries gives the most work.
    q_len = query.shape[0] / requests if len(query.shape) == 3 else 1
    if 1 < q_len <= kv_len and _has_causal_mask(launch):
        keys_per_query -= (q_len - 1) / 2
        note = f"each request has {kv_len:,} keys, and its 2048×2048 mask is causal"
    flops = 2 * keys_per_query * (query_size + query.size * value.size / key.size)
    return Work(flops, launch.bytes - cache_bytes + read_bytes, query.dtype, note)


_STREAMING = (
    "Abs|Adds?|AddN|Axpy|Cast|ClipByValue|ConcatD?|Cos|(Real)?Div|DropOutDoMask|(Not)?Equal|Exp|(Fast)?Gelu|"
    "(Greater|Less)(Equal)?|Log|Logical(And|Not|Or)|MaskedFill|Maximum|Minimum|Muls?|Neg|Pack|Pows?|Reciprocal|"
    "Relu|Rsqrt|Select|Sigmoid|Silu|Sin|SplitV?D?|Sqrt|Square|Sub|Swish|Tanh|TileD?|BroadcastToD?|"
    "TransData|SwiGlu|GeGlu|(Inplace)?(Add)?(Rms|Layer)Norm|LpNorm|(Log)?Softmax|"
    "Reduce(Sum|Mean|Max|Min)D?|RotaryMul|RotaryPositionEmbedding|(Ascend|Dynamic)Quant"
)
_RULES = [
    (re.compile(rf"({pattern})(V\d)?", re.IGNORECASE), rule)
    for pattern, rule in (
        ("((Weight)?Quant)?(Batch)?MatMul|Gemm", _matrix_product),
        ("GroupedMatmul", _grouped_product),
        ("FlashAttentionScore", _training_attention),
        ("FlashAttentionScoreGrad", _training_attention_gradient),
        (r"(Prompt|Incre)FlashAttention|\w*InferAttention\w*", _inference_attention),
        (f"({_STREAMING})(Grad)?", _whole_tensors),
        ("(Strided)?SliceD?|Gather(Elements|Nd)?|AsStrided", _part_of_input),
        ("TensorMove|TransposeD?", _copy),
        ("ZerosLike|OnesLike|FillD?", _fill),
        ("ApplyAdamW?D?", _adam),
    )
]
